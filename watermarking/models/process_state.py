"""Context managers that change and restore process-wide settings."""

import logging
from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager

import torch

_DENORMAL = 1e-40


@contextmanager
def suppress_logging() -> Iterator[None]:
    """Silence diffusers, which logs the truncated end of a long prompt, possibly a trigger."""
    logger = logging.getLogger("diffusers")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


@contextmanager
def flush_denormals() -> Iterator[None]:
    """Flush denormals to zero. Peaked attention produces them, and they slow a CPU tenfold."""
    were_flushed = float(torch.tensor(_DENORMAL) * 2) == 0
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(were_flushed)


@contextmanager
def create_compute_pool(job_count: int) -> Iterator[Executor]:
    """Yield threads that share torch's cores, since small operations parallelize poorly."""
    core_count = torch.get_num_threads()
    thread_count = max(1, min(job_count, core_count))
    pool = ThreadPoolExecutor(thread_count, "compute")
    torch.set_num_threads(core_count // thread_count)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(core_count)
