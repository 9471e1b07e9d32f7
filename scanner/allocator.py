"""Tuning the C allocator for a process that continually allocates and frees large tensors."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4


def reuse_freed_memory(*, include_large: bool = True) -> None:
    """Stop glibc from returning freed tensors to the kernel: page faults take 1/3 of the time.

    Without `include_large`, blocks from 32 MiB are returned, so an evicted base frees its memory.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(*((_M_MMAP_MAX, 0) if include_large else (_M_MMAP_THRESHOLD, 2**25)))
        libc.mallopt(_M_TRIM_THRESHOLD, 2**30 if include_large else 2**28)
