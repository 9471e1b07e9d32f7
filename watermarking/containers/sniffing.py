"""The container registry, and identification of a file from its first SNIFF_BYTES.

File names are never used, because results are shared by every file with the same hash.
"""

import re
from pathlib import Path

from watermarking.containers.gguf import GgufFile
from watermarking.containers.limits import SNIFF_BYTES
from watermarking.containers.pickles import PickleFile
from watermarking.containers.safetensors import SafetensorsFile
from watermarking.containers.source import ByteSource, TensorSource
from watermarking.errors import NotAnAdapterError, SkipCode

CONTAINERS: tuple[type[TensorSource], ...] = (SafetensorsFile, GgufFile, PickleFile)
"""In order of precedence: the length field of a safetensors header can equal a pickle's magic."""
MIN_WEIGHTS_BYTES = 2**12
_MAGIC_BYTES = 512
"""A short first read identifies any intact container, and saves bandwidth on a remote file."""

_ARRAY_MAGIC = rb"\x89HDF|\x93NUMPY|.{4}TFL3"  # HDF5, NumPy and TensorFlow Lite.
_OTHER_FORMATS = {
    rb"\Z": (SkipCode.NOT_WEIGHTS, "is empty"),
    rb"version https://git-lfs": (SkipCode.UNREADABLE, "is a Git LFS pointer, not the weights"),
    # gzip, bzip2, xz, Zstandard, LZ4, 7z, RAR and tar.
    rb"\x1f\x8b\x08|BZh\d|\xfd7zXZ|\x28\xb5\x2f\xfd|\x04\x22\x4d\x18|7z\xbc\xaf|Rar!|.{257}ustar": (
        SkipCode.ARCHIVE,
        "is an archive, whose members are not read",
    ),
    _ARRAY_MAGIC: (SkipCode.UNSUPPORTED, "holds weights in a format that is not read"),
    # PNG, JPEG, GIF, WebP and WAV, MP4 and AVIF, and PDF.
    rb"\x89PNG|\xff\xd8\xff|GIF8|RIFF|.{4}ftyp|%PDF": (SkipCode.NOT_WEIGHTS, "is a media file"),
}
_BINARY_BYTES = re.compile(rb"[\x00-\x06\x0e-\x1a]")
"""Excludes bell, backspace and escape, which progress bars write to logs."""
_JSON_START = re.compile(rb'\s*(?:\{\s*"|\[\s*[\[{"])')
_ENCODED_RUNS = (re.compile(rb"[\w+/=\r\n-]+"), re.compile(rb"[\d\s.,;eE+\[\]-]+"))
"""Base64 or hexadecimal, and lists of numbers."""


def open_container(file: Path | ByteSource, *, allow_model: bool = False) -> TensorSource:
    """Open `file` in the format of its content. With `allow_model`, accept a full model too."""
    if isinstance(file, Path):
        file = ByteSource.from_path(file)
    container = _match_magic(file.read_prefix(_MAGIC_BYTES))
    container = container or _sniff_container(file.name, file.read_prefix(SNIFF_BYTES))
    return container(file, allow_model=allow_model)


def _match_magic(prefix: bytes) -> type[TensorSource] | None:
    return next((kind for kind in CONTAINERS if re.match(kind.magic, prefix, re.DOTALL)), None)


def _sniff_container(file_name: str, prefix: bytes) -> type[TensorSource]:
    if container := _match_magic(prefix):
        return container
    for pattern, (code, description) in _OTHER_FORMATS.items():
        if re.match(pattern, prefix, re.DOTALL):
            raise NotAnAdapterError(f"{file_name} {description}", code=code)
    if not _BINARY_BYTES.search(prefix):
        code = SkipCode.UNSUPPORTED if _may_encode_weights(prefix) else SkipCode.NOT_WEIGHTS
        message = f"{file_name} is damaged or is no file of weights: it holds only text"
        raise NotAnAdapterError(message, code=code)
    if len(prefix) < MIN_WEIGHTS_BYTES:
        message = f"{file_name} is truncated or damaged, or holds no weights ({len(prefix)} bytes)"
        raise NotAnAdapterError(message, code=SkipCode.NOT_WEIGHTS)
    return SafetensorsFile  # Its parser reports the damage.


def require_container(file_name: str, prefix: bytes) -> str:
    """Return the format name, or raise if `prefix` shows that the file need not be downloaded."""
    container = _sniff_container(file_name, prefix)
    container.require_adapter(file_name, prefix)
    return container.format_name


def _may_encode_weights(text: bytes) -> bool:
    """Return whether `text` begins a long file of JSON, base64 or numbers."""
    if len(text) < SNIFF_BYTES:
        return False
    runs = (run for pattern in _ENCODED_RUNS for run in pattern.findall(text))
    return bool(_JSON_START.match(text)) or any(len(run) >= MIN_WEIGHTS_BYTES for run in runs)
