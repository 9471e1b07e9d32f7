"""The zip and legacy formats of `torch.save`, with their tensors named at any nesting depth."""

import io
import math
import re
import struct
import zipfile
import zlib
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from watermarking.containers import limits
from watermarking.containers.pickle_decoder import PickleDecoder, TensorRecord
from watermarking.containers.source import ByteSource, TensorInfo, TensorSource
from watermarking.errors import AdapterError, NotAnAdapterError, SkipCode
from watermarking.module_names import MAX_ALIASES

_FACTOR_NAMES = re.compile(rb"lora|hada_|lokr_|ia3_", re.IGNORECASE)
_TORCH_MEMBER = re.compile(rb"[^/]+/(?:data\.pkl|data/\d*|byteorder|version|\.\w+|\.data/\w*|)")
_WRAPPER_KEY = re.compile(r"model|module|\w*state_dict")
_TEXT_ENCODER_KEY = re.compile(r"text_encoder(?:_\d)?")
_ZIP_MAGIC = b"PK\x03\x04"
_LEGACY_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_LOCAL_HEADER = struct.Struct("<26xHH")
"""A zip member's header. It ends with the lengths of the two fields that precede the data."""
_OVER_LIMIT = f"is over the limit of {limits.MAX_PICKLE_BYTES >> 20} MiB"
_ReadStorage = Callable[[str, range], bytearray | memoryview]
"""Returns a byte range of the storage with a given key."""


class PickleFile(TensorSource):
    format_name = "pickle"
    magic = _ZIP_MAGIC + rb"|\x80"

    def __init__(self, file: ByteSource, *, allow_model: bool = False) -> None:
        """Open a local pickle whatever its prefix: opening reads all names and no tensors."""
        file.require_path()
        if file.size > limits.MAX_ADAPTER_BYTES and not allow_model:
            self.require_adapter(file.name, file.read_prefix(limits.SNIFF_BYTES))
        limits.check_file_size(file.name, file.size)
        self.name = file.name
        self.metadata = {}
        with limits.translate_parse_errors(file.name):
            open_format = _open_zip if file.read_prefix(4) == _ZIP_MAGIC else _open_legacy
            self._root, decoder, self._read_storage = open_format(file)
        if not isinstance(self._root, dict | list | tuple):
            raise NotAnAdapterError(f"{file.name} holds no named tensors")
        self._records = limits.sanitize_names(_name_tensors(file.name, self._root))
        self.infos = {}
        claimed_size = 0
        for name, record in self._records.items():
            size = math.prod(record.shape) * record.dtype.itemsize
            self.infos[name] = TensorInfo(record.shape, record.dtype.is_floating_point, size)
            # A strided view can claim far more elements than the file stores, or span all of them.
            claimed_size += max(size, record.byte_range.stop - record.byte_range.start)
        limits.check_expansion(file.name, claimed_size, file.size)
        unnamed_count = decoder.tensor_count - len(set(self._records.values()))
        if unread_count := unnamed_count + decoder.undecoded_count:
            message = f"{unread_count} objects in its pickle could hold weights and were not read"
            self.skip_messages = [message]

    @staticmethod
    def require_adapter(file_name: str, prefix: bytes) -> None:
        if len(prefix) < limits.SNIFF_BYTES:
            return
        if prefix.startswith(_ZIP_MAGIC):
            first_member = prefix[30 : 30 + int.from_bytes(prefix[26:28], "little")]
            if not _TORCH_MEMBER.fullmatch(first_member):
                message = f"{file_name} is a zip archive, whose members are not read"
                raise NotAnAdapterError(message, code=SkipCode.ARCHIVE)
            is_compressed = prefix[8:10] != bytes(2)
            if is_compressed or not first_member.endswith(b"/data.pkl"):
                return  # It was repacked, so its tensor names are not visible in `prefix`.
        if not _FACTOR_NAMES.search(prefix):
            message = f"{file_name} names no LoRA factors in its first {len(prefix) >> 10} KiB"
            is_model = prefix.count(b".weight") > 1
            raise NotAnAdapterError(message, code=SkipCode.CHECKPOINT if is_model else None)

    @property
    def contains_only_tensors(self) -> bool:
        """Whether it is one flat dict of named tensors, so that `save_copy` loses nothing."""
        is_flat = isinstance(self._root, dict) and self._root == self._records
        return is_flat and not self.skip_messages

    def read_tensors(self, names: Collection[str]) -> dict[str, Tensor]:
        with limits.translate_parse_errors(self.name):
            return {name: self._read_tensor(self._records[name]) for name in names}

    def save_copy(self, tensors: Mapping[str, Tensor], path: Path) -> None:
        """Save a file that contains only tensors, with some replaced or added."""
        if not self.contains_only_tensors:
            raise AdapterError(f"{self.name} holds more than tensors, and cannot be rewritten")
        saved: dict[str, Tensor] = OrderedDict() if isinstance(self._root, OrderedDict) else {}
        for name, tensor in (self.read_tensors(self.infos) | dict(tensors)).items():
            # Copy, because a pickled view would include its entire storage.
            saved[name] = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        torch.save(saved, path)

    def _read_tensor(self, record: TensorRecord) -> Tensor:
        if not record.byte_range:
            return torch.empty(record.shape, dtype=record.dtype)
        data = self._read_storage(record.storage.key, record.byte_range)
        return torch.frombuffer(data, dtype=record.dtype).as_strided(record.shape, record.strides)


