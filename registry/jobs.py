"""The state of each match's latest export from the portal."""

from dataclasses import dataclass
from datetime import datetime

from registry.database import RegistryError, Store, format_timestamp


@dataclass(frozen=True)
class ExportJob:
    requested_at: datetime
    is_running: bool
    error_message: str | None


class ExportJobStore(Store):
    def begin_job(self, match_id: int, owner_id: int) -> None:
        with self._db.write_transaction():
            sql = "SELECT match_id FROM exports WHERE running AND owner_id = ?"
            if row := self._db.execute(sql, [owner_id]).fetchone():
                raise RegistryError(f"the export of match {row[0]} must finish first")
            sql = "INSERT OR REPLACE INTO exports (match_id, owner_id, asked_at) VALUES (?, ?, ?)"
            self._db.execute(sql, [match_id, owner_id, format_timestamp()])

    def end_job(self, match_id: int, error_message: str | None) -> None:
        sql = "UPDATE exports SET running = FALSE, problem = ? WHERE match_id = ? AND running"
        self._db.execute(sql, [error_message, match_id])

    def end_all_jobs(self, error_message: str) -> None:
        sql = "UPDATE exports SET running = FALSE, problem = ? WHERE running"
        self._db.execute(sql, [error_message])

    def get_job(self, match_id: int) -> ExportJob | None:
        sql = "SELECT asked_at, running, problem FROM exports WHERE match_id = ?"
        row = self._db.execute(sql, [match_id]).fetchone()
        return row and ExportJob(datetime.fromisoformat(row[0]), bool(row[1]), row[2])
