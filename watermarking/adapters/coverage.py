"""Detecting marked modules that a suspect stores where no test pairs them. Imports no torch."""

import math
import re
from collections import Counter
from collections.abc import Collection

from watermarking.adapters.wrappers import strip_wrappers
from watermarking.module_names import MAX_PREFIX_PARTS, ModuleKey, normalize_module_name
from watermarking.records import Layout

_MAX_HEAD_MATRICES = 3
"""Limit per shape. A head's dense layer is often square, and PEFT may save two copies of it."""

_MIN_FLATTENED_ENTRIES = 2**14
"""A shorter vector is a bias or a norm's weight."""
_TENSOR_SUFFIX = re.compile(
    r"(?:\.(?:base_layer|original_module|modules_to_save(?:\.(?!weight$)[^.]+)?)(?=\.|$))"
    r"|\.weight$"
)
_HEAD_OR_EMBEDDING = re.compile(
    r"(?:^|[._])(?:classifier|classification|score|head|pooler|cls|qa_outputs|logits"
    r"|emb|embed|embeddings?|wte|wpe|shared(?!_))(?:[._]|$)"
)


def describe_renamed_modules(
    expected: Layout, layout: Layout, explained: Layout | None = None
) -> str | None:
    """Return why `layout` cannot be cleared of a mark in the `expected` modules, or None.

    Tests pair modules by normalized name and shape, so a copy with renamed modules would be cleared
    on the few that are not renamed. A reason is returned if an unpaired module of `layout` is an
    expected one under an unknown prefix, or if more expected modules are absent with an unpaired
    module of the same shape than are present. Modules in `explained`, such as those of the key's
    other releases, do not count as unpaired.
    """
    if reason := describe_prefixed_modules(expected, layout, explained):
        return reason
    expected_modules = _index_by_module_key(expected)
    unpaired = _select_unpaired(expected_modules, layout, explained)
    absent = expected_modules.keys() - _index_by_module_key(layout).keys()
    common_shapes = Counter(shape for _, shape in absent) & Counter(shape for _, shape in unpaired)
    if common_shapes.total() <= len(expected_modules) - len(absent):
        return None
    example = next(name for (_, shape), name in unpaired.items() if shape in common_shapes)
    return (
        f"{len(absent)} of the key's {len(expected_modules)} modules are absent, and it has "
        f"modules of the same shapes under other names, such as {example[:200]}"
    )


def describe_prefixed_modules(
    expected: Layout, layout: Layout, explained: Layout | None = None
) -> str | None:
    """Return a reason if `layout` has an `expected` module under an unknown prefix."""
    expected_modules = _index_by_module_key(expected)
    for (_, shape), name in _select_unpaired(expected_modules, layout, explained).items():
        # A prefix ends at a dot: Flux's `single_transformer_blocks` are not `transformer_blocks`.
        parts = name.split(".", MAX_PREFIX_PARTS)
        suffixes = (".".join(parts[start:]) for start in range(1, len(parts)))
        if any((normalize_module_name(suffix), shape) in expected_modules for suffix in suffixes):
            return f"it has the key's modules under an unknown prefix, such as {name[:200]}"
    return None


def _index_by_module_key(layout: Layout) -> dict[ModuleKey, str]:
    return {(normalize_module_name(name), shape): name for name, shape in layout.items()}


def _select_unpaired(
    expected: Collection[ModuleKey], layout: Layout, explained: Layout | None
) -> dict[ModuleKey, str]:
    known_modules = {*expected, *_index_by_module_key(explained or {})}
    return {
        key: name for key, name in _index_by_module_key(layout).items() if key not in known_modules
    }


def get_matrix_shape(shape: tuple[int, ...]) -> tuple[int, int] | None:
    """Return `shape` flattened to two dimensions, or None for a scalar or a short vector."""
    entry_count = math.prod(shape)
    is_matrix = sum(size > 1 for size in shape) > 1
    if entry_count and (is_matrix or entry_count >= _MIN_FLATTENED_ENTRIES):
        return shape[0], entry_count // shape[0]
    return None


def get_module_name(tensor_name: str) -> str:
    """Return the module whose weight is `tensor_name`, without the wrappers that PEFT adds."""
    return _TENSOR_SUFFIX.sub("", strip_wrappers(tensor_name))


def describe_dense_matrices(expected: Layout, dense_matrices: Layout) -> str | None:
    """Return why a file with `whole_matrices` cannot be cleared of a mark in `expected`, or None.

    `whole_matrices` maps tensor names to shapes. A matrix covers an expected module if it has
    that module's name, or under another name if it has a multiple of the module's entries, as a
    transposed, fused or stacked copy does. A few matrices that are named as heads or embeddings
    count only by name, so that an unmarked classifier can be cleared.
    """
    expected_names = set(map(normalize_module_name, expected))
    entry_counts = {math.prod(shape) for shape in expected.values()}
    shape_counts = Counter(dense_matrices.values())

    def covers_module(tensor_name: str, shape: tuple[int, int]) -> bool:
        module = get_module_name(tensor_name)
        if normalize_module_name(module) in expected_names:
            return True
        if _HEAD_OR_EMBEDDING.search(module):
            return math.prod(shape) in entry_counts and shape_counts[shape] > _MAX_HEAD_MATRICES
        return any(math.prod(shape) % entry_count == 0 for entry_count in entry_counts)

    covering = [name for name, shape in dense_matrices.items() if covers_module(name, shape)]
    if not covering:
        return None
    return (
        f"{len(covering)} matrices that may be the key's modules are saved whole, "
        f"such as {covering[0][:200]}"
    )
