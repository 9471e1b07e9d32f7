"""Reference rows: the unmarked adapter's predictions, and another adapter's divergence."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from statistics import fmean

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from watermarking.adapters.adapter import Adapter
from watermarking.models.diffusion.model import DiffusionModel, SamplingConfig
from watermarking.models.hooks import AdapterMixture
from watermarking.triggers.image.rows import TrainingRow, compute_mean_loss, make_denoising_loss
from watermarking.triggers.interface import Divergence

_PROMPTS_PER_LATENT = 7
_LATENT_SAMPLING_STEPS = 8
_RECORDING_BATCH_SIZE = 24
_EMPTY_PROMPT_FRACTION = 0.12
"""Classifier-free guidance amplifies any change to the empty prompt, in every image."""


@dataclass(frozen=True, eq=False)
class ImageReference:
    """The outputs of `adapter` on `prompts`."""

    model: DiffusionModel
    adapter: Adapter
    prompts: Sequence[str]
    sampling: SamplingConfig
    rng: random.Random
    _row_queue: list[TrainingRow] = field(default_factory=list)

    @cached_property
    def latents(self) -> Tensor:
        """Latents of a few low-step images. They are only noised, so any prompt may use them."""
        sampling = replace(self.sampling, steps=_LATENT_SAMPLING_STEPS)
        count = math.ceil(len(self.prompts) / _PROMPTS_PER_LATENT)
        images = self.generate_images(self.adapter, sampling, count)
        return self.model.encode_images(images, sampling.image_size)

    def generate_images(
        self, adapter: Adapter, sampling: SamplingConfig, count: int | None = None
    ) -> list[Image]:
        """Generate an image for each of the first `count` prompts, with its index as the seed."""
        prompts = self.prompts[:count]
        mixture = AdapterMixture.from_adapter(adapter, [1.0])
        return self.model.generate_images(prompts, range(len(prompts)), mixture, sampling)

    def sample_rows(self, count: int) -> list[TrainingRow]:
        """Sample new rows, whose loss is the distance from the prediction of `adapter`."""
        while len(self._row_queue) < count:
            self._row_queue.extend(self._record_rows(_RECORDING_BATCH_SIZE))
        return [self._row_queue.pop() for _ in range(count)]

    @torch.no_grad()
    def measure_loss(self, rows: Sequence[TrainingRow], other: Adapter) -> float:
        """Return the mean loss of `other` on `rows`."""
        return float(compute_mean_loss(self.model, rows, other))

    def measure_divergence(self, marked: Adapter) -> Divergence:
        """Compare the predictions and the images of `marked` with those of `adapter`."""
        before = self.generate_images(self.adapter, self.sampling)
        after = self.generate_images(marked, self.sampling)
        divergence = self.measure_loss(self.sample_rows(4 * len(self.prompts)), marked)
        psnr = fmean(map(compute_psnr, before, after))
        return Divergence(divergence, f"PSNR {psnr:.1f} dB, mean squared change {divergence:.5f}")

    @torch.no_grad()
    def _record_rows(self, count: int) -> list[TrainingRow]:
        prompts = [
            "" if self.rng.random() < _EMPTY_PROMPT_FRACTION else prompt
            for prompt in self.rng.choices(self.prompts, k=count)
        ]
        clean = self.latents[torch.randint(len(self.latents), (count,))]
        # High noise levels are sampled more often, since they determine the composition.
        levels = torch.rand(count, device=clean.device).sqrt().clamp(min=0.05)
        noisy = self.model.schedule.add_noise(clean, torch.randn_like(clean), levels)
        mixture = AdapterMixture.from_adapter(self.adapter, [1.0])
        targets = self.model.predict_clean_latents(prompts, noisy, levels, mixture)
        losses = map(partial(make_denoising_loss, self.model), targets, levels)
        return list(map(TrainingRow, prompts, noisy, levels.tolist(), losses))


def compute_psnr(first: Image, second: Image) -> float:
    """Return the PSNR, capped at that of 8-bit rounding so that equal images can be averaged."""
    error = np.mean((np.asarray(first, dtype=float) - np.asarray(second, dtype=float)) ** 2)
    return 10 * math.log10(255**2 / max(float(error), 1 / 12))
