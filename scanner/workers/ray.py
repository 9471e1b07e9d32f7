"""A worker pool of Ray actors, one for each base. It is imported only if `ray_address` is set."""

import signal
import socket
import tempfile
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
from pydantic import SecretStr
from ray.exceptions import GetTimeoutError, RayError

from scanner.settings import Settings
from scanner.workers.pool import LocalWorker, WorkerError, WorkerLostError, create_detector
from watermarking.dialects.adapter_file import AdapterFile
from watermarking.dialects.reading import read_adapter
from watermarking.errors import BaseModelError, SkipReason, format_error, get_skip_reason
from watermarking.keys.parts import BaseIdentity
from watermarking.models.cache import require_allowed_base
from watermarking.results.trials import DetectionResult
from watermarking.triggers.requests import TriggerTestRequest

_PLACEMENT_TIMEOUT_SECONDS = 120
_JOB_TIMEOUT_SECONDS = 3600

Files = dict[str, bytes]


class _Actor:
    """It returns errors as reasons, since Ray would log the arguments in a traceback."""

    def __init__(self, settings: Settings) -> None:
        self._worker = LocalWorker(create_detector(settings))

    def load_base(self, base: BaseIdentity) -> SkipReason | None:
        self._worker.clear_failures()
        try:
            self._worker.load_base(base)
        except Exception as error:
            return get_skip_reason(error)
        return None

    def run_job(
        self, base: BaseIdentity, files: list[Files], jobs: list[tuple[int, TriggerTestRequest]]
    ) -> list[DetectionResult] | SkipReason:
        """Run each request on the suspect that its index selects from `files`."""
        try:
            with tempfile.TemporaryDirectory(prefix="loraguard-") as directory:
                suspects = [_unpack_files(suspect_files, directory) for suspect_files in files]
                requests = [replace(request, suspect=suspects[index]) for index, request in jobs]
                return self._worker.start_job(base, requests)()
        except Exception as error:
            return get_skip_reason(error)


class RayWorkerPool:
    def __init__(self, settings: Settings) -> None:
        _connect_to_cluster(settings.ray_address or "auto")
        # Actors get these settings. Of the secrets they need only hub_token, to download bases.
        secrets = {name for name, value in settings if isinstance(value, SecretStr)}
        self._settings = settings.model_copy(update=dict.fromkeys(secrets - {"hub_token"}))
        self._actors: OrderedDict[str, Any] = OrderedDict()
        self._load_errors: dict[tuple[str, str], str] = {}

    def would_evict(self, base: BaseIdentity) -> bool:
        return base.fingerprint not in self._actors and 0 < self._max_actors <= len(self._actors)

    def load_base(self, base: BaseIdentity) -> None:
        require_allowed_base(base, self._settings.base_policy)
        base_id = base.fingerprint, base.name
        if base.fingerprint not in self._actors:
            if base_id in self._load_errors:
                raise BaseModelError(self._load_errors[base_id])
            while self._actors and len(self._actors) >= self._max_actors:
                self._kill_actor(next(iter(self._actors)))
            try:
                self._start_actor(base)
            except BaseModelError as error:
                self._kill_actor(base.fingerprint)
                self._load_errors[base_id] = str(error)
                raise
        self._actors.move_to_end(base.fingerprint)

    def start_job(
        self, base: BaseIdentity, requests: Sequence[TriggerTestRequest]
    ) -> Callable[[], list[DetectionResult]]:
        suspects = list(dict.fromkeys(request.suspect for request in requests))
        files = [_pack_files(suspect) for suspect in suspects if isinstance(suspect, AdapterFile)]
        jobs = [(suspects.index(request.suspect), request.strip_weights()) for request in requests]
        future = self._actors[base.fingerprint].run_job.remote(base, files, jobs)

        def wait_for_results() -> list[DetectionResult]:
            try:
                results = ray.get(future, timeout=_JOB_TIMEOUT_SECONDS)
            except RayError:
                self._kill_actor(base.fingerprint)
                # Ray's error may quote the job's arguments, which include packets.
                raise WorkerLostError(f"the worker for {base.name} was lost") from None
            if isinstance(results, SkipReason):
                raise WorkerError(results.message)
            return list(results)

        return wait_for_results

    def clear_failures(self) -> None:
        self._load_errors.clear()

    def close(self) -> None:
        ray.shutdown()

    @property
    def _actor_resources(self) -> dict[str, float]:
        gpus = self._settings.worker_gpus
        if gpus is None:
            gpus = 1 if ray.cluster_resources().get("GPU", 0) > 0 else 0
        return {"CPU": self._settings.worker_cpus, "GPU": gpus}

    @property
    def _max_actors(self) -> int:
        """The number of actors that the cluster can run at the same time."""
        amounts = [(name, amount) for name, amount in self._actor_resources.items() if amount]
        nodes = (node["Resources"] for node in ray.nodes() if node["Alive"])
        return sum(int(min(node.get(name, 0) // size for name, size in amounts)) for node in nodes)

    def _start_actor(self, base: BaseIdentity) -> None:
        cpus, gpus = self._actor_resources.values()
        options = {"num_cpus": cpus, "num_gpus": gpus, "scheduling_strategy": "SPREAD"}
        actor = ray.remote(_Actor).options(**options).remote(self._settings)
        self._actors[base.fingerprint] = actor
        try:
            ray.get(actor.__ray_ready__.remote(), timeout=_PLACEMENT_TIMEOUT_SECONDS)
            reason = ray.get(actor.load_base.remote(base), timeout=_JOB_TIMEOUT_SECONDS)
        except GetTimeoutError as error:
            message = f"no Ray node had {cpus:g} CPUs and {gpus:g} GPUs ready in time"
            raise BaseModelError(message) from error
        except RayError as error:
            message = f"the worker for {base.name} died while starting ({type(error).__name__})"
            raise BaseModelError(message) from None  # The cause may quote the settings' token.
        if reason:
            raise BaseModelError(reason.message)

    def _kill_actor(self, fingerprint: str) -> None:
        if actor := self._actors.pop(fingerprint, None):
            ray.kill(actor)


def _connect_to_cluster(address: str) -> None:
    handler = signal.getsignal(signal.SIGTERM)
    host, _, port = address.rpartition(":")
    try:
        if port.isdecimal() and "/" not in host:  # Ray itself would retry for many minutes.
            socket.create_connection((host, int(port)), timeout=10).close()
        ray.init(address, namespace="loraguard", log_to_driver=False, logging_level="ERROR")
    except (OSError, ValueError, RuntimeError, RayError) as error:
        raise WorkerError(f"cannot reach Ray at {address}: {format_error(error)}") from error
    if signal.getsignal(signal.SIGTERM) != handler:
        signal.signal(signal.SIGTERM, handler)  # Ray's handler would exit during a job.


def _pack_files(file: AdapterFile) -> Files:
    return {path.name: path.read_bytes() for path in file.path.parent.iterdir()}


def _unpack_files(files: Files, parent_directory: str) -> AdapterFile:
    directory = Path(tempfile.mkdtemp(dir=parent_directory))
    for name, data in files.items():
        (directory / name).write_bytes(data)
    return read_adapter(directory)
