"""The memory estimate of a base, from sparse files with the sizes of real checkpoints."""

import json
import math
import shutil
import struct

import pytest
import torch
from fixtures.bases import FLOAT32_RUNTIME, load_network
from huggingface_hub import HfApi

from watermarking.errors import BaseModelError
from watermarking.keys.parts import BaseIdentity
from watermarking.models.basefiles import find_base
from watermarking.models.loading import load_model
from watermarking.models.preflight import check_base_resources, estimate_pinned_size
from watermarking.models.runtime import Runtime

BFLOAT16_RUNTIME = Runtime(device="cpu", precision="bfloat16")
SDXL_PARAMETER_COUNTS = {
    "unet/diffusion_pytorch_model": 2_567_463_684,
    "vae/diffusion_pytorch_model": 83_653_863,
    "text_encoder/model": 123_060_480,
    "text_encoder_2/model": 694_659_840,
}


def write_sparse_weights(path, parameter_count, dtype):
    size = parameter_count * {"F32": 4, "F16": 2, "BF16": 2}[dtype]
    tensor = {"dtype": dtype, "shape": [parameter_count], "data_offsets": [0, size]}
    header = json.dumps({"weight": tensor}).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        file.truncate(file.tell() + size)


@pytest.fixture
def set_memory(monkeypatch):
    target = "watermarking.models.preflight.get_device_memory"
    return lambda size: monkeypatch.setattr(target, lambda _: (size, "the GPU"))


@pytest.mark.parametrize("has_variants", [True, False])
def test_sdxl_in_float32_files_fits_16_gb(tmp_path, set_memory, has_variants):
    (tmp_path / "model_index.json").write_text('{"_class_name": "StableDiffusionXLPipeline"}')
    for weights_prefix, count in SDXL_PARAMETER_COUNTS.items():
        write_sparse_weights(tmp_path / f"{weights_prefix}.safetensors", count, "F32")
        if has_variants:
            write_sparse_weights(tmp_path / f"{weights_prefix}.fp16.safetensors", count, "F16")
    set_memory(16 * 10**9)
    check_base_resources(str(tmp_path), HfApi(), BFLOAT16_RUNTIME)
    with pytest.raises(BaseModelError, match=r"needs about 19\.4 GiB"):
        check_base_resources(str(tmp_path), HfApi(), FLOAT32_RUNTIME)

    files = {f"{weights_prefix}.safetensors": "0" * 64 for weights_prefix in SDXL_PARAMETER_COUNTS}
    base = BaseIdentity(name=str(tmp_path), revision=None, files=files)
    expected_size = 2 * sum(SDXL_PARAMETER_COUNTS.values())
    assert estimate_pinned_size(base, HfApi(), BFLOAT16_RUNTIME, None, math.inf) == pytest.approx(
        expected_size
    )


@pytest.mark.parametrize("dtype", ["F32", "BF16"])
def test_hub_base_is_sized_from_its_header(hub, set_memory, dtype):
    write_sparse_weights(hub.root / "org/base/model.safetensors", 2**22, dtype)
    (hub.root / "org/base/config.json").write_text("{}")
    api = HfApi(hub.url, token=False)
    base = BaseIdentity(name="org/base", revision=None, files={"model.safetensors": "0" * 64})
    assert estimate_pinned_size(base, api, BFLOAT16_RUNTIME, None, math.inf) == pytest.approx(
        2**23, rel=1e-4
    )
    set_memory(1.51 * 2**23)
    check_base_resources("org/base", api, BFLOAT16_RUNTIME)
    set_memory(1.49 * 2**23)
    with pytest.raises(BaseModelError, match="needs about"):
        check_base_resources("org/base", api, BFLOAT16_RUNTIME)


@pytest.mark.parametrize(
    "pattern", ["model.safetensors-{:05}-of-00009.safetensors", "{}.safetensors"]
)
def test_shards_are_taken_from_the_index(tiny_base, tmp_path, set_memory, pattern):
    directory = shutil.copytree(tiny_base("gpt2"), tmp_path / "base")
    network = load_network(tiny_base("gpt2"))
    (directory / "model.safetensors").unlink()
    network.save_pretrained(directory, max_shard_size="5MB")
    index = json.loads((directory / "model.safetensors.index.json").read_text())
    shards = sorted(set(index["weight_map"].values()))
    new_names = {shard: pattern.format(number) for number, shard in enumerate(shards, start=1)}
    for shard, new_name in new_names.items():
        (directory / shard).rename(directory / new_name)
    index["weight_map"] = {name: new_names[shard] for name, shard in index["weight_map"].items()}
    (directory / "model.safetensors.index.json").write_text(json.dumps(index))
    write_sparse_weights(directory / "model-00001-of-00001.safetensors", 2**32, "F16")  # Stale.

    set_memory(2**30)
    check_base_resources(str(directory), HfApi(), FLOAT32_RUNTIME)
    loaded = load_model(find_base(str(directory)), FLOAT32_RUNTIME).network
    assert torch.equal(loaded.transformer.wte.weight, network.transformer.wte.weight)
    set_memory(4 * network.num_parameters())
    with pytest.raises(BaseModelError, match="needs about"):
        check_base_resources(str(directory), HfApi(), FLOAT32_RUNTIME)


def test_oversized_base_is_rejected_without_request_for_weights(hub, set_memory):
    write_sparse_weights(hub.root / "org/base/model.safetensors", 2**20, "F32")
    (hub.root / "org/base/config.json").write_text("{}")
    api = HfApi(hub.url, token=False)
    set_memory(2**20)
    with pytest.raises(BaseModelError, match="or more"):
        check_base_resources("org/base", api, BFLOAT16_RUNTIME)
    base = BaseIdentity(name="org/base", revision=None, files={"model.safetensors": "0" * 64})
    assert estimate_pinned_size(base, api, BFLOAT16_RUNTIME, None, 2**20) > 2**20
    assert not hub.list_request_paths("/resolve/")
