"""Selecting and locating the base that is subtracted from a full checkpoint for one test."""

from collections.abc import Hashable, Sequence
from contextlib import suppress
from pathlib import Path

from huggingface_hub import HfApi

from watermarking.checkpoints.difference import BaseWeights
from watermarking.detection.detector import ReleaseTest
from watermarking.dialects.filenames import WEIGHT_SUFFIXES
from watermarking.errors import AdapterError, BaseModelError, format_error
from watermarking.files import compute_sha256
from watermarking.keys.parts import BaseIdentity
from watermarking.models.base_identity import find_tag_base, identify_base
from watermarking.models.basefiles import BaseFiles
from watermarking.models.cache import require_allowed_base
from watermarking.models.runtime import BasePolicy


class BaseLocator:
    """Opens each base once. `location` is a directory, a Hub id or a file from the user."""

    def __init__(self, api: HfApi, policy: BasePolicy, location: str | None = None) -> None:
        self._api = api
        self._policy = policy
        self._location = location
        self._bases: dict[Hashable, BaseWeights | str] = {}
        """Each opened base, or the error message of the attempt."""

    def open_base(self, test: ReleaseTest, use_given_base: bool) -> BaseWeights:
        """Open the base that `test` names. If none, or with `use_given_base`, open `location`.

        A named base is checked against its hashes, so `location` can only relocate it.
        """
        identity = test.named_base
        if identity is None and self._location is None:
            reason = f"it holds whole weights, and release {test.release.number} names no base"
            raise BaseModelError(f"{reason}: give --base")
        if identity is None or use_given_base:
            return self._open_cached(None, self._location)
        require_allowed_base(identity, self._policy)
        # `location` may contain another release's base, so other locations are tried next.
        locations = filter(None, (self._location, self._policy.locations.get(identity.name)))
        errors = []
        for location in (*locations, None):
            try:
                return self._open_cached(identity, location)
            except BaseModelError as error:
                errors.append(error)
        raise errors[0]

    def is_given_base_unnamed(self, tests: Sequence[ReleaseTest]) -> bool:
        """Return whether `location` is set, and contains no base that one of `tests` names."""
        if not self._location:
            return False
        for identity in filter(None, (test.named_base for test in tests)):
            with suppress(BaseModelError):
                self._open_cached(identity, self._location)
                return False
        return True

    def _open_cached(self, identity: BaseIdentity | None, location: str | None) -> BaseWeights:
        cache_key = (identity and (identity.name, identity.fingerprint), location)
        if cache_key not in self._bases:
            try:
                files = self._find_files(identity, location)
                self._bases[cache_key] = BaseWeights(files.identity.name, files.paths)
            except BaseModelError as error:
                self._bases[cache_key] = format_error(error)
            except (AdapterError, OSError, ValueError) as error:
                self._bases[cache_key] = f"cannot read the base model ({format_error(error)})"
        if isinstance(base := self._bases[cache_key], str):
            raise BaseModelError(base)
        return base

    def _find_files(self, identity: BaseIdentity | None, location: str | None) -> BaseFiles:
        if identity is None:
            return find_tag_base(identify_base(location or "", self._api), self._api)
        if location and Path(location).is_file():
            return _match_weights_file(identity, Path(location))
        return find_tag_base(identity, self._api, location)


def _match_weights_file(identity: BaseIdentity, path: Path) -> BaseFiles:
    """Return `path` as the base, if its hash is that of the base's only weights file."""
    names = [name for name in identity.files if name.endswith(WEIGHT_SUFFIXES)]
    if [identity.files[name] for name in names] != [compute_sha256(path)]:
        raise BaseModelError(f"{path} is not the base that the key was made for: its hash differs")
    config = path.with_name("config.json")
    has_config = config.is_file() and compute_sha256(config) == identity.files.get(config.name)
    return BaseFiles(identity, {names[0]: path} | ({config.name: config} if has_config else {}))
