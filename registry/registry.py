"""All stores on one connection, which only one thread may use."""

from functools import partial
from pathlib import Path
from typing import Self

from registry.accounts import AccountStore
from registry.candidates import CandidateStore
from registry.contacts import ContactStore
from registry.coverage import measure_backlog, measure_coverage
from registry.crawls import CrawlStore, SkippedFileStore
from registry.database import open_database
from registry.jobs import ExportJobStore
from registry.keys import KeyStore
from registry.matches import MatchStore
from registry.outbox import Outbox
from registry.progress import ProgressQueries
from registry.results import ResultStore
from registry.retries import BaseLoadStore
from registry.vault import Vault
from registry.works import WorkStore


class Registry:
    def __init__(self, database: Path, vault_key: Path, *, create_backup: bool = True) -> None:
        self._db = open_database(database, create_backup=create_backup)
        vault = Vault(vault_key)
        self.owners = AccountStore(self._db)
        self.works = WorkStore(self._db)
        self.keys = KeyStore(self._db, vault, self.owners, self.works)
        self.contacts = ContactStore(self._db, vault, self.keys)
        self.outbox = Outbox(self._db)
        self.exports = ExportJobStore(self._db)
        self.progress = ProgressQueries(self._db)
        self.base_loads = BaseLoadStore(self._db)
        self.crawls = CrawlStore(self._db)
        self.candidates = CandidateStore(self._db)
        self.skipped = SkippedFileStore(self._db)
        self.results = ResultStore(self._db, self.keys, self.candidates)
        self.matches = MatchStore(self._db, self.results)
        self.open_transaction = self._db.write_transaction
        self.open_savepoint = self._db.open_savepoint
        self.measure_coverage = partial(measure_coverage, self._db)
        self.measure_backlog = partial(measure_backlog, self._db)

    def copy_to(self, path: Path) -> None:
        """Write a consistent copy of the database to `path`, even during concurrent writes."""
        self._db.execute("VACUUM INTO ?", [str(path)])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._db.close()
