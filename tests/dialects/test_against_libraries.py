"""Names and scales, with PEFT, diffusers, gguf and safetensors as the reference."""

import json

import diffusers
import peft
import pytest
import torch
from fixtures.bases import compute_dense_updates, make_random_adapter
from fixtures.dialects import make_factors, make_kohya_tensors, save_tensors, write_gguf
from gguf import MODEL_ARCH, get_tensor_name_map
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn

from watermarking.containers.sniffing import open_container
from watermarking.dialects.reading import read_adapter
from watermarking.models.compatibility import select_compatible_modules
from watermarking.module_names import normalize_module_name

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TARGETS = {"target_modules": ["linear", "conv"]}
PATTERNS = {"rank_pattern": {"conv": 2}, "alpha_pattern": {"linear": 5}}
CONFIGS = {
    "rsLoRA": peft.LoraConfig(r=3, lora_alpha=7, use_rslora=True, **TARGETS, **PATTERNS),
    "DoRA": peft.LoraConfig(r=3, lora_alpha=7, use_dora=True, **TARGETS),
    "AdaLoRA": peft.AdaLoraConfig(init_r=5, lora_alpha=7, total_step=9, target_modules=["linear"]),
    "LoHa": peft.LoHaConfig(r=3, alpha=7, **TARGETS, **PATTERNS),
    "LoHa, Tucker": peft.LoHaConfig(r=3, alpha=7, use_effective_conv2d=True, **TARGETS),
    "LoKr": peft.LoKrConfig(r=2, alpha=7, **TARGETS),
    "LoKr, whole": peft.LoKrConfig(r=64, alpha=7, rank_pattern={"conv": 50}, **TARGETS),
    "LoKr, split": peft.LoKrConfig(
        r=1, alpha=7, decompose_both=True, use_effective_conv2d=True, **TARGETS
    ),
}


def compute_normalized_updates(adapter):
    return {
        normalize_module_name(name): update
        for name, update in compute_dense_updates(adapter).items()
    }


@pytest.mark.parametrize("method", CONFIGS)
def test_update_equals_peft_delta_weight(tmp_path, method):
    torch.manual_seed(0)
    network = nn.ModuleDict({"linear": nn.Linear(48, 36), "conv": nn.Conv2d(24, 36, 3)})
    model = peft.get_peft_model(network, CONFIGS[method])
    for parameter in filter(lambda tensor: tensor.requires_grad, model.parameters()):
        parameter.data.normal_()
    model.save_pretrained(tmp_path)
    adapter = read_adapter(tmp_path).adapter
    expected = {
        name: network[name].get_delta_weight("default").flatten(1)
        for name in CONFIGS[method].target_modules
    }
    torch.testing.assert_close(compute_dense_updates(adapter), expected, atol=1e-4, rtol=1e-4)
    assert not adapter.skip_messages and not adapter.inactive
    assert len(adapter.ignored) == (2 if method == "DoRA" else 0)


def build_tiny_unet():
    return diffusers.UNet2DConditionModel(
        block_out_channels=(32, 32),
        down_block_types=("CrossAttnDownBlock2D",) * 2,
        up_block_types=("CrossAttnUpBlock2D",) * 2,
        cross_attention_dim=16,
    )


def get_delta_weights(model):
    return {
        normalize_module_name(name): module.get_delta_weight(*module.scaling).flatten(1)
        for name, module in model.named_modules()
        if hasattr(module, "scaling")
    }


@pytest.mark.parametrize("level", ["model", "pipeline", "no header"])
def test_header_scales_equal_those_of_diffusers(tmp_path, level):
    unet = build_tiny_unet()
    config = peft.LoraConfig(
        r=4,
        lora_alpha=16,
        target_modules=["to_q", "to_out.0", "conv1"],
        rank_pattern={"to_q": 2},
        init_lora_weights=False,
    )
    unet.add_adapter(config)
    if level == "model":
        unet.save_lora_adapter(tmp_path)
    else:
        diffusers.StableDiffusionPipeline.save_lora_weights(
            tmp_path,
            peft.get_peft_model_state_dict(unet),
            unet_lora_adapter_metadata=config.to_dict() if level == "pipeline" else None,
        )
    (tmp_path / "adapter_config.json").write_text('{"lora_alpha": 1000}')
    loaded = build_tiny_unet()
    loaded.load_lora_adapter(
        tmp_path,
        weight_name="pytorch_lora_weights.safetensors",
        prefix=None if level == "model" else "unet",
    )
    torch.testing.assert_close(
        compute_normalized_updates(read_adapter(tmp_path).adapter), get_delta_weights(loaded)
    )


