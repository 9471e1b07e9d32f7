"""The wrappers that training libraries add to tensor names. Imports no torch."""

import re

_WRAPPERS = re.compile(r"^(?:base_model\.model\.|module\.)+|_fsdp_wrapped_module\.")


def strip_wrappers(tensor_name: str) -> str:
    """Remove the wrappers of PEFT, `torch.compile` and distributed training from `tensor_name`."""
    return _WRAPPERS.sub("", tensor_name.replace("_orig_mod.", ""))
