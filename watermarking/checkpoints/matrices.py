"""A checkpoint's weight matrices by normalized module name, read and dequantized on demand.

To add a quantization scheme, list it in SCHEMES. GGUF's reader dequantizes its block types itself.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import PurePosixPath
from typing import NamedTuple

import torch
from torch import Tensor

from watermarking.adapters.wrappers import strip_wrappers
from watermarking.checkpoints.hub_kernels import block_hub_kernels
from watermarking.containers.gguf import GgufFile
from watermarking.containers.limits import translate_parse_errors
from watermarking.containers.source import TensorSource
from watermarking.dialects.name_tables import (
    GgufSettings,
    create_name_translator,
    deinterleave_rows,
)
from watermarking.errors import AdapterError
from watermarking.module_names import normalize_module_name

_UNSUPPORTED_SUFFIXES = (
    "qweight",
    "scale_weight",
    "scales",
    "weight_packed",
    "weight_scale",
    "weight_scale_inv",
)
"""These mark a module that is quantized by a scheme such as GPTQ, AWQ, MLX or scaled FP8."""
_4BIT_STATE = (
    "weight.absmax",
    "weight.nested_absmax",
    "weight.nested_quant_map",
    "weight.quant_map",
    "weight.quant_state.bitsandbytes__fp4",
    "weight.quant_state.bitsandbytes__nf4",
)
_MatrixLoader = Callable[[int], Tensor]
"""Takes the maximum entry count of any tensor that it may read, since shapes are untrusted."""
Matrices = dict[str, _MatrixLoader]
"""Matrices are float32, with convolutions flattened, in the stored orientation."""
_TensorIndex = Mapping[str, tuple[TensorSource, str]]
"""A tensor's file and its name there. A weight and its scales can be in different shards."""

# The prefixes of Hugging Face encoders in single-file SD, SDXL, SD3 and Flux checkpoints.
_ENCODER_PREFIXES = {
    "cond_stage_model.transformer.": "text_encoder.",
    "conditioner.embedders.0.transformer.": "text_encoder.",
    "text_encoders.clip_l.transformer.": "text_encoder.",
    "text_encoders.clip_g.transformer.": "text_encoder_2.",
    "text_encoders.t5xxl.transformer.": "text_encoder_2.",
}
# PEFT's wrappers around a module whose full weight it saves, with or without an adapter's name.
_PEFT_WRAPPER = re.compile(r"\.(?:base_layer|modules_to_save(?:\.[^.]+)?)$")


class QuantizationScheme(NamedTuple):
    """Tensors are identified by the suffix after the module's name, such as `weight.absmax`."""

    marker: str
    """The suffix whose presence shows that a module uses this scheme."""
    suffixes: tuple[str, ...]
    dequantize: Callable[[Mapping[str, Tensor]], Tensor]
    """Maps the tensors, by suffix, to a float32 matrix."""


def _dequantize_8bit(tensors: Mapping[str, Tensor]) -> Tensor:
    """Dequantize bitsandbytes LLM.int8: int8 weights with one absolute maximum per row."""
    weight = tensors["weight"].flatten(1)
    return weight.float() * tensors["SCB"].float().view(len(weight), 1) / 127


def _dequantize_4bit(tensors: Mapping[str, Tensor]) -> Tensor:
    """Dequantize bitsandbytes NF4 or FP4, with or without double quantization."""
    if find_spec("bitsandbytes") is None:
        raise AdapterError("4-bit weights need bitsandbytes: install the `4bit` extra")
    with block_hub_kernels():
        from bitsandbytes import functional

    packed = tensors["weight"].flatten(1)
    state_tensors = {suffix: tensors[suffix] for suffix in _4BIT_STATE if suffix in tensors}
    state = functional.QuantState.from_dict(state_tensors, packed.device)
    # The kernels do not validate the sizes in the state, which come from an untrusted file.
    block_count = state.absmax.numel()
    is_valid = state.shape.numel() == 2 * packed.nbytes <= block_count * state.blocksize
    if nested := state.state2:
        is_valid &= nested.absmax.dtype == nested.code.dtype == torch.float32
        is_valid &= nested.blocksize == nested.code.numel() == 256
        is_valid &= block_count <= 256 * nested.absmax.numel()
    if not is_valid or min(state.shape) <= 0:
        raise ValueError("a 4-bit weight does not fit its state")
    weight: Tensor = functional.dequantize_4bit(packed, state)
    return weight.flatten(1).float()


SCHEMES = (
    QuantizationScheme("SCB", ("weight", "SCB"), _dequantize_8bit),
    QuantizationScheme("weight.absmax", ("weight", *_4BIT_STATE), _dequantize_4bit),
)


