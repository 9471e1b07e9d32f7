"""The files of a suspect, behind one interface for local paths and remote repos."""

import os
import re
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path, PurePosixPath

from watermarking.containers.limits import MAX_LOADED_BYTES, check_tensor_count
from watermarking.containers.pickles import PickleFile
from watermarking.containers.safetensors import SafetensorsFile
from watermarking.containers.sniffing import open_container
from watermarking.containers.source import TensorSource
from watermarking.dialects.adapter_file import AdapterFile
from watermarking.dialects.peft.names import WEIGHT_FILES
from watermarking.dialects.reading import read_adapter
from watermarking.errors import AdapterError, SkipCode, SkipReason, get_skip_reason
from watermarking.models.diffusion.families import MODEL_INDEX_FILE

SIGNATURE_BYTES = 512
_DIRECTORY_LINK = SkipReason(
    SkipCode.UNSUPPORTED, "it is a link to another directory: name that directory too"
)
_MODEL_FILE = re.compile(
    r"(?:diffusion_)?(?:pytorch_)?model(?:\.safetensors(?=-))?(?P<variant>\.\w+)?"
    r"(?P<shard>-\d+-of-\d+(?P<late_variant>\.\w+)?)?\.(?P<format>safetensors|bin)"
)
_MAX_VARIANTS = 8
"""Each variant reopens a pipeline's other components. Excess variants are tested file by file."""
_Variant = tuple[bool, str]
"""Whether a model's files are pickles, and a suffix such as `.fp16`. Loaders prefer the minimum."""
_Component = dict[_Variant, list[str]]
ModelFiles = Mapping[str, str]
"""Paths in the suspect, by their path relative to the model's directory."""


class SuspectFiles(ABC):
    """One file, a directory or a repo, listed once. All paths are relative POSIX paths."""

    name: str
    """The path or the id, as the user wrote it."""
    paths: Collection[str]
    is_single_file = False
    unlisted_directories: Mapping[str, SkipReason] = {}
    """The subdirectories whose files are not in `paths`."""
    read_errors: tuple[type[Exception], ...] = (AdapterError, OSError)
    """The exceptions that make one file untestable, without affecting the others."""

    @abstractmethod
    def open_adapter(self, path: str) -> AbstractContextManager[AdapterFile]:
        """Open `path` as an adapter. A download is deleted on exit."""

    @abstractmethod
    def open_weights(self, path: str) -> TensorSource:
        """Open `path` as a file of a full checkpoint."""

    @abstractmethod
    def read_signature(self, path: str) -> bytes:
        """Read the first SIGNATURE_BYTES of `path`, or nothing if it is unlikely to be weights."""

    def open_model(self, files: ModelFiles) -> dict[str, TensorSource]:
        """Open `files` under limits on their total, since a model can have any shard count."""
        sources = {}
        tensor_count = loaded_bytes = 0
        for relative_path, path in files.items():
            sources[relative_path] = source = self.open_weights(path)
            tensor_count += len(source.infos)
            check_tensor_count("it", tensor_count)
            if isinstance(source, PickleFile):
                loaded_bytes += sum(info.byte_count for info in source.infos.values())
            elif isinstance(source, SafetensorsFile):
                loaded_bytes += 16 * len(source.header)  # Parsing multiplies its size.
            if loaded_bytes > MAX_LOADED_BYTES:
                limit_gib = MAX_LOADED_BYTES >> 30
                raise AdapterError(f"opening it takes over the limit of {limit_gib} GiB")
        return sources

    def label_path(self, path: str) -> str:
        is_root = path == "." or self.is_single_file
        return self.name if is_root else f"{self.name.rstrip('/')}/{path}"

    def label_files(self, paths: Collection[str]) -> dict[str, str]:
        """Label each of `paths`, and omit a file name that its directory implies."""
        file_counts = Counter(path.rpartition("/")[0] for path in paths)
        labels = {}
        for path in paths:
            directory, _, file_name = path.rpartition("/")
            is_unique = file_counts[directory] == 1
            is_implied = is_unique and (file_name in WEIGHT_FILES or len(paths) == 1)
            labels[path] = self.label_path((directory or ".") if is_implied else path)
        return labels