def test_sdxl_block_names_and_convolutions_agree_with_diffusers(tmp_path):
    attention = "transformer_blocks_0_attn2_to_out_0"
    linear = [
        f"input_blocks_2_1_{attention}",
        "input_blocks_4_1_transformer_blocks_0_ff_net_0_proj",
        "input_blocks_5_0_emb_layers_1",
        f"middle_block_1_{attention}",
        f"output_blocks_3_1_{attention}",
    ]
    convolutions = [
        "input_blocks_1_0_in_layers_2",
        "input_blocks_3_0_op",
        "middle_block_0_in_layers_2",
        "middle_block_2_out_layers_3",
        "output_blocks_2_2_conv",
        "output_blocks_4_0_skip_connection",
    ]
    shapes = dict.fromkeys(linear, (6, 5)) | dict.fromkeys(convolutions, (6, 5, 3, 3))
    tensors = make_kohya_tensors({f"lora_unet_{module}": shape for module, shape in shapes.items()})
    tensors |= make_kohya_tensors({"lora_te2_text_model_encoder_layers_1_self_attn_q_proj": (4, 4)})
    actual = compute_normalized_updates(
        read_adapter(save_tensors(tensors, tmp_path / "xl.safetensors")).adapter
    )

    state, alphas = diffusers.StableDiffusionXLPipeline.lora_state_dict(
        dict(tensors), unet_config=build_tiny_unet().config
    )
    assert set(alphas.values()) == {1.0}
    expected = read_adapter(save_tensors(state, tmp_path / "converted.safetensors")).adapter
    torch.testing.assert_close(actual, compute_normalized_updates(expected * 0.5))
    unet_names = {normalize_module_name(name) for name, _ in build_tiny_unet().named_modules()}
    assert {name for name in actual if not name.startswith("text_encoder_2_")} <= unet_names


def test_fused_flux_projections_agree_with_diffusers(tmp_path):
    width = 3072
    stream_shapes = {"attn_qkv": (96, 8), "attn_proj": (8, 8), "mlp_0": (9, 8), "mlp_2": (8, 9)}
    stream_shapes["mod_lin"] = (48, 8)
    shapes = {
        **{f"double_blocks_0_img_{name}": shape for name, shape in stream_shapes.items()},
        **{f"double_blocks_0_txt_{name}": shape for name, shape in stream_shapes.items()},
        "single_blocks_1_linear1": (7 * width, width),
        "single_blocks_1_linear2": (8, 9),
        "single_blocks_1_modulation_lin": (24, 8),
        **dict.fromkeys(["img_in", "txt_in", "time_in_in_layer", "time_in_out_layer"], (8, 4)),
        "final_layer_linear": (4, 8),
    }
    tensors = make_kohya_tensors(
        {f"lora_unet_{module}": shape for module, shape in shapes.items()}, 3.0
    )
    tensors = {
        name: tensor
        for name, tensor in tensors.items()
        if name != "lora_unet_final_layer_linear.alpha"
    }
    actual = read_adapter(save_tensors(tensors, tmp_path / "kohya.safetensors")).adapter
    state = diffusers.FluxPipeline.lora_state_dict(dict(tensors))
    expected = read_adapter(save_tensors(state, tmp_path / "converted.safetensors")).adapter
    by_name = {normalize_module_name(name): update for name, update in expected.updates.items()}
    assert len(actual.updates) == len(expected.updates) == 25
    for name, update in actual.updates.items():
        other = by_name[normalize_module_name(name)]
        torch.testing.assert_close(update.up @ update.down[:, :8], other.up @ other.down[:, :8])


@pytest.mark.parametrize(("alpha", "scale"), [(None, 1), (0.0, 1), (1.0, 0.5), (8.0, 4)])
def test_kohya_alpha_applies_per_module(tmp_path, alpha, scale):
    tensors = make_kohya_tensors(
        {"lora_unet_a": (3, 4), "lora_unet_b": (3, 4), "lora_unet_c": (3, 4)}
    )
    del tensors["lora_unet_a.alpha"]
    tensors |= {} if alpha is None else {"lora_unet_a.alpha": torch.tensor(alpha)}
    down, up = make_factors(0, 3, 4)
    adapter = read_adapter(save_tensors(tensors, tmp_path / "a.safetensors")).adapter
    torch.testing.assert_close(compute_dense_updates(adapter)["unet.a"], scale * up @ down)


