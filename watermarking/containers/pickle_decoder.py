"""Decoding a pickle's opcodes into plain containers and tensor location records.

`torch.load` bounds neither time nor memory, even with `weights_only`: it calls `bytearray` and
`torch.Tensor` with sizes from the file, and hashes keys of any depth. This decoder calls nothing
that a file names, and does constant work per opcode.
"""

import math
import pickletools
from collections import OrderedDict
from dataclasses import dataclass
from io import BytesIO
from typing import Any

import torch

from watermarking.containers import limits
from watermarking.containers.limits import MAX_NAME_LENGTH, MAX_PICKLE_OPCODES
from watermarking.errors import AdapterError

_DTYPES = {name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}
_SCALAR_TYPES = ("Double", "Float", "Half", "BFloat16", "Long", "Int", "Short", "Bool")
_STORAGE_DTYPES = {f"{name}Storage": _DTYPES[name.lower()] for name in _SCALAR_TYPES} | {
    "ComplexFloatStorage": torch.complex64,
    "ComplexDoubleStorage": torch.complex128,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "UntypedStorage": torch.uint8,
    "QInt8Storage": torch.int8,
    "QUInt8Storage": torch.uint8,
    "QInt32Storage": torch.int32,
}
_TENSOR_PACKAGES = ("torch", "numpy")
_DATA_CLASSES = {
    "_codecs.encode",
    "argparse.Namespace",
    "builtins.bytearray",
    "builtins.bytes",
    "builtins.complex",
    "builtins.set",
    "collections.Counter",
    "collections.OrderedDict",
    "numpy._core.multiarray.scalar",
    "numpy.core.multiarray.scalar",
    "numpy.dtype",
    "pathlib.PosixPath",
    "pathlib.WindowsPath",
    "torch.device",
}
"""Their instances are never weights."""

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_OPAQUE = object()
"""Placeholder for any value that is not decoded."""


@dataclass(frozen=True, slots=True)
class StorageRecord:
    key: str
    dtype: torch.dtype
    byte_count: int


@dataclass(frozen=True, slots=True, eq=False)
class TensorRecord:
    storage: StorageRecord
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def byte_range(self) -> range:
        """The bytes of its storage from its first element to its last."""
        if not math.prod(self.shape):
            return range(0)
        last = sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        item_size = self.dtype.itemsize
        return range(self.offset * item_size, (self.offset + last + 1) * item_size)


@dataclass(frozen=True, slots=True)
class _Global:
    module: str
    name: str


