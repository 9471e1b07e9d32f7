"""The operands of the tag test: four views of a suspect's updates, and stacks of carriers.

A carrier's signs may appear in any view. No view depends on the suspect's scale or on the signs.
"""

from collections.abc import Sequence
from functools import cached_property, lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from watermarking.adapters.adapter import LowRank, stack_factors
from watermarking.keys.carriers import Carrier
from watermarking.keys.derivation import draw_signs
from watermarking.keys.packets import Packet

VIEWS = ("span", "product", "inverse", "residue")
MIN_PARALLEL_COSINE = 0.95
"""The residue applies to a row only if its span and its product have this cosine."""
ROUNDING_TOLERANCE = 1e-4
_RIDGE = 1e-10
_GRAM_BLOCK_SIZE = 64
_FULL_RANK_FRACTION = 0.75
"""A rank of this fraction of the inputs may be padding, whose span contains every carrier."""
_SKETCH_ROWS = 192
_MIN_SPAN_FRACTION = 0.8
"""The inverse applies to a carrier row only if this fraction of it lies in the suspect's span."""


class _RowSpace:
    """Least squares on rows, [modules, rank, width]. The ridge is relative to each row's norm."""

    def __init__(self, rows: Tensor) -> None:
        self.rows = rows
        gram = _compute_lower_gram(rows.double())
        squares = gram.diagonal(dim1=1, dim2=2)
        self.lengths = squares.sqrt()[:, None]
        squares.mul_(1 + _RIDGE).add_(1e-100)
        self.root = torch.linalg.cholesky_ex(gram).L

    def solve_coefficients(self, products: Tensor) -> Tensor:
        """Return the coefficients of the vectors whose inner products with the rows are given."""
        return torch.cholesky_solve(products.double().mT, self.root).mT

    def normalize_coefficients(self, coefficients: Tensor) -> tuple[Tensor, Tensor]:
        """Scale `coefficients` to unit vectors. Also return their orthonormal coordinates."""
        coordinates = coefficients @ self.root
        lengths = coordinates.norm(dim=-1, keepdim=True)
        return coefficients / lengths, coordinates / lengths

    def combine_rows(self, coefficients: Tensor) -> Tensor:
        """Return the linear combinations of the rows, at about unit length."""
        sizes: Tensor = (coefficients * self.lengths).norm(dim=-1, keepdim=True)
        return (coefficients / sizes).float().nan_to_num(0.0, 0.0, 0.0) @ self.rows