def test_tucker_factor_equals_intermediate_convolution(tmp_path):
    down, up = make_factors(0, 5, 4, kernel=(1, 1))
    mid = torch.randn(2, 2, 3, 3)
    images = torch.randn(1, 4, 6, 6)
    parts = {"down": down, "mid": mid, "up": up}
    tensors = {f"lora_unet_c.lora_{role}.weight": tensor for role, tensor in parts.items()}
    kernel = compute_dense_updates(
        read_adapter(save_tensors(tensors, tmp_path / "a.safetensors")).adapter
    )["unet.c"]
    expected = torch.conv2d(torch.conv2d(torch.conv2d(images, down), mid), up)
    torch.testing.assert_close(torch.conv2d(images, kernel.view(5, 4, 3, 3)), expected)


@pytest.mark.parametrize("transposed", [True, False])
def test_mlx_uses_scale_and_ignores_alpha(tmp_path, transposed):
    down, up = make_factors(0, 6, 6)
    lora_a, lora_b = (down.T, up.T) if transposed else (down, up)
    save_tensors(
        {"model.layers.0.q.lora_a": lora_a, "model.layers.0.q.lora_b": lora_b},
        tmp_path / "adapters.safetensors",
    )
    torch.testing.assert_close(
        compute_normalized_updates(read_adapter(tmp_path).adapter)["layers_0_q"], 20 * up @ down
    )
    config = {"lora_parameters": {"rank": 2, "alpha": 4, "scale": 10.0}}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    torch.testing.assert_close(
        compute_normalized_updates(read_adapter(tmp_path).adapter)["layers_0_q"], 10 * up @ down
    )


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16", "Q8_0"])
@pytest.mark.parametrize(
    ("family", "architecture"), [("chat", "llama"), ("gpt2", "gpt2"), ("t5", "t5")]
)
def test_gguf_conversion_equals_original_adapter(tiny_model, tmp_path, family, architecture, kind):
    model = tiny_model(family)
    names = get_tensor_name_map(MODEL_ARCH[architecture.upper()], 2)
    layout = {
        name: shape
        for name, shape in model.layout.items()
        if ("embed_tokens" in name and family == "chat")
        or (max(shape) < 300 and min(shape) >= 32 and "Dense" not in name)
    }
    adapter = make_random_adapter(layout, rank=32)
    tensors = {}
    for name, update in adapter.updates.items():
        up = update.up / 2
        if name.endswith(("q_proj", "k_proj")):  # As llama.cpp's converter reorders them.
            up = up.reshape(-1, 2, 8, 32).swapaxes(1, 2).reshape(up.shape)
        module = names.get_name(name.removeprefix("transformer.")) or names.get_name(name)
        is_embedding = module == "token_embd"
        tensors[f"{module}.weight.lora_a"] = update.down.T if is_embedding else update.down
        tensors[f"{module}.weight.lora_b"] = up
    file = read_adapter(write_gguf(tensors, tmp_path / "a.gguf", architecture, 64, kind))
    compatible, mismatch = select_compatible_modules(file, model)
    assert mismatch is None and not file.ignored
    torch.testing.assert_close(
        compute_dense_updates(compatible), compute_dense_updates(adapter), atol=2e-3, rtol=0
    )


@given(
    shapes=st.lists(st.lists(st.integers(0, 5), max_size=4), min_size=1, max_size=6),
    dtypes=st.permutations(
        [torch.float64, torch.float32, torch.half, torch.bfloat16, torch.int8] * 2
    ),
)
def test_safetensors_are_read_as_the_library_reads_them(tmp_path_factory, shapes, dtypes):
    tensors = {
        str(index): (9 * torch.randn(shape)).to(dtypes[index]) for index, shape in enumerate(shapes)
    }
    path = save_tensors(tensors, tmp_path_factory.mktemp("any") / "a", {"é": "\n"})
    source = open_container(path)
    assert source.metadata == {"é": "\n"}
    torch.testing.assert_close(source.read_tensors(source.infos), load_file(path), atol=0, rtol=0)
