"""Parsing a tensor name of any dialect into its module and role. Imports no torch."""

import re
from typing import NamedTuple

from watermarking.adapters.wrappers import strip_wrappers
from watermarking.dialects.peft.names import PREFIX

# The optional part is a PEFT adapter's name, which a raw state dict includes.
_ADAPTER_NAME = r"(?:\.(?!(?:weight|bias)$)[^.]+)?"
_SUFFIXES = re.compile(
    rf"\.lora_(?:embedding_)?(?P<letter>[AB]|E(?!.*\.weight$)){_ADAPTER_NAME}(?:\.weight)?$"
    r"|[._]lora(?:_linear_layer)?(?P<stream>[12]?)[._](?P<word>down|up|mid)(?:\.weight)?$"
    r"|(?:\.weight)?\.lora_(?P<lower>[ab])$"
    rf"|\.hada_(?P<hada>w[12]_[ab]|t[12]){_ADAPTER_NAME}(?:\.weight)?$"
    rf"|\.lokr_(?P<lokr>w[12](?:_[ab])?|t2){_ADAPTER_NAME}(?:\.weight)?$"
)
# Old PEFT versions removed an adapter's name from its keys, even where that name was `lora`.
_MANGLED = re.compile(r"(?P<stream>)_(?P<letter>[AB])\.weight$")
_LETTERS = {"A": "down", "B": "up", "E": "diagonal"}

_MAGNITUDES = re.compile(r"\.(?:lora_magnitude_vector|dora_scale$|m$)")
_BASE_WEIGHTS = (".weight", ".scale", ".trainable_tokens_delta")
# Optimizer and RNG state in a training checkpoint.
_TRAINER_STATE = re.compile(r"(?:^|\.)(?:exp_avg(?:_sq)?|momentum_buffer|step|loss)$|rng_state")
_ADAPTER_KEYWORDS = re.compile(
    r"lora(?![a-z])|hada_|lokr_|ia3_|(?<![a-z])b?oft_|vera_|\.diff$", re.IGNORECASE
)


class TensorRole(NamedTuple):
    module_prefix: str
    role: str
    affixes: tuple[str, str]
    """The text before and after the role. No loader pairs tensors that differ in it."""
    alpha: str
    """The name that the module's alpha would have."""


def parse_tensor_name(name: str) -> TensorRole | None:
    match = _SUFFIXES.search(name) or (name.startswith(PREFIX) and _MANGLED.search(name))
    if not match:
        return None
    kind = str(match.lastgroup)
    path = name[: match.start()]
    role = f"{kind}_{match[kind]}" if kind in ("hada", "lokr") else match[kind]
    affixes = name[: match.start(kind)], kind + name[match.end(kind) :]
    module_prefix = strip_wrappers(path) + (match["stream"] or "")
    return TensorRole(module_prefix, _LETTERS.get(role, role), affixes, f"{path}.alpha")


def is_magnitude(tensor_name: str) -> bool:
    """Return whether this is a DoRA magnitude vector, which is meaningless without the base."""
    return bool(_MAGNITUDES.search(tensor_name))


def is_adapter_tensor(tensor_name: str) -> bool:
    return bool(_ADAPTER_KEYWORDS.search(tensor_name))


def is_trainer_state(tensor_name: str) -> bool:
    return bool(_TRAINER_STATE.search(tensor_name))


def may_contain_update(tensor_name: str) -> bool:
    """Return False for saved heads, biases, norms, embeddings, magnitudes and trainer state."""
    is_bias_or_alpha = tensor_name.endswith((".alpha", ".bias", ".diff_b"))
    if is_bias_or_alpha or is_magnitude(tensor_name) or tensor_name.startswith("bundle_emb."):
        return False
    is_factor = parse_tensor_name(tensor_name) or is_adapter_tensor(tensor_name)
    is_excluded = tensor_name.endswith(_BASE_WEIGHTS) or is_trainer_state(tensor_name)
    return bool(is_factor) or not is_excluded
