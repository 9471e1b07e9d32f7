"""The JSON outputs of the commands, the API and webhooks, built field by field.

Every JSON name is a literal, so renaming a Python attribute cannot change a format. Objects of
higher layers are serialized in the same way, in those layers. tests/formats/ pins all of them.
"""

from collections.abc import Iterable
from datetime import datetime
from typing import Any

from registry.candidates import Location
from registry.coverage import Coverage
from registry.jobs import ExportJob
from registry.matches import Match
from registry.outbox import Message
from registry.progress import ScannedFile
from registry.works import ListedKey
from watermarking.results.verdicts import Finding

JsonObject = dict[str, Any]
"""In an API response a value may be a datetime, which FastAPI or a template formats."""


def format_timestamp(timestamp: datetime) -> str:
    """Format `timestamp` in ISO 8601, to the second."""
    return timestamp.isoformat(timespec="seconds")


def serialize_finding(suspect: str, finding: Finding) -> JsonObject:
    """Build the fields that every line of `verify --json` has."""
    return {
        "suspect": suspect,
        "verdict": finding.verdict,
        "operation": finding.operation,
        "log10_p": finding.log10_p,
        "reason": finding.reason,
        "release": finding.release,
        "tests": finding.tests,
    }


def serialize_status(coverage: Coverage, covered_range: Iterable[datetime] | None) -> JsonObject:
    """Build the output of `status --json`. `covered_range` is the crawled time range."""
    examples = {
        kind: [
            {**_serialize_location(location), "reason": message, "reason_code": code}
            for location, message, code in files
        ]
        for kind, files in coverage.examples.items()
    }
    return {
        "keys": coverage.key_count,
        "files": coverage.file_count,
        "tests_run": coverage.completed_test_count,
        "backlog": {
            "files": coverage.backlog.file_count,
            "tests": coverage.backlog.test_count,
            "lag_seconds": coverage.backlog.lag_seconds,
            "crawl_lag_seconds": coverage.backlog.crawl_lag_seconds,
        },
        "untested": coverage.untested_counts,
        "reason_codes": coverage.reason_code_counts,
        "examples": examples,
        "covered": list(map(format_timestamp, covered_range)) if covered_range else None,
    }


def serialize_match_line(match: Match) -> JsonObject:
    """Build one line of `matches --json`, in which the location's fields are not nested."""
    return {
        "id": match.id,
        **_serialize_location(match.location),
        "found_at": format_timestamp(match.detected_at),
        "gone_at": format_timestamp(match.removed_at) if match.removed_at else None,
        **_serialize_match_fields(match),
    }


def serialize_match(match: Match) -> JsonObject:
    """Serialize a match for the API."""
    return {
        "id": match.id,
        "location": _serialize_location(match.location),
        "found_at": match.detected_at,
        "gone_at": match.removed_at,
        **_serialize_match_fields(match),
    }


def serialize_key(key: ListedKey) -> JsonObject:
    """Serialize the summary of a key for the API."""
    return {
        "id": key.id,
        "work": {
            "title": key.work.title,
            "url": key.work.url,
            "licence": key.work.licence,
            "parents": key.work.parents,
        },
        "registered_at": key.registered_at,
        "releases": key.release_count,
        "tests_finished": key.finished_test_count,
        "tests_unfinished": key.unfinished_test_count,
    }


def serialize_scanned_file(file: ScannedFile) -> JsonObject:
    """Serialize a tested or unread file for the API."""
    return {
        "id": file.id,
        "repo": file.repo,
        "path": file.path,
        "at": file.timestamp,
        "test": file.test_name,
        "problem": file.reason_message,
        "verdict": file.verdict,
        "reason_code": file.reason_code,
    }


def serialize_export_job(job: ExportJob) -> JsonObject:
    """Serialize the state of an export for the API."""
    return {"asked_at": job.requested_at, "running": job.is_running, "problem": job.error_message}


def serialize_message(message: Message) -> JsonObject:
    """Serialize a notification and its delivery state for the API."""
    return {
        "created_at": message.created_at,
        "uid": message.uid,
        "owner_id": message.owner_id,
        "match_id": message.match_id,
        "event": message.event,
        "channel": message.channel,
        "attempts": message.attempt_count,
        "problem": message.error_message,
        "state": message.state,
    }


def serialize_webhook(
    message: Message, match: Match, work_title: str | None, match_url: str | None
) -> JsonObject:
    """Build the body of a webhook request. `match_url` is the match's page in the portal."""
    return {
        "type": message.event,
        "timestamp": message.created_at.isoformat(),
        "data": {
            **_serialize_location(match.location),
            "id": match.id,
            "key_id": match.key_id,
            "work": work_title or None,
            "operation": match.operation,
            "log10_p": match.log10_p,
            "url": match_url,
        },
    }


def _serialize_location(location: Location) -> JsonObject:
    return {
        "hub": location.hub,
        "repo": location.repo,
        "commit": location.commit,
        "path": location.path,
    }


def _serialize_match_fields(match: Match) -> JsonObject:
    return {
        "content_hash": match.content_hash,
        "key_id": match.key_id,
        "owner": match.owner,
        "release": match.release_number,
        "verdict": match.verdict,
        "operation": match.operation,
        "log10_p": match.log10_p,
        "similarity": match.similarity,
        "status": match.status,
        "allowed": match.is_allowed,
        "possible_source": match.is_possible_source,
    }
