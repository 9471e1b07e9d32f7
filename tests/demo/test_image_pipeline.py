"""Training and caching the image demo's pipeline."""

import diffusers
import pytest

from scanner.demo.images.pipeline import StageCache, StepCounts, build_small_pipeline
from scanner.demo.images.styles import train_style_adapter
from watermarking.dialects.reading import read_adapter
from watermarking.models.basefiles import find_base
from watermarking.progress import observe_progress

STEP_COUNTS = StepCounts(text_encoder=1, autoencoder=1, denoiser=2, style=1)


def interrupt_denoiser(progress):
    if progress.message.endswith("denoiser"):
        raise InterruptedError


def test_interrupted_training_resumes_to_same_loadable_pipeline(tmp_path):
    cache = StageCache(STEP_COUNTS, tmp_path / "resumed")
    with observe_progress(interrupt_denoiser), pytest.raises(InterruptedError):
        build_small_pipeline(cache)
    reports = []
    with observe_progress(reports.append):
        directory = build_small_pipeline(cache)
    assert {report.message.split()[-1] for report in reports} == {"denoiser"}
    expected_directory = build_small_pipeline(StageCache(STEP_COUNTS, tmp_path / "uninterrupted"))
    assert find_base(directory).identity.files == find_base(expected_directory).identity.files

    pipeline = diffusers.DiffusionPipeline.from_pretrained(directory)
    adapter_path = train_style_adapter(cache, "sepia")
    pipeline.load_lora_weights(adapter_path)
    modules = pipeline.unet.named_modules()
    adapted_names = {f"unet.{name}" for name, module in modules if hasattr(module, "lora_A")}
    assert adapted_names == set(read_adapter(adapter_path).layout)
    assert pipeline("a fine mosaic", num_inference_steps=2).images[0].size == (32, 32)
