"""Statistics on the scanned files, the backlog, and the files that were not fully tested."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from registry.candidates import Location
from registry.crawls import SkippedFileStore
from registry.database import Database
from registry.progress import IS_LATEST_SQL
from registry.results import IS_UNFINISHED_SQL, REASON_CODE_SQL
from watermarking.errors import SkipCode

# Indexes find the few files with a skip reason. A later commit supersedes an earlier one.
_UNTESTED_SQL = f"""
WITH unfinished AS (
    SELECT content_hash AS hash, {REASON_CODE_SQL} AS code,
        CASE
            WHEN outcome ISNULL THEN 'owed'
            WHEN reason_code = 'packets_disclosed' THEN reason_code
            ELSE 'partly_applied'
        END AS kind,
        coalesce(delay, json_extract(outcome, '$.gap'), 'a test has not run yet') AS reason,
        min(outcome NOTNULL)
    FROM results INDEXED BY results_unfinished_by_release
    WHERE {IS_UNFINISHED_SQL} GROUP BY content_hash
)
SELECT hub, repo, commit_sha, path,
    CASE
        WHEN content_hash ISNULL THEN iif(state = 'listed', 'waiting', state)
        WHEN contents.problem NOTNULL THEN 'unreadable'
        ELSE coalesce(unfinished.kind, 'partly_applied')
    END,
    iif(
        content_hash ISNULL,
        coalesce(candidates.problem, 'it has not been fetched yet'),
        coalesce(contents.problem, unfinished.reason, contents.gap)
    ),
    CASE
        WHEN content_hash NOTNULL
            THEN coalesce(contents.reason_code, unfinished.code, 'partly_applied')
        WHEN candidates.problem ISNULL THEN 'pending'
        ELSE coalesce(candidates.reason_code, 'error')
    END
FROM candidates
LEFT JOIN contents ON contents.hash = content_hash
LEFT JOIN unfinished ON unfinished.hash = content_hash
WHERE candidates.id IN (
    SELECT id FROM candidates INDEXED BY candidates_without_content
    WHERE content_hash IS NULL AND state != 'other'
    UNION ALL
    SELECT id FROM candidates WHERE content_hash IN (
        SELECT hash FROM unfinished
        UNION ALL
        SELECT hash FROM contents WHERE coalesce(problem, gap) IS NOT NULL
    )
) AND state != 'other' AND {IS_LATEST_SQL}
ORDER BY candidates.id
"""  # noqa: S608 - every part is a literal.


@dataclass(frozen=True)
class Backlog:
    file_count: int
    """The number of files that are listed and not yet fetched."""
    test_count: int
    lag_seconds: float
    """How long the oldest of those files has waited."""
    crawl_lag_seconds: float | None
    """The time since the last complete pass over a listing began."""


class UntestedFile(NamedTuple):
    location: Location
    reason_message: str
    reason_code: SkipCode


@dataclass(frozen=True)
class Coverage:
    key_count: int
    file_count: int
    completed_test_count: int
    backlog: Backlog
    untested_counts: Counter[str]
    """Files that were not tested in full, by the kind of reason."""
    reason_code_counts: Counter[str]
    """The same files, by SkipCode."""
    examples: dict[str, list[UntestedFile]]


def measure_backlog(db: Database) -> Backlog:
    sql = """SELECT count(*), (SELECT count(*) FROM results WHERE outcome IS NULL),
            coalesce(86400 * (julianday() - julianday(min(seen_at))), 0.0),
            (SELECT 86400 * (julianday() - julianday(max(finished_at))) FROM crawls)
        FROM candidates WHERE state = 'listed' """
    return Backlog(*db.execute(sql).fetchone())


def measure_coverage(db: Database, max_examples: int | None = 10) -> Coverage:
    """Count files and tests, with up to `max_examples` untested files of each kind."""
    key_count, file_count, test_count = db.execute(
        """SELECT (SELECT count(*) FROM keys),
            (SELECT count(*) FROM candidates WHERE state != 'other'),
            coalesce(sum(tests_total), 0) FROM releases"""
    ).fetchone()
    backlog = measure_backlog(db)
    skipped = SkippedFileStore(db)
    untested, reason_codes = Counter[str](), Counter[str]()
    examples = defaultdict(list)
    for *location_fields, kind, message, code in db.execute(_UNTESTED_SQL):
        untested[kind] += 1
        reason_codes[code] += 1
        if max_examples is None or untested[kind] <= max_examples:
            examples[kind].append(UntestedFile(Location(*location_fields), message, SkipCode(code)))
    skipped_counts = skipped.count_by_code()
    for code in skipped_counts:
        limit = None if max_examples is None else max_examples - len(examples[code])
        for location, reason in skipped.list_files(code, limit):
            examples[code].append(UntestedFile(location, reason.message, reason.code))
    return Coverage(
        key_count=key_count,
        file_count=file_count + skipped_counts.total(),
        completed_test_count=test_count - backlog.test_count,
        backlog=backlog,
        untested_counts=untested + skipped_counts,
        reason_code_counts=reason_codes + skipped_counts,
        examples=dict(examples),
    )