def _name_tensors(file_name: str, root: object) -> dict[str, TensorRecord]:
    """Return the tensors under `root`, named without the keys of the dicts that wrap them.

    A dict that repeats an earlier one's names, such as an average of the weights, gets the prefix
    `module.`, which is a known wrapper. So both are tested, and neither can hide the other.
    """
    records: dict[str, TensorRecord] = {}
    for keys, tensors in _walk_containers(root):
        prefix = _get_name_prefix(keys, tensors)
        limits.check_tensor_count(file_name, len(records) + len(tensors))
        for _ in range(MAX_ALIASES):
            if not any(prefix + key in records for key in tensors):
                records |= {prefix + key: record for key, record in tensors.items()}
                break
            prefix = f"module.{prefix}"
    return records


def _walk_containers(root: object) -> Iterator[tuple[tuple[str, ...], dict[str, TensorRecord]]]:
    """Yield the key path and direct tensors of every container, breadth first and once."""
    queue: deque[tuple[tuple[str, ...], Any]] = deque([((), root)])
    visited = {id(root)}
    while queue:
        keys, container = queue.popleft()
        tensors = {}
        items = container.items() if isinstance(container, dict) else enumerate(container)
        for key, value in items:
            is_new_container = isinstance(value, dict | list | tuple) and id(value) not in visited
            if isinstance(value, TensorRecord):
                tensors[str(key)] = value
            elif is_new_container and value and len(keys) < limits.MAX_PICKLE_DEPTH:
                visited.add(id(value))
                queue.append(((*keys, str(key)), value))
        if tensors:
            yield keys, tensors


def _get_name_prefix(keys: tuple[str, ...], tensor_keys: Collection[str]) -> str:
    if not any(key.count(".") > 1 for key in tensor_keys):
        prefix_keys = [key for key in keys if not _WRAPPER_KEY.fullmatch(key)]
    elif any(key.startswith(("text_encoder", "lora_te")) for key in tensor_keys):
        prefix_keys = []
    else:
        # It is a state dict, whose names are complete except for the pipeline component.
        prefix_keys = [key for key in keys if _TEXT_ENCODER_KEY.fullmatch(key)]
    return "".join(f"{key}." for key in prefix_keys)[: limits.MAX_NAME_LENGTH]


def _open_legacy(file: ByteSource) -> tuple[object, PickleDecoder, _ReadStorage]:
    """Decode five pickles, then locate the storages, which follow 8-byte element counts."""
    decoder = PickleDecoder(file.name, file.read_prefix(limits.MAX_PICKLE_BYTES))
    if decoder.decode_next() != _LEGACY_MAGIC_NUMBER:
        message = f"{file.name} is a pickle that torch.save did not write"
        raise NotAnAdapterError(message, code=SkipCode.UNSUPPORTED)
    _version, _system, value, storage_keys = (decoder.decode_next() for _ in range(4))
    if not all(isinstance(key, str) for key in storage_keys):
        raise TypeError("a storage's key is not a string")
    starts = {}
    position = decoder.stream.tell()
    for key in storage_keys:
        starts[key] = position + 8
        position = starts[key] + decoder.storages[key].byte_count
    if starts.keys() != decoder.storages.keys() or position > file.size:
        raise ValueError("it ends before its last storage")

    def read_storage(key: str, byte_range: range) -> bytearray | memoryview:
        return file.read(starts[key] + byte_range.start, starts[key] + byte_range.stop)

    return value, decoder, read_storage


