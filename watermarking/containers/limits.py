"""Limits and guards for untrusted files. Imports no torch, so a download can be rejected early."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from errno import EIO, EMFILE
from typing import TypeVar

from watermarking.errors import (
    AdapterError,
    LoraGuardError,
    SkipCode,
    escape_surrogates,
    format_error,
)

SNIFF_BYTES = 2**17
"""Length of the prefix that identifies a file."""
MAX_ADAPTER_BYTES = 8 * 2**30
MAX_LOADED_BYTES = 2 * MAX_ADAPTER_BYTES
MAX_CONFIG_BYTES = 4 * 2**20
MAX_HEADER_BYTES = 32 * 2**20
MAX_PICKLE_BYTES = 16 * 2**20
"""Applies to a pickle without its storages, and to the central directory of a zip."""
MAX_PICKLE_OPCODES = 1_000_000
"""Enough for 30,000 tensors."""
MAX_PICKLE_DEPTH = 8
"""Nesting depth of the dicts and lists around a pickled tensor."""
MAX_TENSORS = 200_000
MAX_DIMENSIONS = 8
MAX_NAME_LENGTH = 512
MAX_RANK = 4096
MAX_DENSE_ENTRIES = 2**28
"""Entries of one LoHa or LoKr module, whose small factors can expand to any size."""
MAX_DENSE_MODULES = 10_000
"""LoHa and LoKr modules in one file, since shape inference is far slower than for LoRA."""

Value = TypeVar("Value")


class SizeLimitError(AdapterError):
    code = SkipCode.TOO_LARGE


def check_file_size(file_name: str, size: int) -> None:
    if size > MAX_ADAPTER_BYTES:
        raise SizeLimitError(f"{file_name} is over the limit of {MAX_ADAPTER_BYTES >> 30} GiB")


def check_expansion(file_name: str, unpacked_size: int, file_size: int) -> None:
    """Raise if `unpacked_size` is out of proportion to `file_size`. Small files may expand more."""
    check_file_size(file_name, unpacked_size)
    if unpacked_size > min(64 * file_size + 2**20, 8 * file_size + 2**28):
        raise SizeLimitError(f"{file_name} claims far larger tensors than it stores")


def check_tensor_count(file_name: str, count: int) -> None:
    if count > MAX_TENSORS:
        raise SizeLimitError(f"{file_name} is over the limit of {MAX_TENSORS:,} tensors")


def sanitize_names(values: Mapping[str, Value]) -> dict[str, Value]:
    """Return `values` under distinct names that are encodable as UTF-8 and of bounded length.

    Names reach SQL, hashes, terminals and regular expressions. A truncated name stays longer than
    MAX_NAME_LENGTH, so it is never parsed as a factor name.
    """
    sanitized: dict[str, Value] = {}
    for index, (name, value) in enumerate(values.items()):
        safe_name = escape_surrogates(name[: MAX_NAME_LENGTH + 1])
        if safe_name != name and (safe_name in values or safe_name in sanitized):
            safe_name = f"{safe_name}#{index}"
            if safe_name in values:
                raise AdapterError("its tensors' names are ambiguous")
        sanitized[safe_name] = value
    return sanitized


@contextmanager
def translate_parse_errors(file_name: str) -> Iterator[None]:
    """Convert any parser exception to AdapterError. Resource errors of the host propagate."""
    try:
        yield
    except (LoraGuardError, MemoryError):
        raise
    except Exception as error:
        if "allocate memory" in str(error) or getattr(error, "errno", None) in (EIO, EMFILE):
            raise
        cause = format_error(error).partition(". ")[0][:200]
        # The cause would quote the file, which may be a key, and retain its buffers.
        raise AdapterError(f"{file_name} is truncated or damaged ({cause})") from None
