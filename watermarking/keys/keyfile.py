"""Keys on disk. Releases and timestamps are only appended, never removed."""

import codecs
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from pydantic import ValidationError

from watermarking.errors import KeyFileError, format_error
from watermarking.files import StrPath, acquire_lock, create_directory, write_private_file
from watermarking.keys.copies import have_common_history, merge_keys
from watermarking.keys.key import Key
from watermarking.records import check_json_size

MAX_KEY_BYTES = 512 * 2**20


def load_key(path: StrPath) -> Key:
    """Read and validate the key file at `path`, or raise KeyFileError."""
    path = Path(path)
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size  # It is 0 for a pipe or a device.
            data = file.read(size or MAX_KEY_BYTES + 1) if size <= MAX_KEY_BYTES else b""
    except OSError as error:
        raise KeyFileError(f"cannot read the key {path}: {error.strerror}") from error
    if max(size, len(data)) > MAX_KEY_BYTES:
        raise KeyFileError(f"{path} is too large to be a key")
    return parse_key(data, str(path))


def parse_key(data: bytes, name: str) -> Key:
    """Validate the content of a key file. `name` identifies it in error messages."""
    try:
        key = Key.model_validate_json(data.removeprefix(codecs.BOM_UTF8))
    except ValidationError as error:
        # The cause references the key text.
        raise KeyFileError(f"{name} {_format_parse_error(data, error)}") from None
    if not key.releases:
        raise KeyFileError(f"{name} is damaged: it lists no release")
    return key


def _format_parse_error(data: bytes, error: ValidationError) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "is damaged or is not a key: it is not UTF-8 text"
    details = error.errors(include_url=False, include_input=False)
    if any(detail["loc"] == ("version",) for detail in details):
        return "was not made by this version of LoRAGuard"
    if any(detail["type"] == "extra_forbidden" for detail in details):
        return f"is damaged or is from a newer version of LoRAGuard: {format_error(error)}"
    return f"is damaged or is not a key: {format_error(error)}"


def load_or_generate_key(path: Path) -> Key:
    """Load the key at `path`, or generate an unsaved one if there is no such file."""
    return load_key(path) if path.exists() else Key.generate()


@contextmanager
def lock_key_for_release(path: Path) -> Iterator[Key]:
    """Yield the key at `path`, or a new one, and block other callers until the block ends.

    A release's number is an input to its seeds, so it must stay reserved from before the marking
    until `save_key`. Timestamps can be saved concurrently.
    """
    message = f"Waiting for another process to finish its release of {path}"
    with _acquire_key_lock(path, "release.lock", message):
        yield load_or_generate_key(path)


def save_key(key: Key, path: Path) -> None:
    """Write `key` atomically, unless that would lose a release that is stored at `path`."""
    with _acquire_key_lock(path, "lock"):
        if path.exists():
            stored_key = load_key(path)
            is_stale = len(stored_key.releases) > len(key.releases)
            if is_stale or not have_common_history(stored_key, key):
                raise KeyFileError(f"{path} has changed meanwhile and will not be overwritten")
            key = merge_keys(stored_key, key)
        data = key.model_dump_json(indent=1).encode() + b"\n"
        if len(data) > MAX_KEY_BYTES:
            raise KeyFileError(f"{path} would exceed {MAX_KEY_BYTES >> 20} MiB: start a new key")
        try:
            check_json_size(data)
        except ValueError as error:
            raise KeyFileError(f"{path} would be unreadable ({error}): start a new key") from error
        write_private_file(path, data)


def _acquire_key_lock(
    path: Path, suffix: str, wait_message: str | None = None
) -> AbstractContextManager[None]:
    """Lock beside the resolved path, so that every symlink to one key shares the lock."""
    path = path.resolve()
    create_directory(path.parent)
    return acquire_lock(path.with_name(f".{path.name}.{suffix}"), wait_message)