class LocalFiles(SuspectFiles):
    """A file or a directory on this machine."""

    def __init__(self, name: str) -> None:
        path = Path(name)
        self.name = name
        self.is_single_file = not path.is_dir()
        self.unlisted_directories: dict[str, SkipReason] = {}
        self._root = path.parent if self.is_single_file else path
        self.paths = {path.name} if self.is_single_file else set(self._walk_tree())

    def open_adapter(self, path: str) -> AbstractContextManager[AdapterFile]:
        file = self._root / path
        if file.exists() and not file.is_file():
            raise AdapterError(f"{file.name} is not a regular file")
        return nullcontext(read_adapter(file))

    def open_weights(self, path: str) -> TensorSource:
        if not (self._root / path).is_file():
            raise AdapterError(f"{PurePosixPath(path).name} is missing or is not a regular file")
        return open_container(self._root / path, allow_model=True)

    def read_signature(self, path: str) -> bytes:
        if not (self._root / path).is_file():
            return b""
        with (self._root / path).open("rb") as file:
            return file.read(SIGNATURE_BYTES)

    def _walk_tree(self) -> Iterator[str]:
        """Yield every file. Links to directories are not followed, since one could lead to `/`."""
        resolved_root = self._root.resolve()

        def get_relative_path(path: str | Path) -> str:
            return Path(path).relative_to(self._root).as_posix()

        def record_error(error: OSError) -> None:
            self.unlisted_directories[get_relative_path(error.filename)] = get_skip_reason(error)

        for directory, subdirectories, file_names in os.walk(self._root, onerror=record_error):
            yield from (get_relative_path(f"{directory}/{name}") for name in file_names)
            for path in (Path(directory, name) for name in subdirectories):
                if path.is_symlink() and not path.resolve().is_relative_to(resolved_root):
                    self.unlisted_directories[get_relative_path(path)] = _DIRECTORY_LINK
            # Git stores a second copy of every file, which would be reported again.
            subdirectories[:] = [name for name in subdirectories if name != ".git"]


def group_model_files(paths: Collection[str]) -> Iterator[tuple[str, ModelFiles]]:
    """Yield every stored variant of every model, since their weights can differ.

    The preferred variant is labeled with the model's directory, and any other with its first file.
    """
    components: dict[PurePosixPath, _Component] = defaultdict(dict)
    for path in map(PurePosixPath, sorted(paths)):
        match = _MODEL_FILE.fullmatch(path.name)
        if match and (match["shard"] or str(path.with_name("config.json")) in paths):
            suffix = match["variant"] or match["late_variant"] or ""
            variant = (match["format"] != "safetensors", suffix)
            components[path.parent].setdefault(variant, []).append(str(path))
    models: dict[PurePosixPath, list[_Component]] = defaultdict(list)
    for directory, variants in sorted(components.items()):
        is_in_pipeline = str(directory.parent / MODEL_INDEX_FILE) in paths
        models[directory.parent if is_in_pipeline else directory].append(variants)
    for root, model_components in models.items():
        yield str(root), _select_files(root, model_components)
        other_variants: dict[_Variant, list[str]] = defaultdict(list)
        for variants in model_components:
            for variant in sorted(variants)[1:]:
                other_variants[variant] += variants[variant]
        for variant, variant_paths in sorted(other_variants.items())[:_MAX_VARIANTS]:
            yield variant_paths[0], _select_files(root, model_components, variant)


def _select_files(
    root: PurePosixPath, components: list[_Component], variant: _Variant = (False, "")
) -> ModelFiles:
    """Select `variant` of the components that have it, and the preferred one of the others."""
    return {
        str(PurePosixPath(path).relative_to(root)): path
        for variants in components
        for path in variants.get(variant) or variants[min(variants)]
    }
