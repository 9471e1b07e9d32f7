"""The measurements of a test, in their stored form. No torch."""

import math
from collections.abc import Collection
from operator import not_
from typing import Literal

from pydantic import Field

from watermarking.keys import protocol
from watermarking.records import AliasedRecord, TestName

Operation = Literal["addition", "negation"]
Score = Literal["plain", "contrast"]
ModuleSet = Literal["all", "key"]

_LOG10_P_PER_SQUARE = -0.5 / math.log(10)
"""Hoeffding's bound per z², for random signs N and any X that is independent of them."""
_OPERATION_LOG10_P = -5
"""A trial identifies the operation only if its log10 p is at most this."""
MIN_ENERGY = 1e-20
"""A packet's sums count only if ΣX² reaches this. A row that resembles its carrier adds about 1.

Below it, float32 underflow may have removed most of ΣX² and left ΣXN intact, in an estimate or in
a stored result. ΣX² does not depend on the signs, so the remaining packets keep their bound.
"""


class Trial(AliasedRecord):
    """One configuration in which a suspect is run and its target ranks are scored."""

    operation: Operation
    score: Score
    scale: float = Field(alias="strength")
    modules: ModuleSet
    packet_sums: dict[int, float] = Field(alias="shares")
    """Each packet's sum of -ln(rank / pool size)."""

    def compute_log10_p(self, packets: Collection[int] | None = None) -> float:
        """Bound p for this trial alone, before the correction for multiple trials."""
        from watermarking.results.tail_bounds import compute_rank_log10_p  # It needs numpy.

        items = self.packet_sums.items()
        sums = [total for index, total in items if packets is None or index in packets]
        token_count = len(sums) * protocol.TOKENS_PER_PACKET
        return compute_rank_log10_p(sum(sums), token_count, protocol.POOL_SIZE)

    def compute_best_log10_p(self) -> float:
        """Minimize p over subsets of packets. The best subset of a size has the largest sums."""
        ranked = sorted(self.packet_sums, key=self.packet_sums.__getitem__, reverse=True)
        return min(self.compute_log10_p(ranked[:size]) for size in range(1, len(ranked) + 1))


class SignTrial(AliasedRecord):
    """One correlation of a key's random signs N with weights X that derive from the suspect."""

    operation: Operation | None
    """None if the sum is the same for a suspect and its negation."""
    score: str
    scale: float = Field(default=1.0, alias="strength")
    modules: ModuleSet = "key"
    packet_sums: dict[int, tuple[float, float]] = Field(alias="shares")
    """Each packet's ΣXN and ΣX²."""

    def compute_z(self, packets: Collection[int] | None = None) -> float:
        """Return ΣXN / √ΣX² over `packets`, or over all packets."""
        sums = self._select_sums(packets)
        energy = sum(energy for _, energy in sums)
        return sum(dot for dot, _ in sums) / math.sqrt(energy) if sums else 0.0

    def compute_log10_p(self, packets: Collection[int] | None = None) -> float:
        """Bound p for this trial alone, before the correction for multiple trials."""
        return max(self.compute_z(packets), 0.0) ** 2 * _LOG10_P_PER_SQUARE

    def compute_best_log10_p(self) -> float:
        """Return a lower bound on p over subsets of packets, by the Cauchy-Schwarz inequality."""
        sums = self._select_sums(None)
        return sum(dot * dot / energy for dot, energy in sums if dot > 0) * _LOG10_P_PER_SQUARE

    def _select_sums(self, packets: Collection[int] | None) -> list[tuple[float, float]]:
        """Return the sums of `packets`, or of all packets, whose ΣX² is at least MIN_ENERGY."""
        return [
            (dot, energy)
            for index, (dot, energy) in self.packet_sums.items()
            if energy >= MIN_ENERGY and (packets is None or index in packets)
        ]


class DetectionResult(AliasedRecord):
    """One test of one suspect against one release."""

    test: TestName = "triggers"
    trials: tuple[Trial | SignTrial, ...] = ()
    similarity: float | None = None
    """From -1 to 1, to an unmarked adapter. Such a result has no trials."""
    screened_count: int | None = Field(default=None, alias="screened")
    """The number of modules or probes that were used, if the test only screened a sample."""
    skip_message: str | None = Field(default=None, alias="gap")
    """Why the test did not run, or did not cover the entire suspect."""
    unlinked: bool = Field(default=False, exclude_if=not_)
    """Whether the key lets its author resample each packet's tag signs separately."""

    def find_best_trial(self, packets: Collection[int] | None = None) -> Trial | SignTrial:
        """Return the trial with the lowest p on `packets`, or on all packets."""
        return min(self.trials, key=lambda trial: trial.compute_log10_p(packets))

    def compute_log10_p(self, packets: Collection[int] | None = None) -> float:
        """Bound p for the best trial on `packets` or on all, corrected for MAX_TRIALS trials."""
        min_log10_p = min((trial.compute_log10_p(packets) for trial in self.trials), default=0.0)
        return min(0.0, min_log10_p + math.log10(protocol.MAX_TRIALS))

    def compute_weakest_packet_log10_p(self) -> float:
        """Return the highest log10 p of a single packet."""
        return max(self.compute_log10_p([packet]) for packet in protocol.ALL_PACKETS)

    def infer_operation(self, packets: Collection[int] | None = None) -> Operation | None:
        """Return the operation of the best signed trial, if that trial is significant."""
        signed = (trial for trial in self.trials if trial.operation)
        scores = ((trial.compute_log10_p(packets), trial.operation) for trial in signed)
        log10_p, operation = min(scores, default=(0.0, None))
        return operation if log10_p <= _OPERATION_LOG10_P else None
