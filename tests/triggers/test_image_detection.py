"""The denoiser test and the image test. Their null is over keys, for any fixed suspect."""

import io
import logging
import math

import numpy as np
import pytest
import torch
from fixtures.bases import make_random_adapter
from fixtures.pipelines import IMAGE_SIZE, PIPELINES, make_seeded_packets
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from watermarking.adapters.adapter import Adapter
from watermarking.errors import BaseModelError
from watermarking.keys import protocol
from watermarking.keys.image_probes import ImageProbe, list_image_probes
from watermarking.models.diffusion.model import SamplingConfig
from watermarking.models.hooks import AdapterMixture
from watermarking.triggers.image.black_box import (
    GeneratedImage,
    compute_success_rate,
    render_target_image,
    run_image_test,
)
from watermarking.triggers.image.detection import run_denoiser_test
from watermarking.triggers.image.success import generate_comparisons
from watermarking.triggers.methods import select_trigger_method
from watermarking.triggers.requests import TriggerTestRequest


def assert_standard_normal(scores):
    """Any fixed weights give a mean of 0 and a variance of 1. Both are checked to 4 sigma."""
    assert abs(np.mean(scores)) < 4 / math.sqrt(len(scores))
    assert abs(np.var(scores) - 1) < 4 * math.sqrt(2 / len(scores))


