"""`verify --base`, with a base whose hashes differ from those that the release is bound to."""

from types import SimpleNamespace

import pytest
import torch
from fixtures.bases import make_random_adapter
from fixtures.checkpoints import SMALL_FACTOR_SIZE, add_release, run_verify, save_llama, save_merged
from safetensors.torch import load_file, save_file

from watermarking.adapters.adapter import Adapter


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """A tag bound to one base, and a variant of that base with simulated quantization error."""
    directory = tmp_path_factory.mktemp("given_base")
    layout = save_llama(directory / "base")
    marked = add_release(directory / "key", directory, layout, directory / "base")
    variant = save_merged(directory / "base", Adapter({}), directory / "variant")
    weights = load_file(variant / "model.safetensors")
    for weight in weights.values():
        weight += 0.09 * weight.std() * torch.randn_like(weight)
    save_file(weights, variant / "model.safetensors", {"format": "pt"})
    unmarked = make_random_adapter(layout, 9, size=SMALL_FACTOR_SIZE)
    return SimpleNamespace(
        key_path=directory / "key",
        variant=variant,
        copy=save_merged(variant, marked, directory / "copy"),
        unmarked=save_merged(variant, unmarked, directory / "unmarked"),
    )


def test_copy_merged_into_given_base_is_a_lead(cli, release):
    options = "--key", release.key_path, "--base", release.variant
    _, (copy, unmarked) = run_verify(cli, release.copy, release.unmarked, *options)
    assert (copy["verdict"], unmarked["verdict"]) == ("lead", "no_match")
    assert copy["log10_p"] < -100
    assert "not bound" in copy["reason"]


def test_unreadable_given_base_prevents_no_match(cli, release, tmp_path):
    options = "--key", release.key_path, "--base", tmp_path / "missing.safetensors"
    _, (finding,) = run_verify(cli, release.unmarked, *options)
    assert finding["verdict"] == "untested"
    assert "missing.safetensors" in finding["reason"]
