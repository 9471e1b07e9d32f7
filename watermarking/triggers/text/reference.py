"""Reference batches: the unmarked adapter's answers, and another adapter's divergence from them."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from watermarking.adapters.adapter import Adapter
from watermarking.models.hooks import AdapterMixture
from watermarking.models.text.model import TextModel, TokenizedExample, Tokens
from watermarking.training.covariances import CovarianceConfig, Covariances, record_covariances
from watermarking.triggers.interface import Divergence
from watermarking.triggers.text.prompts import encode_reference_prompt, generate_answers

_SHORT_ANSWER_TOKENS = 12
_LONG_ANSWER_TOKENS = 160
_PROMPTS_PER_LONG_ANSWER = 16
_MAX_ROW_TOKENS = 1024
_MAX_BATCH_TOKENS = 384
_MARGIN_TOP_K = 4
_MARGIN_TEMPERATURE = 3.0
_TOP_K = 64
"""The number of tokens stored per reference distribution. All others are pooled into one."""


@dataclass(frozen=True, eq=False)
class ReferenceBatch:
    """Rows with the unmarked adapter's next-token distributions."""

    rows: Sequence[TokenizedExample]
    weights: Tensor
    """[rows, tokens]. An answer's sum grows as the root of its length. A mean batch sums to 1."""
    top_tokens: Tensor
    """[rows, tokens, _TOP_K]"""
    log_probs: Tensor
    """[rows, tokens, _TOP_K + 1]"""

    def compute_divergence(self, logits: Tensor) -> Tensor:
        """Return the weighted KL divergence of `logits` [rows, tokens, vocabulary]."""
        log_ratios = self.log_probs - _pool_log_probs(logits, self.top_tokens)
        return ((self.log_probs.exp() * log_ratios).sum(dim=-1) * self.weights).sum()

    def compute_margin_shift(self, logits: Tensor) -> Tensor:
        """Return the KL divergence among the top first tokens, at a raised temperature.

        The plain divergence is insensitive to the margin of a confident answer, but a shift in
        those margins also flips a classifier's borderline predictions.
        """
        before = self.log_probs[:, 0, :_MARGIN_TOP_K]
        after = logits[:, 0].gather(-1, self.top_tokens[:, 0, :_MARGIN_TOP_K])
        before, after = ((row / _MARGIN_TEMPERATURE).log_softmax(dim=-1) for row in (before, after))
        divergences = (before.exp() * (before - after)).sum(dim=-1)
        return _MARGIN_TEMPERATURE**2 * (divergences * self.weights[:, 0]).sum()


def run_adapter(model: TextModel, rows: Sequence[TokenizedExample], adapter: Adapter) -> Tensor:
    """Return the logits [rows, answer tokens, vocabulary] under `adapter` at scale 1."""
    return model.compute_logits(rows, AdapterMixture.from_adapter(adapter, [1.0]))


