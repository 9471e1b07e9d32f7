"""Other registered keys that match the same file, since an infringer can add a second mark."""

from contextlib import suppress

from registry.matches import Match
from registry.registry import Registry
from scanner.evidence.claim import CompetingKey, DatedRelease
from scanner.evidence.errors import TimestampError
from watermarking.keys.key import Key, Release


def get_release_dates(registry: Registry, key_id: str, release_number: int) -> DatedRelease:
    """Return a release's dates, without invalid timestamps: a key file can list any date."""
    registration = registry.keys.get_key(key_id)
    key = registration.key
    release = key.releases[release_number - 1] if isinstance(key, Key) else key
    intact_timestamps = []
    for timestamp in release.timestamps if isinstance(release, Release) else ():
        from scanner.evidence.timestamps import verify_timestamp  # pyHanko is slow to import.

        with suppress(TimestampError):
            verify_timestamp(timestamp, release.commitment, roots=[])
            intact_timestamps.append(timestamp)
    return DatedRelease(
        created_at=release.created_at,
        registered_at=registration.registered_at,
        commitment=release.commitment,
        timestamps=tuple(intact_timestamps),
    )


def list_competing_keys(registry: Registry, match: Match) -> tuple[CompetingKey, ...]:
    """List the other keys that have a match on the content of `match`."""
    matches_by_key = {
        other_match.key_id: other_match
        for other_match in registry.matches.list_by_content(match.content_hash)
        if other_match.verdict == "match" and other_match.key_id != match.key_id
    }
    return tuple(
        CompetingKey(
            **dict(get_release_dates(registry, other_match.key_id, other_match.release_number)),
            same_owner=other_match.owner == match.owner,
        )
        for other_match in matches_by_key.values()
    )
