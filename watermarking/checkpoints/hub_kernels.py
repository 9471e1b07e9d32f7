"""Preventing libraries from downloading and running kernels from the Hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import RLock
from typing import NoReturn

_LOCK = RLock()


@contextmanager
def block_hub_kernels() -> Iterator[None]:
    """Make every request for a Hub kernel fail inside the block, so that local code runs instead.

    Wrap whatever builds a model or first imports bitsandbytes, as diffusers' models do.
    On a CPU with AVX512-BF16, that import fetches a kernel, and no setting disables it.
    """
    import kernels
    from transformers.integrations import hub_kernels

    with _LOCK:
        originals = kernels.get_kernel, hub_kernels.get_kernel_hub
        kernels.get_kernel = hub_kernels.get_kernel_hub = _reject_kernel_request
        try:
            yield
        finally:
            kernels.get_kernel, hub_kernels.get_kernel_hub = originals


def _reject_kernel_request(*_args: object, **_kwargs: object) -> NoReturn:
    raise FileNotFoundError("LoRAGuard does not load kernels from the Hub")
