"""Merging and redacting copies of one key. No operation changes a commitment."""

from itertools import zip_longest
from pathlib import PureWindowsPath
from typing import TypeVar

from watermarking.errors import KeyFileError
from watermarking.keys.carriers import PacketCarriers, TagPart
from watermarking.keys.key import Key, Release
from watermarking.keys.packets import MAX_TIMESTAMPS, Timestamp
from watermarking.keys.parts import TriggerPart

_Part = TypeVar("_Part", TriggerPart, PacketCarriers)


def have_common_history(first_key: Key, second_key: Key) -> bool:
    """Return whether the releases of one key are a prefix of those of the other."""
    pairs = zip(first_key.releases, second_key.releases, strict=False)
    return all(first.commitment == second.commitment for first, second in pairs)


def merge_keys(older: Key, newer: Key) -> Key:
    """Return every release, carrier and timestamp of two copies with a common history."""
    pairs = zip_longest(older.releases, newer.releases)
    releases = tuple(_merge_releases(old, new) if old and new else old or new for old, new in pairs)
    return Key(secret=newer.secret, releases=releases)


def add_timestamp(key: Key, number: int, timestamp: Timestamp) -> Key:
    """Return `key` with `timestamp` added to the release `number`."""
    releases = tuple(
        _add_timestamps(release, timestamp) if release.number == number else release
        for release in key.releases
    )
    return Key(secret=key.secret, releases=releases)


def strip_carriers(key: Key) -> Key:
    """Return a copy without any of the adapter's weights, which can test only the triggers."""
    if not any(release.triggers for release in key.releases):
        raise KeyFileError("this key has only a tag, so without it there is nothing to test")
    releases = []
    for release in key.releases:
        if release.tag:
            bindings = tuple(packet.binding for packet in release.tag.packets)
            release = release.model_copy(update={"tag": None, "withheld_tag": bindings})
        releases.append(release)
    return Key(secret=key.secret, releases=tuple(releases))


def strip_local_paths(key: Key) -> Key:
    """Apply `strip_local_path` to every base in `key`."""
    releases = []
    for release in key.releases:
        triggers = release.triggers and strip_local_path(release.triggers)
        tag = release.tag and TagPart(packets=tuple(map(strip_local_path, release.tag.packets)))
        releases.append(release.model_copy(update={"triggers": triggers, "tag": tag}))
    return Key(secret=key.secret, releases=tuple(releases))


def strip_local_path(part: _Part) -> _Part:
    """Reduce a local base's name, which is not hashed, to its last path component."""
    if part.base is None:
        return part
    path = PureWindowsPath(part.base.name)  # It splits at both kinds of separator.
    if part.base.revision is not None and not path.root:
        return part
    return part.model_copy(update={"base": part.base.model_copy(update={"name": path.name})})


def _merge_releases(old: Release, new: Release) -> Release:
    source = new if new.tag else old
    merged = source.model_copy(update={"triggers": new.triggers, "created_at": old.created_at})
    return _add_timestamps(merged, *old.timestamps, *new.timestamps)


def _add_timestamps(release: Release, *timestamps: Timestamp) -> Release:
    by_token = {timestamp.token: timestamp for timestamp in (*release.timestamps, *timestamps)}
    earliest = sorted(by_token.values(), key=lambda timestamp: timestamp.time)[:MAX_TIMESTAMPS]
    return release.model_copy(update={"timestamps": tuple(earliest)})
