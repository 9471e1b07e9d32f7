"""The inputs of one marking run, loaded into memory."""

import os
from dataclasses import dataclass
from pathlib import Path

from watermarking.dialects.reading import read_adapter
from watermarking.errors import ImageFileError
from watermarking.files import StrPath
from watermarking.keys.packets import Polarity
from watermarking.marking.images import read_images
from watermarking.marking.options import MarkingEnvironment, TrainingOptions
from watermarking.training.config import PRESETS
from watermarking.training.inputs import TrainingInputs
from watermarking.training.prompt_files import read_prompts


@dataclass(frozen=True)
class Job(TrainingInputs):
    """The configuration, prompts, shadows and styles to mark with. Every field is optional."""


def create_job(options: TrainingOptions, environment: MarkingEnvironment) -> Job:
    """Apply the overrides in `options` to its preset, and read the files that it names."""
    prompts = read_prompts(Path(options.data)) if options.data else []
    overrides = {
        "max_steps": options.max_steps,
        "image_steps": options.max_steps,
        "image_size": options.image_size,
    }
    config = PRESETS[options.preset or "default"].model_copy(
        update={name: value for name, value in overrides.items() if value}
    )
    paths: dict[Polarity, StrPath | None] = {"yang": options.yang_style, "yin": options.yin_style}
    styles = {polarity: [*read_images(Path(path))] for polarity, path in paths.items() if path}
    if not all(styles.values()):
        raise ImageFileError("a style directory contains no image")
    names = [os.fspath(path) for path in options.shadows]
    if environment.load_shadows:
        return Job(config, prompts, environment.load_shadows(names), styles)
    return Job(config, prompts, [read_adapter(Path(name)).adapter for name in names], styles)
