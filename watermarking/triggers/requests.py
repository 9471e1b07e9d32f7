"""A trigger test that is queued until its base model is loaded."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

from watermarking.adapters.adapter import Adapter, LazyAdapter
from watermarking.keys import protocol
from watermarking.keys.packets import Packet
from watermarking.results.trials import DetectionResult

ScreeningMode = Literal["single_scale", "all_scales"]
_SIGNIFICANT_TAG_LOG10_P = -3


@dataclass(frozen=True, eq=False)
class TriggerTestRequest:
    """One suspect and the packets of one release."""

    suspect: LazyAdapter
    packets: Sequence[Packet]
    screening_mode: ScreeningMode | None = None
    """None skips screening, so that the suspect gets the full test."""
    secret_packets: frozenset[int] = protocol.ALL_PACKETS
    """Screening uses only these, since an attacker can remove a disclosed packet by training."""
    thorough: bool = False
    """Whether the full test runs every scale."""

    def strip_weights(self) -> Self:
        """Drop the suspect, which is sent as a file, and the carriers, which are not needed."""
        packets = [Packet(packet.index, packet.seed, packet.triggers) for packet in self.packets]
        return replace(self, suspect=Adapter({}), packets=packets)


def select_screening_mode(release_results: Sequence[DetectionResult]) -> ScreeningMode | None:
    """Select how to screen the triggers, given the tag results for the same release."""
    tag_results = (result for result in release_results if result.test == "tag")
    trials = [trial for result in tag_results for trial in result.trials]
    if any(trial.compute_log10_p() <= _SIGNIFICANT_TAG_LOG10_P for trial in trials):
        return None
    return "single_scale" if trials else "all_scales"
