"""Writing an adapter with the names, dtypes and metadata of its original file."""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from watermarking.adapters.adapter import Adapter, LowRank
from watermarking.containers.pickles import PickleFile
from watermarking.containers.safetensors import SafetensorsFile
from watermarking.containers.source import ByteSource
from watermarking.dialects.adapter_file import AdapterFile, StoredUpdate
from watermarking.dialects.peft.names import CONFIG_FILE, get_factor_names
from watermarking.dialects.peft.writer import make_unit_scale_config, save_config
from watermarking.dialects.registry import DIFFUSERS_HEADER_FIELD, parse_header_options
from watermarking.errors import AdapterError
from watermarking.progress import report_progress

_LEGACY_HASH_START = 0x100000
_LEGACY_HASH_LENGTH = 0x10000
_HASH_FIELDS = ("sshs_model_hash", "sshs_legacy_hash", "modelspec.hash_sha256")
# Files needed to load and run the adapter. Optimizer state and checkpoints are excluded,
# since they contain the unmarked weights, and so is any extension that these files never have.
_COMPANION_NAME = re.compile(
    rf"{re.escape(CONFIG_FILE)}|README\.md|merges\.txt|spiece\.model"
    r"|(?:added_tokens|generation_config|special_tokens_map)\.json"
    r"|LICENSE(?:[\w -]|\.\d)*(?:\.(?i:md|txt|rst|html|pdf|mit|apache|bsd))?"
    r"|chat_template\.(?:jinja2?|j2|json|txt)"
    r"|(?:tokenizer[\w-]*|vocab)\.(?:json|txt|bpe|spm|tiktoken|py|model(?:\.v\w+)?)"
)
_SECRET_PATTERNS = (
    re.compile(rb'"secret"\s*:\s*"[0-9a-f]{64}"'),  # An owner's key file.
    re.compile(rb"\A[0-9a-f]{64}\s*\Z"),  # A registry's vault key.
    re.compile(rb"PRIVATE KEY-----"),
)


def copy_with_tensors(
    original: AdapterFile, tensors: Iterable[tuple[str, Tensor]], target: Path
) -> None:
    """Copy the file with new values for some tensors. No other byte of a safetensors changes."""
    report_progress(f"Copying {original.path.name}", transient=True)
    source = original.source
    if isinstance(source, SafetensorsFile):
        source.save_patched_copy(tensors, target)
        _refresh_kohya_hashes(target)
    elif isinstance(source, PickleFile):
        changed = dict(tensors)
        for name, previous in source.read_tensors(changed).items():
            changed[name] = changed[name].reshape_as(previous).to(previous)
        source.save_copy(changed, target)
    else:
        raise AdapterError(f"{original.dialect} files cannot be written")
    if original.settings:
        _copy_companion_files(original.path.parent, target.parent)


def rewrite_adapter(original: AdapterFile, adapter: Adapter, target: Path) -> None:
    """Write `adapter`, whose modules have the original's names, to the weights file `target`."""
    ranks = {name: update.rank for name, update in adapter.updates.items()}
    if ranks != {name: stored.decomposition.rank for name, stored in original.modules.items()}:
        return _write_resized(original, adapter, target)
    tensors = {}
    for stored, update in _fuse_modules(original, adapter):
        if update.rank != stored.decomposition.rank:
            raise AdapterError(f"the parts of {stored.module_prefix} no longer share lora_A")
        alpha = [stored.tensor_names["alpha"]] if "alpha" in stored.tensor_names else []
        scale = stored.compute_scale(original.source.read_tensors(alpha))
        tensors[stored.tensor_names["down"]] = update.down.detach()
        tensors[stored.tensor_names["up"]] = update.up.detach() / scale
    return copy_with_tensors(original, tensors.items(), target)


def _fuse_modules(original: AdapterFile, adapter: Adapter) -> list[tuple[StoredUpdate, LowRank]]:
    """Return `adapter` by stored module, with the parts of fused projections recombined."""
    first_parts: dict[str, StoredUpdate] = {}
    parts = defaultdict(list)
    for name, stored in original.modules.items():
        update = adapter.updates[name]
        up = update.up.new_zeros(stored.decomposition.shape[0], update.rank)
        up[stored.row_indices] = update.up
        first_parts.setdefault(stored.module_prefix, stored)
        parts[stored.module_prefix].append(LowRank(update.down, up))
    return [(stored, _sum_parts(parts[prefix])) for prefix, stored in first_parts.items()]


def _sum_parts(parts: list[LowRank]) -> LowRank:
    """Sum `parts`, storing the leading rows of A that are equal in all of them only once."""
    min_rank = min(part.rank for part in parts)
    downs = torch.stack([part.down[:min_rank] for part in parts])
    count = int((downs == downs[0]).all(dim=(0, 2)).cumprod(dim=0).sum())
    common_up = torch.stack([part.up[:, :count] for part in parts]).sum(dim=0)
    remainders = (LowRank(part.down[count:], part.up[:, count:]) for part in parts)
    return LowRank.sum([LowRank(downs[0, :count], common_up), *remainders])


