"""Locating and hashing the files of a base model, and preventing it from loading any other."""

import json
import os
import re
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub import HfApi
from huggingface_hub.errors import GatedRepoError, HFValidationError
from huggingface_hub.utils import httpx
from pydantic import BaseModel, ValidationError

from watermarking.errors import BaseModelError, format_error
from watermarking.files import StrPath, compute_sha256
from watermarking.keys.parts import BaseIdentity
from watermarking.models.diffusion.families import MODEL_INDEX_FILE, list_pipeline_files
from watermarking.models.locations import is_local_path

_SETTINGS_FILES = (
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
    "merges.txt",
    "sentencepiece.bpe.model",
    "special_tokens_map.json",
    "spiece.model",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
    "vocab.txt",
)
_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
FETCH_ERRORS = (OSError, HFValidationError, httpx.HTTPError)
GATED_MESSAGE = "{} is gated: accept its terms on the Hub, and log in"
_MAX_SETTINGS_BYTES = 64 * 2**20
_TOKENIZER_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json")
_MODEL_SETTINGS = ("config.json", "scheduler_config.json")
_TOKENIZER_STRING_FIELD = re.compile(
    r"added_tokens_decoder|chat_template|errors|model_input_names|tokenizer_class"
    r"|(?:padding|truncation)_side|(?:src|tgt)_lang|(?s:.*)_tokens?"
)
_EXTERNAL_REFERENCE = re.compile(
    r"(?:_implementation(?:_internal)?|_files?|_path|auto_map|transformers_weights)\Z"
)
_SETTING_LIMITS = {
    "layers": 1024,
    "n_layer": 1024,
    "per_block": 64,
    "experts": 4096,
    "sample_size": 4096,
    "timesteps": 10**5,
}
"""Bounds, by name substring, on settings that cost time or memory before weights are read."""


class _ShardIndex(BaseModel):
    weight_map: dict[str, str]


@dataclass(frozen=True)
class BaseFiles:
    identity: BaseIdentity
    paths: dict[str, Path]

    @contextmanager
    def isolate_files(self) -> Iterator[Path]:
        """Yield a directory with only the hashed files, so that no other affects the model."""
        with tempfile.TemporaryDirectory(prefix="loraguard-base-") as directory:
            for name, path in self.paths.items():
                Path(directory, name).parent.mkdir(exist_ok=True)
                if settings := _sanitize_config(name, path):
                    Path(directory, name).write_bytes(settings)
                else:
                    Path(directory, name).symlink_to(path.resolve())
            yield Path(directory)


def find_base(name: StrPath, api: HfApi | None = None, revision: str | None = None) -> BaseFiles:
    """Fetch and hash the base in the directory or Hub repo `name`, by default at its head."""
    name = os.fspath(name)
    api = api or HfApi()
    with translate_fetch_errors(name):
        if Path(name).is_dir():
            name = str(Path(name).resolve())
            revision = None
            available = list(list_directory_sizes(name))
        else:
            info = api.model_info(name, revision=revision, timeout=60)
            revision = info.sha
            available = [file.rfilename for file in info.siblings or ()]
        fetch = create_fetcher(name, revision, api)
        paths = {file: fetch(file) for file in select_base_files(name, available, fetch)}
    hashes = {file: compute_sha256(path) for file, path in sorted(paths.items())}
    return BaseFiles(BaseIdentity(name=name, revision=revision, files=hashes), paths)


def find_pinned_base(
    identity: BaseIdentity,
    api: HfApi | None = None,
    location: str | None = None,
    *,
    with_weights: bool = True,
) -> BaseFiles:
    """Fetch the files of `identity`, optionally from `location`, and check their hashes."""
    name = location or identity.name
    fetch = create_fetcher(name, None if location else identity.revision, api or HfApi())
    with translate_fetch_errors(name):
        files = [file for file in _SETTINGS_FILES if file in identity.files]
        if with_weights:
            files = select_base_files(name, identity.files, fetch)
        paths = {file: fetch(file) for file in files}
        for file, path in paths.items():
            if compute_sha256(path) != identity.files.get(file):
                message = f"{name} is not the base that the key was made for: {file} differs"
                raise BaseModelError(message)
    return BaseFiles(identity, paths)


def list_directory_sizes(directory: str) -> dict[str, int]:
    """Return the file sizes in `directory` and its direct subdirectories, by relative path."""
    files = filter(Path.is_file, [*Path(directory).iterdir(), *Path(directory).glob("*/*")])
    return {path.relative_to(directory).as_posix(): path.stat().st_size for path in files}


