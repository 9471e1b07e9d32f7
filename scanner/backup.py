"""Backing up a home to one tar file: the registry, the vault key, and the files of matches."""

import re
import shutil
import tarfile
import tempfile
from functools import partial
from itertools import product
from pathlib import Path
from typing import BinaryIO

from registry.registry import Registry
from scanner.file_store import FileStore
from scanner.settings import SETTINGS_FILE, Settings, read_settings
from watermarking.dialects.peft.names import CONFIG_FILE, WEIGHT_FILES
from watermarking.errors import LoraGuardError, format_error
from watermarking.files import stage_directory, stage_file, write_private_file
from watermarking.progress import report_progress

_DATABASE = "registry.sqlite"
_VAULT_KEY = "vault.key"
_MEMBERS = re.compile(r"registry\.sqlite|vault\.key|loraguard\.toml|files/[0-9a-f]{64}/\w[\w.]*")


class BackupError(LoraGuardError):
    """A backup cannot be written or restored."""


def create_backup(settings: Settings, output_path: Path) -> list[str]:
    """Write a backup to the new file `output_path`, which only its owner can read."""
    with stage_file(output_path) as staging_path:
        staging_path.touch(mode=0o600)
        with staging_path.open("wb") as stream:
            return write_backup(settings, stream, staging_path.parent)


def write_backup(
    settings: Settings, stream: BinaryIO, staging_directory: Path | None = None
) -> list[str]:
    """Write a backup, even while a daemon runs. Return the hashes of damaged or missing matches.

    The registry's snapshot is made in `staging_directory`, which by default is the home.
    """
    if not settings.database_path.exists():
        raise BackupError(f"{settings.home} holds no registry")
    store = FileStore(settings.files_directory)
    with tempfile.TemporaryDirectory(dir=staging_directory or settings.home) as directory:
        snapshot = Path(directory, _DATABASE)
        report_progress("Copying the registry", transient=True)
        with settings.open_registry() as registry:
            registry.copy_to(snapshot)
        with Registry(snapshot, settings.vault_path) as snapshot_registry:
            _verify_keys_decrypt(snapshot_registry)
            match_hashes = {match.content_hash for match in snapshot_registry.matches.list_all()}
            intact_hashes = set(filter(partial(_is_intact, snapshot_registry, store), match_hashes))
        members = {_VAULT_KEY: settings.vault_path, SETTINGS_FILE: settings.home / SETTINGS_FILE}
        for content_hash, name in product(sorted(intact_hashes), (*WEIGHT_FILES, CONFIG_FILE)):
            members[f"files/{content_hash}/{name}"] = store.get_directory(content_hash) / name
        with tarfile.open(fileobj=stream, mode="w|", dereference=True) as archive:
            for name, path in {_DATABASE: snapshot, **members}.items():
                if path.is_file():
                    report_progress(f"Saving {name}", transient=True)
                    archive.add(path, name)
    stream.flush()
    return sorted(match_hashes - intact_hashes)


def restore_backup(settings: Settings, stream: BinaryIO, name: str) -> None:
    """Restore into a new or empty home, which stays unchanged unless every key decrypts.

    `name` identifies `stream` in error messages.
    """
    with stage_directory(settings.home) as staging_path:
        staging_path.chmod(0o700)
        try:
            with tarfile.open(fileobj=stream, mode="r|*") as archive:
                for member in archive:
                    _extract_member(archive, member, staging_path)
        except (tarfile.TarError, EOFError) as error:
            message = f"{name} is damaged or is not a backup: {format_error(error)}"
            raise BackupError(message) from error
        if not (database := staging_path / _DATABASE).exists():
            raise BackupError(f"{name} holds no registry")
        with Registry(database, staging_path / _VAULT_KEY, create_backup=False) as registry:
            _verify_keys_decrypt(registry)
            store = FileStore(staging_path / "files")
            for content_hash in store.list_hashes():
                if not _is_intact(registry, store, content_hash):
                    raise BackupError(f"{name} is damaged: files/{content_hash} has changed")
        vault_path = _get_vault_path(staging_path, settings)
        _install_vault_key(staging_path / _VAULT_KEY, vault_path, settings.home)


def _extract_member(archive: tarfile.TarFile, member: tarfile.TarInfo, home: Path) -> None:
    stream = archive.extractfile(member) if member.isfile() else None
    if stream is None or not _MEMBERS.fullmatch(member.name):
        raise tarfile.TarError(f"it holds {member.name[:200]}")
    report_progress(f"Restoring {member.name}", transient=True)
    path = home / member.name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch(mode=0o600)
    with path.open("wb") as file:
        shutil.copyfileobj(stream, file)


def _is_intact(registry: Registry, store: FileStore, content_hash: str) -> bool:
    record = registry.candidates.get_content(content_hash)
    return bool(record and store.verify_content(record.hashes))


def _verify_keys_decrypt(registry: Registry) -> None:
    for key_id in registry.keys.list_ids():
        report_progress(f"Decrypting key {key_id}", transient=True)
        registry.keys.get_key(key_id)


def _get_vault_path(staging_path: Path, settings: Settings) -> Path:
    """Return the path from which the restored home will read its vault key."""
    settings_path = staging_path / SETTINGS_FILE
    path = read_settings(settings_path).get("vault_key") if settings_path.exists() else None
    if settings.vault_key or not isinstance(path, Path):
        return settings.vault_path
    if path.is_relative_to(staging_path):
        return settings.home / path.relative_to(staging_path)
    return path


def _install_vault_key(source: Path, destination: Path, home: Path) -> None:
    if not source.exists() or destination == home / _VAULT_KEY:
        return
    if destination.is_relative_to(home):
        destination = source.parent / destination.relative_to(home)
    if not destination.exists():
        write_private_file(destination, source.read_bytes())
    elif destination.read_bytes() != source.read_bytes():
        raise BackupError(f"{destination} is another vault key, and will not be overwritten")
    source.unlink()
