"""The least-recently-used cache of loaded base models, within a memory budget."""

import gc
import math
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

from cachetools import LRUCache
from huggingface_hub import HfApi

from watermarking.errors import BaseModelError, format_error
from watermarking.keys.parts import BaseIdentity
from watermarking.models.basefiles import find_pinned_base
from watermarking.models.devices import get_device_memory, resolve_device
from watermarking.models.preflight import estimate_pinned_size, format_gib
from watermarking.models.runtime import BasePolicy, Runtime

# transformers takes seconds to import, and a tag test does not need it.
if TYPE_CHECKING:
    from watermarking.models.loading import Model

_DEFAULT_MEMORY_FRACTION = 0.7


class BaseModelCache:
    def __init__(self, runtime: Runtime, api: HfApi, policy: BasePolicy) -> None:
        resolve_device(runtime.device)  # Reject an invalid device before any suspect is tested.
        self._runtime = runtime
        self._api = api
        self._policy = policy
        self._models: LRUCache[str, tuple[Model, int]] = LRUCache(math.inf, lambda pair: pair[1])
        self._sizes: dict[tuple[str, str], int] = {}
        self._failures: dict[tuple[str, str], str] = {}

    def get_model(self, base: BaseIdentity) -> "Model":
        """Return the model. Raises BaseModelError if it is disallowed, too large or missing."""
        require_allowed_base(base, self._policy)
        cache_key = (base.fingerprint, base.name)
        if base.fingerprint not in self._models:
            if cache_key in self._failures:
                raise BaseModelError(self._failures[cache_key])
            try:
                self._models[base.fingerprint] = self._load_base(base)
            except BaseModelError as error:
                self._failures[cache_key] = str(error)
                raise
        return self._models[base.fingerprint][0]

    def would_evict(self, base: BaseIdentity) -> bool:
        cache_key = (base.fingerprint, base.name)
        if not self._models or base.fingerprint in self._models or cache_key in self._failures:
            return False
        try:
            require_allowed_base(base, self._policy)
            return (
                self._memory_budget - self._models.currsize
                < self._estimate_size(base)
                <= self._memory_budget
            )
        except BaseModelError as error:
            self._failures[cache_key] = str(error)
            return False

    def clear_failures(self) -> None:
        """Allow bases that failed to load to be retried."""
        self._failures.clear()

    @property
    def _memory_budget(self) -> float:
        if self._policy.memory_gib:
            return self._policy.memory_gib * 2**30
        return get_device_memory(self._runtime.device)[0] * _DEFAULT_MEMORY_FRACTION

    def _estimate_size(self, base: BaseIdentity) -> int:
        cache_key = (base.fingerprint, base.name)
        location = self._policy.locations.get(base.name)
        if not self._sizes.get(cache_key):
            try:
                self._sizes[cache_key] = estimate_pinned_size(
                    base, self._api, self._runtime, location, self._memory_budget
                )
            except (OSError, ValueError) as error:  # A key can contain any text as a name.
                message = f"cannot get the base model ({format_error(error)})"
                raise BaseModelError(message) from None  # The cause can contain a signed URL.
        return self._sizes[cache_key]

    def _load_base(self, base: BaseIdentity) -> tuple["Model", int]:
        from watermarking.models.loading import load_model

        size = self._estimate_size(base)
        if size > self._memory_budget:
            message = f"{base.name} needs about {format_gib(size)}"
            raise BaseModelError(f"{message}, and bases may take {format_gib(self._memory_budget)}")
        files = find_pinned_base(base, self._api, self._policy.locations.get(base.name))
        while self._models.currsize + size > self._memory_budget:
            self._models.popitem()
            gc.unfreeze()
            gc.collect()  # A model's modules have reference cycles.
        return load_model(files, self._runtime), size


def require_allowed_base(base: BaseIdentity, policy: BasePolicy) -> None:
    if not any(fnmatchcase(base.name.lower(), pattern.lower()) for pattern in policy.allowed):
        raise BaseModelError(f"the base {base.name} is not among the operator's allowed_bases")
