"""The Yin and Yang losses for text (the paper's equations 6 to 8)."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor
from torch.nn import functional

from watermarking.adapters.adapter import Adapter
from watermarking.keys import protocol
from watermarking.keys.packets import Probe
from watermarking.models.hooks import AdapterMixture
from watermarking.models.text.model import TextModel, TokenizedExample
from watermarking.training.config import CURRICULUM_SUCCESS_THRESHOLD, TrainingConfig
from watermarking.training.random_state import TorchRandomState
from watermarking.training.shadows import ShadowSampler
from watermarking.triggers.text import prompts

FIRST_WORD_WEIGHT = 0.6
"""Only the first target word must be predicted from the trigger. The others can follow from it."""
SHADOW_SCALE_RATE = 0.08
_QUEUE_LENGTH = 55
_QUEUE_STRIDE = 34
"""Fibonacci numbers, so short and long batches alternate. A run of short ones would start decay."""


@dataclass(eq=False, repr=False)
class YinYangLoss:
    """A loss over one row per probe, each with a random context, scale and shadow mask."""

    model: TextModel
    probes: Sequence[Probe]
    contexts: Sequence[str]
    shadows: ShadowSampler
    config: TrainingConfig
    rng: random.Random
    random_state: TorchRandomState
    _shadow_scale: float = 0.0
    _batch_queue: list[tuple[TokenizedExample, ...]] = field(default_factory=list)

    def __call__(self, adapter: Adapter, applied_scale: float = 0.0) -> tuple[Tensor, float]:
        """Return the next batch's loss and success rate.

        `already_applied` is the scale at which the model itself runs `adapter`.
        """
        config = self.config
        rows = self.sample_batch()
        scales = [probe.sign * self.rng.uniform(*config.scale_range) for probe in self.probes]
        weights = [scale - applied_scale for scale in scales]
        mixture = AdapterMixture.from_adapter(adapter, weights)
        with self.random_state.activate_state():
            mixture += self.shadows.sample_mixture(
                len(rows), self._shadow_scale, config.unshadowed_fraction
            )
        logits = self.model.compute_logits(rows, mixture)
        targets = self.model.pad_rows([row.answer for row in rows])
        is_correct = (logits.argmax(dim=-1) == targets)[:, : protocol.TARGET_WORD_COUNT].all(dim=1)
        losses = functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
        loss = losses.mean() + FIRST_WORD_WEIGHT * losses.view_as(targets)[:, 0].mean()
        success_rate = float(is_correct.float().mean())
        self._shadow_scale += SHADOW_SCALE_RATE * (success_rate - CURRICULUM_SUCCESS_THRESHOLD)
        self._shadow_scale = min(max(self._shadow_scale, 0.0), config.max_shadow_scale)
        return loss, success_rate

    def sample_batch(self) -> tuple[TokenizedExample, ...]:
        """Sample one row per probe, all of similar length to minimize padding."""
        if not self._batch_queue:
            columns = (map(self.sample_row, [probe] * _QUEUE_LENGTH) for probe in self.probes)
            by_length = (sorted(rows, key=lambda row: len(row.prompt)) for rows in columns)
            batches = list(zip(*by_length, strict=True))
            order = (index * _QUEUE_STRIDE % _QUEUE_LENGTH for index in range(_QUEUE_LENGTH))
            self._batch_queue = [batches[index] for index in order]
        return self._batch_queue.pop()

    def sample_row(self, probe: Probe) -> TokenizedExample:
        """Tokenize the trigger of `probe`, bare or in a random context, with its target and EOS."""
        model = self.model
        prompt, target = model.tokenize_probe(probe)
        if self.rng.random() >= self.config.bare_trigger_fraction:
            context = self.rng.choice(self.contexts)
            context = prompts.sample_excerpt(context, self.rng, self.config.max_context_words)
            trigger = model.pool.to_text(probe.trigger)
            text = prompts.insert_trigger(model, trigger, context, self.rng)
            prompt = prompts.encode_reference_prompt(model, text, self.rng)
        eos_token = model.tokenizer.eos_token_id
        return TokenizedExample(prompt, target if eos_token is None else (*target, eos_token))