def _open_zip(file: ByteSource) -> tuple[object, PickleDecoder, _ReadStorage]:
    """Decode data.pkl, and check that every storage that it names is in the archive."""
    archive = _Archive(file)
    pickle_size = archive.members["data.pkl"].file_size
    if pickle_size > limits.MAX_PICKLE_BYTES:
        raise limits.SizeLimitError(f"{file.name}'s data.pkl {_OVER_LIMIT}")
    unpacked_size = sum(member.file_size for member in archive.members.values())
    limits.check_expansion(file.name, unpacked_size, file.size)
    has_byte_order = "byteorder" in archive.members
    if has_byte_order and bytes(archive.read_member("byteorder", range(3))) == b"big":
        raise AdapterError(f"{file.name} is big-endian", code=SkipCode.UNSUPPORTED)
    decoder = PickleDecoder(file.name, bytes(archive.read_member("data.pkl", range(pickle_size))))
    value = decoder.decode_next()
    for key, storage in decoder.storages.items():
        if archive.members[f"data/{key.lower()}"].file_size < storage.byte_count:
            raise ValueError("a storage is shorter than its pickle says")
    return value, decoder, lambda key, span: archive.read_member(f"data/{key.lower()}", span)


class _BoundedFile(io.FileIO):
    """Limits reads, since `zipfile` reads a central directory of any stated size in one call."""

    def read(self, size: int | None = -1, /) -> bytes:
        if (size or 0) > limits.MAX_PICKLE_BYTES:
            raise limits.SizeLimitError(f"its zip directory {_OVER_LIMIT}")
        return super().read(size)


class _Archive:
    """A zip's members as torch reads them: by range, in either case, and with no checksum."""

    def __init__(self, file: ByteSource) -> None:
        with _BoundedFile(file.require_path()) as stream, zipfile.ZipFile(stream) as archive:
            entries = archive.infolist()
        root = entries[0].filename.lower().partition("/")[0] + "/" if entries else ""
        entries = [entry for entry in entries if entry.filename.lower().startswith(root)]
        self.members = {entry.filename.lower().removeprefix(root): entry for entry in entries}
        if "data.pkl" not in self.members:
            message = f"{file.name} is a zip archive, whose members are not read"
            raise NotAnAdapterError(message, code=SkipCode.ARCHIVE)
        # In any of these cases torch could load other members than those that are tested.
        if len(self.members) < len(entries):
            raise ValueError("two of its members have one name")
        if not 0 <= min(entry.header_offset for entry in entries) < 2**10:
            raise ValueError("other data precedes its members")
        if sum(entry.compress_size for entry in entries) > file.size:
            raise ValueError("its members overlap")
        self._file = file
        self._inflate_cached = cache(self._inflate_member)

    def read_member(self, name: str, byte_range: range) -> bytearray | memoryview:
        if self.members[name].compress_type == zipfile.ZIP_STORED:
            return self._read_raw_bytes(name, byte_range)
        return self._inflate_cached(name)[byte_range.start : byte_range.stop]

    def _read_raw_bytes(self, name: str, byte_range: range) -> bytearray | memoryview:
        header_start = self.members[name].header_offset
        header_stop = header_start + _LOCAL_HEADER.size
        start = header_stop + sum(_LOCAL_HEADER.unpack(self._file.read(header_start, header_stop)))
        if start + byte_range.stop > self._file.size:
            raise ValueError("it ends within a member")
        return self._file.read(start + byte_range.start, start + byte_range.stop)

    def _inflate_member(self, name: str) -> memoryview:
        member = self.members[name]
        if member.compress_type != zipfile.ZIP_DEFLATED:
            raise ValueError("a member is compressed in a way that torch cannot read")
        compressed = self._read_raw_bytes(name, range(member.compress_size))
        # A max_length of 0 would mean no limit.
        data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(compressed, member.file_size + 1)
        if len(data) != member.file_size:
            raise ValueError("a member does not have its stated size")
        return memoryview(bytearray(data))
