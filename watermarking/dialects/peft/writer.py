"""Writing a PEFT adapter without an original file, and the config for ranks that have changed."""

import json
import math
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from watermarking.adapters.adapter import Adapter
from watermarking.dialects.peft import names


def write_peft(adapter: Adapter, directory: Path, base: str, task_type: str | None = None) -> None:
    config = {"peft_type": "LORA", "task_type": task_type, "base_model_name_or_path": base}
    tensors = {
        name: getattr(update, role).detach().cpu().contiguous().clone()
        for module, update in adapter.updates.items()
        for role, name in names.get_factor_names(module).items()
    }
    directory.mkdir(parents=True, exist_ok=True)
    ranks = {module: update.rank for module, update in adapter.updates.items()}
    save_config(make_unit_scale_config(config, ranks, retarget=True), directory)
    save_file(tensors, directory / names.WEIGHT_FILES[0], {"format": "pt"})


def make_unit_scale_config(
    options: Mapping[str, Any], ranks: Mapping[str, int], *, retarget: bool
) -> dict[str, Any]:
    """Return `options` with every scale set to 1, which loaders that ignore alpha assume."""
    default_rank = Counter(ranks.values()).most_common(1)[0][0]
    overridden = [name for name in ranks if ranks[name] != default_rank]
    rank_pattern = {f"^{re.escape(name)}": ranks[name] for name in overridden}

    def get_alpha(rank: int) -> float:
        return math.sqrt(rank) if options.get("use_rslora") else rank

    changes: dict[str, Any] = {
        "r": default_rank,
        "lora_alpha": get_alpha(default_rank),
        "rank_pattern": rank_pattern,
        "alpha_pattern": {pattern: get_alpha(rank) for pattern, rank in rank_pattern.items()},
    }
    if retarget:
        selectors = ("layers_to_transform", "layers_pattern", "exclude_modules")
        changes |= {name: None for name in selectors if name in options}
        changes["target_modules"] = sorted(ranks)
    return {**options, **changes}


def save_config(options: Mapping[str, Any], directory: Path) -> None:
    (directory / names.CONFIG_FILE).write_text(json.dumps(options, indent=2) + "\n", "utf-8")
