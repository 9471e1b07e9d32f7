"""The tag test: correlate a key's signs N with weights X from the suspect and the carrier."""

import secrets
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from threading import Lock
from typing import NamedTuple, get_args

import torch
from cachetools import RRCache, cached
from torch import Tensor
from torch.nn import functional

from watermarking.adapters.adapter import LazyAdapter, LowRank
from watermarking.keys import protocol
from watermarking.keys.packets import Packet, are_tags_linked, find_carrier
from watermarking.module_names import ModuleKey, pair_modules
from watermarking.progress import report_progress
from watermarking.results.trials import MIN_ENERGY, DetectionResult, Operation, SignTrial
from watermarking.weights.tag import operands
from watermarking.weights.tag.estimation import TagEstimator
from watermarking.weights.tag.operands import ROUNDING_TOLERANCE, VIEWS, UpdateViews

MIN_RELEASES_TO_ESTIMATE = 12
"""With this many releases, an estimate clears most of them first."""
_NO_SHARED_MODULE_REASON = "none of its modules is one of the key's"
_MAX_BATCH_ENTRIES = 2**21
_MAX_CACHE_BYTES = 2**29

Modules = tuple[ModuleKey, ...]


class _TrialSpec(NamedTuple):
    """The index of a view in VIEWS, and the operation that it would indicate."""

    view: int
    operation: Operation | None

    @property
    def sign(self) -> int:
        return -1 if self.operation == "negation" else 1


_TRIAL_SPECS = [
    _TrialSpec(view, operation)
    for view, name in enumerate(VIEWS)
    for operation in ([None] if name == "span" else get_args(Operation))
]
_ESTIMATED_SPECS = [spec for spec in _TRIAL_SPECS if VIEWS[spec.view] in ("span", "product")]


class _CarrierStack(NamedTuple):
    """One release's carriers for some modules of one shape, with zeros where it has none."""

    right: Tensor
    left: Tensor
    signs: Tensor
    membership: Tensor
    """[packets, modules]: 1 where the packet has the module."""


def run_tag_tests(
    suspect: LazyAdapter,
    releases: Sequence[Sequence[Packet]],
    sample: Collection[str] | None = None,
    *,
    skip_estimate: bool = False,
) -> list[DetectionResult]:
    """Score the packets of every release, on all modules or only on those in `sample`."""
    tags = (packet.tag for packets in releases for packet in packets if packet.tag)
    expected = set[ModuleKey]().union(*(tag.by_module_key for tag in tags))
    layout = suspect.layout
    if sample is not None:
        layout = {name: layout[name] for name in sample}
    aliases = pair_modules(expected, layout)
    skip_messages = list(suspect.skip_messages)

    sums = torch.zeros(len(releases), protocol.PACKET_COUNT, len(VIEWS), 2, dtype=torch.float64)
    counts = torch.zeros(len(releases), dtype=torch.int64)
    use_estimate = not skip_estimate and len(releases) >= MIN_RELEASES_TO_ESTIMATE
    estimator = TagEstimator(releases, sums, counts) if use_estimate else None
    for modules, views in _batch_modules(suspect, aliases, skip_messages):
        if estimator and len(views) == 1 and estimator.add_modules(modules, views[0]):
            continue
        for index, packets in enumerate(releases):
            if stack := _stack_carriers(packets, modules):
                sums[index] += torch.tensordot(stack.membership, _compute_sums(views, stack), 1)
                counts[index] += int(stack.membership.sum())
    release_specs = [_TRIAL_SPECS] * len(releases)
    if estimator and estimator.is_used:
        # One trial is enough to record a cleared file, and there may be thousands of releases.
        release_specs = [_ESTIMATED_SPECS] * len(releases) if sample else _select_best_specs(sums)
    results = [
        DetectionResult(
            test="tag",
            trials=tuple(_create_trial(totals, packets, spec) for spec in specs) if count else (),
            screened_count=None if sample is None else count,
            skip_message=next(iter(skip_messages), None if count else _NO_SHARED_MODULE_REASON),
            unlinked=not are_tags_linked(packets),
        )
        for totals, packets, count, specs in zip(
            sums.tolist(), releases, counts.tolist(), release_specs, strict=True
        )
    ]
    if indices := estimator and estimator.list_significant_releases():
        significant = [releases[index] for index in indices]
        exact = run_tag_tests(suspect, significant, sample, skip_estimate=True)
        for index, result in zip(indices, exact, strict=True):
            results[index] = result
    return results


