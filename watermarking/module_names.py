"""Module names that are independent of model wrappers and of the dialect. No torch."""

import re
from collections import defaultdict
from collections.abc import Container
from functools import lru_cache

from watermarking.records import Layout

ModuleKey = tuple[str, tuple[int, int]]
"""A normalized name with a shape, which together identify a module."""

MAX_ALIASES = 8
"""The maximum number of names under which a file may store one module."""
MAX_PREFIX_PARTS = 8
"""The maximum number of dot-separated components in an unknown prefix."""

_WRAPPERS = re.compile(
    r"^(?:(?:base_model|bert|diffusion_model|distilbert|gpt_neox|language_model|model|roberta"
    r"|transformer|unet)_)+|(?:text|vision)_model_"
)
# Tools number a pipeline's T5 encoder differently, and it is the only one with such blocks.
_T5_ENCODER = re.compile(r"^text_encoder(?:_\d)?_(?=encoder_block_)")


@lru_cache(maxsize=2**14)
def normalize_module_name(module: str) -> str:
    """Strip wrapper prefixes: both `transformer.h.0.attn` and `h.0.attn` become `h_0_attn`.

    Dots become underscores, because kohya's names cannot be converted back without the base.
    """
    return _T5_ENCODER.sub("t5_", _WRAPPERS.sub("", module.replace(".", "_")))


def pair_modules(expected: Container[ModuleKey], layout: Layout) -> dict[ModuleKey, list[str]]:
    """Return each `expected` module's names in `layout`, with those under an unknown prefix.

    A module's names follow from `layout` and that module alone. So a claimant cannot change how a
    packet is paired by choosing the other packets later.
    """
    aliases: dict[ModuleKey, list[str]] = defaultdict(list)
    for name, shape in layout.items():
        if (module := (normalize_module_name(name), shape)) in expected:
            aliases[module].append(name)
    for name, shape in layout.items():
        for suffix in _list_unprefixed_names(name):
            if (suffix, shape) in expected and len(aliases[suffix, shape]) < MAX_ALIASES:
                aliases[suffix, shape].append(name)
    return dict(aliases)


@lru_cache(maxsize=2**14)
def _list_unprefixed_names(module: str) -> frozenset[str]:
    """Return the other normalized names that `module` has without a prefix that ends at a dot.

    A prefix ends before the name of the list of layers: `q_proj` alone identifies no module.
    """
    parts = module.split(".")
    last_index = max((index for index, part in enumerate(parts) if part.isdigit()), default=0)
    starts = range(1, min(last_index, MAX_PREFIX_PARTS + 1))
    names = frozenset(normalize_module_name(".".join(parts[start:])) for start in starts)
    return names - {normalize_module_name(module)}


def find_shared_modules(expected: Layout, layout: Layout) -> dict[str, list[str]]:
    """Map each `expected` module that `layout` has with the same shape to its names there."""
    aliases = defaultdict(list)
    for name, shape in layout.items():
        aliases[normalize_module_name(name), shape].append(name)
    return {
        name: names
        for name, shape in expected.items()
        if (names := aliases.get((normalize_module_name(name), shape)))
    }
