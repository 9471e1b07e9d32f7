"""Marking from paths and options: validate them, load the base, and write the marked copy.

Validation precedes the slow imports and every download, so that a mistake is reported first.
"""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from watermarking.errors import AdapterError, BaseModelError, OptionError, TrainingUnavailableError
from watermarking.files import StrPath, require_unused_path
from watermarking.keys.keyfile import load_key, load_or_generate_key
from watermarking.marking.options import MarkingEnvironment, TrainingOptions, reject_unused_options
from watermarking.models.runtime import Runtime

if TYPE_CHECKING:
    from watermarking.marking.embed import EmbedResult
    from watermarking.marking.tagging import TagEmbedResult
    from watermarking.models.loading import Model

_DEFAULT_OPTIONS = TrainingOptions()
_DEFAULT_ENVIRONMENT = MarkingEnvironment()


def embed_watermark(
    adapter: StrPath,
    key: StrPath,
    output: StrPath,
    *,
    base: StrPath | None = None,
    weights_only: bool = False,
    tag: bool = True,
    mark_from: StrPath | None = None,
    options: TrainingOptions = _DEFAULT_OPTIONS,
    environment: MarkingEnvironment = _DEFAULT_ENVIRONMENT,
) -> "EmbedResult | TagEmbedResult":
    """Write a marked copy of `adapter` to `output`, and add its release to the key file `key`.

    `base` is a Hub id or a path, and defaults to the one in the adapter's config. `weights_only`
    adds only the tag, loads no base, and returns a TagEmbedResult. `tag=False` adds only triggers.
    `mark_from` adds a mark from `train_watermark` instead of training one.

    Raise TrainingUnavailableError if only `weights_only` can succeed.
    """
    require_unused_path(Path(output))
    if mark_from or Path(key).exists():
        load_key(key)
    reject_unused_options(options, weights_only=weights_only, mark_from=mark_from, tag=tag)
    base = None if base is None else os.fspath(base)
    if base == "":
        raise OptionError("`base` is empty: give a Hub id or a path")

    from watermarking.marking import owner, tagging
    from watermarking.marking.job import create_job

    original = owner.read_owned(adapter)
    if weights_only:
        return tagging.embed_tag(original, key, output, base, api=environment.api)
    owner.check_output(original, Path(output), Path(key))
    owner.require_loadable(original)
    mark = owner.read_owned(mark_from) if mark_from else None
    job = create_job(options, environment)
    try:
        owner.require_trainable(original)
        model = load_base(base or owner.get_declared_base(mark or original), options, environment)
    except (AdapterError, BaseModelError) as error:
        try:
            if base:
                tagging.resolve_base(original, base, environment.api)
        except BaseModelError:
            base = None  # A tag cannot be bound to it either.
        raise TrainingUnavailableError(str(error), base) from error

    from watermarking.marking.embed import add_triggers

    return add_triggers(model, original, mark, key, output, job, tag=tag)


def train_watermark(
    base: StrPath,
    key: StrPath,
    output: StrPath,
    *,
    options: TrainingOptions = _DEFAULT_OPTIONS,
    environment: MarkingEnvironment = _DEFAULT_ENVIRONMENT,
) -> "EmbedResult":
    """Train a standalone mark on `base`, for `embed_watermark` to add to any of its adapters."""
    require_unused_path(Path(output))
    load_or_generate_key(Path(key))

    from watermarking.marking.embed import train_mark
    from watermarking.marking.job import create_job
    from watermarking.marking.owner import check_output

    job = create_job(options, environment)
    check_output(None, Path(output), Path(key))
    return train_mark(load_base(os.fspath(base), options, environment), key, output, job)


def load_base(name: str, options: TrainingOptions, environment: MarkingEnvironment) -> "Model":
    """Check that the base `name` is available and fits the device, then download and load it."""
    import torch
    from huggingface_hub import HfApi

    from watermarking.models.basefiles import find_base
    from watermarking.models.devices import resolve_device
    from watermarking.models.loading import load_model
    from watermarking.models.preflight import check_base_resources

    api = environment.api or HfApi()
    runtime = Runtime(
        device=options.device or environment.runtime.device,
        precision=options.precision or environment.runtime.precision,
        gradient_checkpointing=options.gradient_checkpointing,
    )
    resolve_device(runtime.device)
    check_base_resources(name, api, runtime)
    with torch.random.fork_rng(devices=()):  # Constructing a model may initialize weights.
        model = load_model(find_base(name, api), runtime)
    environment.on_base_loaded()
    return model
