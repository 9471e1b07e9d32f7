"""Translation of original module names to those of diffusers, and of GGUF's to transformers'.

To add a diffusion family, list its block pattern and a function of normalized names in NAME_TABLES.
diffusers' converters are not usable here: they need the tensors and the base's config, where a
scanner has only a header, and they are not invertible.
"""

import re
from collections.abc import Callable, Iterable, Mapping

from torch import Tensor

from watermarking.dialects.adapter_file import ModuleParts, RowRanges
from watermarking.errors import AdapterError, SkipCode
from watermarking.module_names import normalize_module_name

_UNET_BLOCK = re.compile(r"(?:(input|output)_blocks_(\d{1,3})|middle_block)_(\d)_(.+)")
_RESNET = {
    "in_layers_2": "conv1",
    "out_layers_3": "conv2",
    "emb_layers_1": "time_emb_proj",
    "skip_connection": "conv_shortcut",
}
_UNET_TOP_LEVEL = {
    "input_blocks_0_0": "conv_in",
    "out_2": "conv_out",
    "time_embed_0": "time_embedding.linear_1",
    "time_embed_2": "time_embedding.linear_2",
    "label_emb_0_0": "add_embedding.linear_1",
    "label_emb_0_2": "add_embedding.linear_2",
}

_MMDIT_BLOCK = re.compile(r"(double|single|joint)_blocks_(\d{1,3})_(.+)")
_IMAGE_STREAM = {
    "attn_qkv": "attn.to_q attn.to_k attn.to_v",
    "attn_proj": "attn.to_out.0",
    "attn2_qkv": "attn2.to_q attn2.to_k attn2.to_v",
    "attn2_proj": "attn2.to_out.0",
    "mlp_0": "ff.net.0.proj",
    "mlp_2": "ff.net.2",
    "mod_lin": "norm1.linear",
}
_TEXT_STREAM = {
    "attn_qkv": "attn.add_q_proj attn.add_k_proj attn.add_v_proj",
    "attn_proj": "attn.to_add_out",
    "mlp_0": "ff_context.net.0.proj",
    "mlp_2": "ff_context.net.2",
    "mod_lin": "norm1_context.linear",
}
_SINGLE_STREAM = {
    "linear1": "attn.to_q attn.to_k attn.to_v proj_mlp",
    "linear2": "proj_out",
    "modulation_lin": "norm.linear",
    "processor_qkv": "attn.to_q attn.to_k attn.to_v",
    "processor_proj": "proj_out",
}
_SD3_ALIASES = {"mlp_fc1": "mlp_0", "mlp_fc2": "mlp_2", "adaLN_modulation_1": "mod_lin"}
_MMDIT_TOP_LEVEL = {
    "img_in": "x_embedder",
    "txt_in": "context_embedder",
    "time_in_in_layer": "time_text_embed.timestep_embedder.linear_1",
    "time_in_out_layer": "time_text_embed.timestep_embedder.linear_2",
    "vector_in_in_layer": "time_text_embed.text_embedder.linear_1",
    "vector_in_out_layer": "time_text_embed.text_embedder.linear_2",
    "guidance_in_in_layer": "time_text_embed.guidance_embedder.linear_1",
    "guidance_in_out_layer": "time_text_embed.guidance_embedder.linear_2",
    "final_layer_linear": "proj_out",
}
_STREAM = re.compile(r"(img|x_block|txt|context_block)_(.+)")
_XLABS = re.compile(r"processor_(qkv|proj)([12])")

