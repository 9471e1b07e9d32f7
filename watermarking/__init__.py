"""Watermark LoRA adapters, and test suspects for the watermark.

The public names are imported on first use, so that importing the package does not load torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

_MODULES = {
    "Detector": "detection.detector",
    "EmbedResult": "marking.embed",
    "Finding": "results.verdicts",
    "LoraGuardError": "errors",
    "TagEmbedResult": "marking.tagging",
    "TrainingOptions": "marking.options",
    "WatermarkLoss": "marking.joint",
    "embed_watermark": "marking.workflow",
    "load_key": "keys.keyfile",
    "read_adapter": "dialects.reading",
    "train_watermark": "marking.workflow",
    "verify_suspect": "detection.suspects",
}
__all__ = [*_MODULES]

if TYPE_CHECKING:
    from watermarking.detection.detector import Detector as Detector
    from watermarking.detection.suspects import verify_suspect as verify_suspect
    from watermarking.dialects.reading import read_adapter as read_adapter
    from watermarking.errors import LoraGuardError as LoraGuardError
    from watermarking.keys.keyfile import load_key as load_key
    from watermarking.marking.embed import EmbedResult as EmbedResult
    from watermarking.marking.joint import WatermarkLoss as WatermarkLoss
    from watermarking.marking.options import TrainingOptions as TrainingOptions
    from watermarking.marking.tagging import TagEmbedResult as TagEmbedResult
    from watermarking.marking.workflow import embed_watermark as embed_watermark
    from watermarking.marking.workflow import train_watermark as train_watermark
    from watermarking.results.verdicts import Finding as Finding
else:  # With `__getattr__`, a type checker would accept any attribute.

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
