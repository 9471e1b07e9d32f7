"""Exit codes, output with untrusted text escaped, and the display of progress on stderr."""

import json
import os
import shutil
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from enum import IntEnum
from typing import TYPE_CHECKING, TextIO

from scanner.text import escape_control_characters
from watermarking.progress import Progress, observe_progress

if TYPE_CHECKING:
    from watermarking.results.verdicts import Finding

POSSIBLE_SOURCE_NOTE = "older than the owner's, so a possible source"
_ERASE_LINE = "\r\x1b[K"
_LOG_INTERVAL_STEPS = 50
_REDRAW_INTERVAL_SECONDS = 0.1
_BAR_WIDTH = 20


class ExitCode(IntEnum):
    OK = 0
    MATCHED = 1
    ERROR = 2
    UNTESTED = 3
    INTERRUPTED = 130


class _StatusLine:
    """One terminal line on stderr, which every write replaces and any other output clears."""

    _is_visible = False

    def write(self, text: str) -> None:
        text = escape_control_characters(text)[: shutil.get_terminal_size().columns - 1]
        print(f"{_ERASE_LINE}{text}", end="\r", file=sys.stderr, flush=True)
        self._is_visible = True

    def clear(self) -> None:
        if self._is_visible:
            self._is_visible = False
            print(_ERASE_LINE, end="", file=sys.stderr, flush=True)


_status_line = _StatusLine()


class _TerminalDisplay:
    def __init__(self) -> None:
        self._started_at = self._drawn_at = time.monotonic()
        self._first_word = ""

    def draw(self, progress: Progress) -> None:
        """Draw a report, throttling the transient ones that begin with the same word."""
        now = time.monotonic()
        first_word = progress.message.partition(" ")[0]
        is_repeat = progress.transient and first_word == self._first_word
        if is_repeat and now - self._drawn_at < _REDRAW_INTERVAL_SECONDS:
            return
        self._drawn_at = now
        self._first_word = first_word
        prefix = ""
        if progress.total:
            bar = "#" * (_BAR_WIDTH * progress.step // progress.total)
            prefix = f"[{bar:<{_BAR_WIDTH}}] {timedelta(seconds=int(now - self._started_at))} "
        _status_line.write(prefix + progress.message)


def print_lines(*lines: str) -> None:
    """Print `lines` to stdout."""
    _write_lines(sys.stdout, lines)


def print_stderr(line: str) -> None:
    """Print a diagnostic to stderr, so that stdout stays machine-readable."""
    _write_lines(sys.stderr, [line])


def print_json(*values: object) -> None:
    """Print `values` to stdout as JSON Lines."""
    print_lines(*(json.dumps(value, allow_nan=False) for value in values))


def format_p_value(log10_p: float) -> str:
    """Format an upper bound on p, rounded up so that it never overstates the evidence."""
    return f"p <= 1e{int(log10_p)}" if log10_p <= -1 else "p > 0.1"


def format_finding(
    label: str, finding: "Finding", verdict: str | None = None, key_name: str | None = None
) -> str:
    """Format the finding for the suspect `label` as one line. `verdict` overrides its verdict."""
    test_names = [_format_test_name(name, metrics) for name, metrics in finding.tests.items()]
    details = [
        key_name and f"key {key_name}",
        finding.operation and f"by {finding.operation}",
        finding.log10_p is not None and format_p_value(finding.log10_p),
        finding.similarity is not None and f"similarity {finding.similarity:.2f}",
        finding.similarity is None and finding.release and f"release {finding.release}",
        test_names and f"ran {' and '.join(test_names)}",
        finding.reason,
    ]
    return f"{verdict or finding.verdict:<9} {label}  ({join_details(details)})"


def join_details(details: Iterable[object]) -> str:
    """Join the truthy items of `details` with commas."""
    return ", ".join(str(detail) for detail in details if detail)


@contextmanager
def display_progress() -> Iterator[None]:
    """Display every report within the block: on a status line if stderr is a terminal."""
    try:
        with observe_progress(_TerminalDisplay().draw if sys.stderr.isatty() else log_progress):
            yield
    finally:
        _status_line.clear()


def log_progress(progress: Progress) -> None:
    """Print a non-transient report. If it counts steps, print one in `_LOG_INTERVAL_STEPS`."""
    if progress.transient:
        return
    if not progress.total:
        print_stderr(progress.message)
    elif progress.step % _LOG_INTERVAL_STEPS == 0:
        print_stderr(f"{progress.message} (step {progress.step} of {progress.total})")


def _format_test_name(name: str, metrics: Mapping[str, float]) -> str:
    unit = "probes" if name == "triggers" else "modules"
    return f"{name} on {metrics['screened']:.0f} {unit}" if "screened" in metrics else name


def _write_lines(stream: TextIO, lines: Iterable[str]) -> None:
    _status_line.clear()
    try:
        print("\n".join(map(escape_control_characters, lines)), file=stream, flush=True)
    except BrokenPipeError:
        # Typer would exit with code 1, which means a match.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        sys.exit(ExitCode.ERROR)
