"""The inputs of a trigger trainer, for text models and image models alike."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from PIL.Image import Image

from watermarking.adapters.adapter import Adapter
from watermarking.keys.packets import Polarity
from watermarking.training.config import TrainingConfig


@dataclass(frozen=True)
class TrainingInputs:
    """The configuration and the data of one training run. Every field is optional."""

    config: TrainingConfig = field(default_factory=TrainingConfig)
    prompts: Sequence[str] = ()
    """Typical prompts of the adapter's task. Generated prompts are added to them."""
    shadows: Sequence[Adapter] = ()
    """Shadow adapters (the paper's Way 1). If empty, they are sampled from noise (Way 2)."""
    styles: Mapping[Polarity, Sequence[Image]] = field(default_factory=dict)
    """For image models: target images by polarity, which are blended with the key's mosaics."""
