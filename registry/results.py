"""Detection results by content, target and test. Rows without a result are the test queue."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from registry.candidates import CandidateStore
from registry.database import format_timestamp, parse_skip_reason
from registry.keys import KeyStore
from registry.retries import MAX_FAILURES, MAX_INTERRUPTIONS, RetryQueue
from registry.targets import ScanTarget
from watermarking.errors import SkipCode, SkipReason
from watermarking.keys.protocol import ALL_PACKETS
from watermarking.records import Layout, TestName
from watermarking.results.trials import DetectionResult
from watermarking.results.verdicts import Finding, ReleaseResult, compute_verdict

# The text must equal that of the partial index, or SQLite would not use the index.
IS_UNFINISHED_SQL = "(outcome IS NULL OR json_extract(outcome, '$.gap') IS NOT NULL)"
REASON_CODE_SQL = "coalesce(results.reason_code, iif(outcome IS NULL, 'pending', 'partly_applied'))"
"""The SkipCode of an unfinished row of `results`."""
SCAN_STOPPED = SkipReason(SkipCode.PENDING, "the scan was stopped")
_REQUEUE_SCREENED_SQL = """UPDATE results SET outcome = NULL, reason_code = NULL
WHERE json_extract(outcome, '$.screened') NOTNULL"""
_INTERRUPTED = SkipReason(SkipCode.PENDING, "testing it was interrupted")
_QUARANTINED = SkipReason(
    SkipCode.QUARANTINED, f"{_INTERRUPTED.message} too often: `scan --full` retries it"
)


class PendingTest(NamedTuple):
    id: int
    content_hash: str
    commitment: str
    """Identifies its ScanTarget."""
    name: TestName
    crash_count: int
    is_due: bool
    """False during the backoff after a failed download, and after `MAX_FAILURES` of them."""
    skip_reason: SkipReason | None
    """Why the last attempt produced no result."""


@dataclass
class ResultStore(RetryQueue):
    _table = "results"
    _message_column = "delay"
    _keys: KeyStore
    _candidates: CandidateStore

    def enqueue_tests(self, targets: Iterable[ScanTarget]) -> set[str]:
        """Queue each target's tests on the contents that are new to it.

        Return the hashes of the contents for which a test was recorded as skipped.
        """
        get_layout = cache(self._candidates.get_layout)
        with self._db.write_transaction():
            return set().union(*(self._enqueue_target(target, get_layout) for target in targets))

    def requeue_outdated(self) -> None:
        """Requeue the tests of flagged releases. Call before a scan loads the keys."""
        with self._db.write_transaction():
            # A scan that loaded a release before it gained carriers queued no tag tests for it.
            sql = "UPDATE releases SET queued_through = 0, requeue = FALSE WHERE requeue"
            self._db.execute(sql)
            # A migration sets `retest`. The results of a match are preserved.
            self._db.execute(
                """UPDATE results SET outcome = NULL, reason_code = NULL, delay = NULL,
                    interruptions = 0, failures = 0, retry_at = NULL
                WHERE release_id IN (SELECT id FROM releases WHERE retest)
                AND (content_hash, release_id) NOT IN (
                    SELECT content_hash, releases.id FROM matches JOIN releases USING (key_id)
                    JOIN candidates ON candidates.id = candidate_id WHERE verdict = 'match'
                )"""
            )
            self._db.execute("UPDATE releases SET retest = FALSE WHERE retest")

    def requeue_screened(self) -> None:
        """Requeue every test that ended after screening."""
        self._db.execute(_REQUEUE_SCREENED_SQL)

    def requeue_sampled(self, content_hash: str) -> list[PendingTest]:
        """Requeue, and return, the content's weight tests that read only a sample."""
        sql = f"{_REQUEUE_SCREENED_SQL} AND content_hash = ? AND test != 'triggers' RETURNING id"
        rows = self._db.execute(sql, [content_hash]).fetchall()
        return [test for row in rows for test in self._select_tests("results.id = ?", *row)]

    def list_pending_for_target(
        self, target: ScanTarget, test_name: TestName, after_id: int, limit: int
    ) -> list[PendingTest]:
        """List the target's pending tests that may run in a batch."""
        where = """outcome IS NULL AND commitment = ? AND test = ? AND results.id > ?
            AND +interruptions = 0 ORDER BY results.id LIMIT ?"""
        return self._select_tests(where, target.commitment, test_name, after_id, limit)

    def list_pending_for_content(self, content_hash: str) -> list[PendingTest]:
        return self._select_tests("content_hash = ? AND +outcome IS NULL", content_hash)

    def list_interrupted(self) -> list[PendingTest]:
        """List the tests that were in progress during a crash, by ascending crash count."""
        where = "interruptions > 0 AND +outcome IS NULL ORDER BY interruptions, results.id"
        return self._select_tests(where)

    def begin_attempt(self, test: PendingTest) -> bool:
        """Increment the crash count. Return False if the test is quarantined."""
        is_last_attempt = test.crash_count + 1 == MAX_INTERRUPTIONS
        reason = _QUARANTINED if is_last_attempt else _INTERRUPTED
        return self._increment_crash_count(test.id, reason)

    def record_result(self, test: PendingTest, result: DetectionResult) -> None:
        """Store `result`, as partial if no packet was secret when the content was first seen."""
        disclosed_count, release_number = self._db.execute(
            """SELECT count(*), number FROM results JOIN releases ON releases.id = release_id
            JOIN openings USING (commitment) JOIN contents ON contents.hash = content_hash
            WHERE results.id = ? AND opened_at <= first_seen_at""",
            [test.id],
        ).fetchone()
        code = None
        if disclosed_count == len(ALL_PACKETS):
            code = SkipCode.PACKETS_DISCLOSED
            message = (
                f"every packet of release {release_number} was disclosed before this file was seen"
            )
            result = result.model_copy(update={"skip_message": message})
        sql = """UPDATE results SET outcome = ?, reason_code = ?, tested_at = ?, delay = NULL,
            interruptions = 0 WHERE id = ?"""
        self._db.execute(sql, [result.model_dump_json(), code, format_timestamp(), test.id])

    def defer_trigger_tests(self, target: ScanTarget, reason: SkipReason) -> list[str]:
        """Defer the target's trigger tests. Return the content hashes whose reason has changed."""
        rows = self._db.execute(
            """UPDATE results SET delay = ?1, reason_code = ?2
            WHERE outcome IS NULL AND test = 'triggers' AND delay IS NOT ?1 AND +interruptions = 0
            AND release_id = (SELECT id FROM releases WHERE commitment = ?3)
            RETURNING content_hash""",
            [reason.message, reason.code, target.commitment],
        )
        return [content_hash for (content_hash,) in rows]

    def reset_crash_counts(self) -> None:
        self._db.execute("UPDATE results SET interruptions = 0 WHERE outcome IS NULL")

    def reset_failures(self, content_hash: str | None = None) -> None:
        """Clear the backoff of one content's tests, or of all pending tests."""
        sql = "UPDATE results SET failures = 0, retry_at = NULL WHERE failures"
        condition = "content_hash = :hash" if content_hash else "outcome IS NULL"
        self._db.execute(f"{sql} AND {condition}", {"hash": content_hash})

    def get_results(
        self, content_hash: str, key_id: str | None = None
    ) -> dict[str, list[ReleaseResult]]:
        """Return the content's results by key id. A pending test maps to a skipped result."""
        record = self._candidates.get_content(content_hash)
        seen_at = record.first_seen_at if record else None
        rows = self._db.execute(
            """SELECT key_id, number, test, outcome, delay,
                (SELECT commitment FROM openings WHERE commitment = releases.commitment)
            FROM results JOIN releases ON releases.id = release_id
            WHERE content_hash = :hash AND (:key ISNULL OR key_id = :key)
            ORDER BY release_id, results.id""",
            {"hash": content_hash, "key": key_id},
        )
        results_by_key = defaultdict(list)
        for row_key_id, release_number, test, result_json, message, commitment in rows.fetchall():
            if result_json:
                result = DetectionResult.model_validate_json(result_json)
            else:
                message = message or f"its {test} test has not run yet"
                result = DetectionResult(test=test, skip_message=message)
            packets = ALL_PACKETS
            if commitment:  # It is selected only if a packet has been disclosed.
                packets = self._keys.get_secret_packets(commitment, seen_at)
            results_by_key[row_key_id].append(
                ReleaseResult(release=release_number, result=result, secret_packets=packets)
            )
        return dict(results_by_key)

    def get_findings(self, content_hash: str) -> dict[str, Finding]:
        results_by_key = self.get_results(content_hash)
        return {key_id: compute_verdict(results) for key_id, results in results_by_key.items()}

    def get_reason_code(self, content_hash: str, key_id: str) -> SkipCode | None:
        """Return the code of the first test for this key that is pending or partial."""
        row = self._db.execute(
            f"""SELECT {REASON_CODE_SQL} FROM results JOIN releases ON releases.id = release_id
            WHERE content_hash = ? AND +key_id = ? AND {IS_UNFINISHED_SQL}
            ORDER BY release_id, results.id""",  # noqa: S608 - every part is a literal.
            [content_hash, key_id],
        ).fetchone()
        return SkipCode(row[0]) if row else None

    def _select_tests(self, where: str, *parameters: object) -> list[PendingTest]:
        sql = """SELECT results.id, content_hash, commitment, test, interruptions,
            failures < ? AND coalesce(retry_at, '') <= ?, reason_code, delay
        FROM results JOIN releases ON releases.id = release_id WHERE """
        rows = self._db.execute(sql + where, [MAX_FAILURES, format_timestamp(), *parameters])
        return [PendingTest._make([*row[:6], parse_skip_reason(*row[6:])]) for row in rows]

    def _enqueue_target(
        self, target: ScanTarget, get_layout: Callable[[int | None], Layout]
    ) -> Iterator[str]:
        sql = "SELECT id, queued_through FROM releases WHERE commitment = ?"
        if not (row := self._db.execute(sql, [target.commitment]).fetchone()):
            return  # The key was deleted during the scan.
        release_id, last_content_id = row
        get_plan = cache(lambda *layout_ids: target.plan_tests(*map(get_layout, layout_ids)))
        sql = """SELECT hash, layout_id, whole_matrices_id FROM contents
            WHERE id > ? AND layout_id IS NOT NULL AND first_seen_at >= ?"""
        since = format_timestamp(target.earliest_copy_time)
        for content_hash, *layout_ids in self._db.execute(sql, [last_content_id, since]):
            for test, reason in get_plan(*layout_ids).items():
                skip_columns: list[str | None] = [None] * 3
                if reason:
                    result = DetectionResult(test=test, skip_message=reason.message)
                    skip_columns = [result.model_dump_json(), reason.code, format_timestamp()]
                cursor = self._db.execute(
                    """INSERT OR IGNORE INTO results
                        (content_hash, release_id, test, outcome, reason_code, tested_at)
                    VALUES (?, ?, ?, ?, ?, ?)""",
                    [content_hash, release_id, test, *skip_columns],
                )
                if reason and cursor.rowcount:
                    yield content_hash
        sql = "UPDATE releases SET queued_through = (SELECT coalesce(max(id), 0) FROM contents)"
        self._db.execute(f"{sql} WHERE id = ?", [release_id])
