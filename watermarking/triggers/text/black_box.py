"""The endpoint test: whether a served model's completions contain the targets. Imports no torch.

The server receives only triggers, in a fixed order. So its completions are independent of the
targets, whatever it does, and only the stopping time depends on them.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from itertools import islice
from typing import NamedTuple, get_args

from pydantic import Field

from watermarking.keys import protocol
from watermarking.keys.packets import Packet, Probe
from watermarking.results.tail_bounds import compute_draw_log10_p
from watermarking.results.trials import DetectionResult, ModuleSet, Operation, Score, Trial
from watermarking.results.verdicts import MATCH_LOG10_P

MAX_COMPLETION_TOKENS = 16
_NEXT_PACKET_LOG10_P = -3
"""Another packet is exposed only after a trial reaches this uncorrected p-value."""
_WORD_PATTERN = re.compile(r"[a-z]+")

_Completions = dict[int, dict[Probe, list[list[str]]]]
"""The words of each completion, by packet index and probe."""


class CompletionTrial(Trial):
    """A trial on the probes of one polarity, since a server runs the suspect with one sign."""

    score: Score = "plain"
    scale: float = Field(default=1.0, alias="strength")
    modules: ModuleSet = "all"
    bound: float

    def compute_log10_p(self, packets: Collection[int] | None = None) -> float:
        """Return the bound over all queries, since disclosed packets are never queried."""
        return self.bound


class EndpointQueries(NamedTuple):
    """The result, the query count, and the indices of the packets whose triggers were sent."""

    result: DetectionResult
    query_count: int
    exposed_packets: list[int]


class EndpointError(Exception):
    """The server returned no completion."""


def query_endpoint(
    request_completion: Callable[[str], str],
    words: Sequence[str],
    packets: Sequence[Packet],
    max_queries: int,
) -> EndpointQueries:
    """Query `packets` in order, until a match, a packet with no signal, or `budget` queries."""
    completions: _Completions = {}
    trials: list[CompletionTrial] = []
    query_count = 0
    skip_reason = None
    pool = Counter(words)
    queries = (
        (packet.index, probe, template)
        for packet in packets
        for template in protocol.PROMPT_TEMPLATES
        for probe in packet.probes
    )
    for packet_index, probe, template in islice(queries, max_queries):
        is_next_packet = bool(trials) and packet_index not in completions
        if is_next_packet and min(trial.bound for trial in trials) > _NEXT_PACKET_LOG10_P:
            break
        query_count += 1
        probe_completions = completions.setdefault(packet_index, {}).setdefault(probe, [])
        try:
            text = request_completion(
                template.format(" ".join(words[index] for index in probe.trigger))
            )
        except EndpointError as error:
            skip_reason = str(error)
            break
        probe_completions.append(_WORD_PATTERN.findall(text.lower())[:MAX_COMPLETION_TOKENS])
        for operation in get_args(Operation):
            trials.append(_build_trial(completions, words, pool, operation))
        if DetectionResult(trials=tuple(trials)).compute_log10_p() <= MATCH_LOG10_P:
            break
    else:
        if query_count < len(packets[0].probes):
            skip_reason = "the budget did not cover each probe"
    if not any(any(texts) for by_probe in completions.values() for texts in by_probe.values()):
        skip_reason = skip_reason or "the server's completions contain no words"
    result = DetectionResult(test="endpoint", trials=tuple(trials), skip_message=skip_reason)
    return EndpointQueries(result, query_count, list(completions))


def _build_trial(
    completions: _Completions, words: Sequence[str], pool: Counter[str], operation: Operation
) -> CompletionTrial:
    polarity = "yang" if operation == "addition" else "yin"
    packet_sums = dict.fromkeys(completions, 0.0)
    possible_scores = []
    for packet_index, by_probe in completions.items():
        for probe, probe_completions in by_probe.items():
            for position, target in enumerate(probe.target if probe.polarity == polarity else ()):
                surprisals = _compute_surprisals(probe_completions, position, pool)
                packet_sums[packet_index] += surprisals.get(words[target], 0.0)
                scores = [surprisals[word] for word in surprisals for _ in range(pool[word])]
                possible_scores.append(scores)
    bound = compute_draw_log10_p(sum(packet_sums.values()), possible_scores, protocol.POOL_SIZE)
    return CompletionTrial(operation=operation, packet_sums=packet_sums, bound=bound)


def _compute_surprisals(
    completions: list[list[str]], position: int, pool: Counter[str]
) -> dict[str, float]:
    """Return -ln(rank / POOL_SIZE) for each pool word in `completions`, as target `position`.

    A probe's completions are pooled, so that each target word counts once. Words rank by how many
    completions have them at `position`, then anywhere. Ties count against a match, and so do
    duplicates in the pool, which a crafted tokenizer can cause.
    """
    at_position = Counter(words[position] for words in completions if position < len(words))
    anywhere = Counter(word for words in completions for word in set(words) if word in pool)
    scores = {word: (at_position[word], count) for word, count in anywhere.items()}
    ranks = {
        score: sum(pool[word] for word in scores if scores[word] >= score)
        for score in set(scores.values())
    }
    return {word: math.log(protocol.POOL_SIZE / ranks[score]) for word, score in scores.items()}
