"""Selecting the packet to disclose, and checking the owner's consent. Does not import torch."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from registry.matches import Match
from registry.registry import Registry
from registry.vault import KeyOrFingerprint
from scanner.evidence.errors import ExportRejectedError
from scanner.settings import Settings
from watermarking.keys.key import Key, Release
from watermarking.keys.protocol import ALL_PACKETS, PACKET_COUNT
from watermarking.records import Record
from watermarking.results.trials import DetectionResult
from watermarking.results.verdicts import CONCLUSIVE_LOG10_P, MATCH_LOG10_P, compute_verdict


class ExportOptions(Record):
    triggers_only: bool = False
    """Withhold the tag's carriers, which are a part of the owner's weights."""
    inconclusive: bool = False
    """Disclose a packet even if it is not conclusive."""
    last_packet: bool = False
    """Disclose a packet even if no other is left."""
    removed: bool = False
    """Disclose a packet even if the file is not on the main branch of its repo."""


@dataclass(frozen=True)
class ExportPlan:
    """A prediction from the scan's results. An export retests at every scale, and may do better."""

    release_number: int
    log10_p: float
    """The best among the packets that were secret when the file was first seen."""
    is_bound: bool
    packet_index: int | None
    """The index of the packet to disclose. None if no packet is a match alone."""
    is_new: bool
    undisclosed_count: int
    has_triggers: bool
    has_carriers: bool

    @property
    def is_conclusive(self) -> bool:
        return self.is_bound and self.log10_p <= CONCLUSIVE_LOG10_P

    @property
    def is_last(self) -> bool:
        return self.is_new and self.undisclosed_count == 1


def plan_export(
    registry: Registry, match: Match, key: Key, triggers_only: bool = False
) -> ExportPlan:
    """Predict which packet an export of `match` would disclose, without disclosing it."""
    records = registry.results.get_results(match.content_hash, key.id).get(key.id, [])
    release_number = match.release_number
    if triggers_only:
        records = [record for record in records if record.result.test == "triggers"]
        finding = compute_verdict(records)
        if finding.verdict != "match" or not finding.release:
            raise ExportRejectedError(f"match {match.id} rests on the tag, and not on the triggers")
        release_number = finding.release
    release = key.releases[release_number - 1]
    records = [record for record in records if record.release == release_number]
    results = [record.result for record in records]
    eligible = records[0].secret_packets if records else frozenset()
    disclosed = registry.keys.get_disclosures(release.commitment)
    packet_index, log10_p = _find_best_packet(results, eligible, disclosed)
    return ExportPlan(
        release_number=release_number,
        log10_p=log10_p,
        is_bound=release.bound,
        packet_index=packet_index,
        is_new=packet_index not in disclosed,
        undisclosed_count=PACKET_COUNT - len(disclosed),
        has_triggers=bool(release.triggers),
        has_carriers=bool(release.tag) and not triggers_only,
    )


def load_match_key(registry: Registry, match: Match) -> Key:
    """Load the key of `match`. Raise ExportRejectedError for a lead or an allowed repo."""
    key = registry.keys.get_key(match.key_id).key
    if match.verdict != "match" or not isinstance(key, Key):
        raise ExportRejectedError(f"{match.id} is only a lead, and a lead is never evidence")
    reject_allowed_repo(registry, match, match.location.repo)
    return key


def reject_allowed_repo(registry: Registry, match: Match, repo: str) -> None:
    """Raise ExportRejectedError if `repo`, or its account, is in the allow list of the key."""
    names = {repo.lower(), repo.partition("/")[0].lower()}
    for allowed_name in registry.works.get_allow_list(match.key_id):
        if allowed_name.lower() in names:
            raise ExportRejectedError(
                f"match {match.id} is in {repo}, and this key allows {allowed_name} to publish the "
                "work, so it cannot be reported"
            )


