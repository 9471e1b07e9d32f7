"""User-facing exceptions and skip reasons. No message ever contains key material."""

from dataclasses import dataclass
from enum import StrEnum


class SkipCode(StrEnum):
    """Why a file has no verdict, or only a partial one. The values are stored and printed."""

    ARCHIVE = "archive"
    """A zip, tar or compressed file, whose members were not read."""
    CHECKPOINT = "checkpoint"
    """A full model, or a shard of one."""
    NO_LORA_FACTORS = "no_lora_factors"
    """A container of tensors, none of which is named as a LoRA factor."""
    NOT_WEIGHTS = "not_weights"
    """The content is text or an image. No other code means that a file contains no weights."""
    UNREADABLE = "unreadable"
    """The file is empty, truncated or damaged, or loading it would run code."""
    TOO_LARGE = "too_large"
    """The file exceeds a limit on size, count, time or memory."""
    UNSUPPORTED = "unsupported"
    """The container, adapter method or architecture is not supported."""
    PARTLY_APPLIED = "partly_applied"
    """Some of the file's tensors or options were not applied."""
    GATED = "gated"
    DISABLED = "disabled"
    GONE = "gone"
    """The repo or the file was deleted or made private."""
    RENAMED = "renamed"
    FETCH_FAILED = "fetch_failed"
    QUARANTINED = "quarantined"
    """Processing the file crashed repeatedly."""
    PENDING = "pending"
    """A test is queued and has not run."""
    PACKETS_DISCLOSED = "packets_disclosed"
    """Every packet was disclosed before the file was first seen."""
    BASE_UNAVAILABLE = "base_unavailable"
    ERROR = "error"
    """Any other failure."""


@dataclass(frozen=True)
class SkipReason:
    """A stable `code` for programs, and a `message` that can always be encoded as UTF-8."""

    code: SkipCode
    message: str

    def __post_init__(self) -> None:
        object.__setattr__(self, "message", escape_surrogates(self.message))


class LoraGuardError(Exception):
    """Base class of the errors that a user can understand and correct."""

    code: SkipCode = SkipCode.ERROR
    """The code to record if this error ends in a skip. Subclasses override the default."""

    def __init__(
        self, message: str, *, command: str | None = None, code: SkipCode | None = None
    ) -> None:
        super().__init__(escape_surrogates(message))
        self.command = command
        """A shell command to run instead, exactly as it should be typed."""
        if code is not None:
            self.code = code


class OptionError(LoraGuardError):
    """An option is invalid, or conflicts with another. The message has their names in backticks."""


class OutputPathError(LoraGuardError):
    """An output path already exists, or cannot be written."""


class ImageFileError(LoraGuardError):
    """An image file or directory cannot be read."""


class KeyFileError(LoraGuardError):
    """A key is missing or damaged, or does not support the requested operation."""


class AdapterError(LoraGuardError):
    """An adapter cannot be read, applied or rewritten."""

    code = SkipCode.UNREADABLE


class NotAnAdapterError(AdapterError):
    """A file contains something other than an adapter, such as a full model."""

    code = SkipCode.NO_LORA_FACTORS


class BaseModelError(LoraGuardError):
    """A base model is unavailable, or is not the one that a key was made for."""

    code = SkipCode.BASE_UNAVAILABLE


class WeakMarkError(LoraGuardError):
    """Marking ended without a mark that could serve as evidence."""


class TrainingUnavailableError(LoraGuardError):
    """Triggers cannot be trained for this adapter and base, but a tag can still be added."""

    def __init__(self, reason: str, tag_base: str | None = None) -> None:
        super().__init__(f"{reason}. `weights_only` adds the tag alone, and loads no base")
        self.reason = reason
        self.tag_base = tag_base
        """The requested base, if a tag can be bound to it."""


def escape_surrogates(text: str) -> str:
    """Replace each lone surrogate in `text` with its backslash escape.

    JSON, pickles and file names can all contain one, and SQLite, hashes and streams reject it.
    """
    return text.encode("utf-8", "backslashreplace").decode("utf-8")


def get_skip_reason(error: BaseException) -> SkipReason:
    """Return the reason to record for a file whose processing raised `error`."""
    code = error.code if isinstance(error, LoraGuardError) else SkipCode.ERROR
    return SkipReason(code, format_error(error))


def format_error(error: BaseException) -> str:
    """Format `error` as one line, without quoting any validated input."""
    from pydantic import ValidationError  # A top-level import would slow down `--help`.

    if isinstance(error, ValidationError):
        details = error.errors(include_input=False)[0]
        location = ".".join(str(part) for part in details["loc"])
        message = details["msg"].removeprefix("Value error, ")
        return escape_surrogates(f"{location}: {message}" if location else message)
    message = escape_surrogates(" ".join(str(error).split()))
    if isinstance(error, LoraGuardError):
        return message
    return f"{type(error).__name__}: {message[:300]}".removesuffix(": ")
