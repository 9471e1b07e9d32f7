"""Adapter files, whose LoRA, AdaLoRA, LoHa and LoKr modules are loaded on demand."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from watermarking.adapters.adapter import Adapter, LowRank
from watermarking.adapters.coverage import get_matrix_shape
from watermarking.containers import limits
from watermarking.containers.limits import MAX_LOADED_BYTES, SizeLimitError
from watermarking.containers.source import TensorSource
from watermarking.dialects.peft.config import PeftSettings
from watermarking.dialects.peft.names import is_standard_name
from watermarking.dialects.roles import parse_tensor_name
from watermarking.records import Layout

Method = Literal["LoRA", "Tucker LoRA", "AdaLoRA", "LoHa", "LoKr"]
Shapes = Mapping[str, tuple[int, ...]]
Tensors = Mapping[str, Tensor]
RowRanges = tuple[range, ...]
ModuleParts = dict[str, RowRanges | None]
"""The modules that one stored module contains, with their rows. None means all rows."""
_MAX_SCALE = 1e8


@dataclass(frozen=True)
class Decomposition:
    method: Method
    roles: tuple[str, ...]
    shape: tuple[int, int]
    rank: int | None
    """The divisor of alpha. None for a LoKr whose two factors are not decomposed."""
    build: Callable[[Tensors], LowRank]

    @property
    def loaded_bytes(self) -> int:
        is_dense = self.method in ("LoHa", "LoKr")
        return 4 * sum(self.shape) * (min(self.shape) if is_dense else self.rank or 0)


def infer_decomposition(shapes: Shapes) -> Decomposition | None:
    """Infer the decomposition from `shapes`, by role, or None. Convolutions are flattened."""
    if "down" in shapes:
        result = _infer_low_rank(shapes)
    elif "a" in shapes:
        result = _infer_transposable(shapes["a"], shapes.get("b", ()))
    elif "hada_w1_a" in shapes:
        result = _infer_dense("LoHa", shapes, _compute_loha, "hada_w1_b")
    else:
        result = _infer_dense("LoKr", shapes, _compute_lokr, "lokr_w1_b", "lokr_w2_b")
    if result and (result.rank or 0) > limits.MAX_RANK:
        raise SizeLimitError(f"a rank of {result.rank:,} is over the limit of {limits.MAX_RANK:,}")
    return result


def _infer_low_rank(shapes: Shapes) -> Decomposition | None:
    down, up, mid = shapes["down"], shapes.get("up", ()), shapes.get("mid")
    if min(len(down), len(up)) < 2 or up[1] != down[0] or math.prod(up[2:]) != 1:
        return None
    rank = down[0]
    input_width = math.prod(down[1:])
    if mid and len(down) > 2 and mid[:2] == (rank, rank) and input_width == down[1]:
        shape = (up[0], input_width * math.prod(mid[2:]))
        return Decomposition("Tucker LoRA", ("down", "mid", "up"), shape, rank, _build_lora)
    if shapes.get("diagonal") == (rank, 1):
        roles = ("down", "diagonal", "up")
        return Decomposition("AdaLoRA", roles, (up[0], input_width), rank, _build_lora)
    return Decomposition("LoRA", ("down", "up"), (up[0], input_width), rank, _build_lora)


def _infer_transposable(a: tuple[int, ...], b: tuple[int, ...]) -> Decomposition | None:
    """Orient the factors by their smallest shared dimension, which is the rank.

    MLX transposes both factors, and GGUF only the A of an embedding.
    """
    if len(a) != 2 or len(b) != 2:
        return None
    candidates = [(a[i], i, j) for i, j in ((0, 1), (1, 0), (1, 1)) if a[i] == b[j]]
    if not candidates:
        return None
    rank, i, j = min(candidates)

    def build(tensors: Tensors) -> LowRank:
        return LowRank(tensors["a"].movedim(i, 0), tensors["b"].movedim(j, 1))

    return Decomposition("LoRA", ("a", "b"), (b[1 - j], a[1 - i]), rank, build)


def _build_lora(tensors: Tensors) -> LowRank:
    """Flatten the factors, and fold in a Tucker core or AdaLoRA's singular values."""
    down, up = tensors["down"].flatten(1), tensors["up"].flatten(1)
    if "mid" in tensors:
        down = torch.einsum("ij...,jk->ik...", tensors["mid"], down).flatten(1)
    return LowRank(down, up * tensors["diagonal"].T if "diagonal" in tensors else up)


def _infer_dense(
    method: Method, shapes: Shapes, compute: Callable[[Tensors], Tensor], *rank_roles: str
) -> Decomposition | None:
    roles = tuple(role for role in shapes if role.startswith(rank_roles[0][:4]))
    try:
        meta_tensors = {role: torch.empty(shapes[role], device="meta") for role in roles}
        output_width, input_width = compute(meta_tensors).shape
    except (KeyError, RuntimeError, IndexError, ValueError):
        return None
    if output_width * input_width > limits.MAX_DENSE_ENTRIES:
        limit = f"the limit of {limits.MAX_DENSE_ENTRIES:,} entries"
        raise SizeLimitError(
            f"a {method} module of {output_width:,} by {input_width:,} is over {limit}"
        )
    rank = next((shapes[role][0] for role in rank_roles if role in shapes), None)
    return Decomposition(
        method,
        roles,
        (output_width, input_width),
        rank,
        lambda tensors: LowRank.from_dense(compute(tensors)),
    )


