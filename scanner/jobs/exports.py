"""Running exports serially, each in a subprocess whose exit frees torch and the base model."""

import multiprocessing
import os
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.process import BaseProcess
from pathlib import Path

import structlog

from scanner.evidence.planning import ExportOptions
from scanner.settings import Settings
from watermarking.errors import LoraGuardError, format_error

ARCHIVE_FILE = "evidence.zip"
_NICENESS = 10
_KILLED_MESSAGE = "it ran out of time or memory: tell the operator"

log = structlog.get_logger()


class Exporter:
    """A queue of the portal's exports. Each records its result in `registry.exports`."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._executor = ThreadPoolExecutor(1, "export")
        self._process: BaseProcess | None = None

    def submit_export(self, match_id: int, key_id: str, options: ExportOptions) -> None:
        """Queue the export of a match, and return immediately."""
        self._executor.submit(self._supervise_export, match_id, key_id, options)

    def close(self) -> None:
        """Cancel the queued exports, and kill the running one."""
        self._executor.shutdown(wait=False, cancel_futures=True)
        if self._process and self._process.is_alive():
            self._process.kill()
        self._executor.shutdown()

    def _supervise_export(self, match_id: int, key_id: str, options: ExportOptions) -> None:
        settings = self._settings
        exports_directory = get_exports_directory(settings, key_id)
        try:
            with tempfile.TemporaryDirectory(dir=settings.home, prefix=".export-") as directory:
                paths = Path(directory) / "evidence", exports_directory / str(match_id)
                process = self._process = multiprocessing.get_context("spawn").Process(
                    target=_run_export, args=(settings, match_id, options, *paths), daemon=True
                )
                process.start()
                process.join(settings.export_seconds)
                process.kill()
                process.join()
        finally:
            with settings.open_registry() as registry:
                # This has no effect if the subprocess has recorded a result.
                registry.exports.end_job(match_id, _KILLED_MESSAGE)
                if key_id not in registry.keys.list_ids():
                    shutil.rmtree(exports_directory, ignore_errors=True)


def get_exports_directory(settings: Settings, key_id: str) -> Path:
    """Return the directory that has one subdirectory for each exported match of `key_id`."""
    return settings.home / "exports" / key_id


def _run_export(
    settings: Settings, match_id: int, options: ExportOptions, staging_path: Path, output_path: Path
) -> None:
    os.nice(_NICENESS)
    from scanner.evidence.export import export_evidence

    error_message = None
    try:
        export_evidence(settings, match_id, staging_path, options)
        archive_path = shutil.make_archive(str(staging_path), "zip", staging_path)
        shutil.move(archive_path, staging_path / ARCHIVE_FILE)
        output_path.parent.mkdir(parents=True, exist_ok=True)
        shutil.rmtree(output_path, ignore_errors=True)
        staging_path.rename(output_path)
    except Exception as error:
        log.error("export failed", match=match_id, problem=format_error(error))
        error_message = "it failed unexpectedly: the operator's log says why"
        if isinstance(error, LoraGuardError):
            error_message = format_error(error).replace(str(settings.home), "LORAGUARD_HOME")
    with settings.open_registry() as registry:
        registry.exports.end_job(match_id, error_message)
