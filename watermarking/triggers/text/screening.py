"""Screening: a few probes, run on many suspects per batch, that clear most unmarked suspects.

Screening can only omit trials, so p-values stay valid. It never decides a match.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import chain, product
from typing import NamedTuple, get_args

import torch
from torch import Tensor

from watermarking.adapters.adapter import Adapter
from watermarking.errors import AdapterError
from watermarking.keys import protocol
from watermarking.keys.packets import Packet, Probe
from watermarking.models.compatibility import select_compatible_modules
from watermarking.models.hooks import AdapterMixture, apply_stacked_adapters
from watermarking.models.text.model import TextModel
from watermarking.results.tail_bounds import compute_rank_log10_p
from watermarking.results.trials import DetectionResult, Operation, Score, Trial
from watermarking.triggers.requests import TriggerTestRequest
from watermarking.triggers.text.detection import ProbeLogits

ScreeningResults = dict[TriggerTestRequest, DetectionResult]
ROW_BATCH_SIZE = 256
_TRIAL_KINDS = list(product(get_args(Operation), get_args(Score)))
_OVERFLOW_SURPRISAL = 1e3
"""An overflow could mask a mark, so it passes screening, and the full test reports it."""


class ScreeningSchedule(NamedTuple):
    """The scales to screen, and each stage's cumulative probe count and log10 p threshold."""

    scales: tuple[float, ...]
    stages: tuple[tuple[int, float], ...]


SINGLE_SCALE = ScreeningSchedule((1.0,), ((2, -1.8), (6, -3.0)))
"""For a release whose tag was tested, since the tag detects a copy at any scale."""
ALL_SCALES = ScreeningSchedule(protocol.SCALES, ((4, -1.5), (8, -3.0)))


@dataclass(eq=False)
class _ScreeningState:
    """The progress of one request at one scale."""

    request: TriggerTestRequest
    adapter: Adapter
    skip_reason: str | None
    scale: float
    schedule: ScreeningSchedule
    probes: Sequence[tuple[int, Probe]]
    """Each probe with its packet index, in run order."""
    surprisals: Tensor = field(default_factory=lambda: torch.zeros(len(_TRIAL_KINDS), 0))
    """[trial kinds, probes run so far]"""

    def list_pending_probes(self, stage: int) -> list[Probe]:
        probe_count, _ = self.schedule.stages[stage]
        return [probe for _, probe in self.probes[self.surprisals.shape[1] : probe_count]]

    def is_significant(self, stage: int) -> bool:
        _, threshold = self.schedule.stages[stage]
        surprisal = float(self.surprisals.sum(dim=1).max())
        token_count = self.surprisals.shape[1] * protocol.TARGET_WORD_COUNT
        return compute_rank_log10_p(surprisal, token_count, protocol.POOL_SIZE) <= threshold

    def build_result(self) -> DetectionResult:
        """Build the best trial's result. Probes that did not run count as the worst ranks."""
        best_index = int(self.surprisals.sum(dim=1).argmax())
        sums = dict.fromkeys(protocol.ALL_PACKETS, 0.0)
        surprisals = self.surprisals[best_index].tolist()
        for (index, _), surprisal in zip(self.probes, surprisals, strict=False):
            sums[index] += surprisal
        operation, score = _TRIAL_KINDS[best_index]
        trial = Trial(
            operation=operation, score=score, scale=self.scale, modules="key", packet_sums=sums
        )
        return DetectionResult(
            trials=(trial,), screened_count=len(surprisals), skip_message=self.skip_reason
        )


def screen_suspects(model: TextModel, requests: Sequence[TriggerTestRequest]) -> ScreeningResults:
    """Return a result for each request that screening clears."""
    states = significant = _create_states(model, requests)
    for stage in range(len(SINGLE_SCALE.stages)):
        _run_stage(model, significant, stage)
        significant = [state for state in significant if state.is_significant(stage)]
    first_states = {state.request: state for state in reversed(states)}
    cleared = first_states.keys() - {state.request for state in significant}
    return {request: first_states[request].build_result() for request in cleared}


