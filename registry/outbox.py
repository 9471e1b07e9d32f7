"""Notifications to owners. Each is stored in the transaction of its event, and sent later."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Literal

from registry.database import PAGE_SIZE, Store, format_timestamp, parse_rows
from registry.matches import IS_ALLOWED_SQL
from registry.retries import compute_retry_time

NotificationEvent = Literal["match.found", "repo.gone", "repo.returned"]
Channel = Literal["email", "webhook"]

MAX_ATTEMPTS = 20
_RETRY_INTERVAL = timedelta(minutes=1)
_MAX_DELAY = timedelta(hours=12)

_UNANNOUNCED_SQL = f"""
SELECT matches.id FROM matches INDEXED BY matches_unannounced
JOIN candidates ON candidates.id = candidate_id
JOIN keys ON keys.id = key_id JOIN contacts ON contacts.owner_id = keys.owner_id
WHERE announced_at IS NULL AND verdict = 'match' AND status = 'new'
AND coalesce(email, webhook) IS NOT NULL AND NOT {IS_ALLOWED_SQL}
"""  # noqa: S608 - every part is a literal.
_INSERT_SQL = """
INSERT INTO messages (uid, owner_id, match_id, event, channel, created_at, due_at)
SELECT lower(hex(randomblob(16))), keys.owner_id, matches.id, :event, channel, :now, :now
FROM matches JOIN keys ON keys.id = key_id JOIN contacts ON contacts.owner_id = keys.owner_id
JOIN (SELECT 'email' AS channel UNION ALL SELECT 'webhook')
WHERE matches.id = :match AND iif(channel = 'email', email, webhook) IS NOT NULL
"""
_SELECT_SQL = """
SELECT created_at, uid, owner_id, match_id, event, channel, attempts, problem,
    CASE WHEN sent_at NOTNULL THEN 'sent' WHEN due_at NOTNULL THEN 'waiting' ELSE 'failed' END
FROM messages
"""


@dataclass(frozen=True)
class Message:
    created_at: datetime
    uid: str
    """The same at every attempt, so that a receiver can discard duplicates."""
    owner_id: int
    match_id: int
    event: NotificationEvent
    channel: Channel
    attempt_count: int
    error_message: str | None
    state: Literal["sent", "waiting", "failed"]


class Outbox(Store):
    def announce_matches(self) -> None:
        """Queue a message for each new match, once its repo is not allowed and it has a contact."""
        with self._db.write_transaction():
            for (match_id,) in self._db.execute(_UNANNOUNCED_SQL).fetchall():
                self.add_message(match_id, "match.found")
                sql = "UPDATE matches SET announced_at = ? WHERE id = ?"
                self._db.execute(sql, [format_timestamp(), match_id])

    def add_message(self, match_id: int, event: NotificationEvent) -> None:
        parameters = {"match": match_id, "event": event, "now": format_timestamp()}
        self._db.execute(_INSERT_SQL, parameters)

    def claim_next(self) -> Message | None:
        """Return the next due message. Its retry is scheduled first, so a crash cannot lose it."""
        with self._db.write_transaction():
            sql = f"{_SELECT_SQL} WHERE due_at <= ? ORDER BY due_at, id LIMIT 1"
            for message in parse_rows(Message, self._db.execute(sql, [format_timestamp()])):
                retry_at = compute_retry_time(message.attempt_count, _RETRY_INTERVAL, _MAX_DELAY)
                sql = "UPDATE messages SET attempts = attempts + 1, due_at = ? WHERE uid = ?"
                self._db.execute(sql, [retry_at, message.uid])
                return message
        return None

    def record_sent(self, message: Message) -> None:
        sql = "UPDATE messages SET sent_at = ?, due_at = NULL, problem = NULL WHERE uid = ?"
        self._db.execute(sql, [format_timestamp(), message.uid])

    def record_failure(self, message: Message, error_message: str) -> None:
        """Record the error, and delay all messages to that address so that it blocks no other."""
        with self._db.write_transaction():
            self._db.execute(
                """UPDATE messages SET problem = ?, due_at = iif(attempts < ?, due_at, NULL)
                WHERE uid = ?""",
                [error_message, MAX_ATTEMPTS, message.uid],
            )
            retry_at = compute_retry_time(0, _RETRY_INTERVAL, _MAX_DELAY)
            self._db.execute(
                "UPDATE messages SET due_at = ? WHERE due_at < ? AND owner_id = ? AND channel = ?",
                [retry_at, retry_at, message.owner_id, message.channel],
            )

    def retry_unsent(self, owner_id: int) -> None:
        """Make the owner's unsent messages due now, including the failed ones."""
        sql = "UPDATE messages SET attempts = 0, due_at = ? WHERE owner_id = ? AND sent_at IS NULL"
        self._db.execute(sql, [format_timestamp(), owner_id])

    def list_recent(self, owner_id: int) -> list[Message]:
        sql = f"{_SELECT_SQL} WHERE owner_id = ? ORDER BY id DESC LIMIT {PAGE_SIZE}"
        return parse_rows(Message, self._db.execute(sql, [owner_id]))
