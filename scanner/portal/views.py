"""The API's views of keys, matches and export plans. They expose no secret and no packet."""

from pathlib import Path
from typing import NamedTuple

from registry.matches import Match
from registry.registry import Registry
from scanner.evidence.claim import DatedRelease
from scanner.evidence.competing_keys import get_release_dates, list_competing_keys
from scanner.evidence.pages import SUSPECT_DIRECTORY
from scanner.evidence.planning import ExportPlan, list_export_disclosures, plan_export
from scanner.file_store import FileStore
from scanner.jobs.exports import get_exports_directory
from scanner.schemas import JsonObject, serialize_export_job, serialize_match
from scanner.settings import Settings
from watermarking.keys.key import Key, Release
from watermarking.keys.protocol import PACKET_COUNT


class MatchView(NamedTuple):
    details: JsonObject
    is_conclusive: bool
    """Whether an export would be conclusive, which only the page displays."""


def build_key_details(registry: Registry, summary: JsonObject) -> JsonObject:
    """Add the allow list and the releases to a key's `summary`. A fingerprint has no releases."""
    key = registry.keys.get_key(summary["id"]).key
    releases = key.releases if isinstance(key, Key) else ()
    return {
        "key": summary,
        "allow": registry.works.get_allow_list(key.id),
        "releases": [_serialize_release(registry, release) for release in releases],
    }


def build_match_view(settings: Settings, registry: Registry, match: Match) -> MatchView:
    """Build the details of `match`. A lead has no `plan`, and `dates` requires a competing key."""
    key = registry.keys.get_key(match.key_id).key
    is_match = match.verdict == "match"
    plan = plan_export(registry, match, key) if is_match and isinstance(key, Key) else None
    record = registry.candidates.get_content(match.content_hash)
    export_job = registry.exports.get_job(match.id)
    competing_keys = [
        _serialize_dates(competing_key) | {"same_owner": competing_key.same_owner}
        for competing_key in list_competing_keys(registry, match)
    ]
    dates = None
    if competing_keys:
        dates = _serialize_dates(get_release_dates(registry, match.key_id, match.release_number))
    details = {
        "match": serialize_match(match),
        "sha256": record.hashes.weights_sha256 if record else None,
        "plan": _serialize_plan(plan) if plan else None,
        "dates": dates,
        "rivals": competing_keys,
        "export": serialize_export_job(export_job) if export_job else None,
        "files": list(list_match_files(settings, match)),
    }
    return MatchView(details, is_conclusive=plan is not None and plan.is_conclusive)


def serialize_export_preview(plan: ExportPlan) -> JsonObject:
    """Serialize `plan` with its warnings and disclosures."""
    return _serialize_plan(plan) | {
        "is_conclusive": plan.is_conclusive,
        "is_last": plan.is_last,
        "discloses": list_export_disclosures(plan),
    }


def list_match_files(settings: Settings, match: Match) -> dict[str, Path]:
    """Map the name of every downloadable file to its path, so that no request supplies a path."""
    export_paths = (get_exports_directory(settings, match.key_id) / str(match.id)).glob("*")
    suspect_paths = FileStore(settings.files_directory).get_directory(match.content_hash).glob("*")
    return {path.name: path for path in sorted(export_paths)} | {
        f"{SUSPECT_DIRECTORY}/{path.name}": path for path in sorted(suspect_paths)
    }


def _serialize_release(registry: Registry, release: Release) -> JsonObject:
    return {
        "number": release.number,
        "created_at": release.created_at,
        "commitment": release.commitment,
        "base": release.triggers.base.name if release.triggers else None,
        "tag": "held" if release.tag else "withheld" if release.withheld_tag else None,
        "stamped_at": min((timestamp.time for timestamp in release.timestamps), default=None),
        "unopened": PACKET_COUNT - len(registry.keys.get_disclosures(release.commitment)),
    }


def _serialize_plan(plan: ExportPlan) -> JsonObject:
    return {
        "release": plan.release_number,
        "log10_p": plan.log10_p,
        "bound": plan.is_bound,
        "packet": plan.packet_index,
        "is_new": plan.is_new,
        "unopened": plan.undisclosed_count,
        "has_triggers": plan.has_triggers,
        "has_carriers": plan.has_carriers,
    }


def _serialize_dates(release: DatedRelease) -> JsonObject:
    return {
        "created_at": release.created_at,
        "registered_at": release.registered_at,
        "commitment": release.commitment,
        "timestamps": [
            {"time": timestamp.time, "authority": timestamp.authority, "token": timestamp.token}
            for timestamp in release.timestamps
        ],
    }
