"""Backoff and crash counting, for the candidate and test queues, the outbox and base loads."""

# ruff: noqa: S608 - table and column names are literals.
import json
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import ClassVar

from registry.database import Store, format_timestamp
from watermarking.errors import SkipReason

MAX_INTERRUPTIONS = 4
"""One attempt in a batch, then three in isolation."""
MAX_LOAD_INTERRUPTIONS = 8
"""Consecutive. Loading takes long enough for a few unrelated kills to fall within it."""
MAX_FAILURES = 12
_MAX_QUEUE_DELAY = timedelta(days=1)
_COOLDOWN = timedelta(hours=6)


def compute_retry_time(
    failure_count: int, interval: timedelta, max_delay: timedelta, *, start_at_zero: bool = False
) -> str:
    """Return the time after 1, 2, 4... intervals, or after 0, 1, 3... with `start_at_zero`."""
    delay: timedelta = interval * 2 ** min(failure_count, 16)
    if start_at_zero:
        delay -= interval
    return format_timestamp(datetime.now(UTC) + min(delay, max_delay))


@dataclass
class RetryQueue(Store):
    """A store whose rows in `_table` count attempts, with a reason's text in `_message_column`."""

    _table: ClassVar[str]
    _message_column: ClassVar[str]
    _attempted_ids: set[int] = field(default_factory=set, init=False)

    def end_attempt(self, row_id: int, reason: SkipReason | None, **columns: object) -> None:
        """Reset the crash count, and store `reason` and `columns`."""
        assignments = "".join(f", {name} = :{name}" for name in columns)
        clause = f"interruptions = 0{assignments} WHERE id = :id"
        self._update_rows(clause, reason, id=row_id, **columns)

    def schedule_retry(self, row_id: int, reason: SkipReason, interval: timedelta) -> None:
        """Count a failure. The next scan retries the first one, and the delay then doubles."""
        sql = f"SELECT failures FROM {self._table} WHERE id = ?"
        for (failure_count,) in self._db.execute(sql, [row_id]).fetchall():
            time = compute_retry_time(failure_count, interval, _MAX_QUEUE_DELAY, start_at_zero=True)
            self.end_attempt(row_id, reason, failures=failure_count + 1, retry_at=time)

    def rollback_attempts(self, reason: SkipReason | None = None) -> None:
        """Decrement the crash counts of this connection's unfinished attempts."""
        clause = """interruptions = interruptions - 1
            WHERE id IN (SELECT value FROM json_each(:ids)) AND +interruptions > 0"""
        self._update_rows(clause, reason, ids=json.dumps([*self._attempted_ids]))

    def _increment_crash_count(self, row_id: int, reason: SkipReason) -> bool:
        """Record a crash before the attempt. Return False after `MAX_INTERRUPTIONS` of them."""
        clause = "interruptions = interruptions + 1 WHERE id = :id AND interruptions < :limit"
        if is_allowed := self._update_rows(clause, reason, id=row_id, limit=MAX_INTERRUPTIONS):
            self._attempted_ids.add(row_id)
        return is_allowed

    def _update_rows(self, clause: str, reason: SkipReason | None, **parameters: object) -> bool:
        sql = f"UPDATE {self._table} SET {self._message_column} = :message, reason_code = :code"
        parameters |= {"message": reason and reason.message, "code": reason and reason.code}
        return bool(self._db.execute(f"{sql}, {clause}", parameters).rowcount)


class BaseLoadStore(Store):
    def begin_attempt(self, fingerprint: str) -> bool:
        """Increment the crash count. Beyond the limit, allow one attempt for each `_COOLDOWN`."""
        sql = """INSERT INTO base_loads VALUES (?1, 1, ?2) ON CONFLICT DO UPDATE
            SET interruptions = min(interruptions + 1, ?3), begun_at = ?2
            WHERE interruptions < ?3 OR begun_at < ?4"""
        cutoff = format_timestamp(datetime.now(UTC) - _COOLDOWN)
        parameters = fingerprint, format_timestamp(), MAX_LOAD_INTERRUPTIONS, cutoff
        return bool(self._db.execute(sql, parameters).rowcount)

    def end_attempt(self, fingerprint: str) -> None:
        self._db.execute("DELETE FROM base_loads WHERE fingerprint = ?", [fingerprint])