class UpdateViews:
    """The views of a batch of modules that have one shape and one rank."""

    def __init__(self, updates: Sequence[LowRank]) -> None:
        down, up = stack_factors(updates)
        self._is_full_rank = down.shape[1] >= _FULL_RANK_FRACTION * down.shape[2]
        self._down, self._up = down, up
        self.rank = down.shape[1]
        if self._is_full_rank:
            # Fixed random combinations of D's rows span it without its low-magnitude padding.
            row_count = min(_SKETCH_ROWS, down.shape[2] // 2)
            sketch = _normalize_rows(get_projection_signs("left", row_count, up.shape[1]) @ up)
            down = _normalize_rows(sketch @ down)
        self._span = _RowSpace(down)

    def project_carriers(self, right: Tensor, left: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return [modules, views, rows, inputs], for carrier rows v and u, and each update D.

        span: v projected on D's row space. It finds one adapter among many, but has no sign.
        product: uᵀD, which survives padding and factor-wise merges.
        inverse: D⁺u, which gives the sign of an adapter that is a small part of a sum. It is left
        out if it would be all zeros. The residue is returned separately.
        """
        right_products, left_products = right @ self._span.rows.mT, left @ self._up
        span = self._span.solve_coefficients(right_products)
        if self._is_full_rank:
            product = _normalize_rows(_normalize_rows(left_products) @ self._down)
            return torch.stack([self._span.combine_rows(span), product], dim=1), None
        coefficients = [span, left_products.double()]
        is_in_span = (span * right_products).sum(dim=-1, keepdim=True) >= _MIN_SPAN_FRACTION
        if is_in_span.any():
            inverse = self._span.solve_coefficients(
                self._column_space.solve_coefficients(left_products)
            )
            coefficients.append(inverse * is_in_span)
        rows = self._span.combine_rows(torch.cat(coefficients, dim=1))
        return rows.view(len(right), -1, *right.shape[1:]), self._compute_residue(*coefficients[:2])

    def _compute_residue(self, span: Tensor, product: Tensor) -> Tensor | None:
        """Return the product's unit part orthogonal to the span, as [modules, rows, inputs].

        If a thief keeps only some input directions, both views lose the same part of v, and what
        remains between them is only the signs. Return None if no row has a residue.
        """
        span, span_coordinates = self._span.normalize_coefficients(span)
        product, product_coordinates = self._span.normalize_coefficients(product)
        cosines = (span_coordinates * product_coordinates).sum(dim=-1, keepdim=True)
        mask = (cosines.abs() >= MIN_PARALLEL_COSINE) & (1 - cosines**2 > ROUNDING_TOLERANCE**2)
        if not mask.any():
            return None
        return _normalize_rows(self._span.combine_rows(product - cosines * span)).where(mask, 0.0)

    def orthonormalize_factors(self) -> tuple[Tensor, Tensor] | None:
        """Return factors of the updates, up to scale, in which `down` has orthonormal or zero rows.

        Return None if the rank may be padding, or if its rows are too nearly parallel to give them.
        """
        if self._is_full_rank:
            return None
        root = self._span.root
        down = torch.linalg.solve_triangular(root, self._down.double(), upper=False)
        if not ((down.norm(dim=-1) > 0.99) | (self._span.lengths[:, 0] == 0)).all():
            return None
        up = _normalize_rows((self._up.double() @ root).flatten(1))
        return down.float(), up.view_as(self._up)

    @cached_property
    def _column_space(self) -> _RowSpace:
        return _RowSpace(self._up.mT)


@lru_cache(maxsize=32)
def get_projection_signs(label: str, row_count: int, width: int) -> Tensor:
    """Return the public [row_count, width] matrix of ±1 for `label`, equal on every machine."""
    signs = draw_signs(f"loraguard/1/sketch/{label}".encode(), (row_count, width))
    return torch.from_numpy(signs).float()


def _compute_lower_gram(rows: Tensor) -> Tensor:
    """Compute the Gram matrix without the blocks above the diagonal, which Cholesky ignores."""
    if rows.shape[1] <= _GRAM_BLOCK_SIZE:
        return rows @ rows.mT
    gram = rows.new_zeros(*rows.shape[:2], rows.shape[1])
    for start in range(0, rows.shape[1], _GRAM_BLOCK_SIZE):
        stop = start + _GRAM_BLOCK_SIZE
        gram[:, start:stop, :stop] = rows[:, start:stop] @ rows[:, :stop].mT
    return gram


def _normalize_rows(rows: Tensor) -> Tensor:
    return functional.normalize(rows.double(), dim=-1, eps=1e-300).float().nan_to_num(0.0)


def count_cache_bytes(stack: Sequence[Tensor] | None) -> int:
    """Return the size of a cache entry, including the overhead of its key."""
    return 4096 + sum(tensor.nbytes for tensor in stack or ())


def stack_carrier_rows(entries: Sequence[tuple[Packet, Carrier]]) -> tuple[Tensor, ...]:
    """Stack right rows, left rows and signs as int8 [carriers, rows, width], padded with zeros."""
    size = (len(entries), max(carrier.row_count for _, carrier in entries))
    output_width, input_width = entries[0][1].shape
    right, left, signs = (
        np.zeros((*size, width), np.int8) for width in (input_width, output_width, input_width)
    )
    for index, (packet, carrier) in enumerate(entries):
        rows = np.s_[index, : carrier.row_count]
        right[rows], left[rows] = carrier.decode_right_rows(), carrier.decode_left_rows()
        signs[rows] = packet.draw_tag_signs(carrier)
    return tuple(map(torch.from_numpy, (right, left, signs)))
