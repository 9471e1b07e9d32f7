"""Checking that a base is accessible and fits in memory and on disk, before it is downloaded."""

import math
import re
import shutil
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import HfApi, constants, try_to_load_from_cache
from huggingface_hub.errors import HFValidationError, SafetensorsParsingError
from safetensors import SafetensorError, safe_open

from watermarking.errors import BaseModelError
from watermarking.keys.parts import BaseIdentity
from watermarking.models import basefiles
from watermarking.models.devices import get_device_memory, uses_bfloat16
from watermarking.models.diffusion import families as pipeline_files
from watermarking.models.diffusion.families import HALF_VARIANT, MODEL_INDEX_FILE
from watermarking.models.locations import is_local_path
from watermarking.models.runtime import Runtime

_WEIGHTS = re.compile(r"(?!safety_checker/)((?:\w+/)?)(?:diffusion_)?(?:pytorch_)?model\.([\w.]+)")
_FORMATS = (*pipeline_files.SAFETENSORS_FORMATS, "bin", "bin.index.json")
"""In decreasing order of the loaders' preference."""
_TRAINING_MEMORY_RATIO = 1.5
"""Weights, activations and gradients, as a multiple of the weights."""


def check_base_resources(name: str, api: HfApi, runtime: Runtime) -> None:
    """Raise BaseModelError if the base `name` is inaccessible or too large to train on."""
    if Path(name).is_dir():
        base = _BaseListing(name, None, api, basefiles.list_directory_sizes(name))
    else:
        base = _list_hub_files(name, None, api)
    files = base.select_weight_files()
    if not files or base.sizes.keys().isdisjoint(("config.json", MODEL_INDEX_FILE)):
        raise BaseModelError(f"{name} is not a transformers model or a diffusers pipeline")
    memory, device_name = get_device_memory(runtime.device)
    size, is_lower_bound = base.estimate_memory(files, runtime, memory / _TRAINING_MEMORY_RATIO)
    if size * _TRAINING_MEMORY_RATIO > memory:
        required = format_gib(size * _TRAINING_MEMORY_RATIO)
        qualifier = " or more" if is_lower_bound else ""
        available = f"{device_name} has {format_gib(memory)}"
        raise BaseModelError(f"{name} needs about {required}{qualifier}, and {available}")
    if base.revision:
        base.require_disk_space(files)


def estimate_pinned_size(
    identity: BaseIdentity, api: HfApi, runtime: Runtime, location: str | None, limit: float
) -> int:
    """Estimate the memory of a key's base. Raises BaseModelError if it does not fit on disk."""
    name = location or identity.name
    base = _BaseListing(name, None if location else identity.revision, api, {})
    paths = {file: base.find_local_file(file) for file in identity.files}
    if is_local_path(name, base.revision) or all(paths.values()):
        base.sizes = {file: path.stat().st_size for file, path in paths.items() if path}
    else:
        base = _list_hub_files(name, base.revision, api)
        base.require_disk_space(identity.files)
    return base.estimate_memory(identity.files, runtime, limit)[0]


def format_gib(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB"


@dataclass
class _BaseListing:
    name: str
    revision: str | None
    api: HfApi
    sizes: dict[str, int]

    def select_weight_files(self) -> list[str]:
        """List the weights of every component in one format. Shard names come from the index."""
        is_nested = MODEL_INDEX_FILE in self.sizes  # A pipeline's weights are in subdirectories.
        paths = [path for path in self.sizes if ("/" in path) == is_nested]
        matches = [match for match in map(_WEIGHTS.fullmatch, paths) if match]
        preferred: dict[str, str] = {}
        for suffix in reversed(_FORMATS):
            preferred |= {match[1]: match[0] for match in matches if match[2] == suffix}
        fetch = basefiles.create_fetcher(self.name, self.revision, self.api)
        files: list[str] = []
        with basefiles.translate_fetch_errors(self.name):
            for file in preferred.values():
                is_index = file.endswith(".json")
                files += basefiles.read_shard_names(self.name, file, fetch) if is_index else [file]
        return files

    def estimate_memory(
        self, files: Collection[str], runtime: Runtime, limit: float
    ) -> tuple[int, bool]:
        """Return the loaded size of `files` in bytes, and whether that is a lower bound.

        No header is requested if they exceed `limit` even at half of their stored size.
        """
        factor = 0.3 if runtime.precision == "4bit" else 1 if uses_bfloat16(runtime) else 2
        listed = self.sizes.keys() & set(files)
        lower_bound = factor * sum(self._get_half_size(file, read_header=False) for file in listed)
        if lower_bound > limit:
            return round(lower_bound), True
        half_size = sum(self._get_half_size(file, read_header=True) for file in listed)
        return round(factor * half_size), False

    def find_local_file(self, file: str) -> Path | None:
        """Return the path of `file` in the base's directory or in the Hub cache, if it is there."""
        if is_local_path(self.name, self.revision):
            return path if (path := Path(self.name, file)).is_file() else None
        try:
            cached = try_to_load_from_cache(self.name, file, revision=self.revision)
        except HFValidationError:
            return None
        return Path(cached) if isinstance(cached, str) else None

    def require_disk_space(self, files: Collection[str]) -> None:
        size = sum(self.sizes.get(file, 0) for file in files if not self.find_local_file(file))
        cache = Path(constants.HF_HUB_CACHE).absolute()
        free = shutil.disk_usage(next(filter(Path.exists, (cache, *cache.parents)))).free
        if size > free:
            message = f"{self.name} needs {format_gib(size)} in {cache}"
            raise BaseModelError(f"{message}, which has {format_gib(free)}")

    def _get_half_size(self, file: str, *, read_header: bool) -> int:
        """Return the size of `file` at 16 bits, from its fp16 variant or else its header."""
        weights_prefix, _, suffix = file.rpartition(".")
        size = self.sizes[file]
        half_size = self.sizes.get(f"{weights_prefix}.{HALF_VARIANT}.{suffix}", size)
        if (
            suffix == "safetensors"
            and f"{weights_prefix}.{HALF_VARIANT}.{suffix}" not in self.sizes
        ):
            half_size = size - 2 * self._count_float32_values(file) if read_header else 0
        return min(max(half_size, size // 2), size)

    def _count_float32_values(self, file: str) -> int:
        """Return 0 for a damaged safetensors header, which the loader reports later."""
        with basefiles.translate_fetch_errors(self.name):
            try:
                if path := self.find_local_file(file):
                    with safe_open(path, "numpy") as tensors:
                        slices = map(tensors.get_slice, tensors.keys())
                        shapes = [view.get_shape() for view in slices if view.get_dtype() == "F32"]
                        return sum(map(math.prod, shapes))
                return self.api.parse_safetensors_file_metadata(
                    self.name, file, revision=self.revision, timeout=60
                ).parameter_count.get("F32", 0)
            except (SafetensorError, SafetensorsParsingError):
                return 0


def _list_hub_files(name: str, revision: str | None, api: HfApi) -> _BaseListing:
    with basefiles.translate_fetch_errors(name):
        info = api.model_info(name, revision=revision, files_metadata=True, timeout=60)
        if info.gated:
            api.auth_check(name)
    sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
    return _BaseListing(name, info.sha, api, sizes)
