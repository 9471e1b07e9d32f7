"""Estimates of the tag's sums for many releases at once, in 8-bit products.

X is never formed: its length and its product with N follow from coordinates in the suspect's span.
An estimate can only clear a suspect. A significant estimate is rescored exactly.
"""

import hashlib
import secrets
from collections.abc import Sequence
from threading import Lock
from typing import NamedTuple

import torch
from cachetools import RRCache, cached
from torch import Tensor

from watermarking.keys import protocol
from watermarking.keys.packets import Packet, find_carrier
from watermarking.module_names import ModuleKey
from watermarking.results.trials import MIN_ENERGY
from watermarking.weights.tag import operands
from watermarking.weights.tag.operands import MIN_PARALLEL_COSINE, UpdateViews

_BATCH_SIZE = 250
_MAX_CACHE_BYTES = 2**31
_HAS_INT8_MATMUL = torch.cpu.get_capabilities().get("avx512_vnni", False)
_MAX_SPAN_FRACTION = 0.95
"""With more of a row than this inside the carrier's span, rounding error would dominate."""
_MIN_RESIDUE_ENERGY = 0.003
"""Rounding error dominates a residue with a smaller squared norm."""
_RESCORE_Z = 5.0
"""An estimate of this z is rescored exactly. A lead requires 6.4."""

_Releases = Sequence[Sequence[Packet]]


class _CarrierStack(NamedTuple):
    """One module's carriers, from each release of a batch that has it: [carriers, rows, width]."""

    right: Tensor
    left: Tensor
    signs: Tensor
    lengths: Tensor
    """The norms of the rows of `right`."""
    overlaps: Tensor
    """The inner products of the rows of `signs` with the unit rows of `right`."""
    indices: Tensor
    """Each carrier's release and packet, as one index."""


class TagEstimator:
    """Accumulates estimates in `sums`, [releases, packets, views, 2], and modules in `counts`."""

    def __init__(self, releases: _Releases, sums: Tensor, counts: Tensor) -> None:
        self._batches = []
        for start in range(0, len(releases), _BATCH_SIZE):
            batch = releases[start : start + _BATCH_SIZE]
            self._batches.append((start, batch, _hash_releases(batch)))
        self._totals = sums
        self._counts = counts
        self.is_used = False

    def add_modules(self, modules: Sequence[ModuleKey], views: UpdateViews) -> bool:
        """Add the estimates for `modules`, or return False if they should be scored exactly."""
        factors = views.rank <= 2 * len(self._totals) and views.orthonormalize_factors()
        if not factors:
            return False
        for module, down, up in zip(modules, *factors, strict=True):
            quantized = _quantize_columns(down.T), _quantize_columns(up)
            for start, batch, digest in self._batches:
                if stack := _stack_carriers(batch, digest, module):
                    sums = self._totals[start:].flatten(0, 1)
                    sums.index_add_(0, stack.indices, _estimate_sums(stack, *quantized).double())
                    self._counts[start + stack.indices // protocol.PACKET_COUNT] += 1
        self.is_used = True
        return True

    def list_significant_releases(self) -> list[int]:
        """Return the indices of the releases that a subset of packets may bring near a lead."""
        dots, energies = self._totals.unbind(dim=-1)
        max_scores = (dots.square() / energies.clamp(min=MIN_ENERGY)).sum(dim=1).amax(dim=1)
        return (~(max_scores < _RESCORE_Z**2)).nonzero()[:, 0].tolist() if self.is_used else []


def _hash_releases(releases: _Releases) -> bytes:
    """Return a digest of the packets, which identifies `releases` in the cache."""
    packets = [packet for release in releases for packet in release]
    parts = (packet.seed + packet.tag.binding.encode() for packet in packets if packet.tag)
    indices = bytes(packet.index for packet in packets) + bytes(map(len, releases))
    return hashlib.sha256(b"".join(parts) + indices).digest()


def _quantize_columns(columns: Tensor) -> tuple[Tensor, Tensor]:
    scales = columns.abs().amax(dim=0).clamp(min=1e-30) / 127
    return (columns / scales).round().to(torch.int8).contiguous(), scales


def _multiply_quantized(rows: Tensor, factor: tuple[Tensor, Tensor]) -> Tensor:
    columns, scales = factor
    flat = rows.flatten(0, 1)
    products = torch._int_mm(flat, columns) if _HAS_INT8_MATMUL else flat.float() @ columns.float()
    return products.view(*rows.shape[:2], -1) * scales


def _estimate_sums(
    stack: _CarrierStack, down: tuple[Tensor, Tensor], up: tuple[Tensor, Tensor]
) -> Tensor:
    """Estimate ΣXN and ΣX², as [carriers, views, 2]. Those of the inverse view stay zero."""
    right = _multiply_quantized(stack.right, down) / stack.lengths
    signs = _multiply_quantized(stack.signs, down)
    projections = torch.stack([right, _multiply_quantized(stack.left, up)], dim=1)
    projections /= projections.norm(dim=-1, keepdim=True).clamp(min=1e-30)
    inside = (projections.flatten(1, 2) @ right.mT).unflatten(1, projections.shape[1:3])
    dots = (projections * signs[:, None]).sum(dim=-1)
    dots -= (inside * stack.overlaps[:, None]).sum(dim=-1)
    fractions = inside.square().sum(dim=-1)
    cosines = inside.diagonal(dim1=2, dim2=3).abs()
    lengths = (1 - fractions).sqrt().where(fractions < _MAX_SPAN_FRACTION, torch.nan)
    sums = torch.stack([cosines * dots / lengths, cosines.square()], dim=-1).sum(dim=2)
    residue = _estimate_residue(projections, signs)[:, None]
    return torch.cat([sums, torch.zeros_like(residue), residue], dim=1)


def _estimate_residue(projections: Tensor, signs: Tensor) -> Tensor:
    """Estimate the residue's sums. A row that rounding error dominates counts at its maximum."""
    span, product = projections.unbind(dim=1)
    cosines = (span * product).sum(dim=-1)
    is_parallel = cosines.abs() >= MIN_PARALLEL_COSINE
    if not is_parallel.any():
        return signs.new_zeros(len(signs), 2)
    squares = 1 - cosines.square()
    dots = ((product - cosines[..., None] * span) * signs).sum(dim=-1) / squares.sqrt()
    dots = dots.where(squares > _MIN_RESIDUE_ENERGY, signs.norm(dim=-1) * cosines.sign())
    return torch.stack([dots.where(is_parallel, 0.0), is_parallel.float()], dim=-1).sum(dim=1)


@cached(
    # Once it is full, evicting the oldest would lose every entry just before its next use.
    RRCache(_MAX_CACHE_BYTES, choice=secrets.choice, getsizeof=operands.count_cache_bytes),
    key=lambda _, digest, module: (digest, module),
    lock=Lock(),
)
def _stack_carriers(batch: _Releases, digest: bytes, module: ModuleKey) -> _CarrierStack | None:
    matches = (find_carrier(packets, module) for packets in batch)
    entries = {index: entry for index, entry in enumerate(matches) if entry}
    if not entries:
        return None
    right, left, signs = operands.stack_carrier_rows([*entries.values()])
    lengths = right.float().norm(dim=-1, keepdim=True).clamp(min=1)
    overlaps = signs.float() @ (right / lengths).mT
    indices = [
        index * protocol.PACKET_COUNT + packet.index for index, (packet, _) in entries.items()
    ]
    return _CarrierStack(right, left, signs, lengths, overlaps, torch.tensor(indices))