def order_probes(packets: Sequence[Packet]) -> list[tuple[int, Probe]]:
    """List (packet index, probe) pairs round-robin over `packets`, alternating Yang and Yin."""
    packet_probes = [(packet.index, packet.probes) for packet in packets]
    return [
        (index, probes[(position + round_index) % 2 + round_index // 2 * 2])
        for round_index in range(protocol.PROBES_PER_PACKET)
        for position, (index, probes) in enumerate(packet_probes)
    ]


def _create_states(
    model: TextModel, requests: Sequence[TriggerTestRequest]
) -> list[_ScreeningState]:
    """Create a state per request and scale. Requests share loaded adapters and derived probes."""
    adapters: dict[tuple[int, frozenset[str]], tuple[Adapter, str | None]] = {}
    probes: dict[tuple[bytes, ...], list[tuple[int, Probe]]] = {}
    states = []
    for request in requests:
        modules = request.packets[0].triggers.modules
        packets = [packet for packet in request.packets if packet.index in request.secret_packets]
        if not (request.screening_mode and packets and model.can_stack(modules)):
            continue
        if (adapter_key := (id(request.suspect), frozenset(modules))) not in adapters:
            adapters[adapter_key] = _load_key_modules(model, request)
        if (seeds := tuple(packet.seed for packet in packets)) not in probes:
            probes[seeds] = order_probes(packets)
        adapter, skip_reason = adapters[adapter_key]
        schedule = SINGLE_SCALE if request.screening_mode == "single_scale" else ALL_SCALES
        for scale in schedule.scales if adapter.updates else ():
            state = _ScreeningState(request, adapter, skip_reason, scale, schedule, probes[seeds])
            states.append(state)
    return states


def _load_key_modules(model: TextModel, request: TriggerTestRequest) -> tuple[Adapter, str | None]:
    """Load only the key's active modules, so that no other module can mask the mark."""
    modules = request.packets[0].triggers.modules
    try:
        adapter, mismatch = select_compatible_modules(request.suspect, model, modules)
    except AdapterError:
        return Adapter({}), None  # The full test reports the error.
    names = [name for name in modules if name not in adapter.inactive]
    return adapter.select_modules(names), mismatch or next(iter(adapter.skip_messages), None)


def _run_stage(model: TextModel, states: list[_ScreeningState], stage: int) -> None:
    """Group `states` by adapter, and run groups with equal row counts in shared batches."""
    by_adapter: dict[Adapter, list[list[_ScreeningState]]] = defaultdict(lambda: [[]])
    for state in states:
        if probe_count := len(state.list_pending_probes(stage)):
            groups = by_adapter[state.adapter]
            if 2 * len(groups[-1]) * probe_count >= ROW_BATCH_SIZE:
                groups.append([])
            groups[-1].append(state)
    by_row_count = defaultdict(list)
    for group in chain(*by_adapter.values()):
        row_count = 2 * sum(len(state.list_pending_probes(stage)) for state in group)
        by_row_count[row_count].append(group)
    for row_count, groups in by_row_count.items():
        groups.sort(key=lambda group: next(iter(group[0].adapter.updates.values())).rank)
        group_count = max(1, ROW_BATCH_SIZE // row_count)
        for start in range(0, len(groups), group_count):
            _run_batch(model, groups[start : start + group_count], stage)


@torch.no_grad()
def _run_batch(model: TextModel, groups: list[list[_ScreeningState]], stage: int) -> None:
    """Run the pending probes of `groups` in one pass, and append their surprisals."""
    pending = {state: state.list_pending_probes(stage) for group in groups for state in group}
    probes = [probe for state_probes in pending.values() for probe in state_probes]
    tokenize = cache(model.tokenize_probe)
    rows = [tokenize(probe) for probe in probes for _ in (1, -1)]
    scales = [sign * state.scale for state in pending for _ in pending[state] for sign in (1, -1)]
    weights = torch.tensor(scales, device=model.device).view(len(groups), -1)
    with apply_stacked_adapters(model.modules, [group[0].adapter for group in groups], weights):
        empty_mixture = AdapterMixture([], torch.zeros(len(rows), 0))
        logits = model.compute_logits(rows, empty_mixture, pool_only=True).cpu()
    probe_logits = ProbeLogits(probes, logits[0::2], logits[1::2])
    surprisals = torch.stack([values for *_, values in probe_logits.compute_surprisals()])
    surprisals[:, ~logits.view(len(probes), -1).sum(dim=1).isfinite()] = _OVERFLOW_SURPRISAL
    chunks = surprisals.split(list(map(len, pending.values())), dim=1)
    for state, chunk in zip(pending, chunks, strict=True):
        state.surprisals = torch.cat([state.surprisals, chunk], dim=1)
