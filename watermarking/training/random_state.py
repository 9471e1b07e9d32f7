"""Seeding torch's global generators for one run, without changing them for the caller."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


class TorchRandomState:
    """A private state for the global generators of the CPU and of `device`.

    With `seed=None` there is no private state, and random numbers come from the caller's.
    """

    def __init__(self, seed: int | None, device: torch.device) -> None:
        self._is_active = False
        self._states: dict[torch.device, Tensor] = {}
        if seed is not None:
            for target in (torch.device("cpu"), device):
                self._states[target] = torch.Generator(target).manual_seed(seed).get_state()

    @contextmanager
    def activate_state(self) -> Iterator[None]:
        """Resume the private state in the block, then restore the caller's. Blocks may nest."""
        if self._is_active:
            yield
            return
        self._swap_states()
        try:
            yield
        finally:
            self._swap_states()

    def _swap_states(self) -> None:
        self._is_active = not self._is_active
        for device, state in self._states.items():
            if device.type == "cpu":
                self._states[device] = torch.get_rng_state()
                torch.set_rng_state(state)
            else:
                backend = torch.get_device_module(device)
                self._states[device] = backend.get_rng_state(device)
                backend.set_rng_state(state, device)