def create_fetcher(name: str, revision: str | None, api: HfApi) -> Callable[[str], Path]:
    if is_local_path(name, revision):
        return lambda file: Path(name, file)
    return lambda file: Path(api.hf_hub_download(name, file, revision=revision))


def select_base_files(
    name: str, available: Collection[str], fetch: Callable[[str], Path]
) -> list[str]:
    """List the files that identify a base. `fetch` is called for indexes, never for weights."""
    if MODEL_INDEX_FILE in available:
        files = list_pipeline_files(name, fetch(MODEL_INDEX_FILE), available, _SETTINGS_FILES)
    else:
        weights = next((file for file in _WEIGHT_FILES if file in available), None)
        if weights is None or "config.json" not in available:
            message = f"{name} is not a transformers model: it lacks a config or weights"
            raise BaseModelError(message)
        files = [file for file in (*_SETTINGS_FILES, weights) if file in available]
    for index in [file for file in files if file.endswith(".index.json")]:
        files += read_shard_names(name, index, fetch)
    return files


def read_shard_names(name: str, index: str, fetch: Callable[[str], Path]) -> list[str]:
    """Return the paths in the base `name` of the shards that its file `index` lists."""
    try:
        weight_map = _ShardIndex.model_validate_json(fetch(index).read_bytes()).weight_map
    except ValidationError as error:
        raise BaseModelError(f"{name} has a damaged {index}") from error
    shards = sorted(set(weight_map.values()))
    if any(Path(shard).name != shard for shard in shards):
        raise BaseModelError(f"{name} names weights outside its directory")
    return [str(PurePosixPath(index).parent / shard) for shard in shards]


def format_fetch_error(name: str, error: Exception) -> str:
    if isinstance(error, GatedRepoError):
        return GATED_MESSAGE.format(name)
    is_invalid = isinstance(error, HFValidationError)
    cause = "it is neither a local directory nor a Hub id" if is_invalid else format_error(error)
    return f"cannot get the base model {name} ({cause})"


@contextmanager
def translate_fetch_errors(name: str) -> Iterator[None]:
    try:
        yield
    except FETCH_ERRORS as error:
        # The cause can contain a token or a signed URL.
        raise BaseModelError(format_fetch_error(name, error)) from None


def _sanitize_config(name: str, path: Path) -> bytes | None:
    """Return the content to load instead of the base's file `name`, or None if it is no config.

    A base is untrusted. A tokenizer's config can name a vocabulary anywhere on the disk, which
    a claimant could then write after seeing the targets, and a model's can name code on the Hub.
    """
    file_name = name.rpartition("/")[2]
    if file_name not in (*_TOKENIZER_SETTINGS, *_MODEL_SETTINGS):
        return None
    try:
        settings = path.stat().st_size <= _MAX_SETTINGS_BYTES and json.loads(path.read_bytes())
        if not isinstance(settings, dict):
            raise ValueError
        sanitize = _sanitize_tokenizer if file_name in _TOKENIZER_SETTINGS else _sanitize_model
        return json.dumps(sanitize(settings)).encode()
    except (ValueError, RecursionError) as error:
        raise BaseModelError(f"the base's {name} is damaged or too large") from error


def _sanitize_tokenizer(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in settings.items()
        if isinstance(value, int | float | None) or _TOKENIZER_STRING_FIELD.fullmatch(name)
        if not _EXTERNAL_REFERENCE.search(name)
    }


def _sanitize_model(settings: dict[str, Any]) -> dict[str, Any]:
    scheme = settings.get("quantization_config")
    if scheme and not (isinstance(scheme, dict) and scheme.get("quant_method") == "bitsandbytes"):
        raise BaseModelError("the base is quantized other than by bitsandbytes: use its original")
    for name, value in settings.items():
        maximum = min(
            (limit for part, limit in _SETTING_LIMITS.items() if part in name), default=None
        )
        numbers = value if isinstance(value, list) else [value]
        if maximum and any(isinstance(number, int) and number > maximum for number in numbers):
            raise BaseModelError(f"the base's {name[:80]} is over the limit of {maximum:,}")
    return {
        name: _sanitize_model(value) if isinstance(value, dict) else value
        for name, value in settings.items()
        if not _EXTERNAL_REFERENCE.search(name)
    }