_GGUF_LLAMA = {
    "token_embd": "model.embed_tokens",
    "output": "lm_head",
    "blk.attn_q": "model.layers.{}.self_attn.q_proj",
    "blk.attn_k": "model.layers.{}.self_attn.k_proj",
    "blk.attn_v": "model.layers.{}.self_attn.v_proj",
    "blk.attn_output": "model.layers.{}.self_attn.o_proj",
    "blk.ffn_gate": "model.layers.{}.mlp.gate_proj",
    "blk.ffn_up": "model.layers.{}.mlp.up_proj",
    "blk.ffn_down": "model.layers.{}.mlp.down_proj",
}
_GGUF_PHI3 = _GGUF_LLAMA | {
    "blk.attn_qkv": "model.layers.{}.self_attn.qkv_proj",
    "blk.ffn_up": "model.layers.{}.mlp.gate_up_proj",
}
_GGUF_GPT2 = {
    "token_embd": "transformer.wte",
    "position_embd": "transformer.wpe",
    "output": "lm_head",
    "blk.attn_qkv": "transformer.h.{}.attn.c_attn",
    "blk.attn_output": "transformer.h.{}.attn.c_proj",
    "blk.ffn_up": "transformer.h.{}.mlp.c_fc",
    "blk.ffn_down": "transformer.h.{}.mlp.c_proj",
}
_T5_ATTENTION = {
    "enc.blk.attn_": "encoder.block.{}.layer.0.SelfAttention.",
    "dec.blk.attn_": "decoder.block.{}.layer.0.SelfAttention.",
    "dec.blk.cross_attn_": "decoder.block.{}.layer.1.EncDecAttention.",
}
_T5_FEED_FORWARD = {
    "enc.blk.ffn_": "encoder.block.{}.layer.1.DenseReluDense.",
    "dec.blk.ffn_": "decoder.block.{}.layer.2.DenseReluDense.",
}
_GGUF_T5 = {
    "token_embd": "shared",
    "output": "lm_head",
    **{prefix + part: path + part for prefix, path in _T5_ATTENTION.items() for part in "qkvo"},
    **{
        prefix + part: path + name
        for prefix, path in _T5_FEED_FORWARD.items()
        for part, name in (("gate", "wi_0"), ("up", "wi_1"), ("down", "wo"))
    },
}
_INTERLEAVED = ("llama", "granite", "smollm3", "mistral3")
"""Their converter reorders every head's query and key rows, for llama.cpp's rotary embedding."""
_LLAMA_COMPATIBLE = ("qwen2", "qwen3", "qwen2vl", "qwen3vl", "gemma", "gemma2", "gemma3", "olmo2")
_ARCHITECTURES = {
    **dict.fromkeys((*_INTERLEAVED, *_LLAMA_COMPATIBLE), _GGUF_LLAMA),
    "phi3": _GGUF_PHI3,
    "gpt2": _GGUF_GPT2,
    "t5": _GGUF_T5,
}
_LAYER = re.compile(r"(?<=blk)\.(\d+)")


def _translate_unet_name(name: str, _shape: tuple[int, int]) -> ModuleParts:
    """Translate a `name` of Stable Diffusion 1, 2 or XL, which all have two layers per block."""
    match = _UNET_BLOCK.fullmatch(name)
    if not match:
        return {f"unet.{_UNET_TOP_LEVEL[name]}": None} if name in _UNET_TOP_LEVEL else {}
    direction, number, position, suffix = match.groups()
    if direction == "input":
        block, layer = divmod(int(number) - 1, 3)
        prefix = f"unet.down_blocks.{block}"
    elif direction == "output":
        block, layer = divmod(int(number), 3)
        prefix = f"unet.up_blocks.{block}"
    else:
        prefix = "unet.mid_block"
        layer = int(position) // 2
    if suffix in _RESNET:
        return {f"{prefix}.resnets.{layer}.{_RESNET[suffix]}": None}
    if suffix in ("op", "conv"):
        return {f"{prefix}.{'down' if suffix == 'op' else 'up'}samplers.0.conv": None}
    return {f"{prefix}.attentions.{layer}.{suffix}": None}


