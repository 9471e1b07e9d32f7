"""Identifying the base that a tag is bound to, without downloading its weights."""

import re
from pathlib import Path

from huggingface_hub import HfApi
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, HFValidationError

from watermarking.dialects.filenames import WEIGHT_SUFFIXES
from watermarking.errors import BaseModelError
from watermarking.files import compute_sha256
from watermarking.keys.parts import CHECKPOINT_STEM, BaseIdentity
from watermarking.models import basefiles

METADATA_TIMEOUT_SECONDS = 10.0
_SHA256 = re.compile(r"[0-9a-f]{64}")


class BaseUnreachableError(BaseModelError):
    """The base may exist, but the Hub is unreachable or withholds its file hashes."""


def identify_base(name: str, api: HfApi | None = None) -> BaseIdentity:
    """Return the identity of the checkpoint file, directory or Hub repo `name`.

    For a directory or a repo it equals `find_base(name).identity`, so a later download of the
    weights is checked against it.
    """
    if not name:
        raise BaseModelError("the name of the base is empty")
    path = Path(name)
    if path.is_dir():
        return basefiles.find_base(name, api).identity
    if path.suffix.lower() in WEIGHT_SUFFIXES:
        files = {CHECKPOINT_STEM + path.suffix.lower(): _hash_checkpoint(path)}
        return BaseIdentity(name=str(path.absolute()), revision=None, files=files)
    if path.exists():
        raise BaseModelError(f"the base {name} is neither a directory nor a weights file")
    try:
        return _identify_hub_base(name, api or HfApi())
    except (*basefiles.FETCH_ERRORS, ValueError) as error:  # A captive portal responds with HTML.
        message = basefiles.format_fetch_error(name, error)
        is_invalid = isinstance(error, HFValidationError)
        if isinstance(error, HfHubHTTPError) and not isinstance(error, GatedRepoError):
            status = error.response.status_code
            # Without a token, the Hub responds with 401 for a repo that does not exist.
            if is_invalid := status in (401, 404):
                message = f"the base {name} is neither a local path nor a readable Hub repo"
                message += f" (HTTP {status})"
        # The cause can contain a token or a signed URL.
        raise (BaseModelError if is_invalid else BaseUnreachableError)(message) from None


def find_tag_base(
    identity: BaseIdentity, api: HfApi | None = None, location: str | None = None
) -> basefiles.BaseFiles:
    """Return the files of `identity`, checked against its hashes. It may be a single file."""
    if not identity.is_single_file:
        return basefiles.find_pinned_base(identity, api, location)
    path = Path(location or identity.name)
    ((file_name, expected_hash),) = identity.files.items()
    if _hash_checkpoint(path) != expected_hash:
        raise BaseModelError(f"{path} is not the base that the key was made for: its hash differs")
    return basefiles.BaseFiles(identity, {file_name: path})


def _hash_checkpoint(path: Path) -> str:
    if not path.is_file():
        raise BaseModelError(f"cannot get the base model {path} (no such file)")
    with basefiles.translate_fetch_errors(str(path)):
        return compute_sha256(path)


def _identify_hub_base(name: str, api: HfApi) -> BaseIdentity:
    """Download only the files outside LFS, for which the Hub reports no SHA-256."""
    info = api.model_info(name, files_metadata=True, timeout=METADATA_TIMEOUT_SECONDS)
    lfs_hashes = {file.rfilename: file.lfs and file.lfs.sha256 for file in info.siblings or ()}
    # The Hub masks the hashes of a gated repo with asterisks.
    if not all(_SHA256.fullmatch(value) for value in lfs_hashes.values() if value):
        raise BaseUnreachableError(basefiles.GATED_MESSAGE.format(name))
    fetch = basefiles.create_fetcher(name, info.sha, api)
    files = {
        file: lfs_hashes.get(file) or compute_sha256(fetch(file))
        for file in sorted(basefiles.select_base_files(name, lfs_hashes, fetch))
    }
    return BaseIdentity(name=name, revision=info.sha, files=files)
