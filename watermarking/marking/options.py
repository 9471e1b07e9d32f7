"""The options of a marking request, and the resources that its caller provides. No torch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from watermarking.errors import OptionError
from watermarking.files import StrPath
from watermarking.models.runtime import Precision, Runtime
from watermarking.training.config import PRESETS, Preset

if TYPE_CHECKING:
    from huggingface_hub import HfApi

    from watermarking.adapters.adapter import Adapter


@dataclass(frozen=True, kw_only=True)
class TrainingOptions:
    """How to train triggers. An option that would have no effect is an error."""

    data: StrPath | None = None
    """A file of typical prompts: text, JSON Lines or CSV."""
    shadows: Sequence[StrPath] = ()
    """Adapters to train against. By default, shadows are generated from noise."""
    preset: Preset | None = None
    max_steps: int | None = None
    image_size: int | None = None
    """The resolution, in pixels, at which an image adapter is trained."""
    yang_style: StrPath | None = None
    """An image, or a directory of images, that the Yang triggers should generate."""
    yin_style: StrPath | None = None
    device: str | None = None
    precision: Precision | None = None
    gradient_checkpointing: bool = False

    def __post_init__(self) -> None:
        if self.preset and self.preset not in PRESETS:
            raise OptionError(f"`preset` must be one of {', '.join(PRESETS)}, got {self.preset!r}")
        if self.max_steps is not None and self.max_steps < 1:
            raise OptionError(f"`max_steps` must be at least 1, got {self.max_steps}")
        if self.image_size is not None and (self.image_size < 16 or self.image_size % 16):
            raise OptionError(f"`image_size` must be a multiple of 16, got {self.image_size}")
        if isinstance(self.shadows, str):
            raise OptionError("`shadows` must be a sequence of paths, got a string")


@dataclass(frozen=True, kw_only=True)
class MarkingEnvironment:
    """What an application substitutes for the library's defaults."""

    api: "HfApi | None" = None
    runtime: Runtime = field(default_factory=Runtime)
    """The defaults for `device` and `precision`."""
    load_shadows: "Callable[[list[str]], list[Adapter]] | None" = None
    """Resolves `shadows`. By default, every name is the path of one adapter."""
    on_base_loaded: Callable[[], None] = lambda: None


def reject_unused_options(
    options: TrainingOptions, *, weights_only: bool, mark_from: StrPath | None, tag: bool
) -> None:
    """Raise OptionError if `weights_only` or `mark_from` would ignore one of the options."""
    values = vars(options) | {"mark_from": mark_from, "tag=False": not tag}
    names = [name for name, value in values.items() if value]
    reason = "`weights_only` adds the tag alone"
    if not weights_only:
        reason = "`mark_from` does no training"
        supported = {"data", "image_size", "device", "precision", "mark_from", "tag=False"}
        names = [name for name in names if mark_from and name not in supported]
    if names:
        raise OptionError(f"{reason}, so it takes no `{'` and no `'.join(names)}`")