def _batch_modules(
    suspect: LazyAdapter, aliases: Mapping[ModuleKey, list[str]], skip_messages: list[str]
) -> Iterator[tuple[Modules, list[UpdateViews]]]:
    """Yield batches of modules of one shape and rank, or one module with a view per alias."""
    pending: dict[tuple[tuple[int, int], int], dict[ModuleKey, LowRank]] = defaultdict(dict)
    for number, (module, names) in enumerate(sorted(aliases.items()), start=1):
        report_progress(f"Testing the tag: module {number} of {len(aliases)}", transient=True)
        loaded = suspect.select_modules(names).to("cpu")
        if not skip_messages:
            skip_messages.extend(loaded.skip_messages)
        first, *duplicates = loaded.updates.values()
        if duplicates:
            yield (module,), [UpdateViews([update]) for update in (first, *duplicates)]
            continue
        batch_key = (module[1], first.rank)
        pending[batch_key][module] = first
        if len(pending[batch_key]) * first.rank * sum(module[1]) >= _MAX_BATCH_ENTRIES:
            yield tuple(pending[batch_key]), [UpdateViews([*pending.pop(batch_key).values()])]
    yield from ((tuple(batch), [UpdateViews([*batch.values()])]) for batch in pending.values())


@cached(
    RRCache(_MAX_CACHE_BYTES, choice=secrets.choice, getsizeof=operands.count_cache_bytes),
    key=lambda packets, modules: (
        modules,
        *((packet.index, packet.seed, packet.tag and packet.tag.binding) for packet in packets),
    ),
    lock=Lock(),
)
def _stack_carriers(packets: Sequence[Packet], modules: Modules) -> _CarrierStack | None:
    matches = (find_carrier(packets, module) for module in modules)
    entries = {index: entry for index, entry in enumerate(matches) if entry}
    if not entries:
        return None
    indices = torch.tensor([*entries])
    right, left, signs = (
        rows.new_zeros(len(modules), *rows.shape[1:]).index_copy(0, indices, rows).float()
        for rows in operands.stack_carrier_rows([*entries.values()])
    )
    membership = torch.zeros(protocol.PACKET_COUNT, len(modules), dtype=torch.float64)
    membership[[packet.index for packet, _ in entries.values()], [*entries]] = 1
    return _CarrierStack(functional.normalize(right, dim=-1), left, signs, membership)


def _compute_sums(aliases: list[UpdateViews], stack: _CarrierStack) -> Tensor:
    """Return ΣXN and ΣX² in float64, as [modules, views, 2].

    Hoeffding's bound holds for any X, however it was rounded, but only if both sums are accurate.
    The square of a float32 value is exact in float64, whereas in float32 it can underflow to 0.
    """
    # Pooled, since a sign may enter a sum only once however many names its module has.
    weights = _compute_weights(aliases[0], stack)
    for views in aliases[1:]:
        weights = _pad_views(weights) + _pad_views(_compute_weights(views, stack))
    terms = weights.mul_(stack.signs.flatten(1)[:, None]).double()
    return _pad_views(torch.stack([terms.sum(dim=-1), terms.norm(dim=-1).square()], dim=-1))


def _pad_views(values: Tensor) -> Tensor:
    return functional.pad(values, (0, 0, 0, len(VIEWS) - values.shape[1]))


def _compute_weights(views: UpdateViews, stack: _CarrierStack) -> Tensor:
    """Compute X: a row's part outside the carrier's span, scaled by its cosine to the carrier."""
    projections, residue = views.project_carriers(stack.right, stack.left)
    projections = projections.flatten(1, 2)
    inside = projections @ stack.right.mT
    outside = projections.baddbmm_(inside, stack.right, alpha=-1)
    lengths = outside.norm(dim=-1)
    norms = lengths.hypot(inside.norm(dim=-1))
    diagonal = inside.unflatten(1, (-1, inside.shape[2])).diagonal(dim1=2, dim2=3).flatten(1)
    is_nonzero = lengths > ROUNDING_TOLERANCE * norms + 1e-18
    scales = (diagonal.abs() / norms / lengths).where(is_nonzero, 0.0)
    weights = outside.mul_(scales[..., None]).view(len(projections), -1, stack.right[0].numel())
    if residue is not None:
        weights = _pad_views(weights)
        weights[:, -1] = residue.flatten(1)
    return weights


def _select_best_specs(sums: Tensor) -> list[list[_TrialSpec]]:
    dots, energies = sums.where(sums[..., 1:] >= MIN_ENERGY, 0.0).sum(dim=1).unbind(dim=-1)
    z_scores = (dots / energies.sqrt()).nan_to_num(0.0)
    signed = torch.stack([spec.sign * z_scores[:, spec.view] for spec in _ESTIMATED_SPECS])
    return [[_ESTIMATED_SPECS[index]] for index in signed.argmax(dim=0).tolist()]


def _create_trial(
    sums: list[list[list[float]]], packets: Sequence[Packet], spec: _TrialSpec
) -> SignTrial:
    pairs = ((packet.index, sums[packet.index][spec.view]) for packet in packets)
    signed_sums = {index: (spec.sign * dot, energy) for index, (dot, energy) in pairs}
    return SignTrial(operation=spec.operation, score=VIEWS[spec.view], packet_sums=signed_sums)
