"""The metadata of the work that a key protects, and the accounts that may publish it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Annotated

from pydantic import AfterValidator, Field, Json, StringConstraints

from registry.database import RegistryError, Store, parse_rows
from watermarking.records import Record

MAX_ALLOW_LIST_LENGTH = 500
_ACCOUNT_OR_REPO = re.compile(r"[\w.-]{1,96}(/[\w.-]{1,96})?", re.ASCII)


def _validate_url(url: str) -> str:
    if url and not re.fullmatch(r"https?://\S+", url):
        raise ValueError("it must start with https:// or http://, and have no spaces")
    return url


ShortText = Annotated[str, StringConstraints(strip_whitespace=True, max_length=300)]


class Work(Record):
    """The owner's unverified description, which evidence repeats. Every field is optional."""

    title: ShortText = ""
    url: Annotated[ShortText, AfterValidator(_validate_url)] = ""
    licence: ShortText = ""
    parents: tuple[ShortText, ...] = Field(default=(), max_length=20)
    """Third-party works that this work derives from."""


@dataclass(frozen=True)
class ListedKey:
    """The summary of a key that is available without decrypting it."""

    id: str
    work: Json[Work]
    registered_at: datetime
    release_count: int
    finished_test_count: int
    unfinished_test_count: int
    """Pending, or run on only a part of the file."""

    @property
    def title(self) -> str:
        return self.work.title or f"Key {self.id[:8]}"


class WorkStore(Store):
    def list_by_owner(self, owner_id: int) -> list[ListedKey]:
        sql = """SELECT keys.id, work, registered_at, count(*),
                sum(tests_total - tests_unfinished), sum(tests_unfinished)
            FROM keys JOIN releases ON key_id = keys.id
            WHERE owner_id = ? GROUP BY keys.id ORDER BY registered_at"""
        return parse_rows(ListedKey, self._db.execute(sql, [owner_id]))

    def get_work(self, key_id: str) -> Work:
        row = self._db.execute("SELECT work FROM keys WHERE id = ?", [key_id]).fetchone()
        return Work.model_validate_json(row[0]) if row else Work()

    def update_metadata(self, key_id: str, work: Work) -> None:
        """Update the fields that are set in `work`, and leave the others unchanged."""
        sql = "UPDATE keys SET work = json_patch(work, ?) WHERE id = ?"
        self._db.execute(sql, [work.model_dump_json(exclude_unset=True), key_id])

    def get_allow_list(self, key_id: str) -> list[str]:
        rows = self._db.execute("SELECT name FROM allowances WHERE key_id = ?", [key_id])
        return [name for (name,) in rows]

    def extend_allow_list(
        self, key_id: str, names: Sequence[str], *, replace: bool = False
    ) -> None:
        for name in names:
            if not _ACCOUNT_OR_REPO.fullmatch(name):
                raise RegistryError(f"{name[:200]!r} is neither an ACCOUNT nor an ACCOUNT/REPO")
        with self._db.write_transaction():
            if replace:
                self._db.execute("DELETE FROM allowances WHERE key_id = ?", [key_id])
            sql = "INSERT OR IGNORE INTO allowances VALUES (?, ?)"
            self._db.executemany(sql, [(key_id, name) for name in names])
            if len(self.get_allow_list(key_id)) > MAX_ALLOW_LIST_LENGTH:
                message = f"a key can allow at most {MAX_ALLOW_LIST_LENGTH} accounts and repos"
                raise RegistryError(message)