def _translate_mmdit_name(name: str, shape: tuple[int, int]) -> ModuleParts:
    """Translate a `name` of Flux or SD3, and split a fused projection by rows."""
    output_width, input_width = shape
    if name == "final_layer_adaLN_modulation_1":
        return {"transformer.norm_out.linear": _swap_halves(output_width)}
    match = _MMDIT_BLOCK.fullmatch(name)
    if not match:
        return {f"transformer.{_MMDIT_TOP_LEVEL[name]}": None} if name in _MMDIT_TOP_LEVEL else {}
    kind, number, suffix = match.groups()
    prefix = f"transformer.{'single_' if kind == 'single' else ''}transformer_blocks.{number}"
    parts = (_SINGLE_STREAM.get(suffix, "") if kind == "single" else _get_parts(suffix)).split()
    # SD3's last text block has only a shift and a scale, which diffusers stores in reverse order.
    if parts == ["norm1_context.linear"] and output_width == 2 * input_width:
        return {f"{prefix}.{parts[0]}": _swap_halves(output_width)}
    if len(parts) < 2:
        return {f"{prefix}.{part}": None for part in parts}
    width = output_width // 3 if len(parts) == 3 else input_width
    bounds = [width * index for index in range(len(parts))] + [output_width]
    if not width or bounds[-2] >= output_width:
        return {}
    ranges = map(range, bounds, bounds[1:])
    return {f"{prefix}.{part}": (rows,) for part, rows in zip(parts, ranges, strict=True)}


def _get_parts(suffix: str) -> str:
    """Return the space-separated diffusers names of a module in a two-stream block."""
    if xlabs := _XLABS.fullmatch(suffix):
        suffix = f"{'img' if xlabs[2] == '1' else 'txt'}_attn_{xlabs[1]}"
    match = _STREAM.fullmatch(suffix)
    if not match:
        return ""
    stream = _IMAGE_STREAM if match[1] in ("img", "x_block") else _TEXT_STREAM
    return stream.get(_SD3_ALIASES.get(match[2], match[2]), "")


def _swap_halves(outputs: int) -> RowRanges:
    return range(outputs // 2, outputs), range(outputs // 2)


NAME_TABLES = {_UNET_BLOCK: _translate_unet_name, _MMDIT_BLOCK: _translate_mmdit_name}


def create_name_translator(modules: Iterable[str]) -> Callable[[str, tuple[int, int]], ModuleParts]:
    """Return a function from a module's name and shape to its parts under diffusers' names.

    The block names among `modules` select the tables, since names such as `img_in` are not unique.
    """
    names = [normalize_module_name(module) for module in modules]
    tables = [NAME_TABLES[block] for block in NAME_TABLES if any(map(block.fullmatch, names))]

    def translate_name(module: str, shape: tuple[int, int]) -> ModuleParts:
        matches = (translate(normalize_module_name(module), shape) for translate in tables)
        return next(filter(None, matches), {module: None})

    return translate_name


class GgufSettings:
    def __init__(self, metadata: Mapping[str, str]) -> None:
        self._metadata = metadata
        self._architecture = metadata.get("general.architecture", "")
        if self._architecture not in _ARCHITECTURES:
            message = f"GGUF files for {self._architecture[:40]!r} are not supported"
            raise AdapterError(message, code=SkipCode.UNSUPPORTED)
        try:
            self.alpha = float(metadata.get("adapter.lora.alpha", 0))
        except ValueError as error:
            raise AdapterError("the GGUF file's alpha is not a number") from error

    def translate_name(self, stored_name: str) -> str | None:
        name = _ARCHITECTURES[self._architecture].get(_LAYER.sub("", stored_name))
        return name and name.format(*_LAYER.findall(stored_name), "")

    def is_interleaved(self, module: str) -> bool:
        return self._architecture in _INTERLEAVED and module.endswith(("q_proj", "k_proj"))

    def get_head_count(self, module: str) -> int:
        """Return the head count of `module`, which only a full checkpoint's file records."""
        query_field = f"{self._architecture}.attention.head_count"
        field = f"{query_field}_kv" if module.endswith("k_proj") else query_field
        return int(self._metadata.get(field) or self._metadata[query_field])


def deinterleave_rows(rows: Tensor, head_dim: int) -> Tensor:
    """Undo llama.cpp's interleaving of the two halves of every head in `rows` [outputs, ...]."""
    pairs = rows.reshape(-1, head_dim // 2, 2, *rows.shape[1:])
    return pairs.transpose(1, 2).flatten(0, 2)
