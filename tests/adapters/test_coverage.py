"""Marked modules that are saved dense or under an unknown prefix are detected."""

import pytest
import torch
from fixtures.dialects import make_factors, save_tensors

from watermarking.adapters.coverage import describe_dense_matrices
from watermarking.dialects.reading import read_adapter
from watermarking.module_names import MAX_ALIASES, pair_modules

SHAPE = (128, 128)
EXPECTED = {f"model.layers.{index}.q_proj": SHAPE for index in range(4)}
DOWN, UP = make_factors(0, *SHAPE)


def find_skip_message(tmp_path, shapes, expected=EXPECTED):
    tensors = {name: torch.ones(shape) for name, shape in shapes.items()}
    tensors |= {"model.layers.0.q_proj.lora_A.weight": DOWN}
    tensors |= {"model.layers.0.q_proj.lora_B.weight": torch.zeros_like(UP)}
    prefixed = {f"base_model.model.{name}": tensor for name, tensor in tensors.items()}
    file = read_adapter(save_tensors(prefixed, tmp_path / "adapter_model.safetensors"))
    return describe_dense_matrices(expected, file.dense_matrices)


@pytest.mark.parametrize(
    "shapes",
    [
        {"model.layers.0.q_proj.base_layer.weight": SHAPE},
        {"model.layers.1.q_proj.weight": SHAPE},
        {"model.layers.1.q_proj.modules_to_save.default.weight": SHAPE},
        {"renamed.weight": SHAPE},
        {"renamed.bias": SHAPE},
        {"stacked.weight": (4, *SHAPE)},
        {"flattened.weight": (128 * 128,)},
        {f"classifier.{index}.weight": SHAPE for index in range(4)},
    ],
    ids=lambda shapes: next(iter(shapes)),
)
def test_whole_matrix_covering_expected_module_is_reported(tmp_path, shapes):
    assert f"saved whole, such as base_model.model.{min(shapes)}" in find_skip_message(
        tmp_path, shapes
    )


def test_heads_and_embeddings_are_reported_only_if_expected(tmp_path):
    shapes = {
        "classifier.dense.weight": SHAPE,
        "classifier.out_proj.weight": (2, 128),
        "lm_head.weight": (1024, 128),
        "model.embed_tokens.base_layer.weight": (1024, 128),
        "model.norm.weight": (128,),
    }
    assert find_skip_message(tmp_path, shapes) is None
    assert "lm_head" in find_skip_message(tmp_path, shapes, EXPECTED | {"lm_head": (1000, 128)})


def test_prefixed_modules_are_paired_independently_of_other_modules():
    module, other = ("blocks_0_q", SHAPE), ("student_net_blocks_0_q", SHAPE)
    aliases = ["transformer.transformer_blocks.0.q", "student.net.transformer_blocks.0.q"]
    unrelated = ["single_transformer_blocks.0.q", "student.net.transformer_blocks.1.q"]
    layout = dict.fromkeys([*unrelated, *aliases, "student.net.blocks.0.q"], SHAPE)
    layout["teacher.transformer_blocks.0.q"] = (1, 1)
    expected_names = [*aliases, "student.net.blocks.0.q"]
    assert pair_modules({module}, layout) == {module: expected_names}
    assert pair_modules({module, other}, layout)[module] == expected_names


def test_prefixed_aliases_do_not_displace_unprefixed_name():
    layout = dict.fromkeys([*(f"copy{index}.h.0.q" for index in range(99)), "h.0.q"], SHAPE)
    (names,) = pair_modules({("h_0_q", SHAPE)}, layout).values()
    assert len(names) == MAX_ALIASES and names[0] == "h.0.q"
