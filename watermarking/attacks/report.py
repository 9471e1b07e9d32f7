"""The schema of audit.json. Each alias is the stored name of its field."""

from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from watermarking.records import AliasedRecord
from watermarking.results.verdicts import Verdict

MIN_USEFUL_GAIN = 0.5
"""An attack is useful only if it retains this fraction of the adapter's gain over the base."""


class DefenseResult(NamedTuple):
    """A published backdoor defense's performance against the mark. It is stored as an array."""

    name: str
    explanation: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]


class AttackResult(AliasedRecord):
    """The finding after one attack. For a merge, it is the weaker of addition and negation."""

    family: str
    setting: str
    verdict: Verdict
    log10_p: dict[str, float]
    success_rates: Annotated[tuple[float, float] | None, Field(alias="success")] = None
    quality: float | None = None
    retained_gain: Annotated[float | None, Field(alias="gain_kept")] = None

    @property
    def is_successful(self) -> bool:
        """Whether the attack avoided a match and left a useful adapter."""
        is_useful = self.retained_gain is None or self.retained_gain >= MIN_USEFUL_GAIN
        return is_useful and self.verdict != "match"


class AuditReport(AliasedRecord):
    """The results of an audit. It contains no key material."""

    format: Literal["loraguard-audit"] = "loraguard-audit"
    version: Literal[1] = 1
    base: str | None
    quality_metric: Annotated[str | None, Field(alias="measure")]
    base_quality: float | None
    marked_quality: float | None
    noise_adapter_count: Annotated[int, Field(alias="stand_ins")]
    results: list[AttackResult]
    defenses: Annotated[list[DefenseResult], Field(alias="defences")]
    not_run: list[str]
