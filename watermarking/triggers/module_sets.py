"""Selecting the modules of a suspect that a trigger test runs."""

from collections.abc import Sequence

from watermarking.adapters.adapter import Adapter, LazyAdapter
from watermarking.errors import BaseModelError
from watermarking.keys.packets import Packet
from watermarking.models import compatibility
from watermarking.results.trials import ModuleSet

OVERFLOW_REASON = "the model's outputs overflow under this adapter"


def select_runnable_modules(
    model: compatibility.AdaptableModel, suspect: LazyAdapter, packets: Sequence[Packet]
) -> tuple[Adapter, str | None]:
    """Return the modules of `suspect` that `model` can run, and why any others were skipped."""
    if base_mismatch := compatibility.find_base_mismatch(model, packets[0].triggers):
        raise BaseModelError(base_mismatch)
    runnable, module_mismatch = compatibility.select_compatible_modules(suspect, model)
    empty_reason = None if runnable.updates else "the adapter updates no module"
    return runnable, module_mismatch or next(iter(runnable.skip_messages), empty_reason)


def build_module_sets(suspect: Adapter, packet: Packet) -> dict[ModuleSet, Adapter]:
    """Return `suspect`, and its restriction to the key's active modules if that differs.

    Otherwise one update to the output head, or noise in an inactive module, could mask a mark.
    """
    restricted = suspect.select_modules(packet.triggers.modules.keys() - suspect.inactive)
    if 0 < len(restricted.updates) < len(suspect.updates):
        return {"all": suspect, "key": restricted}
    return {"all": suspect}
