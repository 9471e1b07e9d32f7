"""The parameters that several commands share, and the validation of every command line."""

from collections import Counter
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option
from typer.core import TyperCommand, TyperOption

from watermarking.errors import LoraGuardError
from watermarking.models.runtime import Precision

MatchArgument = Annotated[int, Argument(metavar="ID", help="A match id from `loraguard matches`.")]
KeyOption = Annotated[Path, Option("--key", help="The owner's key file.")]
OutputDirectoryOption = Annotated[
    Path, Option("--out", metavar="DIRECTORY", help="A new directory for the output.")
]
OptionalOutputDirectoryOption = Annotated[
    Path | None, Option("--out", metavar="DIRECTORY", help="A new directory. Default: temporary.")
]
PortOption = Annotated[int, Option(min=0, max=65535, help="The TCP port. 0 selects a free port.")]
HubOption = Annotated[
    str | None, Option("--hub", metavar="URL", help="The Hub's URL. Default: the public Hub.")
]
JsonOption = Annotated[bool, Option("--json", help="Print one JSON object per line.")]
ThoroughOption = Annotated[
    bool | None, Option("--thorough", help="Run every test in full, without screening.")
]
BaseOption = Annotated[
    str | None, Option(metavar="ID", help="Load the key's base from this directory or Hub id.")
]
DeviceOption = Annotated[str | None, Option(help="The compute device: auto, cpu, cuda or cuda:N.")]
PrecisionOption = Annotated[
    Precision | None, Option(help="The precision in which the base model is loaded.")
]

STANDARD_STREAM = Path("-")


class UsageError(LoraGuardError):
    """A command's arguments are missing, contradictory or unsafe."""


class StrictCommand(TyperCommand):
    """A command that rejects a repeated option, where Typer would keep only its last value."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, parameters = self.make_parser(ctx).parse_args(list(args))
        for parameter, count in Counter(parameters).items():
            takes_one_value = isinstance(parameter, TyperOption) and not (
                parameter.multiple or parameter.is_flag or parameter.count
            )
            if takes_one_value and count > 1:
                ctx.fail(f"{parameter.opts[0]} takes one value, and was given {count} times")
        return super().parse_args(ctx, args)


def reject_standard_stream(command: Callable[..., None]) -> Callable[..., None]:
    """Make `command` reject `-` as a path, which would leave secrets in a file of that name."""

    @wraps(command)
    def run_command(**arguments: object) -> None:
        for value in arguments.values():
            if STANDARD_STREAM in (value if isinstance(value, list) else [value]):
                raise UsageError("this command cannot use - for stdin or stdout: specify a path")
        command(**arguments)

    return run_command