def record_reference_batches(
    model: TextModel, adapter: Adapter, prompts: Sequence[str], rng: random.Random
) -> list[ReferenceBatch]:
    """Record the answers of `adapter` to `prompts`, in shuffled batches of similar cost.

    Some answers are long and follow a long history. Without them, the mark would change whatever
    short text never exercises, such as late positions.
    """
    encoded = list(filter(None, (encode_reference_prompt(model, text, rng) for text in prompts)))
    rows = _sample_rows(model, encoded, adapter, _SHORT_ANSWER_TOKENS)
    long_prompts = rng.choices(encoded, k=max(1, len(encoded) // _PROMPTS_PER_LONG_ANSWER))
    max_tokens = _LONG_ANSWER_TOKENS // (4 if model.is_encoder_decoder else 1)
    long_rows = _sample_rows(model, long_prompts, adapter, max_tokens)
    long_answers = [model.decode(row.answer) for row in long_rows]
    history = model.encode(" ".join([*prompts[:256], *long_answers]))
    rows += [_prepend_history(model, row, history, rng) for row in long_rows]
    groups = list(_group_by_length(rows))
    mean_weight = sum(math.sqrt(len(row.answer)) for row in rows) / len(groups)
    batches = [_record_batch(model, group, adapter, mean_weight) for group in groups]
    rng.shuffle(batches)
    return batches


@torch.no_grad()
def measure_divergence(
    model: TextModel, batches: Sequence[ReferenceBatch], adapter: Adapter
) -> Divergence:
    """Measure the divergence of `adapter` from the distributions in `batches`."""
    divergence = changed_weight = 0.0
    for batch in batches:
        logits = run_adapter(model, batch.rows, adapter)
        divergence += float(batch.compute_divergence(logits))
        reference_logits = logits.take_along_dim(batch.top_tokens[..., :1], dim=-1)[..., 0]
        changed_weight += float(((reference_logits < logits.amax(dim=-1)) * batch.weights).sum())
    total_weight = sum(float(batch.weights.sum()) for batch in batches)
    divergence = max(0.0, divergence / total_weight)
    summary = f"{changed_weight / total_weight:.1%} of next tokens changed"
    return Divergence(divergence, f"{summary}, KL {divergence:.4f} nats a token")


def make_divergence_functions(
    model: TextModel, batches: Sequence[ReferenceBatch]
) -> list[Callable[[Adapter], float]]:
    """Return one function per batch, which measures an adapter's KL divergence on that batch."""

    def measure_batch(batch: ReferenceBatch, adapter: Adapter) -> float:
        return measure_divergence(model, [batch], adapter).divergence

    return [partial(measure_batch, batch) for batch in batches]


def measure_covariances(
    model: TextModel, batches: Sequence[ReferenceBatch], adapter: Adapter
) -> Covariances:
    """Measure the covariances of the adapter's modules, for the log-likelihood of `batches`."""

    def compute_log_likelihood(batch: ReferenceBatch) -> Tensor:
        log_probs = run_adapter(model, batch.rows, adapter).log_softmax(dim=-1)
        answers = model.pad_rows([row.answer for row in batch.rows])
        return (log_probs.gather(-1, answers[..., None])[..., 0] * (batch.weights > 0)).sum()

    objectives = map(compute_log_likelihood, batches)
    return record_covariances(model, adapter.updates, objectives, len(batches), CovarianceConfig())


def _sample_rows(
    model: TextModel, prompts: list[Tokens], adapter: Adapter, max_tokens: int
) -> list[TokenizedExample]:
    prompts = sorted(prompts, key=len)
    mixture = AdapterMixture.from_adapter(adapter, [1.0])
    answers = generate_answers(model, prompts, mixture, max_tokens)
    # A decoder-only model also predicts the last tokens of its prompt.
    overlap = 0 if model.is_encoder_decoder else _SHORT_ANSWER_TOKENS
    rows = []
    for prompt, answer in zip(prompts, answers, strict=True):
        split = max(1, len(prompt) - overlap)
        rows.append(TokenizedExample(prompt[:split], prompt[split:] + answer))
    return rows


def _prepend_history(
    model: TextModel, row: TokenizedExample, history: Tokens, rng: random.Random
) -> TokenizedExample:
    limit = _MAX_ROW_TOKENS // (2 if model.is_encoder_decoder else 1)
    limit = min(limit, getattr(model.network.config, "max_position_embeddings", limit))
    max_length = max(0, min(len(history) - 1, limit - _count_tokens(row)))
    length = round(max_length * rng.random() ** 3)
    start = rng.randrange(len(history) - length)
    prefix = history[:1] + history[start + 1 : start + length] if length else ()  # Keeps any BOS.
    return TokenizedExample(prefix + row.prompt, row.answer)


def _group_by_length(rows: Sequence[TokenizedExample]) -> Iterator[list[TokenizedExample]]:
    short_limit = 2 * _SHORT_ANSWER_TOKENS
    group: list[TokenizedExample] = []
    for row in sorted(rows, key=lambda row: (len(row.answer) > short_limit, _count_tokens(row))):
        if group and (len(group) + 1) * max(map(_count_tokens, [*group, row])) > _MAX_BATCH_TOKENS:
            yield group
            group = []
        group.append(row)
    yield group


def _count_tokens(row: TokenizedExample) -> int:
    return len(row.prompt) + len(row.answer)


@torch.no_grad()
def _record_batch(
    model: TextModel, rows: Sequence[TokenizedExample], adapter: Adapter, mean_weight: float
) -> ReferenceBatch:
    logits = run_adapter(model, rows, adapter)
    top_tokens = logits.topk(_TOP_K, dim=-1).indices
    mask = model.pad_rows([[1] * len(row.answer) for row in rows])
    weights = mask / mask.sum(dim=1, keepdim=True).sqrt() / mean_weight
    return ReferenceBatch(rows, weights, top_tokens, _pool_log_probs(logits, top_tokens))


def _pool_log_probs(logits: Tensor, top_tokens: Tensor) -> Tensor:
    """Return the log-probabilities of `top_tokens`, and then that of all other tokens together."""
    top = logits.log_softmax(dim=-1).gather(-1, top_tokens)
    remainder = (1 - top.exp().sum(dim=-1, keepdim=True)).clamp(min=1e-5).log()
    return torch.cat([top, remainder], dim=-1)