def select_packet(
    results: Sequence[DetectionResult],
    eligible: Collection[int],
    disclosed: Collection[int],
    allow_inconclusive: bool,
) -> int:
    """Select the index to disclose among the `eligible` ones, or raise ExportRejectedError."""
    index, log10_p = _find_best_packet(results, eligible, disclosed)
    if index is not None and (allow_inconclusive or log10_p <= CONCLUSIVE_LOG10_P):
        return index
    raise ExportRejectedError(
        f"this match is not conclusive: its best packet gives log10 p = {log10_p:.1f}, "
        f"and evidence requires {CONCLUSIVE_LOG10_P}",
        override=None if index is None else "--inconclusive",
    )


def require_consent(
    release: Release, index: int, disclosed: Collection[int], options: ExportOptions
) -> None:
    """Raise ExportRejectedError if disclosing packet `index` needs an option that is not set."""
    if not (release.bound or options.inconclusive):
        raise ExportRejectedError(
            f"this match is not conclusive: release {release.number} is not bound to its key, so "
            "anyone who read the packet could claim it",
            override="--inconclusive",
        )
    if ALL_PACKETS - set(disclosed) == {index} and not options.last_packet:
        raise ExportRejectedError(
            f"this needs the last packet of release {release.number}, and no file seen after that "
            "can be tested against it",
            override="--last-packet",
        )


def _find_best_packet(
    results: Sequence[DetectionResult], eligible: Collection[int], disclosed: Collection[int]
) -> tuple[int | None, float]:
    """Return the preferred packet index, or None if none is a match, and the best log10 p.

    A conclusive packet is preferred, and then one that is already disclosed, since packets are few.
    """
    log10_ps = {
        index: [result.compute_log10_p([index]) for result in results] for index in eligible
    }

    def get_sort_key(index: int) -> tuple[bool, bool, int, float]:
        conclusive_count = sum(log10_p <= CONCLUSIVE_LOG10_P for log10_p in log10_ps[index])
        return conclusive_count > 0, index in disclosed, conclusive_count, -min(log10_ps[index])

    matching = [index for index in eligible if min(log10_ps[index]) <= MATCH_LOG10_P]
    best_log10_p = min(map(min, log10_ps.values()), default=0.0)
    return max(matching, key=get_sort_key, default=None), best_log10_p


KEY_DISCLOSURE = "The key's secret. Whoever holds it can find your mark, remove it, or sign as you."
CARRIERS_DISCLOSURE = (
    "The tag's carriers: up to 16 directions of each module, which are part of your weights."
)
TRIGGERS_DISCLOSURE = (
    "The base model's name and file hashes, and the names and shapes of the marked modules."
)
DETAILS_DISCLOSURE = (
    "Each release's date and timestamps, and the details and accounts that you give."
)
_NO_WEIGHTS = "None of your adapter's weights."


def list_registration_disclosures(key: KeyOrFingerprint) -> list[str]:
    """List what registering `key` discloses to the scanner's operator."""
    if not isinstance(key, Key):
        return [
            "The adapter's name, hash and module shapes, and a sketch of each module's weights.",
            "The details and accounts that you give.",
        ]
    return [
        KEY_DISCLOSURE,
        *([TRIGGERS_DISCLOSURE] if any(release.triggers for release in key.releases) else []),
        CARRIERS_DISCLOSURE if any(release.tag for release in key.releases) else _NO_WEIGHTS,
        DETAILS_DISCLOSURE,
    ]


def preview_export(settings: Settings, match_id: int, triggers_only: bool) -> list[str]:
    """List what an export of the match `match_id` would disclose."""
    with settings.open_registry() as registry:
        match = registry.matches.get_match(match_id)
        key = load_match_key(registry, match)
        return list_export_disclosures(plan_export(registry, match, key, triggers_only))


def list_export_disclosures(plan: ExportPlan) -> list[str]:
    """List what carrying out `plan` discloses to the public."""
    packet = "One new packet" if plan.is_new else "A packet that is already disclosed"
    prompts = "That packet's secret prompts, and their answers or images."
    carriers = "Its carriers: a part of your weights, from a quarter of the adapter's modules."
    return [
        f"{packet}, of the {PACKET_COUNT} in release {plan.release_number}. This cannot be undone.",
        *([prompts, TRIGGERS_DISCLOSURE] if plan.has_triggers else []),
        carriers if plan.has_carriers else _NO_WEIGHTS,
        "Your name, the work's details, and your key's public key, commitment and dates.",
    ]
