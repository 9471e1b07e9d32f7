"""Progress reports from long operations, for whichever callbacks are registered."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple


class Progress(NamedTuple):
    """The current status of an operation."""

    message: str
    step: int = 0
    total: int | None = None
    transient: bool = False
    """True for a frequent status that suits a terminal line, and not a log."""


_callbacks: list[Callable[[Progress], None]] = []


def report_progress(
    message: str, step: int = 0, total: int | None = None, *, transient: bool = False
) -> None:
    """Pass a report to every registered callback, on the calling thread."""
    for callback in tuple(_callbacks):
        callback(Progress(message, step, total, transient))


@contextmanager
def observe_progress(callback: Callable[[Progress], None]) -> Iterator[None]:
    """Call `callback` with each report from any thread, until the block ends."""
    _callbacks.append(callback)
    try:
        yield
    finally:
        _callbacks.remove(callback)
