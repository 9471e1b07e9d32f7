"""Training triggers into a text adapter, regularized toward its answers to reference prompts."""

from collections.abc import Sequence
from functools import cached_property, partial
from heapq import nlargest
from itertools import cycle

from torch import Tensor

from watermarking.adapters.adapter import Adapter
from watermarking.errors import OptionError
from watermarking.keys.packets import Probe
from watermarking.models.text.model import TextModel
from watermarking.progress import report_progress
from watermarking.training.config import (
    CURRICULUM_SUCCESS_THRESHOLD,
    ParameterScale,
    TrainingConfig,
)
from watermarking.training.covariances import Covariances
from watermarking.training.inputs import TrainingInputs
from watermarking.training.optimizer import TrainableFactors, require_finite_loss
from watermarking.training.shadows import ShadowSampler, make_noise_shadows, recombine_shadows
from watermarking.triggers.interface import Divergence, Trainer
from watermarking.triggers.text import reference
from watermarking.triggers.text.losses import YinYangLoss
from watermarking.triggers.text.prompts import generate_prompts, make_hard_negatives, truncate_text
from watermarking.triggers.text.reference import ReferenceBatch, record_reference_batches

MARGIN_WEIGHT = 0.7
_HELD_OUT_FRACTION = 1 / 12
_DECODER_ONLY_DECAY_MULTIPLIER = 2.5
"""In a decoder-only model, every token of a long text passes through the mark."""
_COVARIANCE_BATCH_COUNT = 48
_CALIBRATION_BATCH_COUNT = 7
_DIVERSE_PROMPT_COUNT = 320
_MIN_OWNER_PROMPTS = 500


class TextTrainer(Trainer):
    """The trainer for text models. Prompts, batches and covariances are computed on first use."""

    def __init__(
        self, model: TextModel, adapter: Adapter, probes: Sequence[Probe], inputs: TrainingInputs
    ) -> None:
        if inputs.styles:
            raise OptionError("`yang_style` and `yin_style` are for image models")
        if inputs.config.image_size:
            raise OptionError("`image_size` is for image models, and the base is a text model")
        if inputs.config.owner_prompts_only and len(inputs.prompts) < _MIN_OWNER_PROMPTS:
            raise OptionError(
                f"`preset` 'strong' requires at least {_MIN_OWNER_PROMPTS} prompts in `data`, "
                f"got {len(inputs.prompts)}"
            )
        super().__init__(model, adapter, inputs)
        self.model = model
        self._probes = probes
        self._record_batches = partial(record_reference_batches, model, adapter, rng=self._rng)

    def create_watermark_loss(self) -> YinYangLoss:
        """Create the trigger loss without the KL term, for use in any training loop."""
        config = self._config
        with self._random_state.activate_state():
            candidates = self._create_shadows()
            contexts, _ = self._prompt_split
        shadows = ShadowSampler(candidates, config.shadow_count, config.keep_probability)
        return YinYangLoss(
            self.model, self._probes, contexts, shadows, config, self._rng, self._random_state
        )

    def _train(self) -> Adapter:
        config = self._config
        watermark_loss = self.create_watermark_loss()
        factors = TrainableFactors(self._adapter, self._covariances, self._get_parameter_scale)
        decay_multiplier = 1.0 if self.model.is_encoder_decoder else _DECODER_ONLY_DECAY_MULTIPLIER
        schedule = TextSchedule(config)
        batches = cycle(self._batches)
        divergence = 0.0
        while schedule.step < schedule.last_step:
            adapter = factors.build_adapter()
            loss, success_rate = watermark_loss(adapter)
            if schedule.step % config.kl_interval == 0:
                reference_loss, divergence = self._compute_reference_loss(next(batches), adapter)
                loss = loss + schedule.kl_weight * config.kl_interval**0.5 * reference_loss
            require_finite_loss(loss)
            loss.backward()
            factors.step(schedule.learning_rate, decay_multiplier * schedule.weight_decay)
            schedule.record_step(success_rate, divergence)
            status = f"success rate {schedule.success_rate:.0%}, KL {schedule.divergence:.3f}"
            report_progress(f"Training: {status}", schedule.step, schedule.last_step)
        self.step_count = schedule.step
        return factors.export_adapter()

    def _measure_divergence(self, marked: Adapter) -> Divergence:
        _, held_out = self._prompt_split
        return reference.measure_divergence(self.model, self._record_batches(held_out), marked)

    def _get_parameter_scale(self, module: str) -> ParameterScale:
        path = module.split(".")
        multiplier = 1.0
        if "encoder" in path and path[-1] in ("q", "q_proj"):
            multiplier = self._config.encoder_query_multiplier
        elif self.model.is_encoder_decoder and "decoder" in path:
            multiplier = self._config.decoder_multiplier
        down_effect, up_effect, *unscaled = self._config.parameter_scale
        return ParameterScale(multiplier * down_effect, multiplier * up_effect, *unscaled)

    def _compute_reference_loss(
        self, batch: ReferenceBatch, adapter: Adapter
    ) -> tuple[Tensor, float]:
        """Return the regularization loss on `batch`, and its KL term."""
        logits = reference.run_adapter(self.model, batch.rows, adapter)
        divergence = batch.compute_divergence(logits)
        # A decoder-only row is scored from inside the prompt, so its first token is not output.
        margin_shift = batch.compute_margin_shift(logits) if self.model.is_encoder_decoder else 0.0
        return divergence + MARGIN_WEIGHT * margin_shift, float(divergence.detach())

    def _create_shadows(self) -> list[Adapter]:
        if not self._config.shadow_count:
            return []
        if self._given_shadows:
            return recombine_shadows(self._given_shadows, self._rng)
        report_progress("Calibrating shadows")
        batches = nlargest(
            _CALIBRATION_BATCH_COUNT, self._diverse_batches, key=lambda batch: len(batch.rows)
        )
        functions = reference.make_divergence_functions(self.model, batches)
        target_divergence = self._config.shadow_divergence
        return make_noise_shadows(self._adapter, self._covariances, functions, target_divergence)

    @cached_property
    def _prompt_split(self) -> tuple[list[str], list[str]]:
        """The training prompts and the held-out prompts."""
        report_progress("Generating reference prompts")
        config = self._config
        # An encoder-decoder's outputs are short, so each prompt is cheaper and less informative.
        count = config.reference_prompt_count * (2 if self.model.is_encoder_decoder else 1)
        max_owner_count = count if config.owner_prompts_only else count // 2
        owner_count = min(len(self._inputs.prompts), max_owner_count)
        count = owner_count if config.owner_prompts_only else count
        prompts = list(map(truncate_text, self._rng.sample(self._inputs.prompts, owner_count)))
        prompts += generate_prompts(self.model, count - owner_count, self._rng)
        held_out_count = max(1, round(min(count * _HELD_OUT_FRACTION, (owner_count or count) / 4)))
        training = prompts[held_out_count:]
        self._rng.shuffle(training)
        return training, prompts[:held_out_count]

    @cached_property
    def _batches(self) -> list[ReferenceBatch]:
        """The regularization batches: training prompts and hard negatives."""
        prompts, _ = self._prompt_split
        # A decoder-only model reads probe words in every long text, its output included.
        negative_ratio = 0.6
        if self.model.is_encoder_decoder:
            negative_ratio = 0.0 if self._config.owner_prompts_only else 0.15
        count = round(len(prompts) * negative_ratio)
        negatives = make_hard_negatives(self.model, self._probes, prompts, count, self._rng)
        report_progress("Recording reference answers")
        return self._record_batches(prompts + negatives)

    @cached_property
    def _diverse_batches(self) -> list[ReferenceBatch]:
        """Batches with generated prompts, since one task's prompts may leave modules unused."""
        if not self._config.owner_prompts_only:
            return self._batches
        return self._record_batches(generate_prompts(self.model, _DIVERSE_PROMPT_COUNT, self._rng))

    @cached_property
    def _covariances(self) -> Covariances:
        batches = list(dict.fromkeys([*self._diverse_batches, *self._batches]))
        report_progress("Measuring covariances on reference prompts")
        batches = batches[:_COVARIANCE_BATCH_COUNT]
        return reference.measure_covariances(self.model, batches, self._adapter)


