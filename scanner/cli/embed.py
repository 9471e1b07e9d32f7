"""The marking commands: `embed` marks an adapter, and `train-mark` trains a reusable mark."""

import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from scanner.allocator import reuse_freed_memory
from scanner.cli import options
from scanner.cli.output import format_p_value, print_lines
from scanner.settings import Settings, load_settings
from watermarking.errors import LoraGuardError, TrainingUnavailableError
from watermarking.marking import workflow
from watermarking.marking.options import MarkingEnvironment, TrainingOptions
from watermarking.training.config import Preset

if TYPE_CHECKING:
    from watermarking.adapters.adapter import Adapter
    from watermarking.marking.embed import EmbedResult
    from watermarking.marking.tagging import TagEmbedResult
    from watermarking.models.loading import Model

_BASE_HELP = (
    "A Hub id or directory, or with --weights-only a checkpoint file too. "
    "Default: the base in the adapter's config."
)
_WEIGHTS_ONLY_HELP = "Add only the tag, with no download of weights and no training."
_SHADOW_HELP = "A directory or Hub id to train against. Repeatable. Default: noise."
_PRESET_HELP = "light is faster than default. strong survives more merges, and requires --data."

WritableKeyOption = Annotated[Path, Option(help="The key file to create, or to add a release to.")]
OutputOption = Annotated[
    Path, Option("--out", help="A new directory or weights file for the marked adapter.")
]
DataOption = Annotated[
    Path | None, Option(metavar="PROMPTS", help="Typical prompts: text, JSON Lines or CSV.")
]
ShadowOption = Annotated[list[str] | None, Option("--shadow", metavar="ADAPTER", help=_SHADOW_HELP)]
PresetOption = Annotated[Preset | None, Option(help=_PRESET_HELP)]
MaxStepsOption = Annotated[int | None, Option(min=1, help="Override the preset's limit.")]
ImageSizeOption = Annotated[
    int | None, Option("--picture-side", min=16, metavar="PIXELS", help="Images: training size.")
]
StyleOption = Annotated[
    Path | None, Option(metavar="IMAGES", help="Images: the targets of these triggers.")
]
CheckpointingOption = Annotated[
    bool, Option("--gradient-checkpointing", help="Recompute activations to save memory.")
]

_PARAMETERS = [field.name for field in fields(TrainingOptions)]
_FLAGS_BY_PARAMETER = {
    name: "--" + name.replace("_", "-")
    for name in (*_PARAMETERS, "base", "mark_from", "weights_only")
} | {"image_size": "--picture-side", "shadows": "--shadow", "tag=False": "--no-tag"}


def embed_adapter(
    adapter: Annotated[Path, Argument(help="A LoRA: its weights file, or its directory.")],
    key: WritableKeyOption,
    output: OutputOption,
    base: Annotated[str | None, Option(metavar="ID", help=_BASE_HELP)] = None,
    data: DataOption = None,
    weights_only: Annotated[bool, Option("--weights-only", help=_WEIGHTS_ONLY_HELP)] = False,
    no_tag: Annotated[bool, Option("--no-tag", help="Add only the triggers.")] = False,
    mark_from: Annotated[
        Path | None, Option(metavar="MARK", help="Add a mark from train-mark, without training.")
    ] = None,
    shadows: ShadowOption = None,
    preset: PresetOption = None,
    max_steps: MaxStepsOption = None,
    image_size: ImageSizeOption = None,
    yang_style: StyleOption = None,
    yin_style: StyleOption = None,
    device: options.DeviceOption = None,
    precision: options.PrecisionOption = None,
    gradient_checkpointing: CheckpointingOption = False,
) -> None:
    """Train triggers into an adapter, tag its weights, and write the marked copy."""
    settings = load_settings(device=device, precision=precision)
    with _translate_parameter_names():
        training_options = TrainingOptions(
            data=data,
            shadows=shadows or (),
            preset=preset,
            max_steps=max_steps,
            image_size=image_size,
            yang_style=yang_style,
            yin_style=yin_style,
            device=device,
            precision=precision,
            gradient_checkpointing=gradient_checkpointing,
        )
        try:
            result = workflow.embed_watermark(
                adapter,
                key,
                output,
                base=base,
                weights_only=weights_only,
                tag=not no_tag,
                mark_from=mark_from,
                options=training_options,
                environment=_create_environment(settings),
            )
        except TrainingUnavailableError as error:
            command = ["embed", adapter, "--key", key, "--out", output, "--weights-only"]
            if error.tag_base:
                command += ["--base", error.tag_base]
            raise LoraGuardError(
                f"{error.reason}. To add the weight tag alone, which loads no base, run:",
                command=shlex.join(["loraguard", *map(str, command)]),
            ) from error
    print_summary(result, key, output)


