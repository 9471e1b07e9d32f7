"""A claimant may have made the base, so only its hashed files may affect the model."""

import json
import shutil

import pytest
from fixtures.bases import FLOAT32_RUNTIME
from safetensors.torch import load_file, save_file

from watermarking.errors import BaseModelError
from watermarking.models.basefiles import find_base
from watermarking.models.loading import load_model


@pytest.fixture
def base(tiny_base, tmp_path):
    return shutil.copytree(tiny_base("gpt2"), tmp_path / "base")


def update_json(path, **settings):
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def load_base(base):
    return load_model(find_base(str(base)), FLOAT32_RUNTIME)


def test_tokenizer_ignores_external_vocabulary(base, tmp_path):
    pieces = json.loads((base / "tokenizer.json").read_text())["model"]
    (tmp_path / "vocab").write_text(json.dumps(pieces["vocab"]))
    (tmp_path / "merges").write_text("\n".join(map(" ".join, pieces["merges"])))
    (base / "tokenizer.json").unlink()
    external_paths = {name: str(tmp_path / name) for name in ("vocab", "merges")}
    update_json(
        base / "tokenizer_config.json", **external_paths, vocab_file=external_paths["vocab"]
    )
    with pytest.raises(BaseModelError):
        load_base(base).pool  # noqa: B018


def test_external_weights_and_kernels_in_config_are_ignored(base, tmp_path):
    weights = load_file(base / "model.safetensors")
    save_file({name: tensor * 0 for name, tensor in weights.items()}, tmp_path / "a.safetensors")
    external_paths = {"transformers_weights": str(tmp_path / "a.safetensors")}
    update_json(base / "config.json", **external_paths, attn_implementation="someone/kernel")
    with find_base(str(base)).isolate_files() as directory:
        assert "someone" not in (directory / "config.json").read_text()
    assert load_base(base).network.transformer.wte.weight.equal(weights["transformer.wte.weight"])


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"vocab_size": 10**9}, "far larger network"),
        ({"n_layer": 3}, "lack 12 weights"),
        ({"n_layer": 10**9}, "over the limit"),
        ({"quantization_config": {"quant_method": "other"}}, "quantized"),
    ],
)
def test_config_inconsistent_with_files_is_rejected(base, settings, cause):
    update_json(base / "config.json", **settings)
    with pytest.raises(BaseModelError, match=cause):
        load_base(base)


def test_damaged_shard_index_raises_error(base):
    (base / "model.safetensors").unlink()
    (base / "model.safetensors.index.json").write_text("{}")
    with pytest.raises(BaseModelError, match="damaged"):
        load_base(base)
