"""Adapters in memory, with the paper's algebra: `a + b` is ⊕, `a - b` is ⊖, `a * w` scales."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, Self

import torch
from torch import Tensor

from watermarking.records import Layout


@dataclass(frozen=True, eq=False)
class LowRank:
    """The update `up @ down`. Any scale is already folded into `up`."""

    down: Tensor
    """LoRA's A: [rank, inputs]."""
    up: Tensor
    """LoRA's B: [outputs, rank]."""

    @property
    def rank(self) -> int:
        return self.down.shape[0]

    @property
    def shape(self) -> tuple[int, int]:
        return self.up.shape[0], self.down.shape[1]

    @classmethod
    def from_dense(cls, update: Tensor) -> Self:
        """Factor a dense `update` [outputs, inputs], with the smaller identity as one factor."""
        identity = torch.eye(min(update.shape), dtype=update.dtype, device=update.device)
        return cls(update, identity) if len(update) == len(identity) else cls(identity, update)

    @classmethod
    def create_zero(cls, shape: tuple[int, int], rank: int) -> Self:
        """Create a zero update with PEFT's default initialization."""
        output_width, input_width = shape
        down = torch.empty(rank, input_width).uniform_(-1, 1) / input_width**0.5
        return cls(down, torch.zeros(output_width, rank))

    @classmethod
    def sum(cls, updates: Sequence[Self]) -> Self:
        """Return the exact sum, whose rank is the sum of the ranks."""
        if len(updates) == 1:
            return updates[0]
        down = torch.cat([update.down for update in updates])
        return cls(down, torch.cat([update.up for update in updates], dim=1))

    def compute_svd(self) -> tuple[Tensor, Tensor, Tensor]:
        """Compute the thin U, S and Vᵀ of the update without materializing it."""
        left, left_triangle = torch.linalg.qr(self.up)
        right, right_triangle = torch.linalg.qr(self.down.T)
        u, s, vh = torch.linalg.svd(left_triangle @ right_triangle.T, full_matrices=False)
        return left @ u, s, vh @ right.T

    def refactor_like(self, other: Self) -> Self:
        """Refactor at `other`'s rank, with `down` rotated and scaled to resemble `other.down`."""
        u, s, vh = self.compute_svd()
        left, _, right = torch.linalg.svd(other.down @ vh.T, full_matrices=False)
        rotation = left @ right
        row_norms = other.down.norm(dim=1)
        row_norms = row_norms.where(row_norms > 0, 1.0)
        return type(self)(row_norms[:, None] * rotation @ vh, (u * s) @ rotation.T / row_norms)


@dataclass(frozen=True, eq=False)
class Adapter:
    updates: Mapping[str, LowRank]
    """By the module's path in the base model."""
    ignored: Sequence[str] = ()
    """Tensors of the file that are not part of `updates`."""
    skip_messages: Sequence[str] = ()
    """Reasons why `updates` may not represent the entire file."""
    inactive: frozenset[str] = frozenset()
    """Modules that the file's native loader would skip."""
    interleaved: frozenset[str] = frozenset()
    """Modules whose rows are in llama.cpp's order, which depends on the base's head dimension."""

    @property
    def layout(self) -> Layout:
        return {name: update.shape for name, update in self.updates.items()}

    def select_modules(self, modules: Collection[str]) -> Self:
        updates = {name: self.updates[name] for name in modules if name in self.updates}
        return replace(self, updates=updates)

    def rename_modules(self, names: Mapping[str, str]) -> Self:
        """Return only the modules in `names`, under their new names."""
        updates = {new: self.updates[old] for old, new in names.items()}
        inactive = frozenset(names[name] for name in self.inactive if name in names)
        interleaved = frozenset(names[name] for name in self.interleaved if name in names)
        return replace(self, updates=updates, inactive=inactive, interleaved=interleaved)

    def to(self, device: torch.device | str) -> Self:
        device = torch.device(device)
        if all(update.down.device == device for update in self.updates.values()):
            return self
        return self._map_updates(lambda old: LowRank(old.down.to(device), old.up.to(device)))

    def _map_updates(self, convert: Callable[[LowRank], LowRank]) -> Self:
        return replace(self, updates={name: convert(old) for name, old in self.updates.items()})

    def __mul__(self, weight: float) -> Self:
        return self._map_updates(lambda update: LowRank(update.down, update.up * weight))

    __rmul__ = __mul__

    def __neg__(self) -> Self:
        return self * -1.0

    def __add__(self, other: Self) -> Self:
        updates = dict(self.updates)
        for name, update in other.updates.items():
            updates[name] = LowRank.sum([updates[name], update]) if name in updates else update
        return type(self)(
            updates,
            (*self.ignored, *other.ignored),
            (*self.skip_messages, *other.skip_messages),
            self.inactive | other.inactive,
            self.interleaved | other.interleaved,
        )

    def __sub__(self, other: Self) -> Self:
        return self + -other


class LazyAdapter(Protocol):
    """An adapter, or a file that can load some of its modules without reading the rest."""

    @property
    def layout(self) -> Layout: ...

    @property
    def skip_messages(self) -> Sequence[str]: ...

    def select_modules(self, modules: Collection[str]) -> Adapter: ...


def stack_factors(updates: Sequence[LowRank]) -> tuple[Tensor, Tensor]:
    """Stack `down` as [count, rank, inputs] and `up` as [count, outputs, rank]."""
    if len(updates) == 1:
        return updates[0].down[None], updates[0].up[None]
    down = torch.stack([update.down for update in updates])
    return down, torch.stack([update.up for update in updates])
