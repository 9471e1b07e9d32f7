"""Malformed files from bug reports, and files crafted to exhaust or evade a reader."""

import json
import resource
import struct
import sys

import psutil
import pytest
import torch
from fixtures.bases import make_random_adapter
from fixtures.dialects import make_factors, make_kohya_tensors, save_tensors, write_gguf
from fixtures.hostile_files import run_in_fork
from fixtures.tags import LAYOUT
from safetensors.torch import load_file

from watermarking.detection.detector import Detector
from watermarking.dialects.peft.writer import write_peft
from watermarking.dialects.reading import read_adapter
from watermarking.errors import AdapterError
from watermarking.models.compatibility import select_compatible_modules
from watermarking.module_names import normalize_module_name

DOWN, UP = make_factors(0, 64, 64)


def make_lora_tensors(module, down=DOWN, up=UP):
    return {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}


@pytest.mark.parametrize(
    ("first_name", "second_name"),
    [
        ("language_model.model.layers.0.q", "model.language_model.layers.0.q"),
        ("vision_tower.vision_model.encoder.q", "model.vision_tower.encoder.q"),
        ("lora_te2_text_projection", "text_encoder_2.text_projection"),
        ("lora_te3_encoder_block_0_q", "text_encoder_2.encoder.block.0.q"),
        ("lora_unet_blocks_0_attn_wq", "diffusion_model.blocks.0.attn.wq"),
        (
            "lora_unet_joint_blocks_0_x_block_mlp_fc1",
            "transformer.transformer_blocks.0.ff.net.0.proj",
        ),
    ],
)
def test_equivalent_module_names_normalize_to_one_name(tmp_path, first_name, second_name):
    files = [
        read_adapter(save_tensors(make_lora_tensors(name), tmp_path / name))
        for name in (first_name, second_name)
    ]
    assert len({normalize_module_name(name) for file in files for name in file.layout}) == 1


def test_saved_base_weights_of_any_size_are_ignored(tiny_model, tmp_path):
    extras = {
        "base_model.model.model.embed_tokens.weight": torch.empty(0),
        "base_model.model.lm_head.weight": torch.ones(50_000, 1),
        "model.layers.0.self_attn.q_proj.weight": torch.ones(64, 64),
    }
    tensors = make_lora_tensors("base_model.model.model.layers.0.self_attn.q_proj") | extras
    file = read_adapter(save_tensors(tensors, tmp_path / "adapter_model.safetensors"))
    assert (file.ignored, file.skip_messages) == (sorted(extras), [])
    assert select_compatible_modules(file, tiny_model("chat"))[1] is None


def test_resized_vocabulary_is_reported_as_shape_mismatch(tiny_model, tmp_path):
    tensors = make_lora_tensors("model.embed_tokens", torch.ones(2, 49157)) | make_lora_tensors(
        "model.layers.0.self_attn.q_proj"
    )
    compatible, mismatch = select_compatible_modules(
        read_adapter(save_tensors(tensors, tmp_path / "a")), tiny_model("chat")
    )
    assert len(compatible.updates) == 1
    assert "embed_tokens has shape [64, 49157], not [64, 49152]" in mismatch


def test_empty_pickle_raises_adapter_error(tmp_path):
    torch.save({}, tmp_path / "adapter_model.bin")
    with pytest.raises(AdapterError, match="holds no tensors"):
        read_adapter(tmp_path)


def encode_safetensors(header, size=64):
    encoded = json.dumps(header).encode()
    return struct.pack("<Q", len(encoded)) + encoded + bytes(size)


def make_entry(shape, size=64):
    return {"dtype": "F32", "shape": shape, "data_offsets": [0, size]}


