"""Paginated lists of a key's tests, and of the files that could not be read."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from registry.database import MAX_ROW_ID, PAGE_SIZE, Store, parse_rows
from registry.matches import IS_ALLOWED_SQL
from registry.results import IS_UNFINISHED_SQL, REASON_CODE_SQL

UnreadKind = Literal["unfetched", "unreadable", "skipped"]

# A file is clear only once all of its tests for the key are complete, so a complete test shows the
# reason of an unfinished one.
_TESTS_SQL = f"""
SELECT page.id, repo, path, page.tested_at, page.test,
    iif(results.id = page.id, '', 'the ' || results.test || ' test is not finished: ') || iif(
        outcome IS NULL, coalesce(delay, 'it is queued'), json_extract(outcome, '$.gap')
    ),
    (
        SELECT iif({IS_ALLOWED_SQL}, 'allowed', verdict) FROM matches
        WHERE candidate_id = candidates.id AND key_id = :key AND verdict IN ('match', 'lead')
    ),
    iif(results.id IS NULL, NULL, {REASON_CODE_SQL})
FROM (
    SELECT id, content_hash, test, tested_at, {IS_UNFINISHED_SQL} AS is_unfinished
    FROM results INDEXED BY {{index}}
    WHERE release_id = :group AND id < :before AND {{condition}}
    ORDER BY id DESC LIMIT {PAGE_SIZE}
) AS page
JOIN candidates ON candidates.id = (
    SELECT min(id) FROM candidates WHERE content_hash = page.content_hash
)
LEFT JOIN results ON results.id = iif(is_unfinished, page.id, (
    SELECT min(+results.id) FROM results CROSS JOIN releases ON releases.id = +release_id
    WHERE content_hash = page.content_hash AND key_id = :key AND {IS_UNFINISHED_SQL}
))
"""  # noqa: S608 - every part is a literal.
IS_LATEST_SQL = """NOT EXISTS (
    SELECT 1 FROM candidates AS later WHERE later.hub = candidates.hub
    AND later.repo = candidates.repo AND later.path = candidates.path AND later.id > candidates.id
)"""
_UNREAD_SQL: dict[UnreadKind, str] = {
    "unfetched": f"""
        SELECT id, repo, path, seen_at, NULL, problem, NULL, coalesce(reason_code, 'error')
        FROM candidates INDEXED BY candidates_unfetched
        WHERE content_hash IS NULL AND problem IS NOT NULL AND state != 'other'
        AND state != 'renamed' AND id < :before AND {IS_LATEST_SQL}""",  # noqa: S608
    "unreadable": f"""
        SELECT contents.id, repo, path, seen_at, NULL, coalesce(contents.problem, gap), NULL,
            coalesce(contents.reason_code, 'partly_applied')
        FROM contents INDEXED BY contents_unreadable CROSS JOIN candidates
        ON candidates.id = (SELECT max(id) FROM candidates WHERE content_hash = contents.hash)
        WHERE coalesce(contents.problem, gap) IS NOT NULL AND contents.id < :before
        AND {IS_LATEST_SQL}""",  # noqa: S608
    "skipped": """
        SELECT id, repo, path, seen_at, NULL, problem, NULL, reason_code FROM skipped_files
        WHERE id < :before""",
}


@dataclass(frozen=True)
class ScannedFile:
    id: int
    """The `before` cursor of the next page."""
    repo: str
    path: str
    timestamp: datetime | None
    test_name: str | None
    reason_message: str | None
    """Why it was not tested in full."""
    verdict: str | None
    """`match`, `lead` or `allowed`, by any of the file's tests."""
    reason_code: str | None
    """The SkipCode of that reason."""


class ProgressQueries(Store):
    def list_tests(
        self, key_id: str, *, unfinished: bool, before: int = MAX_ROW_ID
    ) -> list[ScannedFile]:
        sql = _TESTS_SQL.format(
            index="results_unfinished_by_release" if unfinished else "results_of_release",
            condition=IS_UNFINISHED_SQL if unfinished else "TRUE",
        )
        releases = self._db.execute("SELECT id FROM releases WHERE key_id = ?", [key_id])
        values = {"before": before, "key": key_id}
        rows = self._db.select_newest_rows(sql, [row[0] for row in releases], values)
        return parse_rows(ScannedFile, rows)

    def list_unread(self, kind: UnreadKind, before: int = MAX_ROW_ID) -> list[ScannedFile]:
        """List files that might fit any key, since not all of their modules are known."""
        rows = self._db.select_newest_rows(_UNREAD_SQL[kind], [None], {"before": before})
        return parse_rows(ScannedFile, rows)
