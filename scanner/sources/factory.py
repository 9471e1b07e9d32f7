"""The registration point of model sources."""

from collections.abc import Callable
from threading import Event

from scanner.settings import Settings
from scanner.sources.huggingface.source import HuggingFaceSource
from scanner.sources.interface import ModelSource

SOURCES: dict[str, Callable[[Settings, str, Event], ModelSource]] = {}
"""Constructors by endpoint. Any other endpoint is assumed to have the Hugging Face Hub's API."""


def create_source(
    settings: Settings, hub: str | None = None, stop: Event | None = None
) -> ModelSource:
    """Create the source for `hub`, by default `settings.hub`. `stop` interrupts its requests."""
    endpoint = hub or settings.hub
    return SOURCES.get(endpoint, HuggingFaceSource)(settings, endpoint, stop or Event())
