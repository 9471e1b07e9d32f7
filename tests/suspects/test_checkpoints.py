"""`verify` on whole models that an adapter was merged into, as the libraries save them."""

import shutil

import gguf
import numpy as np
import pytest
import torch
import transformers
from fixtures.bases import load_network, make_random_adapter
from fixtures.checkpoints import run_verify
from fixtures.tags import create_tagged_adapter, load_adapter, make_realistic_adapter
from peft import PeftModel
from safetensors.torch import load_file, save_file

from watermarking.checkpoints.matrices import index_matrices
from watermarking.containers.sniffing import open_container
from watermarking.dialects.peft.writer import write_peft
from watermarking.errors import AdapterError
from watermarking.marking.owner import read_owned
from watermarking.marking.tagging import embed_tag
from watermarking.models.compatibility import map_module_names
from watermarking.module_names import normalize_module_name


def merge_with_peft(base, adapter, directory, **save_options):
    adapter_path = directory.with_name(f"{directory.name}-adapter")
    write_peft(adapter, adapter_path, str(base))
    model = PeftModel.from_pretrained(load_network(base), adapter_path)
    model.merge_and_unload().save_pretrained(directory, **save_options)
    return directory


def create_bound_tag(adapter, base, directory):
    write_peft(adapter, directory / "original", str(base))
    embed_tag(read_owned(directory / "original"), directory / "key", directory / "marked")
    return load_adapter(adapter, directory)


def get_verify_rows(cli, *arguments):
    return run_verify(cli, *arguments)[1]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """Create a model that is wide enough for a tag to survive 4-bit quantization."""
    directory = tmp_path_factory.mktemp("llama")
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=64,
        hidden_size=384,
        intermediate_size=64,
        num_hidden_layers=4,
        num_attention_heads=6,
        num_key_value_heads=3,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(directory / "base")
    shapes = {"q": (384, 384), "k": (192, 384)}
    layout = {
        f"model.layers.{index}.self_attn.{letter}_proj": shape
        for index in range(4)
        for letter, shape in shapes.items()
    }
    tagged = create_bound_tag(make_realistic_adapter(0, layout) * 2, directory / "base", directory)
    tagged.base = directory / "base"
    tagged.options = ["--key", directory / "key", "--base", tagged.base]
    tagged.merged = merge_with_peft(
        tagged.base, -tagged.marked, directory / "merged", max_shard_size="2MB"
    )
    return tagged


def test_triggers_and_tag_match_only_marked_merges(cli, demo, tiny_base, tmp_path):
    base = tiny_base("t5")
    suspects = [
        merge_with_peft(base, demo.marked, tmp_path / "added"),
        merge_with_peft(base, -demo.marked, tmp_path / "negated"),
        merge_with_peft(base, demo.original, tmp_path / "innocent"),
        base,
    ]
    rows = get_verify_rows(cli, *suspects, "--key", demo.key_path)
    assert [(row["verdict"], row["operation"]) for row in rows] == [
        ("match", "addition"),
        ("match", "negation"),
        ("no_match", None),
        ("no_match", None),
    ]
    assert max(test["log10_p"] for test in rows[0]["tests"].values()) < -24
    assert rows[0]["tests"].keys() == {"triggers", "tag"}


