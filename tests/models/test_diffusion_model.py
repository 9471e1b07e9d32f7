"""Hashing, loading and running diffusion pipelines."""

import json
import shutil

import diffusers
import pytest
import torch
from fixtures.bases import FLOAT32_RUNTIME, make_random_adapter
from fixtures.pipelines import PIPELINES
from huggingface_hub import HfApi

from watermarking.adapters.adapter import Adapter, LowRank
from watermarking.errors import BaseModelError
from watermarking.models.basefiles import find_base, find_pinned_base
from watermarking.models.compatibility import select_compatible_modules
from watermarking.models.hooks import AdapterMixture
from watermarking.models.loading import load_model
from watermarking.models.preflight import check_base_resources
from watermarking.models.runtime import Runtime


@pytest.fixture
def pipeline_copy(tiny_pipeline, tmp_path):
    return shutil.copytree(tiny_pipeline("sdxl"), tmp_path / "pipeline")


def update_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def compute_gradients(model):
    layout = {
        name: shape for name, shape in model.layout.items() if name.endswith(("_q", "conv1", "fc1"))
    }
    updates = make_random_adapter(layout, size=0.1).updates
    adapter = Adapter(
        {name: LowRank(update.down, update.up.requires_grad_()) for name, update in updates.items()}
    )
    noisy = torch.randn(2, model.probe_shape[0], 8, 8, generator=torch.Generator().manual_seed(0))
    clean = model.predict_clean_latents(
        ["a", "b c"], noisy, torch.tensor([0.3, 0.6]), AdapterMixture.from_adapter(adapter, [1, -1])
    )
    clean.square().mean().backward()
    return torch.cat(
        [update.up.grad.flatten() for update in updates.values() if update.up.grad is not None]
    )


@pytest.mark.parametrize("name", PIPELINES)
def test_checkpointing_and_mixed_precision_preserve_gradients(tiny_pipeline, tiny_diffusion, name):
    files = find_base(tiny_pipeline(name))
    expected = compute_gradients(tiny_diffusion(name))
    for precision, min_cosine in (("float32", 0.9999), ("bfloat16", 0.98)):
        runtime = Runtime(device="cpu", precision=precision, gradient_checkpointing=True)
        assert (
            torch.cosine_similarity(compute_gradients(load_model(files, runtime)), expected, dim=0)
            > min_cosine
        )


@pytest.mark.parametrize("name", PIPELINES)
def test_all_files_are_hashed_and_module_names_are_unique(tiny_pipeline, tiny_diffusion, name):
    directory = tiny_pipeline(name)
    model = tiny_diffusion(name)
    saved = {
        path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file()
    }
    assert set(model.identity.files) == saved
    kohya_layout = {module.replace(".", "_"): shape for module, shape in model.layout.items()}
    compatible, mismatch = select_compatible_modules(
        make_random_adapter(kohya_layout, rank=1), model
    )
    assert (compatible.layout, mismatch) == (model.layout, None)


def test_changed_file_in_subdirectory_fails_hash_check(tiny_diffusion, pipeline_copy):
    identity = tiny_diffusion("sdxl").identity
    assert find_pinned_base(identity, location=str(pipeline_copy)).identity == identity
    update_json(pipeline_copy / "scheduler/scheduler_config.json", prediction_type="v_prediction")
    with pytest.raises(BaseModelError, match=r"scheduler_config\.json differs"):
        find_pinned_base(identity, location=str(pipeline_copy))


def test_shards_and_half_variants_are_hashed_and_loaded(tiny_diffusion, pipeline_copy):
    for name, options in (("unet", {"max_shard_size": "200KB"}), ("vae", {"variant": "fp16"})):
        shutil.rmtree(pipeline_copy / name)
        tiny_diffusion("sdxl").pipeline.components[name].save_pretrained(
            pipeline_copy / name, **options
        )
    model = load_model(find_base(str(pipeline_copy)), FLOAT32_RUNTIME)
    assert sum(file.startswith("unet/") for file in model.identity.files) > 3
    torch.testing.assert_close(compute_gradients(model), compute_gradients(tiny_diffusion("sdxl")))


def test_classes_named_in_model_index_are_not_imported(pipeline_copy, tmp_path):
    (pipeline_copy / "unet/injected.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    update_json(
        pipeline_copy / "model_index.json",
        unet=["injected", "Injected"],
        vae=["absent_library", "Vae"],
    )
    model = load_model(find_base(str(pipeline_copy)), FLOAT32_RUNTIME)
    assert type(model.pipeline.unet) is diffusers.UNet2DConditionModel
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("model_index.json", {"_class_name": ["pipeline", "Custom"]}, "is not supported"),
        (
            "scheduler/scheduler_config.json",
            {"_class_name": "CustomScheduler"},
            "not a diffusers class",
        ),
        ("scheduler/scheduler_config.json", {"prediction_type": "sample"}, "neither for noise"),
        ("unet/config.json", {"sample_size": 4}, "too small"),
        ("unet/config.json", {"quantization_config": {}}, "quantized"),
    ],
)
def test_unsupported_pipeline_raises_error_with_cause(pipeline_copy, file, changes, message):
    update_json(pipeline_copy / file, **changes)
    with pytest.raises(BaseModelError, match=message):
        load_model(find_base(str(pipeline_copy)), FLOAT32_RUNTIME)


def test_missing_network_is_named_in_error(pipeline_copy):
    shutil.rmtree(pipeline_copy / "text_encoder_2")
    with pytest.raises(BaseModelError, match="lacks text_encoder_2"):
        find_base(str(pipeline_copy))


def test_pipeline_with_only_half_variants_is_sized(pipeline_copy, monkeypatch):
    for path in pipeline_copy.glob("*/*.safetensors"):
        path.rename(path.with_suffix(".fp16.safetensors"))
    check_base_resources(str(pipeline_copy), HfApi(), FLOAT32_RUNTIME)
    monkeypatch.setattr("watermarking.models.preflight.get_device_memory", lambda _: (1000, "it"))
    with pytest.raises(BaseModelError, match="needs about"):
        check_base_resources(str(pipeline_copy), HfApi(), FLOAT32_RUNTIME)
