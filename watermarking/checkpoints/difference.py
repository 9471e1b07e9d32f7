"""One module of a full model as a low-rank update, with or without its base subtracted."""

import json
import math
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from watermarking.adapters.adapter import LowRank
from watermarking.checkpoints.matrices import index_matrices
from watermarking.containers.sniffing import open_container
from watermarking.dialects.filenames import WEIGHT_SUFFIXES
from watermarking.errors import AdapterError, BaseModelError
from watermarking.keys.carriers import Carrier
from watermarking.module_names import normalize_module_name

_MAX_DIFFERENCE_RANK = 256
"""The remaining singular values of a difference are mostly rounding noise."""
_MIN_SIMILARITY = 0.2
"""Bounds the cosine of related matrices, which is near 0 for unrelated ones, and the norm ratio."""
_MAX_FUSED_SIZE_RATIO = 8
"""Flux stores a module in a matrix of seven times its size."""
_TRANSPOSED_MODEL_TYPES = ("gpt2", "openai-gpt")
"""These store a layer as [inputs, outputs], which the shape of a square layer does not show."""

Shape = tuple[int, int]


class BaseWeights:
    def __init__(self, name: str, paths: Mapping[str, Path]) -> None:
        """Open the base `name`. `paths` has its local files, by path inside the model."""
        config = paths.get("config.json")
        model_type = config and json.loads(config.read_bytes()).get("model_type")
        self._is_transposed = model_type in _TRANSPOSED_MODEL_TYPES
        self._name = name
        files = [file for file in paths if file.endswith(WEIGHT_SUFFIXES)]
        sources = {file: open_container(paths[file], allow_model=True) for file in files}
        self._matrices = index_matrices(sources)

    def read_matrix(self, module: str, shape: Shape) -> Tensor:
        """Return `module` as [outputs, inputs]. Raises BaseModelError if it has none of `shape`."""
        load = self._matrices.get(normalize_module_name(module))
        try:
            matrix = load(get_entry_limit(shape)) if load else None
        except AdapterError as error:
            raise BaseModelError(f"cannot read the base model {self._name}: {error}") from error
        orientations = [] if matrix is None else list_orientations(matrix, shape)
        if not orientations:
            raise BaseModelError(f"the base {self._name} has no {module} of shape {list(shape)}")
        return orientations[-1] if self._is_transposed else orientations[0]


def get_entry_limit(shape: Shape) -> int:
    """Return the maximum entry count of a stored matrix that contains a module of `shape`."""
    return _MAX_FUSED_SIZE_RATIO * max(math.prod(shape), 2**10)


def list_orientations(matrix: Tensor, shape: Shape) -> list[Tensor]:
    """Return those of `matrix` and its transpose that have `shape`. Converters transpose layers."""
    return [oriented for oriented in (matrix, matrix.T) if oriented.shape == shape]


def subtract_base(stored: Tensor, base: Tensor) -> LowRank | None:
    """Return `stored - base`, zero where `stored` is not finite, or None if they are unrelated."""
    for oriented in list_orientations(stored, (base.shape[0], base.shape[1])):
        matrix = oriented.where(oriented.isfinite(), base)
        cosine = functional.cosine_similarity(matrix.flatten(), base.flatten(), dim=0)
        smaller, larger = sorted((matrix.norm(), base.norm()))
        if cosine > _MIN_SIMILARITY and smaller > _MIN_SIMILARITY * larger:
            return _factorize_difference(matrix - base)
    return None


def project_on_carrier(stored: Tensor, carrier: Carrier) -> LowRank:
    """Return the part of `stored` in the span of the carrier's left rows.

    It depends on no sign and on no base, so the tag test on it is valid under any key.
    """
    orientations = list_orientations(stored.nan_to_num(0.0, 0.0, 0.0), carrier.shape)
    matrix = max(orientations, key=lambda view: abs(correlate_with_carrier(view, carrier).sum()))
    basis = torch.linalg.qr(torch.tensor(carrier.decode_left_rows()).float().T).Q
    return LowRank(basis.T @ matrix, basis)


def correlate_with_carrier(matrix: Tensor, carrier: Carrier) -> Tensor:
    """Return a z-score for each carrier row: about standard normal if `matrix` is unrelated."""
    left = torch.tensor(carrier.decode_left_rows()).float()
    right = torch.tensor(carrier.decode_right_rows()).float()
    cosines = functional.cosine_similarity(left @ matrix, right, dim=1)
    return cosines * math.sqrt(carrier.shape[1])


def _factorize_difference(difference: Tensor) -> LowRank:
    if min(difference.shape) <= _MAX_DIFFERENCE_RANK:
        return LowRank.from_dense(difference)
    with torch.random.fork_rng(devices=()):
        torch.manual_seed(0)  # Makes the verdict reproducible.
        u, s, v = torch.svd_lowrank(difference, q=_MAX_DIFFERENCE_RANK, niter=1)
    return LowRank(v.T.contiguous(), u * s)
