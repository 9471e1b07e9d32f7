"""Opening the database, and the conventions that every table shares."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from sqlite3 import Connection, DatabaseError, connect
from typing import Any, TypeVar

from pydantic import TypeAdapter
from pydantic_core import ArgsKwargs

from watermarking.errors import LoraGuardError, SkipCode, SkipReason

SCHEMA_VERSION = 5
"""The number of migrations."""
PAGE_SIZE = 20
MAX_ROW_ID = 2**63 - 1
"""The `before` cursor of a first page."""
_BUSY_TIMEOUT_SECONDS = 60

Row = TypeVar("Row")
_get_row_parser: Callable[[type], TypeAdapter[Any]] = cache(TypeAdapter)


class RegistryError(LoraGuardError):
    """The registry cannot be opened, or rejects an operation."""


class Database(Connection):
    """A connection in autocommit mode, with explicit transactions."""

    def truncate_wal(self) -> None:
        """Truncate the write-ahead log. Time out after 1 s, since waiting blocks every writer."""
        self.execute("PRAGMA busy_timeout = 1000")
        self.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        self.execute(f"PRAGMA busy_timeout = {1000 * _BUSY_TIMEOUT_SECONDS}")

    def write_transaction(self) -> AbstractContextManager[None]:
        """Hold the write lock from the start of the block, so that its reads remain valid."""
        return self._open_transaction("BEGIN IMMEDIATE")

    def read_transaction(self) -> AbstractContextManager[None]:
        """Read from one snapshot of the database. The block must not write."""
        return self._open_transaction("BEGIN")

    @contextmanager
    def _open_transaction(self, begin_sql: str) -> Iterator[None]:
        if self.in_transaction:
            yield
            return
        self.execute(begin_sql)
        with self:
            yield

    @contextmanager
    def open_savepoint(self) -> Iterator[None]:
        """Nest a transaction, so that an exception rolls back only the block's changes."""
        with self.write_transaction():
            self.execute("SAVEPOINT nested")
            try:
                yield
            except BaseException:
                if self.in_transaction:  # After an I/O error, SQLite has already rolled back.
                    self.execute("ROLLBACK TO nested")
                raise
            finally:
                if self.in_transaction:
                    self.execute("RELEASE nested")

    def select_newest_rows(
        self, sql: str, groups: Iterable[object], values: Mapping[str, object]
    ) -> list[Any]:
        """Run `sql` once for each `:group`, and merge the rows by the id that each begins with.

        One query over all the groups would sort every row that they have.
        """
        page_sql = f"{sql} ORDER BY 1 DESC LIMIT {PAGE_SIZE}"
        rows = [
            row for group in groups for row in self.execute(page_sql, {**values, "group": group})
        ]
        return sorted(rows, key=lambda row: row[0], reverse=True)[:PAGE_SIZE]


@dataclass
class Store:
    """The queries on one subject."""

    _db: Database


def open_database(path: Path, *, create_backup: bool = True) -> Database:
    """Connect, creating the database if it does not exist.

    An older schema is migrated, after a backup is saved beside it if `create_backup` is set.
    """
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.touch(mode=0o600)
    db = connect(path, timeout=_BUSY_TIMEOUT_SECONDS, isolation_level=None, factory=Database)
    try:
        (version,) = db.execute("PRAGMA user_version").fetchone()
        if version > SCHEMA_VERSION:
            db.close()
            raise RegistryError(f"{path} was written by a newer LoRAGuard: upgrade to open it")
        if version < SCHEMA_VERSION:
            from registry.migrations import migrate  # sqlite_utils is slow to import.

            migrate(path, create_backup=create_backup)
        db.execute("PRAGMA journal_mode = WAL")  # A restored copy has the default mode.
    except (DatabaseError, OSError) as error:
        db.close()
        raise RegistryError(f"cannot open the registry {path}: {error}") from error
    db.execute("PRAGMA foreign_keys = ON")
    db.execute("PRAGMA secure_delete = ON")  # Overwrite deleted and replaced keys.
    return db


def parse_rows(row_type: type[Row], rows: Iterable[tuple[object, ...]]) -> list[Row]:
    """Convert the columns of `rows` to the types of the fields of `row_type`, in their order."""
    return [_get_row_parser(row_type).validate_python(ArgsKwargs(row)) for row in rows]


def format_timestamp(time: datetime | None = None) -> str:
    """Format `time`, by default the current time, as UTC text that sorts chronologically."""
    return (time or datetime.now(UTC)).astimezone(UTC).isoformat(timespec="microseconds")


def parse_skip_reason(code: str | None, message: str | None) -> SkipReason | None:
    """Combine the two columns that store a reason. Rows from older schemas may have no code."""
    return None if message is None else SkipReason(SkipCode(code or SkipCode.ERROR), message)
