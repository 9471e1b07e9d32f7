"""Adding key-drawn signs to an adapter's right singular vectors, without changing its rank."""

import math
import random
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from watermarking.adapters.adapter import Adapter, LowRank
from watermarking.dialects.adapter_file import AdapterFile
from watermarking.errors import AdapterError, WeakMarkError
from watermarking.keys import protocol
from watermarking.keys.carriers import Carrier, TagPart
from watermarking.keys.packets import Packet
from watermarking.progress import report_progress
from watermarking.records import Int8Array

_MAX_CARRIER_ENTRIES = 2**21
"""Limits a large adapter's key to a few megabytes."""
_INPUT_WIDTHS = range(32, 2**15 + 1)
"""A narrower input has too few entries for signs. A wider one is a vocabulary."""
_MIN_AMPLITUDE, _MAX_AMPLITUDE = 0.08, 0.12
_TARGET_Z = 50
"""Factor-wise merges leave a z of about amplitude · √(entries / 3), so small adapters need more."""
_MIN_AMPLITUDE_FRACTION = 0.2
"""The minimum fraction of that amplitude, in the directions of a trained mark."""
_MIN_SINGULAR_RATIO = 1e-3
"""A direction below this fraction of the largest singular value is lost in rounding."""
_RANDOM = random.SystemRandom()


def generate_tagged_tensors(
    file: AdapterFile, gains: Mapping[str, Tensor], packets: Sequence[Packet]
) -> Iterator[tuple[str, Tensor]]:
    """Yield the stored name and the tagged value, A + gain · signs, of every carrier's A."""
    for packet in packets:
        for carrier in packet.tag.carriers if packet.tag else ():
            report_progress(f"Tagging {carrier.module}", transient=True)
            name = file.modules[carrier.module].tensor_names["down"]
            down = file.source.read_tensors([name])[name].flatten(1).float()
            signs = torch.from_numpy(packet.draw_tag_signs(carrier))
            if not down[0].all():  # The signs would be readable in an all-zero column.
                signs = signs * down.any(dim=0)
            yield name, down.addmm(gains[carrier.module], signs.float())


def plan_tag(file: AdapterFile, unmarked: Adapter | None) -> tuple[TagPart, dict[str, Tensor]]:
    """Select the carriers of `file`, and their [rank, rows] gains, before any sign is drawn.

    A trained mark is large in directions that typical inputs avoid. Signs affect every direction,
    so they are limited to the amplitude that `unmarked`, the adapter before training, would give.
    """
    # The parts of a fused projection have one A, so only the first part is tagged.
    first_parts = {stored.module_prefix: name for name, stored in reversed(file.modules.items())}
    modules = sorted(name for name in first_parts.values() if file.layout[name][1] in _INPUT_WIDTHS)
    total_width = sum(file.layout[name][1] for name in modules)
    max_rows = min(max(_MAX_CARRIER_ENTRIES // max(total_width, 1), 1), protocol.MAX_CARRIER_ROWS)
    plan = partial(_plan_module, file, max_rows, unmarked.updates if unmarked else {})
    planned = list(filter(None, map(plan, modules)))
    carriers = [carrier for carrier, _ in planned]
    if len(carriers) < protocol.PACKET_COUNT:
        raise WeakMarkError(
            f"a tag needs {protocol.PACKET_COUNT} modules with an update that is not zero, "
            f"and {file.path.name} has {len(carriers)}"
        )
    entries = sum(carrier.row_count * carrier.shape[1] for carrier in carriers)
    amplitude = min(max(_TARGET_Z / math.sqrt(entries), _MIN_AMPLITUDE), _MAX_AMPLITUDE)
    gains = {carrier.module: amplitude * gain for carrier, gain in planned}
    # The packets get equally many signs, from varied layers.
    _RANDOM.shuffle(carriers)
    carriers.sort(key=lambda carrier: len(carrier.right))
    groups = (carriers[index :: protocol.PACKET_COUNT] for index in range(protocol.PACKET_COUNT))
    return TagPart.link_carriers(groups), gains


def _plan_module(
    file: AdapterFile, max_rows: int, unmarked: Mapping[str, LowRank], name: str
) -> tuple[Carrier, Tensor] | None:
    report_progress(f"Choosing the tag's rows in {name}", transient=True)
    loaded = file.select_modules([name])
    if loaded.skip_messages:
        raise AdapterError(f"cannot use {file.path}: {loaded.skip_messages[0]}")
    update = loaded.updates[name]
    values, from_right, to_right = _compute_singular_basis(update)
    row_count = min(max_rows, len(values), update.shape[1] // 4)
    if not row_count:
        return None
    # Half the modules use their top singular directions, which survive rank truncation.
    first = _RANDOM.choice([0, _RANDOM.randint(0, len(values) - row_count)])
    selection = slice(first, first + row_count)
    right = to_right[selection] @ update.down
    left = (update.up @ from_right[:, selection]).T
    gain = from_right[:, selection] / math.sqrt(update.shape[1])
    if name in unmarked:
        max_value = _compute_singular_basis(unmarked[name])[0][:1].sum()
        gain *= (max_value / values[selection]).clip(_MIN_AMPLITUDE_FRACTION, 1)
    return Carrier.from_rows(name, _quantize_rows(right), _quantize_rows(left)), gain


def _compute_singular_basis(update: LowRank) -> tuple[Tensor, Tensor, Tensor]:
    """Return S, M and M⁺, where A = M·Vᵀ and B·M = U·S. Gram matrices are far cheaper than QR."""
    eigenvalues, eigenvectors = torch.linalg.eigh((update.down @ update.down.T).double())
    is_nonzero = eigenvalues > eigenvalues[-1] * _MIN_SINGULAR_RATIO**2
    basis, norms = eigenvectors[:, is_nonzero], eigenvalues[is_nonzero].sqrt()
    root, inverse = basis * norms, basis / norms
    squares, rotation = torch.linalg.eigh(root.T @ (update.up.T @ update.up).double() @ root)
    squares, rotation = squares.flip(0), rotation.flip(1)
    is_significant = squares > squares[:1] * _MIN_SINGULAR_RATIO**2
    squares, rotation = squares[is_significant], rotation[:, is_significant]
    return squares.sqrt().float(), (root @ rotation).float(), (inverse @ rotation).T.float()


def _quantize_rows(rows: Tensor) -> Int8Array:
    return (rows * (127 / rows.abs().amax(dim=1, keepdim=True))).round().to(torch.int8).numpy()
