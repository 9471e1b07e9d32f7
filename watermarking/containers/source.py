"""The byte reader that containers consume, and the tensor interface that they implement."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import ClassVar, NamedTuple, Self

import numpy as np
from torch import Tensor

from watermarking.errors import AdapterError

_MIN_MAPPED_BYTES = 2**24
"""From this size, allocating a buffer costs more than the read. An mmap uses a file descriptor."""


class ByteSource(NamedTuple):
    """A local or remote file that is read by range."""

    name: str
    size: int
    read: Callable[[int, int], bytearray | memoryview]
    """Returns the bytes from a start offset up to a stop offset."""
    path: Path | None = None

    @classmethod
    def from_path(cls, path: Path) -> Self:
        def read_range(start: int, stop: int) -> memoryview:
            if stop - start >= _MIN_MAPPED_BYTES:
                return np.memmap(path, np.uint8, "c", start, stop - start).data
            return np.fromfile(path, np.uint8, stop - start, offset=start).data

        return cls(path.name, path.stat().st_size, read_range, path)

    def read_prefix(self, byte_count: int) -> bytes:
        return bytes(self.read(0, min(byte_count, self.size)))

    def require_path(self) -> Path:
        if self.path is None:
            raise AdapterError(f"{self.name} cannot be read in parts: download it, and name it")
        return self.path


class TensorInfo(NamedTuple):
    shape: tuple[int, ...]
    is_float: bool
    byte_count: int
    """In bytes, as stored."""


class TensorSource(ABC):
    format_name: ClassVar[str]
    magic: ClassVar[bytes]
    """A regular expression for the first bytes of a file in this format."""
    name: str
    infos: dict[str, TensorInfo]
    metadata: Mapping[str, str]
    signature: bytes | None = None
    """If set, files that share it have the same tensor names, shapes and dtypes."""
    skip_messages: Sequence[str] = ()
    """Reasons why the file may contain weights that are not in `infos`."""

    @abstractmethod
    def __init__(self, file: ByteSource, *, allow_model: bool = False) -> None:
        """Open `file`. With `allow_model`, accept a full model as well as an adapter."""

    @staticmethod  # noqa: B027
    def require_adapter(file_name: str, prefix: bytes) -> None:
        """Raise NotAnAdapterError if `prefix` already shows that the file is not an adapter."""

    @abstractmethod
    def read_tensors(self, names: Collection[str]) -> dict[str, Tensor]: ...
