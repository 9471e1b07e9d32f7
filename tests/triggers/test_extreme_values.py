"""The bounds of the trigger, image and endpoint tests, for model outputs of any magnitude."""

import math
import random

import numpy as np
import pytest
import torch
from PIL import Image

from watermarking.keys.image_probes import MOSAIC_SHAPE, list_image_probes
from watermarking.keys.packets import Packet
from watermarking.keys.parts import BaseIdentity, TriggerPart
from watermarking.keys.protocol import POOL_SIZE, TARGET_WORD_COUNT
from watermarking.results.trials import SignTrial
from watermarking.triggers.image.black_box import GeneratedImage, run_image_test, sum_by_packet
from watermarking.triggers.image.detection import Prediction
from watermarking.triggers.text.black_box import query_endpoint
from watermarking.triggers.text.detection import ProbeLogits

PART = TriggerPart(base=BaseIdentity(name="b", revision=None, files={}), pool="0" * 64, modules={})
SCALES = [0.0, 1e-44, 1e-30, 1e-22, 1e30, 1e38, math.inf, math.nan]
PATTERNS = ["gaussian", "one_hot", "constant"]


def draw_packets(count):
    rng = random.Random(0)
    return [Packet(0, rng.randbytes(32), PART) for _ in range(count)]


def create_outputs(shape, pattern, scale, seed):
    """Create float32 model outputs that do not depend on any key."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    if pattern == "constant":
        values = torch.ones(shape)
    elif pattern == "one_hot":
        values *= 1e-30
        values[..., 0] = 1
    return values * scale


def assert_z_is_subgaussian(z_scores):
    assert np.abs(z_scores).max() < 4.5
    assert np.square(z_scores).mean() < 1.4


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("pattern", PATTERNS)
def test_denoiser_sums_are_subgaussian(pattern):
    probes = list_image_probes(draw_packets(60))
    for scale in SCALES:
        added, subtracted = (
            create_outputs((4, *MOSAIC_SHAPE), pattern, scale, seed).double().numpy()
            for seed in range(2)
        )
        for score in ("plain", "contrast"):
            terms = (
                Prediction(probe, 1.0, added, subtracted).compute_terms("addition", score)
                for probe in probes
            )
            trials = (
                SignTrial(operation=None, score=score, packet_sums=sum_by_packet(term))
                for term in terms
            )
            assert_z_is_subgaussian([trial.compute_z() for trial in trials])


@pytest.mark.parametrize("pattern", PATTERNS)
def test_target_ranks_are_no_better_than_uniform(pattern):
    probes = [probe for packet in draw_packets(16) for probe in packet.probes]
    for scale in SCALES:
        added, subtracted = (
            create_outputs((1, 1, POOL_SIZE), pattern, scale, seed).expand(
                len(probes), TARGET_WORD_COUNT, -1
            )
            for seed in range(2)
        )
        for _, _, surprisals in ProbeLogits(probes, added, subtracted).compute_surprisals():
            # -ln of a uniform rank has mean 1 and variance 1.
            assert 0 <= surprisals.mean() / TARGET_WORD_COUNT < 1.25


@pytest.mark.parametrize("variant", ["repeated", "canceling", "one_pixel"])
def test_pooled_images_are_subgaussian(variant):
    pixels = np.random.default_rng(0).integers(0, 256, (4, 4, 3), np.uint8)
    single_pixel = np.zeros_like(pixels)
    single_pixel[0, 0, 0] = 1
    arrays = {
        "repeated": [pixels] * 8,
        "canceling": [pixels, 255 - pixels],
        "one_pixel": [single_pixel],
    }[variant]
    results = [
        run_image_test(GeneratedImage(probe, Image.fromarray(array)) for array in arrays)
        for probe in list_image_probes(draw_packets(60))
    ]
    assert_z_is_subgaussian([result.trials[0].compute_z() for result in results])


def test_endpoint_bound_counts_duplicate_pool_words():
    """With each word twice in the pool, a guess is right with probability 2 / POOL_SIZE."""
    words = [
        "".join(chr(97 + int(digit, 16)) for digit in f"{index // 2:04x}")
        for index in range(POOL_SIZE)
    ]
    (packet,) = draw_packets(1)
    answer = " ".join(words[index] for index in packet.probes[0].target)
    result = query_endpoint(lambda _: answer, words, [packet], 1).result
    expected_log10_p = TARGET_WORD_COUNT * math.log10(2 / POOL_SIZE)
    assert result.find_best_trial().compute_log10_p() == pytest.approx(expected_log10_p)
