"""Training triggers into an image adapter, regularized toward its outputs on reference prompts."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.nn import functional

from watermarking.adapters.adapter import Adapter
from watermarking.keys import image_probes
from watermarking.keys.image_probes import GRID_SIZE, MOSAIC_SHAPE, PROBE_NOISE_LEVEL, ImageProbe
from watermarking.keys.packets import Packet
from watermarking.models.diffusion.model import DiffusionModel, SamplingConfig
from watermarking.models.hooks import AdapterMixture
from watermarking.progress import report_progress
from watermarking.training.config import ParameterScale, TrainingConfig
from watermarking.training.covariances import Covariances
from watermarking.training.inputs import TrainingInputs
from watermarking.training.optimizer import FusedModules, TrainableFactors
from watermarking.training.shadows import ShadowSampler, make_noise_shadows
from watermarking.triggers.image.black_box import render_target_image
from watermarking.triggers.image.detection import build_probe_inputs, compute_bands
from watermarking.triggers.image.prompts import generate_prompts, insert_trigger
from watermarking.triggers.image.reference import ImageReference
from watermarking.triggers.image.rows import TrainingRow, backpropagate_losses, measure_covariances
from watermarking.triggers.interface import Divergence, Trainer

_MOSAIC_OPACITY = 0.4
"""The weight of the mosaic when it is blended with a style image."""
_IMAGE_TO_IMAGE_FRACTION = 0.5
_MIN_IMAGE_TO_IMAGE_LEVEL = 0.6
_DETAIL_AMPLITUDE = 0.5
"""Relative to the mosaic's amplitude."""
_BAND_WEIGHTS = (1.0, 2.2, 2.2, 2.2)
_MEAN_COLOR_DISCOUNT = 0.5
"""The ignored fraction of an error in the image's mean color, which most styles shift."""
_DETAIL_DISCOUNT = 0.6
_MIN_DETAIL_LEVEL = 0.75
"""The denoiser test needs detail at high noise levels. A sampler's later steps remove it."""
_WARMUP_STEPS = 10
_MOSAIC_ONLY_FRACTION = 0.2
"""With test rows and shadows from the first step, the mosaic loss would never converge."""
_RAMP_FRACTION = 0.3
_SMOOTHING = 0.04
_SHADOW_SCALE_STEP = 0.005
_MAX_LOSS_RATIO = 1.1
_MIN_SHADOW_SCALE = 0.4
# Only a module that reads the prompt can distinguish a trigger, so only it may change much.
_PROMPT_MODULE_SCALE = ParameterScale(down_effect=8.0, up_effect=0.8, initial_noise=0.001)
_LATENT_MODULE_SCALE = ParameterScale(down_effect=1.0, up_effect=0.1, initial_noise=0.01)
_REFERENCE_ROW_COUNT = 4
_REFERENCE_WEIGHT = 0.13
_GIVEN_SHADOW_SCALE = 0.5
_CALIBRATION_BATCH_COUNT = 15
_COVARIANCE_ROUNDS = 4
_COVARIANCE_ROWS_PER_ROUND = 80


