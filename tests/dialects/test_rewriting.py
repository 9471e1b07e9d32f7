"""Marked files preserve the format, names, dtypes and metadata of the original."""

import hashlib

import pytest
import torch
from fixtures.bases import compute_dense_updates, make_random_adapter
from fixtures.dialects import make_kohya_tensors, save_tensors, write_gguf
from safetensors import safe_open
from safetensors.torch import load_file, save

from watermarking.containers.sniffing import open_container
from watermarking.detection.detector import Detector
from watermarking.dialects.reading import read_adapter
from watermarking.dialects.rewriting import rewrite_adapter
from watermarking.errors import AdapterError, LoraGuardError
from watermarking.keys.keyfile import load_key
from watermarking.marking.owner import read_owned
from watermarking.marking.tagging import embed_tag

FLUX = {
    "lora_unet_double_blocks_0_img_attn_qkv": (768, 256),
    "lora_unet_single_blocks_0_linear1": (1792, 256),
    "lora_unet_final_layer_adaLN_modulation_1": (512, 256),
    "lora_unet_a_convolution": (64, 32, 3, 3),
    "lora_te1_text_model_encoder_layers_0_mlp_fc1": (4000, 256),
}
SUFFIXES = {
    "kohya": (".lora_down.weight", ".lora_up.weight"),
    "ai-toolkit": (".lora_A.weight", ".lora_B.weight"),
    "middle": (".lora.down.weight", ".lora.up.weight"),
    "processor": ("_lora.down.weight", "_lora.up.weight"),
}


def make_flux_tensors(style="kohya", dtype=torch.float32):
    down, up = SUFFIXES[style]
    return {
        name.replace(".lora_down.weight", down).replace(".lora_up.weight", up): tensor.to(dtype)
        for name, tensor in make_kohya_tensors(FLUX, alpha=3.0, rank=8).items()
    }


def write_tagged_copy(path, output_path):
    embed_tag(read_owned(path), path.with_name("key"), output_path)
    assert (
        Detector().examine(read_adapter(output_path), load_key(path.with_name("key"))).verdict
        == "match"
    )
    return output_path


@pytest.mark.parametrize("style", SUFFIXES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_tag_changes_only_down_factors(tmp_path, style, dtype):
    original_tensors = make_flux_tensors(style, dtype)
    path = save_tensors(
        original_tensors, tmp_path / "original.safetensors", dict.fromkeys("zyxabc", "value")
    )
    output_path = write_tagged_copy(path, tmp_path / "marked.safetensors")
    assert open_container(output_path).header == open_container(path).header
    changed = {
        name
        for name, tensor in load_file(output_path).items()
        if not tensor.equal(original_tensors[name])
    }
    assert changed == {name for name in original_tensors if name.endswith(SUFFIXES[style][0])}


def test_tagged_pickle_preserves_names_shapes_and_dtypes(tmp_path):
    original_tensors = make_flux_tensors("processor", torch.float16)
    torch.save(original_tensors, tmp_path / "pytorch_lora_weights.bin")
    output_path = write_tagged_copy(tmp_path / "pytorch_lora_weights.bin", tmp_path / "marked")
    marked_tensors = torch.load(output_path / "pytorch_lora_weights.bin")
    assert [(name, tensor.shape, tensor.dtype) for name, tensor in marked_tensors.items()] == [
        (name, tensor.shape, tensor.dtype) for name, tensor in original_tensors.items()
    ]


def compute_kohya_hashes(tensors, metadata):
    data = save(
        tensors, {name: value for name, value in metadata.items() if name.startswith("ss_")}
    )
    return {
        "sshs_model_hash": hashlib.sha256(
            data[8 + int.from_bytes(data[:8], "little") :]
        ).hexdigest(),
        "sshs_legacy_hash": hashlib.sha256(data[0x100000:0x110000]).hexdigest()[:8],
    }


def test_kohya_hashes_are_recomputed(tmp_path):
    tensors = make_kohya_tensors({f"lora_unet_{index}": (8, 9000) for index in range(8)}, rank=8)
    metadata = {"ss_output_name": 'é "x"', "modelspec.title": "mine"}
    path = save_tensors(
        tensors, tmp_path / "a.safetensors", metadata | compute_kohya_hashes(tensors, metadata)
    )
    output_path = write_tagged_copy(path, tmp_path / "marked.safetensors")
    assert safe_open(output_path, "pt").metadata() == metadata | compute_kohya_hashes(
        load_file(output_path), metadata
    )


@pytest.mark.parametrize("is_resized", [False, True])
def test_rewrite_recombines_fused_projections(tmp_path, is_resized):
    original = read_adapter(save_tensors(make_flux_tensors(), tmp_path / "a.safetensors"))
    changed = original.adapter * -0.7
    changed = changed + make_random_adapter(original.layout, rank=2) if is_resized else changed
    rewrite_adapter(original, changed, tmp_path / "marked.safetensors")
    written = read_adapter(tmp_path / "marked.safetensors")
    assert written.source.infos.keys() == original.source.infos.keys()
    torch.testing.assert_close(
        compute_dense_updates(written.adapter), compute_dense_updates(changed), atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        ({"lora_unet_a_convolution.dora_scale": (1, 32)}, "DoRA"),
        ({"a.lokr_w1": (2, 2), "a.lokr_w2": (2, 2)}, "LoKr"),
        ({"a.lora_down.weight": (2, 2)}, "could not be applied"),
    ],
)
def test_unwritable_adapter_is_rejected(tmp_path, extra, cause):
    tensors = make_flux_tensors() | {name: torch.ones(shape) for name, shape in extra.items()}
    with pytest.raises(AdapterError, match=cause):
        read_owned(save_tensors(tensors, tmp_path / "a.safetensors"))


def test_gguf_and_mlx_cannot_be_marked(tmp_path):
    tensors = {f"blk.0.attn_v.weight.lora_{factor}": torch.ones(2, 2) for factor in "ab"}
    for path in (
        write_gguf(tensors, tmp_path / "a.gguf"),
        save_tensors(tensors, tmp_path / "a.safetensors"),
    ):
        with pytest.raises(AdapterError, match="only read"):
            read_owned(path)


def test_peft_adapter_requires_output_directory(tagged, tmp_path):
    with pytest.raises(LoraGuardError, match="name a directory"):
        embed_tag(
            read_owned(tagged.directory / "original"), tmp_path / "key", tmp_path / "a.safetensors"
        )