class MatrixSizeError(AdapterError):
    """A matrix is empty, or has more entries than the caller allows."""


def index_matrices(sources: Mapping[str, TensorSource]) -> Matrices:
    """Index `sources`, given by path in the model. A subdirectory is a pipeline component."""
    entries = [
        (".".join([*PurePosixPath(path).parent.parts, name]), (source, name))
        for path, source in sources.items()
        for name in source.infos
    ]
    index = dict(entries)
    name_counts = Counter(name for name, _ in entries)
    loaders = _create_loaders(index)
    loaders |= {name: _raise_duplicate for name in loaders if name_counts[f"{name}.weight"] > 1}
    gguf = next((source for source in sources.values() if isinstance(source, GgufFile)), None)
    matrices: Matrices = {}
    for name, load in _translate_gguf(gguf, loaders) if gguf else _translate_names(loaders, index):
        module = normalize_module_name(name)
        matrices[module] = _raise_duplicate if module in matrices else load
    return matrices


def _create_loaders(index: _TensorIndex) -> Matrices:
    markers = {scheme.marker for scheme in SCHEMES}
    loaders: Matrices = {}
    for name, (source, stored_name) in index.items():
        module, _, suffix = name.rpartition(".")
        if suffix in _UNSUPPORTED_SUFFIXES:
            loaders[module] = _raise_unsupported
        elif suffix in markers or (suffix == "weight" and len(source.infos[stored_name].shape) > 1):
            loaders.setdefault(module, partial(_load_matrix, index, module))
    return loaders


def _load_matrix(index: _TensorIndex, module: str, max_entries: int) -> Tensor:
    def read_tensor(suffix: str) -> Tensor:
        name = f"{module}.{suffix}"
        source, stored_name = index[name]
        info = source.infos[stored_name]
        if not 0 < math.prod(info.shape) <= max_entries or info.byte_count > 8 * max_entries:
            raise MatrixSizeError(f"the size of its {name[:200]} is unlike the base's")
        return source.read_tensors([stored_name])[stored_name].contiguous()

    for scheme in SCHEMES:
        if location := index.get(f"{module}.{scheme.marker}"):
            suffixes = [suffix for suffix in scheme.suffixes if f"{module}.{suffix}" in index]
            with translate_parse_errors(location[0].name):
                return scheme.dequantize({suffix: read_tensor(suffix) for suffix in suffixes})
    weight = read_tensor("weight").flatten(1)
    return weight.float() if weight.is_floating_point() else _raise_unsupported(max_entries)


def _raise_unsupported(_: int) -> Tensor:
    raise AdapterError("it is quantized other than by bitsandbytes or as GGUF: dequantize it first")


def _raise_duplicate(_: int) -> Tensor:
    raise AdapterError("it holds one of the key's modules twice, and either could be a decoy")


def _translate_gguf(source: GgufFile, loaders: Matrices) -> Iterator[tuple[str, _MatrixLoader]]:
    """Yield the loaders under transformers' module names and row order."""
    settings = GgufSettings(source.metadata)

    def load_deinterleaved(load: _MatrixLoader, module: str, max_entries: int) -> Tensor:
        rows = load(max_entries)
        with translate_parse_errors(source.name):
            return deinterleave_rows(rows, len(rows) // settings.get_head_count(module))

    for stored_name, load in loaders.items():
        if module := settings.translate_name(stored_name):
            is_interleaved = settings.is_interleaved(module)
            yield module, partial(load_deinterleaved, load, module) if is_interleaved else load


def _translate_names(loaders: Matrices, index: _TensorIndex) -> Iterator[tuple[str, _MatrixLoader]]:
    """Yield the loaders under diffusers' module names, with fused projections split."""
    translate = create_name_translator(loaders)

    def load_part(load: _MatrixLoader, name: str, part_name: str, max_entries: int) -> Tensor:
        weight = load(max_entries)  # The shape of a 4-bit weight is known only after loading.
        rows = translate(name, (weight.shape[0], weight.shape[1])).get(part_name)
        return torch.cat([weight[run.start : run.stop] for run in rows]) if rows else weight

    for module, load in loaders.items():
        source, stored_name = index.get(f"{module}.weight", (None, ""))
        outputs, inputs, *_ = (*source.infos[stored_name].shape, 0, 0) if source else (0, 0)
        prefix = next(filter(module.startswith, _ENCODER_PREFIXES), "")
        name = _ENCODER_PREFIXES.get(prefix, "") + module.removeprefix(prefix)
        name = _PEFT_WRAPPER.sub("", strip_wrappers(name))
        for part_name in translate(name, (outputs, inputs)):
            yield part_name, partial(load_part, load, name, part_name)
