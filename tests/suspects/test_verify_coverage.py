"""Copies whose marked modules are not stored as factors under their usual names."""

import pytest
import torch
from fixtures.bases import make_random_adapter
from fixtures.checkpoints import (
    add_release,
    create_tagged_llama,
    get_verdicts,
    merge_weights,
    run_verify,
)
from safetensors.torch import load_file, save_file

from watermarking.adapters.coverage import describe_renamed_modules
from watermarking.detection.detector import Detector
from watermarking.dialects.peft.writer import write_peft
from watermarking.dialects.reading import read_adapter
from watermarking.keys.keyfile import load_key

WEIGHTS = "adapter_model.safetensors"


@pytest.fixture(scope="module")
def owner(tmp_path_factory):
    return create_tagged_llama(tmp_path_factory.mktemp("owner"))


def write_full_weights(directory, base, merged, factors, suffix):
    """Write `factors` as an adapter that also has the full weights of `base` plus `merged`."""
    write_peft(factors, directory, "a/b")
    weights = merge_weights(base, merged)
    tensors = load_file(directory / WEIGHTS)
    for name in merged.layout:
        tensors[f"base_model.model.{name}.{suffix}"] = weights[f"{name}.weight"]
    save_file(tensors, directory / WEIGHTS)
    return directory


@pytest.mark.parametrize(
    "suffix", ["base_layer.weight", "weight", "modules_to_save.default.weight"]
)
def test_full_weights_are_tested_against_the_base(cli, owner, tmp_path, suffix):
    blank = make_random_adapter(owner.layout, 3).select_modules(list(owner.layout)[:1]) * 0
    unrelated = make_random_adapter(owner.layout, 4, size=0.002)
    stolen = write_full_weights(tmp_path / "stolen", owner.base, owner.marked, blank, suffix)
    innocent = write_full_weights(tmp_path / "innocent", owner.base, unrelated, blank, suffix)
    verdicts = get_verdicts(cli, stolen, stolen / WEIGHTS, innocent, "--key", owner.key_path)
    assert verdicts == ["match", "match", "no_match"]
    assert Detector().examine(read_adapter(stolen), load_key(owner.key_path)).verdict == "untested"


def test_mark_split_between_full_weights_and_factors_matches(cli, owner, tmp_path):
    noise = make_random_adapter(owner.layout, 5, rank=128, size=0.03)
    merged = owner.marked - noise
    stolen = write_full_weights(tmp_path, owner.base, merged, noise, "base_layer.weight")
    assert get_verdicts(cli, stolen, "--key", owner.key_path) == ["match"]


def test_full_weights_are_untested_with_no_base(cli, owner, tmp_path):
    marked = add_release(tmp_path / "key", tmp_path, owner.layout)
    stolen = write_full_weights(
        tmp_path / "stolen", owner.base, marked, marked * 0, "base_layer.weight"
    )
    tensors = load_file(stolen / WEIGHTS)
    tensors |= {name: tensor * 0 for name, tensor in tensors.items() if "lora" in name}
    save_file(tensors, stolen / WEIGHTS)
    exit_code, (row,) = run_verify(cli, stolen, "--key", tmp_path / "key")
    assert (exit_code, row["verdict"]) == (3, "untested")
    assert "--base" in row["reason"]
    assert get_verdicts(cli, stolen, "--key", tmp_path / "key", "--base", owner.base) == ["lead"]


def test_saved_head_does_not_prevent_clearing(cli, owner, tmp_path):
    write_peft(make_random_adapter(owner.layout, 6), tmp_path, "a/b")
    head = {"base_model.model.score.weight": torch.ones(2, 128)}
    save_file(load_file(tmp_path / WEIGHTS) | head, tmp_path / WEIGHTS)
    assert get_verdicts(cli, tmp_path, "--key", owner.key_path) == ["no_match"]


@pytest.mark.parametrize(
    ("old_prefix", "new_prefix", "blank_count", "expected_verdict"),
    [
        ("model.", "wrapper.model.", 0, "match"),
        ("model.", "wrapper.model.", 1, "match"),
        ("model.", "wrapper.model.", 8, "match"),
        ("layers", "stack", 1, "untested"),
    ],
)
def test_renamed_modules_beside_blank_ones_are_not_cleared(
    cli, owner, tmp_path, old_prefix, new_prefix, blank_count, expected_verdict
):
    new_names = {name: name.replace(old_prefix, new_prefix) for name in owner.layout}
    renamed = owner.marked.rename_modules(new_names)
    blank_modules = list(owner.layout)[:blank_count]
    blank = make_random_adapter(owner.layout, 7).select_modules(blank_modules) * 0
    write_peft(renamed + blank, tmp_path, "a/b")
    _, (row,) = run_verify(cli, tmp_path, "--key", owner.key_path)
    assert row["verdict"] == expected_verdict
    assert new_prefix in row["reason"]


@pytest.mark.parametrize(
    ("expected", "stored"),
    [("qv", "qkvo"), ("qkvo", "q"), ("qkv", "qo"), ("qv", "qko")],
)
def test_other_projections_of_the_same_model_are_not_reported_as_renamed(expected, stored):
    expected_layout, layout = (
        {
            f"model.layers.{index}.{letter}_proj": (64, 64)
            for index in range(4)
            for letter in letters
        }
        for letters in (expected, stored)
    )
    assert describe_renamed_modules(expected_layout, layout) is None


def test_flux_single_blocks_are_not_prefixed_double_blocks():
    double = {"transformer.transformer_blocks.0.attn.to_q": (64, 64)}
    single = {"transformer.single_transformer_blocks.0.attn.to_q": (64, 64)}
    assert describe_renamed_modules(double, double | single) is None
