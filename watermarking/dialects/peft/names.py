"""PEFT's names for files and tensors. Imports no torch."""

import re

from watermarking.adapters.wrappers import strip_wrappers

CONFIG_FILE = "adapter_config.json"
WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
"""In the order that PEFT prefers."""
PREFIX = "base_model.model."

_STANDARD_SUFFIX = re.compile(
    r"\.(?:lora_[AB]\.weight|lora_embedding_[AB]|lora_[ABE]|(?:hada|lokr)_\w+)$"
)


def is_standard_name(tensor_name: str) -> bool:
    """Return whether PEFT would load a factor of this name."""
    path = tensor_name.removeprefix(PREFIX)
    return tensor_name != path == strip_wrappers(path) and bool(_STANDARD_SUFFIX.search(path))


def get_factor_names(module: str) -> dict[str, str]:
    return {"down": f"{PREFIX}{module}.lora_A.weight", "up": f"{PREFIX}{module}.lora_B.weight"}
