"""The entry point of the `loraguard` command, and its table of subcommands."""

import gc
import io
import logging
import os
import sys
import warnings
from collections.abc import Collection
from contextlib import nullcontext
from importlib import import_module
from typing import Annotated

import typer
from typer import Option

from scanner.cli.options import StrictCommand, reject_standard_stream
from scanner.cli.output import ExitCode, display_progress, print_lines, print_stderr
from watermarking.errors import LoraGuardError, format_error

COMMANDS = {
    "demo": ("demo:run_demo", "Mark, copy, scan and report, all on this machine."),
    "embed": ("embed:embed_adapter", "Embed a watermark in an adapter."),
    "train-mark": ("embed:train_mark", "Train a watermark for any adapter of a base model."),
    "audit": ("audit:audit_adapter", "Attack a marked adapter to measure its robustness."),
    "stamp": ("register:stamp_key", "Get RFC 3161 timestamps for a key's releases."),
    "verify": ("verify:verify_suspects", "Test suspects for a key's watermark."),
    "picture-prompts": ("verify:list_image_prompts", "List a key's image triggers."),
    "register": ("register:register_target", "Register a key or an unmarked adapter for scans."),
    "withhold": ("register:withhold_carriers", "Copy a key without its weights, for a portal."),
    "scan": ("scan:scan_hub", "Scan the Hub once."),
    "daemon": ("scan:start_daemon", "Scan the Hub periodically."),
    "status": ("matches:show_status", "Show coverage and backlog."),
    "matches": ("matches:list_matches", "List matches and leads."),
    "set-status": ("matches:set_match_status", "Set the status of a match."),
    "report": ("evidence:write_report", "Write the evidence for a match."),
    "check": ("evidence:check_evidence", "Verify an evidence bundle by repeating its test."),
    "serve": ("administration:serve_portal", "Serve the owners' portal."),
    "token": ("administration:token_app", "Issue, list and revoke portal tokens."),
    "backup": ("administration:back_up_registry", "Back up the registry."),
    "restore": ("administration:restore_registry", "Restore a backup."),
    "hub": ("demo:serve_hub", "Serve a directory as a local Hub."),
}
"""Maps a command to its function or Typer group, as `module:name`, and to its summary."""
_STREAMING_COMMANDS = ("backup", "restore")


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_stderr(record.getMessage())


_STDERR_HANDLER = _StderrHandler()


def main() -> None:
    """Run the command in `sys.argv`, and report any exception as one line with exit code 2."""
    _configure_output()
    try:
        # Imports create no garbage, yet collection would take a sixth of a short command's time.
        gc.disable()
        app = create_app(sys.argv[1:])
        gc.freeze()
        gc.enable()
        with nullcontext() if sys.argv[1:2] == ["daemon"] else display_progress():
            app()
    except Exception as error:
        if os.environ.get("LORAGUARD_DEBUG"):
            sys.excepthook(type(error), error, error.__traceback__)
        is_expected = isinstance(error, LoraGuardError | OSError)
        hint = "" if is_expected else " (unexpected; LORAGUARD_DEBUG=1 prints the traceback)"
        print_stderr(f"error: {format_error(error)}{hint}")
        if isinstance(error, LoraGuardError) and error.command:
            print_stderr(f"  {error.command}")
        sys.exit(ExitCode.ERROR)  # Python would exit with code 1, which means a match.


def create_app(arguments: Collection[str]) -> typer.Typer:
    """Create the application. Import the commands that `arguments` name, and only list the rest."""
    # Typer's tracebacks would print local variables, which include keys.
    app = typer.Typer(
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.callback()(_parse_global_options)
    for name, (entry_point, summary) in COMMANDS.items():
        if name not in arguments:
            app.command(name, short_help=summary)(lambda: None)
            continue
        module_name, attribute = entry_point.split(":")
        command = getattr(import_module(f"scanner.cli.{module_name}"), attribute)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name, help=summary)
            continue
        if name not in _STREAMING_COMMANDS:
            command = reject_standard_stream(command)
        app.command(name, short_help=summary, cls=StrictCommand)(command)
    return app


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print_lines(f"loraguard {version('loraguard')}")
        raise typer.Exit


def _parse_global_options(
    _: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Watermark a LoRA adapter, find its copies on a Hub, and produce the evidence."""


def _configure_output() -> None:
    """Suppress third-party logs and progress bars, which would mix with the command's output."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")  # A plugin could log a key.
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
    logging.getLogger("loraguard.registry").addHandler(_STDERR_HANDLER)
    warnings.filterwarnings("ignore", module="pyhanko")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A repo name must not abort a scan.