def test_verify_skips_hostile_files_within_memory_limit(tagged, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("watermarking.dialects.peft.config.PATTERN_TIMEOUT_SECONDS", 0.2)
    causes = {}

    def add_case(name, cause):
        causes[name] = cause
        return tmp_path / name

    add_case("shape", "does not fit its bytes").write_bytes(
        encode_safetensors({"a": make_entry([2**40, 2**40])})
    )
    overlapping = {f"{index}.lora_A.weight": make_entry([4, 4]) for index in range(1000)}
    add_case("overlap", "do not cover").write_bytes(encode_safetensors(overlapping))
    add_case("header", "within its header").write_bytes(
        struct.pack("<Q", 2**62) + b"{" + bytes(2**12)
    )
    add_case("nested", "damaged").write_bytes(struct.pack("<Q", 10**5) + b"[" * 10**5)
    add_case("similar-name", "no LoRA factors").write_bytes(
        encode_safetensors({"floral.weight": make_entry([4, 4])})
    )
    save_tensors(
        make_kohya_tensors({"lora_unet_a": (1, 1)}, rank=5000), add_case("rank", "rank of 5,000")
    )
    kronecker = {f"a.lokr_w{index}": torch.ones(300, 300) for index in (1, 2)}
    save_tensors(kronecker, add_case("kronecker", "90,000 by 90,000"))
    views = make_lora_tensors("a", torch.zeros(1).expand(8, 2**26), torch.zeros(1).expand(2**26, 8))
    torch.save(views, add_case("views", "larger tensors than it stores"))
    gguf_header = b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 12) + b"adapter.type"
    add_case("unbounded", "over the limit").write_bytes(
        gguf_header + struct.pack("<IIQ", 9, 0, 2**60)
    )
    write_gguf(
        {"blk.0.x.weight.lora_a": DOWN, "blk.0.x.weight.lora_b": UP},
        add_case("novel", "'novel'"),
        "novel",
    )
    with add_case("oversized", "limit of 8 GiB").open("wb") as file:
        file.write(b"PK\x03\x04" + bytes(22) + b"\x0d\0\0\0lora/data.pkl")
        file.truncate(9 * 2**30)
    write_peft(
        make_random_adapter({"a" * 80 + ".q": (2, 2)}),
        add_case("regex", "too long to match"),
        "a/b",
    )
    (tmp_path / "regex/adapter_config.json").write_text('{"alpha_pattern": {"(a|aa)+b": 1}}')

    marked = tagged.directory / "marked"
    suspects = [marked, *(tmp_path / name for name in causes), marked]

    def verify_with_memory_limit():
        if sys.platform == "linux":
            limit = psutil.Process().memory_info().data + 2**29
            resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
        return cli("verify", *suspects, "--key", tagged.key_path, "--json")[1]

    first, *rows, last = map(json.loads, run_in_fork(verify_with_memory_limit))
    assert first == last and first["verdict"] == "match"
    for row, cause in zip(rows, causes.values(), strict=True):
        assert row["verdict"] == "untested" and cause in row["reason"]


@pytest.mark.parametrize(
    ("decoy", "options"),
    [
        ({"{}.lora_E": torch.zeros(8, 1)}, {}),
        ({"{}.lora_E.weight": torch.zeros(8, 1)}, {}),
        ({"{}.alpha": torch.tensor(1e-45)}, {}),
        ({"{}.lora_mid.weight": torch.zeros(8, 8, 2)}, {}),
        ({"{}.lora_down.weight": torch.ones(1, 384), "{}.lora_up.weight": torch.ones(192, 1)}, {}),
        ({"x.lora_A.weight": torch.ones(4097, 1), "x.lora_B.weight": torch.ones(1, 4097)}, {}),
        ({}, {"lora_alpha": 0}),
        ({}, {"lora_alpha": "damaged"}),
        ({}, {"alpha_pattern": {"x{1001}": 1}}),
    ],
)
def test_copy_with_decoy_tensors_or_options_matches(tagged, tmp_path, decoy, options):
    marked = tagged.directory / "marked"
    tensors = load_file(marked / "adapter_model.safetensors")
    for name, tensor in decoy.items():
        tensors |= {name.format(f"base_model.model.{module}"): tensor for module in LAYOUT}
    save_tensors(tensors, tmp_path / "adapter_model.safetensors")
    config = json.loads((marked / "adapter_config.json").read_text()) | options
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    assert Detector().examine(read_adapter(tmp_path), tagged.key).log10_p < -1000


def test_aliases_over_the_limit_are_reported(tmp_path):
    tensors = {}
    for prefix_count in range(40):
        tensors |= make_lora_tensors("unet." + "model." * prefix_count + "q")
    file = read_adapter(save_tensors(tensors, tmp_path / "a"))
    assert len(file.modules) == 8 and "64 tensors could not be applied" in file.skip_messages[0]