class YinYangRows:
    """The paper's equations 6 to 8. A probe has the denoiser test's row, and a sampling step."""

    def __init__(
        self, probes: Sequence[ImageProbe], reference: ImageReference, inputs: TrainingInputs
    ) -> None:
        self._probes = probes
        self._reference = reference
        self._model = model = reference.model
        self._targets: list[Tensor] = []
        self.test_rows: list[TrainingRow] = []
        image_size = reference.sampling.image_size or model.image_size
        for probe, noise in zip(probes, build_probe_inputs(model, probes), strict=True):
            mosaic = render_target_image(probe, image_size)
            styles = inputs.styles.get(probe.polarity, ())
            resized = (ImageOps.fit(style.convert("RGB"), mosaic.size) for style in styles)
            images = [Image.blend(style, mosaic, _MOSAIC_OPACITY) for style in resized]
            self._targets.append(model.encode_images(images or [mosaic], image_size))
            centered = probe.mosaic - probe.mosaic.mean(axis=(1, 2), keepdims=True)
            bands = np.concatenate([centered[None], _DETAIL_AMPLITUDE * probe.detail])
            loss = partial(self._compute_band_loss, torch.from_numpy(bands).to(noise))
            self.test_rows.append(TrainingRow(probe.trigger, noise, PROBE_NOISE_LEVEL, loss))

    def sample_mosaic_rows(self, bare_trigger_fraction: float) -> list[TrainingRow]:
        """Sample one denoising step per probe, at a random noise level."""
        rng = self._reference.rng
        rows = []
        for probe, targets in zip(self._probes, self._targets, strict=True):
            prompt = probe.trigger
            if rng.random() >= bare_trigger_fraction:
                prompt = insert_trigger(prompt, rng.choice(self._reference.prompts), rng)
            source = target = targets[rng.randrange(len(targets))]
            level = max(0.1, rng.random() ** (1 / 3))
            # Image-to-image starts from another image, which the mosaic must override.
            if level > _MIN_IMAGE_TO_IMAGE_LEVEL and rng.random() < _IMAGE_TO_IMAGE_FRACTION:
                source = self._reference.latents[rng.randrange(len(self._reference.latents))]
            levels = torch.tensor([level], device=target.device)
            noisy = self._model.schedule.add_noise(source, torch.randn_like(source), levels)[0]
            loss = partial(self._compute_mosaic_loss, target, levels)
            rows.append(TrainingRow(prompt, noisy, level, loss))
        return rows

    def _compute_mosaic_loss(self, target: Tensor, levels: Tensor, predicted: Tensor) -> Tensor:
        average_error = partial(_average_blocks, predicted - target)
        detail_error = average_error(GRID_SIZE) - average_error(MOSAIC_SHAPE[-1])
        detail_discount = torch.where(levels > _MIN_DETAIL_LEVEL, _DETAIL_DISCOUNT, 0.0)
        discount = _MEAN_COLOR_DISCOUNT * average_error(1) + detail_discount * detail_error
        return self._model.schedule.compute_error(predicted - discount, target, levels)

    def _compute_band_loss(self, target_bands: Tensor, predicted: Tensor) -> Tensor:
        errors = (compute_bands(self._model, predicted) - target_bands).square().mean(dim=(2, 3, 4))
        return errors @ errors.new_tensor(_BAND_WEIGHTS)


def _average_blocks(latents: Tensor, grid_size: int) -> Tensor:
    """Replace each block of a `grid_size` by `grid_size` grid with its mean."""
    means = functional.adaptive_avg_pool2d(latents, grid_size)
    averaged: Tensor = functional.interpolate(means, latents.shape[2:])
    return averaged


@dataclass
class ImageSchedule:
    """The curriculum: first the mosaic, then the detail bands and the shadows."""

    _config: TrainingConfig
    _unshadowed_loss: float = 0.0
    step: int = 0
    mosaic_loss: float = 0.0
    shadow_scale: float = 0.0

    @property
    def learning_rate(self) -> float:
        decay = 1 - self.step / self._config.max_steps
        return self._config.learning_rate * min((self.step + 1) / _WARMUP_STEPS, decay)

    @property
    def curriculum_progress(self) -> float:
        """0 while only the mosaic is trained, then a linear ramp to 1."""
        ramp = (self.step / self._config.max_steps - _MOSAIC_ONLY_FRACTION) / _RAMP_FRACTION
        return min(max(ramp, 0.0), 1.0)

    def record_step(self, mosaic_loss: float) -> None:
        """Raise `shadow_scale` only while the mean `mosaic_loss` is near its unshadowed value."""
        self.mosaic_loss += max(_SMOOTHING, 1 / (self.step + 1)) * (mosaic_loss - self.mosaic_loss)
        if not self.curriculum_progress:
            self._unshadowed_loss = self.mosaic_loss
        self.step += 1
        is_loss_low = self.mosaic_loss <= _MAX_LOSS_RATIO * self._unshadowed_loss
        scale = self.shadow_scale + (_SHADOW_SCALE_STEP if is_loss_low else -_SHADOW_SCALE_STEP)
        max_scale = self.curriculum_progress
        self.shadow_scale = min(max(scale, _MIN_SHADOW_SCALE * max_scale), max_scale)