class PickleDecoder:
    """Decodes consecutive pickles from `data`, which share one limit on opcodes."""

    def __init__(self, file_name: str, data: bytes) -> None:
        self.storages: dict[str, StorageRecord] = {}
        self.stream = BytesIO(data)
        self.tensor_count = 0
        self.undecoded_count = 0
        """Number of undecoded objects that could be or modify a tensor."""
        self._file_name = file_name
        self._opcode_count = 0

    def decode_next(self) -> Any:
        """Return the next pickle's value. Every dict in it has only `str` keys."""
        self._stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}
        for opcode, argument, _ in pickletools.genops(self.stream):
            self._opcode_count += 1
            if self._opcode_count > MAX_PICKLE_OPCODES:
                message = f"{self._file_name} is over the limit of {MAX_PICKLE_OPCODES:,} opcodes"
                raise limits.SizeLimitError(message)
            self._apply_opcode(opcode.name, argument)
        return self._stack.pop()

    def _apply_opcode(self, opcode: str, argument: Any) -> None:
        stack = self._stack
        match opcode:
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                index = len(self._memo) if argument is None else argument
                if index > MAX_PICKLE_OPCODES:
                    raise ValueError(f"the memo index {index} is out of range")
                self._memo[index] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(self._memo[argument])
            case "MARK":
                self._marks.append(len(stack))
            case "TUPLE":
                stack.append(tuple(self._pop_items(self._marks.pop())))
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(self._pop_items(len(stack) - int(opcode[-1]))))
            case "EMPTY_LIST":
                stack.append([])
            case "EMPTY_DICT":
                stack.append({})
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = [stack.pop()] if opcode == "APPEND" else self._pop_items(self._marks.pop())
                if stack[-1] is not _OPAQUE:
                    stack[-1].extend(items)
            case "SETITEM" | "SETITEMS":
                self._set_items(len(stack) - 2 if opcode == "SETITEM" else self._marks.pop())
            case "GLOBAL":
                stack.append(self._resolve_global(*argument.split(" ", 1)))
            case "STACK_GLOBAL":
                stack.append(self._resolve_global(*self._pop_items(len(stack) - 2)))
            case "BINPERSID":
                stack.append(self._record_storage(stack.pop()))
            case "REDUCE" | "NEWOBJ":
                stack.append(self._decode_call(*self._pop_items(len(stack) - 2)))
            case "BUILD":
                stack.pop()
                if isinstance(stack[-1], TensorRecord | StorageRecord):
                    self.undecoded_count += 1
            case "BININT" | "BININT1" | "BININT2" | "LONG1" | "BINFLOAT":
                stack.append(argument)
            case "BINUNICODE" | "SHORT_BINUNICODE" | "BINSTRING" | "SHORT_BINSTRING":
                if len(argument) > MAX_NAME_LENGTH:
                    # Truncated, since comparing keys takes time. The offset keeps them distinct.
                    argument = f"{argument[:MAX_NAME_LENGTH]}...{self.stream.tell()}"
                stack.append(argument)
            case "NONE" | "NEWTRUE" | "NEWFALSE" | "EMPTY_TUPLE":
                stack.append(_CONSTANTS[opcode])
            case "BINBYTES" | "SHORT_BINBYTES" | "BYTEARRAY8" | "EMPTY_SET":
                stack.append(_OPAQUE)
            case _ if opcode not in ("PROTO", "FRAME", "STOP"):
                raise ValueError(f"the opcode {opcode} is not one that torch.save writes")

    def _pop_items(self, index: int) -> list[Any]:
        if not 0 <= index <= len(self._stack):
            raise ValueError("the pickle's stack underflows")
        items = self._stack[index:]
        del self._stack[index:]
        return items

    def _set_items(self, index: int) -> None:
        items = self._pop_items(index)
        target = self._stack[-1]
        if target is not _OPAQUE:
            for key, value in zip(items[::2], items[1::2], strict=True):
                # Hashing a nested tuple can take exponential time, so other keys are numbered.
                target[key if isinstance(key, str) else f"[{len(target)}]"] = value

    def _resolve_global(self, module: str, name: str) -> _Global:
        if not (isinstance(module, str) and isinstance(name, str)):
            raise TypeError("a global's name is not a string")
        module = "builtins" if module == "__builtin__" else module[:MAX_NAME_LENGTH]
        name = name[:MAX_NAME_LENGTH]
        package = module.partition(".")[0]
        if package not in _TENSOR_PACKAGES and f"{module}.{name}" not in _DATA_CLASSES:
            raise AdapterError(f"{self._file_name} is a pickle that would run code")
        return _Global(module, name)

    def _record_storage(self, persistent_id: Any) -> StorageRecord:
        kind, storage_class, key, _, element_count, *view = persistent_id[:7]
        if kind != "storage" or not isinstance(key, str) or view not in ([], [None]):
            raise ValueError("a persistent id is not that of a whole storage")
        dtype = _STORAGE_DTYPES[storage_class.name]
        _require_sizes((element_count,))
        # As in torch, the first record of a key takes precedence.
        record = StorageRecord(key, dtype, element_count * dtype.itemsize)
        return self.storages.setdefault(key, record)

    def _decode_call(self, function: _Global, arguments: Any) -> object:
        if function.name == "_rebuild_from_type_v2":
            function, _, arguments, _ = arguments
        path = f"{function.module}.{function.name}"
        match path:
            case "torch._utils._rebuild_tensor" | "torch._utils._rebuild_tensor_v2":
                return self._record_tensor(arguments, arguments[0].dtype)
            case "torch._utils._rebuild_tensor_v3":
                return self._record_tensor(arguments, _DTYPES[arguments[6].name])
            case "torch._utils._rebuild_parameter" | "torch._utils._rebuild_parameter_with_state":
                return arguments[0]
            case "torch.Size":
                return arguments[0]
            case "collections.OrderedDict" if not arguments:
                return OrderedDict()
        if path not in _DATA_CLASSES:
            self.undecoded_count += 1
        return _OPAQUE

    def _record_tensor(self, arguments: Any, dtype: torch.dtype) -> TensorRecord:
        storage, offset, shape, strides = arguments[:4]
        is_valid_shape = len(shape) == len(strides) <= limits.MAX_DIMENSIONS
        if not (is_valid_shape and isinstance(storage, StorageRecord)):
            raise ValueError("a tensor has an impossible storage or shape")
        _require_sizes((offset, *shape, *strides))
        record = TensorRecord(storage, dtype, offset, tuple(shape), tuple(strides))
        if record.byte_range.stop > storage.byte_count:
            raise ValueError("a tensor extends past its storage")
        self.tensor_count += 1
        return record


def _require_sizes(values: tuple[object, ...]) -> None:
    if not all(type(value) is int and 0 <= value < 2**62 for value in values):
        raise ValueError("a size, offset or stride is not a valid integer")
