"""The similarity of a suspect to an adapter that was published without a mark.

It compares the updates and never the factors: unrelated adapters often have the same initial A.
"""

import base64
import secrets
from collections.abc import Collection, Sequence
from datetime import datetime
from functools import cache, lru_cache
from itertools import compress
from threading import Lock

import numpy as np
import torch
from cachetools import RRCache, cached
from torch import Tensor
from torch.nn import functional

from watermarking.adapters.adapter import LazyAdapter, LowRank
from watermarking.errors import AdapterError
from watermarking.keys.fingerprint import SKETCH_WIDTH, Fingerprint
from watermarking.module_names import ModuleKey, find_shared_modules
from watermarking.progress import report_progress
from watermarking.results.trials import DetectionResult
from watermarking.weights.tag.operands import get_projection_signs

_MAX_CACHE_BYTES = 2**29
_MIN_RESIDUAL_NORM = 0.01
"""A smaller residual outside the parents' span is rounding error."""
_MIN_MODULES = 4
"""A mean over fewer is diluted, since two adapters' single classifier layers can be similar."""


def compute_fingerprint(
    adapter: LazyAdapter,
    parents: Sequence[LazyAdapter],
    *,
    name: str,
    owner: str,
    sha256: str,
    published: datetime,
) -> Fingerprint:
    """Sketch the modules in which `adapter` has an update outside the span of its `parents`."""
    layout = adapter.layout
    sketches = torch.zeros(1 + len(parents), len(layout), SKETCH_WIDTH**2)
    for row, source in zip(sketches, [adapter, *parents], strict=True):
        shared = find_shared_modules(layout, source.layout)
        if not shared:
            raise AdapterError(f"a parent has no module in common with {name}")
        for index, module in enumerate(layout):
            report_progress(f"Sketching module {index + 1} of {len(layout)}", transient=True)
            if module in shared:
                updates = source.select_modules(shared[module]).updates
                row[index] = _compute_sketch(LowRank.sum([*updates.values()]))
    has_residual = _compute_residuals(sketches[0], _compute_spans(sketches[1:])).any(dim=1)
    if not has_residual.any():
        detail = "beyond its parents" if parents else "but zeros"
        raise AdapterError(f"{name} contains nothing {detail}")
    stored_sketches = sketches[:, has_residual].numpy().astype("<f2")
    return Fingerprint(
        name=name,
        owner=owner,
        weights_sha256=sha256,
        created_at=published,
        modules=dict(compress(layout.items(), has_residual.tolist())),
        sketches=tuple(base64.b64encode(row.tobytes()).decode() for row in stored_sketches),
    )


def run_similarity_tests(
    suspect: LazyAdapter, fingerprints: Sequence[Fingerprint], sample: Collection[str] | None = None
) -> list[DetectionResult]:
    """Compute the mean cosine over shared modules, after removing each fingerprint's parents."""
    layout = suspect.layout if sample is None else {name: suspect.layout[name] for name in sample}
    skip_messages = list(suspect.skip_messages)

    @cache
    def sketch_module(name: str) -> Tensor:
        report_progress(f"Sketching {name}", transient=True)
        loaded = suspect.select_modules([name]).to("cpu")
        skip_messages.extend(loaded.skip_messages[-1:])
        return _compute_sketch(loaded.updates[name])

    @lru_cache(maxsize=4)
    def stack_sketches(modules: tuple[ModuleKey, ...]) -> tuple[list[int], Tensor]:
        """Return the indices in `modules` that the suspect has, and its sketches for them."""
        shared = find_shared_modules(dict(modules), layout)
        indices = [index for index, (name, _) in enumerate(modules) for _ in shared.get(name, ())]
        rows = [sketch_module(alias) for names in shared.values() for alias in names]
        return indices, torch.stack(rows) if rows else torch.empty(0)

    results = []
    for fingerprint in fingerprints:
        indices, suspect_sketches = stack_sketches(tuple(fingerprint.modules.items()))
        best_cosines: dict[int, float] = {}
        if indices:
            residuals, spans = (part[indices] for part in _decode_fingerprint(fingerprint))
            cosines = torch.linalg.vecdot(residuals, _compute_residuals(suspect_sketches, spans))
            for index, cosine in zip(indices, cosines.tolist(), strict=True):
                best_cosines[index] = max(best_cosines.get(index, 0.0), cosine, key=abs)
        count = max(len(best_cosines), min(_MIN_MODULES, len(fingerprint.modules)))
        results.append(
            DetectionResult(
                test="similarity",
                similarity=round(min(max(sum(best_cosines.values()) / count, -1.0), 1.0), 3),
                screened_count=None if sample is None else len(best_cosines),
                skip_message=next(iter(skip_messages), None),
            )
        )
    return results


def _compute_sketch(update: LowRank) -> Tensor:
    """Compute L·D·Rᵀ for fixed random signs L and R. It preserves angles and hides the weights."""
    output_width, input_width = update.shape
    left = get_projection_signs("left", SKETCH_WIDTH, output_width) @ update.up
    right = update.down @ get_projection_signs("right", SKETCH_WIDTH, input_width).T
    sketch = (left.double() @ right.double()).flatten().nan_to_num(0.0, 0.0, 0.0)
    return functional.normalize(sketch, dim=0, eps=1e-300).float()


def _count_cache_bytes(parts: tuple[Tensor, Tensor]) -> int:
    """Return twice the size of `parts`, to account for the text of their cache key."""
    return 2 * sum(part.nbytes for part in parts)


@cached(
    RRCache(_MAX_CACHE_BYTES, choice=secrets.choice, getsizeof=_count_cache_bytes),
    key=lambda fingerprint: fingerprint.sketches,
    lock=Lock(),
)
def _decode_fingerprint(fingerprint: Fingerprint) -> tuple[Tensor, Tensor]:
    """Return every module's unit residual, and the span of its parents."""
    stored = torch.from_numpy(fingerprint.decode_sketches().astype(np.float32))
    spans = _compute_spans(stored[1:])
    return _compute_residuals(stored[0], spans), spans


def _compute_spans(parents: Tensor) -> Tensor:
    """Orthonormalize `parents` to [modules, parents, width]. Dependent rows become zero."""
    _, values, rows = torch.linalg.svd(parents.transpose(0, 1), full_matrices=False)
    spans: Tensor = rows * (values > 1e-3 * values[:, :1])[..., None]
    return spans


def _compute_residuals(sketches: Tensor, spans: Tensor) -> Tensor:
    """Normalize the part of `sketches`, [modules, width], outside `spans`, or return zeros."""
    if spans.numel():
        sketches = sketches - (sketches[:, None] @ spans.mT @ spans)[:, 0]
    lengths = sketches.norm(dim=1, keepdim=True)
    return torch.where(lengths > _MIN_RESIDUAL_NORM, sketches / lengths, 0.0)
