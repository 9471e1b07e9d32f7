"""The interface of a base model, and matching an adapter's modules to it."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Protocol

import torch
from torch import nn

from watermarking.adapters.adapter import Adapter, LazyAdapter, LowRank
from watermarking.dialects.name_tables import deinterleave_rows
from watermarking.keys.parts import BaseIdentity, TriggerPart
from watermarking.module_names import normalize_module_name
from watermarking.records import Layout


class AdaptableModel(Protocol):
    identity: BaseIdentity
    device: torch.device
    modules: Mapping[str, nn.Module]
    """The modules that an adapter may update."""
    layout: Layout

    def get_head_dim(self, module: str) -> int | None:
        """Return the head dimension of the attention layer that contains `module`."""

    def create_trigger_part(self, modules: Layout) -> TriggerPart: ...


def find_base_mismatch(model: AdaptableModel, part: TriggerPart) -> str | None:
    """Return why the triggers of `part` cannot be run on `model`, or None."""
    actual = model.create_trigger_part({})
    if (actual.base.files, actual.pool) == (part.base.files, part.pool):
        return None
    return f"{model.identity.name}, or its word pool, is not the key's"


def map_module_names(model: AdaptableModel, layout: Layout) -> dict[str, str]:
    """Map every compatible module of `layout` to its name in `model`."""
    index = {normalize_module_name(name): name for name in model.layout}
    names = {}
    for name, shape in layout.items():
        target = name if name in model.layout else index.get(normalize_module_name(name), name)
        if model.layout.get(target) == shape and (target == name or target not in layout):
            names[name] = target
    return names


def select_compatible_modules(
    adapter: LazyAdapter, model: AdaptableModel, subset: Collection[str] | None = None
) -> tuple[Adapter, str | None]:
    """Return the compatible updates, renamed for `model` and on its device, and any mismatch."""
    layout = adapter.layout
    names = map_module_names(model, layout)
    selected = {name: names[name] for name in names if subset is None or names[name] in subset}
    renamed = adapter.select_modules(selected).rename_modules(selected)
    updates = dict(renamed.updates)
    for name in renamed.interleaved:
        if size := model.get_head_dim(name):
            updates[name] = LowRank(updates[name].down, deinterleave_rows(updates[name].up, size))
    compatible = replace(renamed, updates=updates, interleaved=frozenset()).to(model.device)
    if len(set(names.values())) < len(names):
        return compatible, "it updates one module under two names"
    incompatible = [name for name in layout if name not in names]
    if not incompatible:
        return compatible, None
    name = incompatible[0]
    shapes = {normalize_module_name(module): shape for module, shape in model.layout.items()}
    expected = shapes.get(normalize_module_name(name))
    cause = f"has shape {list(layout[name])}, not {list(expected)}" if expected else "is not in it"
    count = f"{len(incompatible)} of its {len(layout)} modules"
    subject = f"{count} do" if names else "the adapter does"
    return compatible, f"{subject} not fit the base model: {name[:200]} {cause}"