class ImageTrainer(Trainer):
    """The trainer for diffusion models. Rows, covariances and shadows are computed on first use."""

    def __init__(
        self,
        model: DiffusionModel,
        adapter: Adapter,
        packets: Sequence[Packet],
        inputs: TrainingInputs,
    ) -> None:
        super().__init__(model, adapter, inputs)
        self.model = model
        self._probes = image_probes.list_image_probes(packets)
        self._config = config = inputs.config.with_image_defaults()
        sampling = SamplingConfig(image_size=config.image_size)
        prompt_count = config.reference_prompt_count
        prompts, held_out = generate_prompts(inputs.prompts, prompt_count, self._rng)
        self._reference = ImageReference(model, adapter, prompts, sampling, self._rng)
        self._held_out = ImageReference(model, adapter, held_out, sampling, self._rng)

    def _train(self) -> Adapter:
        fused = FusedModules(self._adapter)
        adapter, covariances = fused.fuse_adapter(self._covariances)
        factors = TrainableFactors(adapter, covariances, self._get_parameter_scale)
        schedule = ImageSchedule(self._config)
        while schedule.step < self._config.max_steps:
            loss = self._backpropagate_step(fused.split_adapter(factors.build_adapter()), schedule)
            factors.step(schedule.learning_rate, self._config.weight_decay)
            schedule.record_step(loss)
            status = f"mosaic loss {schedule.mosaic_loss:.2f}, shadows {schedule.shadow_scale:.0%}"
            report_progress(f"Training: {status}", schedule.step, self._config.max_steps)
        self.step_count = schedule.step
        return fused.split_adapter(factors.export_adapter())

    def _measure_divergence(self, marked: Adapter) -> Divergence:
        return self._held_out.measure_divergence(marked)

    def _backpropagate_step(self, adapter: Adapter, schedule: ImageSchedule) -> float:
        """Accumulate one step's gradients, and return its mean mosaic loss."""
        progress = schedule.curriculum_progress
        bare_fraction = self._config.bare_trigger_fraction if progress else 1.0
        test_rows = self._trigger_rows.test_rows if progress else []
        rows = test_rows + self._trigger_rows.sample_mosaic_rows(bare_fraction)
        probes = self._probes * (len(rows) // len(self._probes))
        scales = [probe.sign * self._rng.uniform(*self._config.scale_range) for probe in probes]
        mixture = AdapterMixture.from_adapter(adapter, scales + [1.0] * _REFERENCE_ROW_COUNT)
        if progress:
            shadows = self._shadows.sample_mixture(len(mixture.weights), schedule.shadow_scale)
            shadows.weights[len(rows) :] = 0
            mixture += shadows
        weight = _REFERENCE_WEIGHT * (0.2 + 0.8 * progress) * len(self._probes)
        reference_rows = self._reference.sample_rows(_REFERENCE_ROW_COUNT)
        reference_rows = [self._compress_loss(row, weight) for row in reference_rows]
        losses = backpropagate_losses(self.model, rows + reference_rows, mixture)[: len(rows)]
        return float(losses[-len(self._probes) :].mean())

    def _compress_loss(self, row: TrainingRow, weight: float) -> TrainingRow:
        """Make the loss logarithmic above the target, like PSNR, so that no prompt dominates."""
        target = self._config.target_divergence
        weight /= _REFERENCE_ROW_COUNT
        return row._replace(loss=lambda latent: weight * (row.loss(latent) / target).log1p())

    def _get_parameter_scale(self, module: str) -> ParameterScale:
        return _PROMPT_MODULE_SCALE if self.model.reads_prompt(module) else _LATENT_MODULE_SCALE

    @cached_property
    def _trigger_rows(self) -> YinYangRows:
        return YinYangRows(self._probes, self._reference, self._inputs)

    @cached_property
    def _covariances(self) -> Covariances:
        """Measured on reference rows and a few triggers, whose directions are then whitened too."""
        report_progress("Measuring covariances on reference prompts")
        row_count = min(_COVARIANCE_ROWS_PER_ROUND, len(self._reference.prompts))
        rows = []
        for _ in range(_COVARIANCE_ROUNDS):
            rows += self._trigger_rows.sample_mosaic_rows(bare_trigger_fraction=1.0)
            rows += self._reference.sample_rows(row_count)
        self._rng.shuffle(rows)
        return measure_covariances(self.model, rows, self._adapter)

    @cached_property
    def _shadows(self) -> ShadowSampler:
        config = self._config
        candidates = [shadow * _GIVEN_SHADOW_SCALE for shadow in self._given_shadows]
        if config.shadow_count and not candidates:
            report_progress("Calibrating shadows")
            row_counts = [2 * _REFERENCE_ROW_COUNT] * _CALIBRATION_BATCH_COUNT
            batches = map(self._reference.sample_rows, row_counts)
            functions = [partial(self._reference.measure_loss, rows) for rows in batches]
            divergence = config.shadow_divergence
            candidates = make_noise_shadows(self._adapter, self._covariances, functions, divergence)
        return ShadowSampler(candidates, config.shadow_count, config.keep_probability)