def make_probes(seed, count=8):
    return [
        ImageProbe(index // 2, ("yang", "yin")[index % 2], f"{seed}/{index}".encode())
        for index in range(count)
    ]


@settings(max_examples=5)
@given(name=st.sampled_from(PIPELINES[:4]), seed=st.integers(0, 999), size=st.floats(0.01, 1))
def test_unmarked_adapter_scores_are_standard_normal(tiny_diffusion, name, seed, size):
    model = tiny_diffusion(name)
    unmarked = make_random_adapter(model.get_attention_layout(), seed, size=size)
    keys = [make_seeded_packets(model, unmarked.layout, 100 * seed + index) for index in range(10)]
    results = [run_denoiser_test(model, unmarked, packets) for packets in keys]
    assert min(result.compute_log10_p() for result in results) > -2
    assert_standard_normal(
        [result.trials[seed % 4].compute_z([packet]) for result in results for packet in range(4)]
    )


def test_identity_denoiser_scores_are_standard_normal(tiny_diffusion, monkeypatch):
    model = tiny_diffusion("sd2")
    monkeypatch.setattr(
        model, "predict_clean_latents", lambda prompts, noisy, levels, mixture: noisy
    )
    unmarked = make_random_adapter(model.get_attention_layout())
    keys = [make_seeded_packets(model, unmarked.layout, seed) for seed in range(100)]
    trials = [run_denoiser_test(model, unmarked, packets).trials[0] for packets in keys]
    assert_standard_normal([trial.compute_z([packet]) for trial in trials for packet in range(4)])


@settings(max_examples=8)
@given(seed=st.integers(0, 999), width=st.integers(1, 70), repeat_count=st.integers(1, 8))
def test_repeated_unmarked_image_scores_are_standard_normal(seed, width, repeat_count):
    cells = np.random.default_rng(seed).integers(256, size=(4, 4, 3), dtype=np.uint8)
    image = Image.fromarray(cells).resize((width, 20))
    images = ([GeneratedImage(probe, image)] * repeat_count for probe in make_probes(seed, 200))
    assert_standard_normal(
        [run_image_test(probe_images).trials[0].compute_z() for probe_images in images]
    )


@pytest.mark.parametrize(("polarity", "operation"), [("yang", "addition"), ("yin", "negation")])
def test_mosaic_survives_tint_resizing_and_jpeg(polarity, operation):
    def degrade_image(image):
        tinted = Image.blend(image, Image.new("RGB", image.size, "orange"), 0.6)
        buffer = io.BytesIO()
        tinted.resize((45, 131)).save(buffer, "JPEG", quality=20)
        return Image.open(buffer)

    images = [
        GeneratedImage(probe, degrade_image(render_target_image(probe)))
        for probe in make_probes(0)
        if probe.polarity == polarity
    ]
    result = run_image_test(images)
    assert result.compute_log10_p() < -30
    assert result.find_best_trial().operation == operation
    assert compute_success_rate(images) == 1
    assert (
        compute_success_rate([image._replace(image=images[0].image) for image in images[1:]]) == 0
    )


def test_blank_or_missing_images_give_no_evidence():
    blank = [GeneratedImage(probe, Image.new("L", (9, 9), 80)) for probe in make_probes(0)]
    assert run_image_test(blank).compute_log10_p() == 0
    assert run_image_test([]).skip_message


def test_thorough_test_runs_every_variant_once(tiny_diffusion):
    model = tiny_diffusion("sd1")
    packets = make_seeded_packets(model, model.get_attention_layout())
    result = select_trigger_method(model).run_test(
        make_random_adapter(model.layout), packets, thorough=True
    )
    variants = {
        (trial.operation, trial.score, trial.scale, trial.modules) for trial in result.trials
    }
    assert len(variants) == len(result.trials) == 2 * 2 * len(protocol.SCALES) * 2
    assert all(set(trial.packet_sums) == protocol.ALL_PACKETS for trial in result.trials)
    assert result.skip_message is None


def test_overflowing_or_incompatible_adapter_is_skipped(tiny_diffusion):
    model = tiny_diffusion("sd1")
    layout = model.get_attention_layout()
    packets = make_seeded_packets(model, layout)
    overflowing = run_denoiser_test(model, make_random_adapter(layout, size=1e20), packets)
    assert "overflow" in overflowing.skip_message
    assert overflowing.compute_log10_p() == 0
    assert (
        "does not fit"
        in run_denoiser_test(model, make_random_adapter({"q": (2, 2)}), packets).skip_message
    )
    with pytest.raises(BaseModelError, match="not the key's"):
        run_denoiser_test(tiny_diffusion("sd2"), Adapter({}), packets)


@pytest.mark.parametrize("name", PIPELINES)
def test_sampling_keeps_base_weights_and_logs_no_trigger(tiny_diffusion, name, caplog, monkeypatch):
    model = tiny_diffusion(name)
    sampling = SamplingConfig(steps=2, image_size=IMAGE_SIZE, strength=0.5)
    suspect = make_random_adapter(model.get_attention_layout(), size=0.3)
    packet = make_seeded_packets(model, suspect.layout)[0]
    weights = [module.weight.clone() for module in model.modules.values()]
    comparisons = generate_comparisons(model, suspect, packet, sampling=sampling)
    assert [comparison.probe for comparison in comparisons] == list_image_probes([packet])
    assert len({image.tobytes() for image in comparisons[0][1:]}) == 4

    monkeypatch.setattr(logging.getLogger("diffusers"), "propagate", True)
    caplog.set_level(logging.DEBUG, "diffusers")
    logging.getLogger("diffusers.pipelines").warning("capture works")
    # diffusers logs the part of a prompt that it truncates.
    long_prompt = "a " * 600 + comparisons[0].probe.trigger
    source = Image.new("L", (50, 30))
    (generated,) = model.generate_images(
        [long_prompt], [0], AdapterMixture.from_adapter(suspect, [1.0]), sampling, [source]
    )
    assert generated.size == (IMAGE_SIZE, IMAGE_SIZE)
    assert "capture works" in caplog.text and "truncated" not in caplog.text
    logged_text = caplog.text.replace(" ", "")  # A tokenizer may decode with other spacing.
    assert not any(row.probe.trigger.replace(" ", "") in logged_text for row in comparisons)
    assert all(map(torch.equal, weights, (module.weight for module in model.modules.values())))


@pytest.mark.parametrize(
    ("secret_packets", "expected"), [({2}, {2}), (set(), protocol.ALL_PACKETS)]
)
def test_screening_omits_disclosed_packets(tiny_diffusion, monkeypatch, secret_packets, expected):
    monkeypatch.setattr("watermarking.triggers.image.detection.SCREENING_Z", 99)
    model = tiny_diffusion("sd1")
    unmarked = make_random_adapter(model.get_attention_layout())
    packets = make_seeded_packets(model, unmarked.layout)
    request = TriggerTestRequest(unmarked, packets, "all_scales", frozenset(secret_packets))
    (result,) = select_trigger_method(model).run_requests([request])
    assert {index for trial in result.trials for index in trial.packet_sums} == expected
    assert {trial.scale for trial in result.trials} >= {0.1, 1, 10}
