"""Safetensors, read by range from a disk or over HTTP, and copied with patches.

The `safetensors` library does neither: it opens local files only, and reorders what it saves.
"""

import json
import math
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import torch
from pydantic import NonNegativeInt, TypeAdapter
from torch import Tensor

from watermarking.containers import limits
from watermarking.containers.source import ByteSource, TensorInfo, TensorSource
from watermarking.errors import AdapterError, escape_surrogates

_MAX_CACHED_HEADER_BYTES = 2**18
_COPY_CHUNK_BYTES = 2**23
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
}


class _Entry(NamedTuple):
    dtype: str
    shape: tuple[NonNegativeInt, ...]
    data_offsets: tuple[NonNegativeInt, NonNegativeInt]


_ENTRIES = TypeAdapter(dict[str, _Entry], config={"extra": "ignore"})
_METADATA = TypeAdapter(dict[str, str])


class SafetensorsFile(TensorSource):
    format_name = "safetensors"
    magic = rb".{4}\x00{4}\s*\{"  # A 64-bit length whose high bytes are zero, then a JSON object.

    def __init__(self, file: ByteSource, *, allow_model: bool = False) -> None:
        self.name = file.name
        self._read = file.read
        self.data_start = 8 + int.from_bytes(file.read_prefix(8), "little")
        if self.data_start > file.size:
            raise AdapterError(f"{file.name} is truncated or damaged (it ends within its header)")
        if self.data_start > limits.MAX_HEADER_BYTES:
            limit = f"{limits.MAX_HEADER_BYTES >> 20} MiB"
            raise limits.SizeLimitError(f"{file.name}'s header is over the limit of {limit}")
        self.header = bytes(file.read(8, self.data_start))
        if len(self.header) <= _MAX_CACHED_HEADER_BYTES:
            self.signature = self.header
        data_size = file.size - self.data_start
        with limits.translate_parse_errors(file.name):
            parse = _parse_header if self.signature else _parse_header.__wrapped__
            self.metadata, self._entries, self.infos = parse(self.header, data_size)
        if trailing_size := data_size - sum(info.byte_count for info in self.infos.values()):
            self.skip_messages = [f"{trailing_size:,} bytes after its last tensor were not read"]

    def read_tensors(self, names: Collection[str]) -> dict[str, Tensor]:
        """Read `names`, with one read for every run of adjacent tensors."""
        runs: list[list[tuple[int, int, str]]] = []
        for span in sorted((*self._get_byte_range(name), name) for name in names):
            if runs and runs[-1][-1][1] == span[0]:
                runs[-1].append(span)
            else:
                runs.append([span])
        tensors = {}
        for run in runs:
            offset = run[0][0]
            data = memoryview(self._read(offset, run[-1][1]))
            for start, stop, name in run:
                tensors[name] = self._decode_tensor(name, data[start - offset : stop - offset])
        return tensors

    def save_patched_copy(self, tensors: Iterable[tuple[str, Tensor]], path: Path) -> None:
        """Write `tensors`, then copy the other bytes, so `path` never contains a replaced value."""
        unchanged = {name: self._get_byte_range(name) for name in self.infos}
        with path.open("wb") as file:
            for name, tensor in tensors:
                entry = self._entries[name]
                values = tensor.to("cpu", _DTYPES[entry.dtype]).reshape(math.prod(entry.shape))
                file.seek(self._get_byte_range(name)[0])
                file.write(values.contiguous().view(torch.uint8).numpy().data)
                unchanged.pop(name, None)
            for start, stop in [(0, self.data_start), *sorted(unchanged.values())]:
                file.seek(start)
                for offset in range(start, stop, _COPY_CHUNK_BYTES):
                    file.write(self._read(offset, min(offset + _COPY_CHUNK_BYTES, stop)))

    def _get_byte_range(self, name: str) -> tuple[int, int]:
        start, stop = self._entries[name].data_offsets
        return self.data_start + start, self.data_start + stop

    def _decode_tensor(self, name: str, data: memoryview) -> Tensor:
        entry = self._entries[name]
        dtype = _DTYPES.get(entry.dtype)
        if dtype is None:
            raise AdapterError(f"{name[:200]} has the unknown type {entry.dtype[:20]}")
        values = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)
        return values.view(entry.shape)


@lru_cache(maxsize=64)
def _parse_header(
    header: bytes, data_size: int
) -> tuple[Mapping[str, str], Mapping[str, _Entry], dict[str, TensorInfo]]:
    raw_entries = json.loads(header)
    fields = _METADATA.validate_python(raw_entries.pop("__metadata__", None) or {})
    metadata = {escape_surrogates(name): escape_surrogates(text) for name, text in fields.items()}
    limits.check_tensor_count("its header", len(raw_entries))
    entries = _ENTRIES.validate_python(limits.sanitize_names(raw_entries))
    infos = {name: _get_tensor_info(entry) for name, entry in entries.items()}
    # Overlapping tensors could claim far more memory than the file has bytes.
    spans = sorted(entry.data_offsets for entry in entries.values())
    *boundaries, end = [0, *(stop for _, stop in spans)]
    if boundaries != [start for start, _ in spans] or end > data_size:
        raise ValueError("its tensors do not cover its bytes exactly")
    return metadata, entries, infos


def _get_tensor_info(entry: _Entry) -> TensorInfo:
    size = entry.data_offsets[1] - entry.data_offsets[0]
    dtype = _DTYPES.get(entry.dtype)
    if len(entry.shape) > limits.MAX_DIMENSIONS or max(entry.shape, default=0) >= 2**62 or size < 0:
        raise ValueError("a tensor has an impossible shape or offset")
    if dtype and size != math.prod(entry.shape) * dtype.itemsize:
        raise ValueError("a tensor's shape does not fit its bytes")
    return TensorInfo(entry.shape, bool(dtype and dtype.is_floating_point), size)
