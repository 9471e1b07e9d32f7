"""Device, precision and loading policy of base models. Imports no torch, for use in settings."""

from typing import Literal

from pydantic import Field

from watermarking.records import Record

Precision = Literal["auto", "float32", "bfloat16", "4bit"]


class Runtime(Record):
    device: str = "auto"
    """`cpu`, `cuda`, `cuda:1`, or `auto` for CUDA where there is one."""
    precision: Precision = "auto"
    """`auto` is bfloat16 where the hardware has it, and float32 elsewhere."""
    gradient_checkpointing: bool = False


class BasePolicy(Record):
    """Which bases may be loaded for a test, and from where."""

    allowed: tuple[str, ...] = ("*",)
    """Glob patterns for the base names in keys."""
    locations: dict[str, str] = Field(default_factory=dict)
    """For a base's name in a key, another directory or Hub id with the same files."""
    memory_gib: float | None = None
    """For all resident bases together. By default, most of the device's memory."""
