"""Resolving a runtime's device and precision, and measuring the device's memory."""

from pathlib import Path

import psutil
import torch

from watermarking.errors import LoraGuardError
from watermarking.models.runtime import Runtime

_CGROUP_MEMORY_LIMIT = Path("/sys/fs/cgroup/memory.max")


def uses_bfloat16(runtime: Runtime) -> bool:
    if runtime.precision in ("bfloat16", "float32"):
        return runtime.precision == "bfloat16"
    if resolve_device(runtime.device).type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def resolve_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    device_type, _, index = name.partition(":")
    if name != "cpu" and not (device_type == "cuda" and (index or "0").isdigit()):
        raise LoraGuardError(f"unknown device {name}: use auto, cpu, cuda or cuda:N")
    if device_type == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise LoraGuardError(f"this machine has no device {name}")
    return torch.device(name)


def get_device_memory(device: str) -> tuple[int, str]:
    """Return the total memory of `device` in bytes, and a device label for error messages."""
    if device != "cpu" and torch.cuda.is_available():
        index = int(device.partition(":")[2] or 0)
        return torch.cuda.get_device_properties(index).total_memory, "the GPU"
    limit = _CGROUP_MEMORY_LIMIT.read_text().strip() if _CGROUP_MEMORY_LIMIT.is_file() else ""
    total_bytes = psutil.virtual_memory().total
    return min(total_bytes, int(limit)) if limit.isdigit() else total_bytes, "this machine"
