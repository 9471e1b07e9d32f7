"""The interface of the worker pools that run trigger tests, and its in-process implementation."""

import gc
from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

from scanner.allocator import reuse_freed_memory
from scanner.settings import Settings
from scanner.sources.huggingface.client import create_base_client
from watermarking.detection.detector import Detector
from watermarking.errors import LoraGuardError
from watermarking.keys.parts import BaseIdentity
from watermarking.results.trials import DetectionResult
from watermarking.triggers.requests import TriggerTestRequest


class WorkerError(LoraGuardError):
    """The workers are unavailable, or a job raised an exception in one."""


class WorkerLostError(WorkerError):
    """A worker process terminated during a job."""


class WorkerPool(Protocol):
    """A worker takes and returns plain data, and never opens the database."""

    def would_evict(self, base: BaseIdentity) -> bool:
        """Return whether loading `base` would evict another base."""

    def load_base(self, base: BaseIdentity) -> None:
        """Make `base` resident, or raise BaseModelError."""

    def start_job(
        self, base: BaseIdentity, requests: Sequence[TriggerTestRequest]
    ) -> Callable[[], list[DetectionResult]]:
        """Submit `requests`, and return a function that waits for their results."""

    def clear_failures(self) -> None: ...

    def close(self) -> None: ...


class LocalWorker:
    def __init__(self, detector: Detector) -> None:
        self._detector = detector
        self._frozen_fingerprints: set[str] = set()
        reuse_freed_memory(include_large=False)

    def would_evict(self, base: BaseIdentity) -> bool:
        return self._detector.bases.would_evict(base)

    def load_base(self, base: BaseIdentity) -> None:
        self._detector.load_base(base)
        if base.fingerprint not in self._frozen_fingerprints:
            # Otherwise the garbage collector traverses all of transformers every 100 suspects.
            self._frozen_fingerprints.add(base.fingerprint)
            gc.freeze()

    def start_job(
        self, base: BaseIdentity, requests: Sequence[TriggerTestRequest]
    ) -> Callable[[], list[DetectionResult]]:
        return partial(self._detector.run_requests, base, requests)

    def clear_failures(self) -> None:
        self._detector.bases.clear_failures()

    def close(self) -> None:
        gc.unfreeze()


def create_detector(settings: Settings) -> Detector:
    return Detector(settings.runtime, create_base_client(settings), settings.base_policy)