def _compose_factor(tensors: Tensors, factor: str, core: str) -> Tensor:
    """Return `factor` as stored, or the product of its `_a`, `_b` and any Tucker `core`."""
    if factor in tensors:
        return tensors[factor]
    a, b = tensors[f"{factor}_a"], tensors[f"{factor}_b"]
    if core in tensors:
        return torch.einsum("ij...,ip,jr->pr...", tensors[core], a, b).flatten(1)
    return a @ b.flatten(1)


def _compute_loha(tensors: Tensors) -> Tensor:
    first = _compose_factor(tensors, "hada_w1", "hada_t1")
    second = _compose_factor(tensors, "hada_w2", "hada_t2")
    if first.shape != second.shape:
        raise ValueError("the halves differ in shape")
    return first * second


def _compute_lokr(tensors: Tensors) -> Tensor:
    first = _compose_factor(tensors, "lokr_w1", "")
    second = _compose_factor(tensors, "lokr_w2", "lokr_t2")
    blocks = torch.einsum("ij,kl->ikjl", first, second.flatten(1))
    return blocks.flatten(0, 1).flatten(1)


@dataclass(frozen=True)
class StoredUpdate:
    module_prefix: str
    """Shared by the parts of a fused projection."""
    decomposition: Decomposition
    tensor_names: Mapping[str, str]
    """By role."""
    rows: RowRanges | None = None
    """This module's rows of the stored update, where it is a part of it or is reordered."""
    configured_scale: float = 1.0
    is_interleaved: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        output_width, input_width = self.decomposition.shape
        return sum(map(len, self.rows)) if self.rows else output_width, input_width

    @property
    def is_standard(self) -> bool:
        return is_standard_name(self.tensor_names[self.decomposition.roles[0]])

    @property
    def row_indices(self) -> list[int] | slice:
        if self.rows and len(self.rows) > 1:
            return [row for row_range in self.rows for row in row_range]
        return slice(self.rows[0].start, self.rows[0].stop) if self.rows else slice(None)

    def compute_scale(self, tensors: Mapping[str, Tensor]) -> float:
        """Return a nonzero scale, so alpha cannot erase the factors. 0 gives 1, as in kohya."""
        scale = self.configured_scale
        if "alpha" in self.tensor_names:
            alpha = float(tensors[self.tensor_names["alpha"]])
            scale = alpha / self.decomposition.rank if self.decomposition.rank else 1.0
        if scale == 0 or not math.isfinite(scale):
            return 1.0
        return math.copysign(min(max(abs(scale), 1 / _MAX_SCALE), _MAX_SCALE), scale)

    def load(self, tensors: Mapping[str, Tensor]) -> LowRank:
        names = self.tensor_names
        factors = {role: tensors[names[role]].float() for role in self.decomposition.roles}
        update = self.decomposition.build(factors)
        up = update.up[self.row_indices] if self.rows else update.up
        scale = self.compute_scale(tensors)
        return LowRank(update.down, up if scale == 1 else up * scale)


@dataclass(frozen=True, eq=False)
class AdapterFile:
    path: Path
    """Only a name, if the file is read over HTTP."""
    source: TensorSource
    dialect: str
    settings: PeftSettings | None
    """From the `adapter_config.json` in its directory, if the dialect uses one."""
    modules: dict[str, StoredUpdate]
    ignored: list[str]
    skip_messages: list[str]
    inactive: frozenset[str]

    @cached_property
    def layout(self) -> Layout:
        return {name: stored.shape for name, stored in self.modules.items()}

    @cached_property
    def dense_matrices(self) -> Layout:
        """Unapplied dense matrices, by tensor name. They affect only keys that they cover."""
        return {
            name: shape
            for name in self.ignored
            if (shape := get_matrix_shape(self.source.infos[name].shape))
            and not parse_tensor_name(name)
        }

    @cached_property
    def adapter(self) -> Adapter:
        return self.select_modules(self.modules)

    def load(self) -> Adapter:
        """Load every module once, for all later calls."""
        return self.adapter

    def select_modules(self, modules: Collection[str]) -> Adapter:
        """Load `modules`, or select them if the entire adapter is already loaded."""
        if "adapter" in vars(self):
            return self.adapter.select_modules(modules)
        selected = {name: self.modules[name] for name in modules if name in self.modules}
        if self.count_loaded_bytes(selected) > MAX_LOADED_BYTES:
            limit = f"{MAX_LOADED_BYTES >> 30} GiB"
            raise SizeLimitError(f"{self.source.name} is over the limit of {limit} when unpacked")
        tensors = self.source.read_tensors(self._get_tensor_names(selected))
        updates = {name: stored.load(tensors) for name, stored in selected.items()}
        warnings = []
        for name, update in updates.items():
            factors = update.down, update.up
            if not math.isfinite(sum(factor.sum().item() for factor in factors)):
                # Finite values are preserved, so that a NaN cannot hide the rest of its module.
                updates[name] = LowRank(*(factor.nan_to_num(0.0, 0.0, 0.0) for factor in factors))
                warnings.append(f"NaN or infinite values were left out, such as in {name[:200]}")
        messages = self.skip_messages + warnings[:1]
        interleaved = frozenset(name for name in selected if selected[name].is_interleaved)
        return Adapter(updates, self.ignored, messages, self.inactive, interleaved)

    def count_loaded_bytes(self, modules: Iterable[str]) -> int:
        by_prefix = {self.modules[name].module_prefix: self.modules[name] for name in modules}
        return sum(stored.decomposition.loaded_bytes for stored in by_prefix.values())

    def count_stored_bytes(self, modules: Iterable[str]) -> int:
        return sum(self.source.infos[name].byte_count for name in self._get_tensor_names(modules))

    def _get_tensor_names(self, modules: Iterable[str]) -> set[str]:
        return {name for module in modules for name in self.modules[module].tensor_names.values()}
