"""Suspects' files on disk, by content hash: every match, and a bounded cache of others."""

import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from operator import call
from pathlib import Path

from registry.candidates import ArtifactHashes
from watermarking.dialects.peft import names
from watermarking.files import compute_sha256


class FileStore:
    """Only the holder of the scan lock writes here."""

    def __init__(self, root: Path, submit: Callable[[Callable[[], None]], object] = call) -> None:
        """`submit` runs a deletion in the background, or by default immediately."""
        self._submit = submit
        self._root = root
        self._staging_root = root / "incoming"

    def get_directory(self, content_hash: str) -> Path:
        return self._root / content_hash

    def contains(self, content_hash: str) -> bool:
        return self.get_directory(content_hash).is_dir()

    def verify_content(self, content: ArtifactHashes) -> bool:
        """Return whether the stored files have the hashes of `content`."""
        directory = self.get_directory(content.hash)
        weights = [path for name in names.WEIGHT_FILES if (path := directory / name).is_file()]
        return bool(weights) and hash_artifact(weights[0]) == content

    def list_hashes(self) -> list[str]:
        """List the stored contents, oldest first."""
        directories = (path for path in self._root.glob("*") if path != self._staging_root)
        return [path.name for path in sorted(directories, key=lambda path: path.stat().st_mtime)]

    def get_size(self, content_hash: str) -> int:
        return sum(path.stat().st_size for path in self.get_directory(content_hash).glob("*"))

    @contextmanager
    def create_staging_directory(self) -> Iterator[Path]:
        """Create an empty temporary directory for one download."""
        self._staging_root.mkdir(parents=True, exist_ok=True)
        directory = Path(tempfile.mkdtemp(dir=self._staging_root))
        try:
            yield directory
        finally:
            shutil.rmtree(directory, ignore_errors=True)

    def commit(self, staging_path: Path, content: ArtifactHashes) -> None:
        try:
            staging_path.rename(self.get_directory(content.hash))
        except OSError:
            if not self.verify_content(content):
                self.delete(content.hash)
                staging_path.rename(self.get_directory(content.hash))

    def delete(self, content_hash: str) -> None:
        """Delete atomically, since a partial directory would be mistaken for a complete one."""
        if self.contains(content_hash):
            self._staging_root.mkdir(exist_ok=True)
            trash_path = self._staging_root / secrets.token_hex(8)
            self.get_directory(content_hash).rename(trash_path)
            self._submit(partial(shutil.rmtree, trash_path, ignore_errors=True))

    def clear_staging(self) -> None:
        shutil.rmtree(self._staging_root, ignore_errors=True)


def hash_artifact(weights: Path) -> ArtifactHashes:
    config = weights.with_name(names.CONFIG_FILE)
    config_sha256 = compute_sha256(config) if config.is_file() else None
    return ArtifactHashes(compute_sha256(weights), config_sha256)
