"""The base class and the field types of everything that is stored as JSON."""

import re
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, TypeAlias

from pydantic import BaseModel, ConfigDict, StringConstraints, ValidationError
from pydantic_core import from_json

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

Int8Array: TypeAlias = "NDArray[np.int8]"
Float16Array: TypeAlias = "NDArray[np.float16]"

Hex32 = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{64}$")]
"""32 bytes, in lower-case hexadecimal."""

Layout = dict[str, tuple[int, int]]
"""Module names with their (output, input) widths."""

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)

TestName = Literal["triggers", "tag", "similarity", "pictures", "endpoint"]

_MAX_JSON_VALUES = 2**20
_BYTES_PER_EXTRA_VALUE = 2**9
"""A document may contain one additional value per this many bytes."""
_MAX_FIELD_NAME_BYTES = 2**12
_MAX_TOTAL_FIELD_NAME_BYTES = 2**26
_MAX_REPORTED_ERRORS = 1000
_MAX_DIRECT_JSON_BYTES = 2**20
"""In JSON mode each error copies its enclosing object. In Python mode they reference it."""
_JSON_STRING = re.compile(rb'"((?:[^"\\]++|\\.)*+)"?\s*+(:)?', re.DOTALL)
"""Captures a string's content, and the colon that follows a field name."""


def check_json_size(data: bytes | bytearray) -> None:
    """Raise ValueError if parsing `data` could take memory out of proportion to its length.

    A value of three bytes takes hundreds when parsed, and a failed allocation aborts the process.
    Separators inside strings are counted too, so the count is an upper bound.
    """
    if len(data) <= _MAX_FIELD_NAME_BYTES:
        return
    limit = _MAX_JSON_VALUES + len(data) // _BYTES_PER_EXTRA_VALUE
    if sum(map(data.count, (b",", b"[", b"{"))) > limit or data.count(b'"') > 4 * limit:
        raise ValueError(f"it contains more than {limit:,} JSON values")
    # An unknown field's name is copied into every rendering of its validation error.
    lengths = [match.end(1) - match.start(1) for match in _JSON_STRING.finditer(data) if match[2]]
    if max(lengths, default=0) > _MAX_FIELD_NAME_BYTES:
        raise ValueError(f"a field name is longer than {_MAX_FIELD_NAME_BYTES:,} bytes")
    if sum(lengths) > _MAX_TOTAL_FIELD_NAME_BYTES:
        raise ValueError(f"its field names take over {_MAX_TOTAL_FIELD_NAME_BYTES >> 20} MiB")


class Record(BaseModel):
    """An immutable model that rejects unknown fields, and whose errors never quote the input."""

    # A short command uses few records, and building them all would take a tenth of its time.
    model_config = ConfigDict(
        frozen=True, extra="forbid", hide_input_in_errors=True, defer_build=True
    )

    @classmethod
    def model_validate_json(cls, json_data: str | bytes | bytearray, **options: Any) -> Self:
        """Parse `json_data`, once `check_json_size` has accepted it."""
        try:
            check_json_size(json_data.encode() if isinstance(json_data, str) else json_data)
            if len(json_data) > _MAX_DIRECT_JSON_BYTES:
                return cls.model_validate(from_json(json_data), **options)
            return super().model_validate_json(json_data, **options)
        except ValidationError as error:
            # Listing errors takes kilobytes each, so long error lists are never returned.
            if error.error_count() <= _MAX_REPORTED_ERRORS:
                raise
            message = f"it contains {error.error_count():,} invalid fields"
        except ValueError as error:
            message = str(error)
        raise ValidationError.from_exception_data(
            cls.__name__,
            [{"type": "value_error", "input": None, "ctx": {"error": ValueError(message)}}],
            hide_input=True,
        )


class AliasedRecord(Record):
    """A record whose aliases are its stored field names. Python code uses the attribute names."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)