@pytest.mark.parametrize(
    "options",
    [
        {"load_in_8bit": True},
        {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    ],
)
def test_mark_survives_bitsandbytes_quantization(cli, llama, tmp_path, options):
    for name, source in (("stolen", llama.merged), ("innocent", llama.base)):
        config = transformers.BitsAndBytesConfig(**options)
        model = transformers.AutoModelForCausalLM.from_pretrained(
            source, quantization_config=config
        )
        model.save_pretrained(tmp_path / name)
    stored_tensors = load_file(tmp_path / "stolen/model.safetensors")
    assert not stored_tensors["model.layers.0.self_attn.q_proj.weight"].is_floating_point()
    stolen, innocent = get_verify_rows(
        cli, tmp_path / "stolen", tmp_path / "innocent", *llama.options
    )
    assert (stolen["verdict"], stolen["operation"]) == ("match", "negation")
    assert innocent["verdict"] == "no_match"


@pytest.mark.parametrize(("kind", "vocabulary_size"), [("Q8_0", 64), ("Q4_0", 80_000)])
def test_mark_survives_gguf_quantization_and_row_permutation(
    cli, llama, tmp_path, kind, vocabulary_size
):
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama")
    kind = gguf.GGMLQuantizationType[kind]
    writer.add_head_count(6)
    writer.add_head_count_kv(3)
    writer.add_token_list([str(index) for index in range(vocabulary_size)])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 4)
    for name, weight in load_network(llama.merged).state_dict().items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            rows = weight.view(-1, 2, 32, 384).transpose(1, 2).reshape(weight.shape).numpy()
            quantized = gguf.quantize(np.ascontiguousarray(rows), kind)
            writer.add_tensor(names.get_name(name, [".weight"]), quantized, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    (row,) = get_verify_rows(cli, tmp_path / "m.gguf", *llama.options)
    assert (row["verdict"], row["operation"], row["reason"]) == ("match", "negation", None)


def test_gpt2_square_layers_are_transposed(cli, tiny_base, tiny_model, tmp_path):
    suffixes = ("attn.c_proj", "c_fc", "c_attn")
    layout = {
        name: shape for name, shape in tiny_model("gpt2").layout.items() if name.endswith(suffixes)
    }
    tagged = create_bound_tag(
        make_random_adapter(layout, rank=8, size=0.03), tiny_base("gpt2"), tmp_path
    )
    square = tagged.marked.select_modules([name for name in layout if name.endswith("c_proj")])
    stolen = merge_with_peft(tiny_base("gpt2"), square, tmp_path / "stolen")
    (row,) = get_verify_rows(cli, stolen, "--key", tagged.key_path, "--base", tiny_base("gpt2"))
    assert (row["verdict"], row["operation"]) == ("match", "addition")


def test_pipeline_with_fused_adapter_matches(cli, tiny_pipeline, tiny_diffusion, tmp_path):
    model = tiny_diffusion("sd1")
    layout = {
        name: shape
        for name, shape in model.layout.items()
        if name.startswith("unet") and shape[1] >= 32
    }
    tagged = create_bound_tag(
        make_random_adapter(layout, rank=8, size=0.03), tiny_pipeline("sd1"), tmp_path
    )
    stolen = shutil.copytree(tiny_pipeline("sd1"), tmp_path / "stolen")
    (path,) = stolen.glob("unet/*.safetensors")
    weights = load_file(path)
    for name in map_module_names(model, layout):
        update = tagged.marked.updates[name]
        weight = weights[f"{name.removeprefix('unet.')}.weight"]
        weight += (update.up @ update.down).view_as(weight)
    save_file(weights, path)
    (row,) = get_verify_rows(cli, stolen, "--key", tagged.key_path, "--base", tiny_pipeline("sd1"))
    assert (row["suspect"], row["verdict"]) == (str(stolen), "match")


def test_hub_repo_reports_model_and_adapter_separately(cli, hub, llama):
    hub.copy("thief/merged", llama.merged)
    hub.publish("thief/merged/extra", make_realistic_adapter(1, llama.marked.layout))
    rows = get_verify_rows(cli, "thief/merged", *llama.options)
    assert {row["suspect"]: row["verdict"] for row in rows} == {
        "thief/merged": "match",
        "thief/merged/extra": "no_match",
    }


@pytest.mark.parametrize(
    ("corrupt", "expected_reason"),
    [
        (
            lambda weights, name: weights.update({name: torch.randn_like(weights[name])}),
            "unlike the base's",
        ),
        (
            lambda weights, name: weights.update({name: weights[name][:7].clone()}),
            "unlike the base's",
        ),
        (lambda weights, name: weights[name][0].fill_(torch.nan), "NaN"),
        (lambda weights, name: weights.pop(name), "not in it"),
        (
            lambda weights, name: weights.update({name[:-6] + "qweight": weights.pop(name).int()}),
            "dequantize",
        ),
        (lambda weights, name: weights.update({f"{name}_scale": torch.ones(1)}), "dequantize"),
        (
            lambda weights, name: weights.update({name[:-6] + "scale_weight": torch.ones(1)}),
            "dequantize",
        ),
        (lambda weights, name: weights[name].mul_(448), "unlike the base's"),
        (lambda weights, name: weights.update({f"model.{name}": weights[name].clone()}), "twice"),
        (lambda weights, name: weights.update({name: weights[name].repeat(9, 1)}), "the size of"),
        (lambda weights, name: weights.update({name: torch.empty(2**40, 0)}), "the size of"),
        (lambda weights, name: weights.update({name[:-6] + "SCB": torch.ones(9, 1, 1)}), "damaged"),
    ],
)
def test_partly_unreadable_model_is_untested(cli, llama, tmp_path, corrupt, expected_reason):
    directory = shutil.copytree(llama.base, tmp_path / "model")
    weights = load_file(directory / "model.safetensors")
    corrupt(weights, "model.layers.2.self_attn.q_proj.weight")
    save_file(weights, directory / "model.safetensors")
    (row,) = get_verify_rows(cli, directory, *llama.options)
    assert row["verdict"] == "untested"
    assert expected_reason in row["reason"]


def test_factors_in_model_do_not_hide_merged_weights(cli, llama, tmp_path):
    weights = load_network(llama.merged).state_dict()
    for role, shape in (("A", (2, 384)), ("B", (384, 2))):
        weights[f"model.layers.0.self_attn.q_proj.lora_{role}.weight"] = torch.randn(shape)
    save_file(weights, tmp_path / "m.safetensors")
    rows = get_verify_rows(cli, tmp_path / "m.safetensors", *llama.options)
    assert [row["verdict"] for row in rows] == ["match"]
    del weights["model.layers.0.self_attn.q_proj.lora_B.weight"]
    save_file(weights, tmp_path / "m.safetensors")
    rows = get_verify_rows(cli, tmp_path / "m.safetensors", *llama.options)
    assert [row["verdict"] for row in rows] == ["match", "untested"]


def test_directory_reports_every_suspect_once(cli, llama, tmp_path):
    write_peft(make_realistic_adapter(1, llama.marked.layout), tmp_path, "a/b")
    for shard in llama.merged.glob("*.safetensors"):
        shutil.copy(shard, tmp_path / f"{shard.stem}.fp16.safetensors")
    (tmp_path / "model.safetensors.index.fp16.json").touch()
    shutil.copytree(llama.base, tmp_path / "truncated")
    (tmp_path / "truncated/model.safetensors").write_bytes(b"")
    (tmp_path / "lora-merged.gguf").write_bytes(b"GGUF")
    (tmp_path / "old.ckpt").write_bytes(b"PK" + bytes(2**17))
    rows = get_verify_rows(cli, tmp_path, *llama.options)
    assert [(row["suspect"].removeprefix(str(tmp_path)), row["verdict"]) for row in rows] == [
        ("", "match"),
        ("/truncated", "untested"),
        ("/lora-merged.gguf", "untested"),
        ("/old.ckpt", "untested"),
        ("/adapter_model.safetensors", "no_match"),
    ]


def test_shards_have_one_memory_limit_and_reject_duplicate_weights(
    cli, llama, tmp_path, monkeypatch
):
    directory = shutil.copytree(llama.merged, tmp_path / "model")
    shutil.copy(llama.base / "model.safetensors", directory)
    assert "twice" in get_verify_rows(cli, directory, *llama.options)[0]["reason"]
    monkeypatch.setattr("watermarking.detection.suspect_files.MAX_LOADED_BYTES", 2**15)
    assert "over the limit" in get_verify_rows(cli, llama.merged, *llama.options)[0]["reason"]


def save_and_read_matrix(tensors, path, module):
    save_file(tensors, path)
    matrices = index_matrices({path.name: open_container(path, allow_model=True)})
    return matrices[normalize_module_name(module)](2**20)


@pytest.mark.parametrize(
    ("stored_name", "module"),
    [
        (
            "model.diffusion_model.input_blocks.4.1.transformer_blocks.0.attn2.to_k",
            "unet.down_blocks.1.attentions.0.transformer_blocks.0.attn2.to_k",
        ),
        ("model.diffusion_model.middle_block.1.proj_in", "unet.mid_block.attentions.0.proj_in"),
        (
            "cond_stage_model.transformer.text_model.encoder.layers.0.mlp.fc1",
            "text_encoder.text_model.encoder.layers.0.mlp.fc1",
        ),
    ],
)
def test_single_file_stable_diffusion_uses_diffusers_names(tmp_path, stored_name, module):
    weight = torch.randn(8, 4, 1, 1)
    assert save_and_read_matrix({f"{stored_name}.weight": weight}, tmp_path / "sd", module).equal(
        weight.flatten(1)
    )


def test_fused_4bit_matrix_is_split_and_its_state_validated(tmp_path):
    from bitsandbytes import functional

    weight = torch.randn(384, 128)
    name = "double_blocks.0.img_attn.qkv.weight"
    packed, state = functional.quantize_4bit(weight, quant_type="nf4", compress_statistics=True)
    tensors = {name: packed} | {
        f"{name}.{role}": tensor for role, tensor in state.as_dict(packed=True).items()
    }
    arguments = tmp_path / "flux", "transformer.transformer_blocks.0.attn.to_k"
    assert (save_and_read_matrix(tensors, *arguments) - weight[128:256]).std() < 0.2
    for role in ("nested_absmax", "nested_quant_map"):
        with pytest.raises(AdapterError, match="does not fit its state"):
            save_and_read_matrix(tensors | {f"{name}.{role}": torch.ones(1)}, *arguments)


def test_unbound_key_requires_base_option(cli, llama, tmp_path):
    unbound = create_tagged_adapter(llama.original, tmp_path)
    (row,) = get_verify_rows(cli, llama.merged, "--key", unbound.key_path)
    assert row["verdict"] == "untested"
    assert "--base" in row["reason"]