def _write_resized(original: AdapterFile, adapter: Adapter, target: Path) -> None:
    """Write with new ranks, folding scales into the factors and setting alpha to the rank."""
    added = [name for name in adapter.updates if name not in original.modules]
    if added and not original.settings:
        raise AdapterError(f"{original.path.name} cannot store an update to {added[0]}")
    tensors = original.source.read_tensors(original.source.infos)
    ranks = {}
    for stored, update in _fuse_modules(original, adapter):
        ranks[stored.module_prefix] = update.rank
        down, up = (tensors[stored.tensor_names[role]] for role in ("down", "up"))
        tensors[stored.tensor_names["down"]] = update.down.to(down).reshape(-1, *down.shape[1:])
        tensors[stored.tensor_names["up"]] = update.up.to(up).reshape(len(up), -1, *up.shape[2:])
        if alpha := stored.tensor_names.get("alpha"):
            tensors[alpha] = torch.full_like(tensors[alpha], update.rank)
    for module in added:
        ranks[module] = adapter.updates[module].rank
        for role, name in get_factor_names(module).items():
            tensors[name] = getattr(adapter.updates[module], role).to(down)
    tensors = {name: tensor.detach().contiguous().clone() for name, tensor in tensors.items()}
    if isinstance(original.source, PickleFile):
        original.source.save_copy(tensors, target)
    else:
        save_file(tensors, target, _update_metadata(original, ranks) or None)
        _refresh_kohya_hashes(target)
    if original.settings:
        _copy_companion_files(original.path.parent, target.parent)
        options = json.loads(original.path.with_name(CONFIG_FILE).read_bytes())
        save_config(make_unit_scale_config(options, ranks, retarget=bool(added)), target.parent)


def _update_metadata(original: AdapterFile, ranks: Mapping[str, int]) -> dict[str, str]:
    metadata = dict(original.source.metadata)
    fields: dict[str, object] = {}
    for prefix, options in parse_header_options(original.source).items():
        names = [name for name in ranks if name.startswith(prefix)]
        subset = {name.removeprefix(prefix): ranks[name] for name in names}
        changed = make_unit_scale_config(options, subset, retarget=False) if subset else options
        fields |= {prefix + field: value for field, value in changed.items()}
    if fields:
        metadata[DIFFUSERS_HEADER_FIELD] = json.dumps(fields, indent=2, sort_keys=True)
    rank = str(max(ranks.values())) if len(set(ranks.values())) == 1 else "Dynamic"
    return metadata | dict.fromkeys(metadata.keys() & {"ss_network_dim", "ss_network_alpha"}, rank)


def _copy_companion_files(source_directory: Path, target_directory: Path) -> None:
    """Copy the config, tokenizer, README and license files, except any that contains a secret.

    The content is checked as well as the name, since a key can have any name or be a link's target.
    """
    for path in source_directory.iterdir():
        if _COMPANION_NAME.fullmatch(path.name) and path.is_file():
            content = path.read_bytes()
            if not any(pattern.search(content) for pattern in _SECRET_PATTERNS):
                (target_directory / path.name).write_bytes(content)


def _refresh_kohya_hashes(path: Path) -> None:
    """Recompute the hashes in the header, since stale ones would reveal the modification."""
    source = SafetensorsFile(ByteSource.from_path(path))
    if source.metadata.keys().isdisjoint(_HASH_FIELDS):
        return
    # kohya's legacy hash assumes a header with only the `ss_` fields, padded to 8 bytes.
    training = {name: value for name, value in source.metadata.items() if name.startswith("ss_")}
    entries = json.loads(source.header) | {"__metadata__": training}
    training_header = json.dumps(entries, separators=(",", ":"), ensure_ascii=False)
    length = len(training_header.encode(errors="surrogatepass"))
    legacy_offset = max(0, _LEGACY_HASH_START - (8 + length + -length % 8))
    with path.open("r+b") as file:
        file.seek(source.data_start)
        data_hash = hashlib.file_digest(file, "sha256").hexdigest()
        file.seek(source.data_start + legacy_offset)
        legacy = hashlib.sha256(file.read(_LEGACY_HASH_LENGTH)).hexdigest()[:8]
        header = source.header
        for field, new in zip(_HASH_FIELDS, (data_hash, legacy, f"0x{data_hash}"), strict=True):
            old = source.metadata.get(field, "")
            if len(old) == len(new):
                header = header.replace(json.dumps(old).encode(), json.dumps(new).encode())
        if len(header) == len(source.header):
            file.seek(8)
            file.write(header)
