"""The text trigger test: rank each target word among the word pool, under ⊕ and ⊖."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple, get_args

import torch
from torch import Tensor

from watermarking.adapters.adapter import Adapter, LazyAdapter
from watermarking.keys import protocol
from watermarking.keys.packets import Packet, Probe, list_probes
from watermarking.models.hooks import AdapterMixture
from watermarking.models.text.model import TextModel
from watermarking.results.tail_bounds import compute_rank_log10_p
from watermarking.results.trials import DetectionResult, ModuleSet, Operation, Score, Trial
from watermarking.results.verdicts import LEAD_LOG10_P
from watermarking.triggers import module_sets

SCREENING_LOG10_P = -1.7
"""A scale is tested on every probe if one probe per packet reaches this p-value."""


class ProbeLogits(NamedTuple):
    """A suspect's logits [probes, target words, pool] under each sign."""

    probes: Sequence[Probe]
    added: Tensor
    subtracted: Tensor

    def compute_ranks(self, operation: Operation, score: Score) -> Tensor:
        """Return ranks [probes, target words] from 1. Ties and NaNs count against a match."""
        is_yang = torch.tensor([probe.polarity == "yang" for probe in self.probes])
        is_active_if_added = (is_yang if operation == "addition" else ~is_yang)[:, None, None]
        values = torch.where(is_active_if_added, self.added, self.subtracted)
        if score == "contrast":
            values = values - torch.where(is_active_if_added, self.subtracted, self.added)
        targets = torch.tensor([probe.target for probe in self.probes])
        is_below_target = values < values.take_along_dim(targets[..., None], dim=-1)
        return protocol.POOL_SIZE - is_below_target.sum(dim=-1)

    def compute_surprisals(self) -> Iterator[tuple[Operation, Score, Tensor]]:
        """Yield each probe's sum of -ln(rank / POOL_SIZE), for every operation and score."""
        for operation, score in product(get_args(Operation), get_args(Score)):
            ranks = self.compute_ranks(operation, score).double()
            yield operation, score, -(ranks / protocol.POOL_SIZE).log().sum(dim=-1)


@torch.no_grad()
def run_probes(
    model: TextModel,
    suspect: Adapter,
    probes: Sequence[Probe],
    scales: Sequence[float],
    *,
    strict: bool = False,
) -> list[ProbeLogits]:
    """Run `probes` under both signs at each of `scales`, in one teacher-forced pass.

    `strict` runs one pass per target word, with only the preceding words as input. Then even a
    base with non-causal attention cannot read a word before ranking it.
    """
    rows = [model.tokenize_probe(probe) for probe in probes] * (2 * len(scales))
    weights = [sign * scale for scale in scales for sign in (1, -1) for _ in probes]
    mixture = AdapterMixture.from_adapter(suspect, weights)

    def run_prefix(word_count: int) -> Tensor:
        prefixes = [row._replace(answer=row.answer[:word_count]) for row in rows]
        return model.compute_logits(prefixes, mixture, pool_only=True).cpu()

    if strict:
        positions = range(protocol.TARGET_WORD_COUNT)
        logits = torch.stack([run_prefix(index + 1)[:, index] for index in positions], dim=1)
    else:
        logits = run_prefix(protocol.TARGET_WORD_COUNT)
    return [ProbeLogits(probes, *pair) for pair in logits.unflatten(0, (-1, 2, len(probes)))]


def run_trigger_test(
    model: TextModel, suspect: LazyAdapter, packets: Sequence[Packet], *, thorough: bool = False
) -> DetectionResult:
    """Test `suspect` at scale 1 and at the scales that pass screening, or at all if `thorough`.

    Omitting a trial can only raise the p-value, so screening keeps it valid.
    """
    runnable, skip_reason = module_sets.select_runnable_modules(model, suspect, packets)
    if not runnable.updates:
        return DetectionResult(skip_message=skip_reason)
    probes = list_probes(packets)
    trials = []
    for modules, adapter in module_sets.build_module_sets(runnable, packets[0]).items():
        scales = protocol.SCALES if thorough else _screen_scales(model, adapter, packets)
        for scale, logits in zip(scales, run_probes(model, adapter, probes, scales), strict=True):
            if scale == 1 and not (logits.added.sum() + logits.subtracted.sum()).isfinite():
                skip_reason = skip_reason or module_sets.OVERFLOW_REASON
            scale_trials = list(_build_trials(logits, packets, scale, modules))
            best_log10_p = min(trial.compute_best_log10_p() for trial in scale_trials)
            # A checker tests one packet, and must never refute a claim on the non-strict pass.
            if len(packets) == 1 or best_log10_p <= LEAD_LOG10_P:
                (strict_logits,) = run_probes(model, adapter, probes, [scale], strict=True)
                scale_trials = list(_build_trials(strict_logits, packets, scale, modules))
            trials += scale_trials
    return DetectionResult(trials=tuple(trials), skip_message=skip_reason)


def _build_trials(
    logits: ProbeLogits, packets: Sequence[Packet], scale: float, modules: ModuleSet
) -> Iterator[Trial]:
    for operation, score, surprisals in logits.compute_surprisals():
        totals = surprisals.view(len(packets), -1).sum(dim=1).tolist()
        sums = {packet.index: total for packet, total in zip(packets, totals, strict=True)}
        yield Trial(
            operation=operation, score=score, scale=scale, modules=modules, packet_sums=sums
        )


def _screen_scales(model: TextModel, suspect: Adapter, packets: Sequence[Packet]) -> list[float]:
    """Return scale 1, and every other scale at which one probe per packet is significant."""
    unit_scale, *candidates = protocol.SCALES
    probes = [packet.probes[packet.index % 2] for packet in packets]
    token_count = len(probes) * protocol.TARGET_WORD_COUNT
    scales = [unit_scale]
    candidate_logits = run_probes(model, suspect, probes, candidates)
    for scale, logits in zip(candidates, candidate_logits, strict=True):
        surprisal = max(float(surprisals.sum()) for *_, surprisals in logits.compute_surprisals())
        if compute_rank_log10_p(surprisal, token_count, protocol.POOL_SIZE) <= SCREENING_LOG10_P:
            scales.append(scale)
    return scales