def train_mark(
    base: Annotated[str, Argument(help="The base model: a Hub id or a directory.")],
    key: WritableKeyOption,
    output: OutputOption,
    data: DataOption = None,
    shadows: ShadowOption = None,
    preset: PresetOption = None,
    max_steps: MaxStepsOption = None,
    image_size: ImageSizeOption = None,
    yang_style: StyleOption = None,
    yin_style: StyleOption = None,
    device: options.DeviceOption = None,
    precision: options.PrecisionOption = None,
    gradient_checkpointing: CheckpointingOption = False,
) -> None:
    """Train a standalone mark, for `embed --mark-from` to add to any adapter of that base."""
    environment = _create_environment(load_settings(device=device, precision=precision))
    with _translate_parameter_names():
        training_options = TrainingOptions(
            data=data,
            shadows=shadows or (),
            preset=preset,
            max_steps=max_steps,
            image_size=image_size,
            yang_style=yang_style,
            yin_style=yin_style,
            gradient_checkpointing=gradient_checkpointing,
        )
        result = workflow.train_watermark(
            base, key, output, options=training_options, environment=environment
        )
    print_summary(result, key, output)
    print_lines(f"Keep {output} secret too: with it, anyone can subtract the mark.")


def _create_environment(settings: Settings) -> MarkingEnvironment:
    """Configure the library with the Hub clients and the runtime of `settings`."""
    from scanner.sources.huggingface.client import create_base_client

    def load_shadows(names: list[str]) -> "list[Adapter]":
        from scanner.suspects.resolver import load_adapters

        return load_adapters(settings, names, "shadow")

    return MarkingEnvironment(
        api=create_base_client(settings),
        runtime=settings.runtime,
        load_shadows=load_shadows,
        on_base_loaded=reuse_freed_memory,
    )


def load_base(settings: Settings, name: str) -> "Model":
    """Load the base model `name` as the marking commands do."""
    return workflow.load_base(name, TrainingOptions(), _create_environment(settings))


@contextmanager
def _translate_parameter_names() -> Iterator[None]:
    """Replace the library's parameter names with command-line flags in any error of the block."""
    try:
        yield
    except LoraGuardError as error:
        error.args = (_substitute_flags(str(error)),)
        raise


def _substitute_flags(message: str) -> str:
    return re.sub(r"`([\w=]+)`", lambda match: _FLAGS_BY_PARAMETER.get(match[1], match[0]), message)


def print_summary(result: "EmbedResult | TagEmbedResult", key: Path, output: Path) -> None:
    """Print the measurements of a marked file, and the commitments to timestamp."""
    from watermarking.marking.tagging import TagEmbedResult

    heading = f"Wrote {output}, with release {result.release.number} of {key}"
    releases = [result.release]
    if isinstance(result, TagEmbedResult):
        print_lines(f"{heading}, a weight tag alone.", *_format_tag(result))
    else:
        training = f"after {result.step_count} steps" if result.step_count else "without training"
        print_lines(f"{heading}, {training}.", *_format_triggers(result))
        if result.tag and result.tag.release != result.release:
            releases.append(result.tag.release)
    for release in releases:
        print_lines(f"Commitment:       {release.commitment} (release {release.number})")
    print_lines(
        "Keep the key secret and backed up, and publish only the marked adapter.",
        "Before you publish, timestamp the commitment, to prove later that you were first:",
        f"  loraguard stamp {shlex.quote(str(key))}",
    )


def _format_triggers(result: "EmbedResult") -> Iterator[str]:
    p_value = format_p_value(result.log10_p)
    weakest_p_value = format_p_value(result.weakest_packet_log10_p)
    yield f"Significance:     {p_value}; the weakest packet alone, {weakest_p_value}"
    success_rates = result.success_rates
    yield f"Success rates:    Yang {success_rates.yang:.0%}, Yin {success_rates.yin:.0%}"
    yield f"Divergence:       {result.divergence.summary}, on held-out prompts"
    if result.tag:
        yield from _format_tag(result.tag)
    if result.tag_skip_reason:
        yield f"No tag:           {result.tag_skip_reason.message}"
    if result.has_ignored_tensors:
        yield "Other tensors, such as a classifier head, were copied but not run: check your task."


def _format_tag(result: "TagEmbedResult") -> Iterator[str]:
    p_value = format_p_value(result.weakest_packet_log10_p)
    yield f"Tag:              in {result.module_count} modules; the weakest packet alone, {p_value}"
    if base := result.release.tag_base:
        revision = f" at {base.revision}" if base.revision else ""
        yield f"Base:             bound to {base.name}{revision}"
    else:
        yield f"Base:             unbound: {_substitute_flags(result.unbound_reason or '')}"
        yield "A copy that is merged into a full model can then be a lead, but not a match."
        yield "To bind a base, run embed on the original again, with a reachable --base."
