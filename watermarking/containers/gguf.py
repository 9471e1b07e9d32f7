"""GGUF files, parsed by llama.cpp's reader."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor

from watermarking.containers import limits
from watermarking.containers.limits import SizeLimitError
from watermarking.containers.source import ByteSource, TensorInfo, TensorSource
from watermarking.errors import AdapterError, NotAnAdapterError, SkipCode

_MAX_ADAPTER_HEADER_VALUES = 150_000
"""Enough for 20,000 tensors. Only a full model, which lists its vocabulary, has more."""
_MAX_MODEL_HEADER_VALUES = 4_000_000
_FIELDS = (gguf.Keys.General.ARCHITECTURE, gguf.Keys.Adapter.LORA_ALPHA, "head_count", "count_kv")


class _BoundedReader(gguf.GGUFReader):
    """Limits the values read, since the library trusts every count in the header."""

    def __init__(self, path: Path, max_values: int) -> None:
        self._value_count = 0
        self._max_values = max_values
        super().__init__(path)

    def _get(self, *args: Any, **kwargs: Any) -> Any:
        self._value_count += 1
        if self._value_count > self._max_values:
            raise SizeLimitError(f"its header is over the limit of {self._max_values:,} values")
        return super()._get(*args, **kwargs)


class GgufFile(TensorSource):
    format_name = "gguf"
    magic = b"GGUF"

    def __init__(self, file: ByteSource, *, allow_model: bool = False) -> None:
        self.name = file.name
        path = file.require_path()
        prefix = file.read_prefix(limits.SNIFF_BYTES)
        max_header_values = _MAX_MODEL_HEADER_VALUES
        if _is_adapter(prefix) or not allow_model:
            self.require_adapter(file.name, prefix)
            limits.check_file_size(file.name, file.size)
            max_header_values = _MAX_ADAPTER_HEADER_VALUES
        with limits.translate_parse_errors(file.name):
            reader = _BoundedReader(path, max_header_values)
            keys = [key for key in reader.fields if key.endswith(_FIELDS)]
            self.metadata = {key: str(reader.fields[key].contents()) for key in keys}
        self._tensors = limits.sanitize_names({tensor.name: tensor for tensor in reader.tensors})
        self.infos = {
            name: TensorInfo(tuple(reversed(tensor.shape.tolist())), True, tensor.n_bytes)
            for name, tensor in self._tensors.items()
        }
        if sum(info.byte_count for info in self.infos.values()) > file.size:
            raise AdapterError(f"{file.name} claims larger tensors than it stores")

    @staticmethod
    def require_adapter(file_name: str, prefix: bytes) -> None:
        if not _is_adapter(prefix):
            message = f"{file_name} is a whole model in GGUF, with no LoRA factors"
            raise NotAnAdapterError(message, code=SkipCode.CHECKPOINT)

    def read_tensors(self, names: Collection[str]) -> dict[str, Tensor]:
        tensors = {}
        with limits.translate_parse_errors(self.name):
            for name in names:
                values = gguf.dequantize(self._tensors[name].data, self._tensors[name].tensor_type)
                tensors[name] = torch.from_numpy(np.array(values, np.float32))
        return tensors


def _is_adapter(prefix: bytes) -> bool:
    return b"adapter.type" in prefix or b".lora_a" in prefix