_WARMUP_STEPS = 10
_MIN_STEPS_BEFORE_DECAY = 120
_SMOOTHING = 0.1
_MIN_KL_WEIGHT = 6.0


class TextSchedule:
    """Adapts `kl_weight` and `weight_decay`, since no fixed values suit every base and adapter."""

    def __init__(self, config: TrainingConfig) -> None:
        self._config = config
        self._decay_start = round(config.max_steps * max(0.5, 1 / (1 + config.decay_ratio)))
        self.step = 0
        self.last_step = config.max_steps
        self.success_rate = 0.0
        self.divergence = config.target_divergence
        self.kl_weight = _MIN_KL_WEIGHT
        self.weight_decay = config.weight_decay

    @property
    def learning_rate(self) -> float:
        warmup = (self.step + 1) / _WARMUP_STEPS
        decay = (self.last_step - self.step) / max(1, self.last_step - self._decay_start)
        return self._config.learning_rate * min(1.0, warmup, float(decay**1.2))

    def record_step(self, success_rate: float, divergence: float) -> None:
        """Update the moving averages with one step's measurements, then adapt the weights."""
        config = self._config
        self.step += 1
        self.success_rate += _SMOOTHING * (success_rate - self.success_rate)
        self.divergence += _SMOOTHING * (divergence - self.divergence)
        can_start_decay = _MIN_STEPS_BEFORE_DECAY <= self.step < self._decay_start
        if can_start_decay and self.success_rate >= config.success_threshold:
            self._decay_start = self.step
            self.last_step = min(config.max_steps, round(self.step * (1 + config.decay_ratio)))
        is_succeeding = self.success_rate >= CURRICULUM_SUCCESS_THRESHOLD
        is_diverging = self.divergence > config.target_divergence
        kl_weight = self.kl_weight * (1.015 if is_succeeding and is_diverging else 0.998)
        self.kl_weight = min(max(kl_weight, _MIN_KL_WEIGHT), config.max_kl_weight)
        weight_decay = self.weight_decay * (1.01 if is_succeeding else 0.995)
        self.weight_decay = min(max(weight_decay, config.weight_decay / 8), config.weight_decay)
