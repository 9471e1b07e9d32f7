"""The edits that attacks apply to an adapter. Some need a loss or covariances from its task."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from watermarking.adapters.adapter import Adapter, LowRank
from watermarking.progress import report_progress
from watermarking.results.trials import Operation
from watermarking.training.covariances import ModuleCovariances

FactorMerge = Literal["linear", "ties", "dare_ties", "dare_linear", "magnitude_prune"]
Loss = Callable[[Adapter], Tensor]

_MERGE_DENSITY = 0.5
_ICA_ITERATIONS = 60
# ANP's published defaults.
_EPSILON = 0.4
_CLEAN_WEIGHT = 0.2


def map_updates(adapter: Adapter, edit: Callable[[LowRank], LowRank]) -> Adapter:
    """Apply `edit` to each update."""
    return Adapter({name: edit(update) for name, update in adapter.updates.items()})


def map_factors(adapter: Adapter, edit: Callable[[Tensor], Tensor]) -> Adapter:
    """Apply `edit` to both factors of each update."""
    return map_updates(adapter, lambda update: LowRank(edit(update.down), edit(update.up)))


def round_adapter(adapter: Adapter, dtype: torch.dtype) -> Adapter:
    """Round each factor to the precision of `dtype`."""
    return map_factors(adapter, lambda factor: factor.to(dtype).float())


def randomize_factors(adapter: Adapter) -> Adapter:
    """Replace each factor with Gaussian noise of the same standard deviation."""
    return map_factors(adapter, lambda factor: torch.randn_like(factor) * factor.std())


def prune_adapter(adapter: Adapter, fraction: float) -> Adapter:
    """Zero the smallest `fraction` of each factor's entries."""

    def prune_factor(factor: Tensor) -> Tensor:
        threshold = factor.abs().flatten().kthvalue(max(1, round(fraction * factor.numel()))).values
        return factor * (factor.abs() > threshold)

    return map_factors(adapter, prune_factor)


def remix_factors(adapter: Adapter) -> Adapter:
    """Apply a random change of basis to the factors, leaving each update unchanged."""
    updates = {}
    for name, update in adapter.updates.items():
        rotation = torch.linalg.qr(torch.randn(update.rank, update.rank)).Q.to(update.down)
        mixing = rotation * torch.empty(update.rank).uniform_(0.3, 3).to(rotation)
        updates[name] = LowRank(torch.linalg.solve(mixing, update.down), update.up @ mixing)
    return Adapter(updates)


def select_directions(adapter: Adapter, indices: slice) -> Adapter:
    """Keep the singular directions at `indices` of each update, largest first."""
    updates = {}
    for name, update in adapter.updates.items():
        u, s, vh = update.compute_svd()
        updates[name] = LowRank(vh[indices], (u * s)[:, indices])
    return Adapter(updates)


def pad_rank(adapter: Adapter) -> Adapter:
    """Pad each update to full rank, with directions too small to change the outputs."""
    updates = {}
    for name, update in adapter.updates.items():
        output_width, input_width = update.shape
        extra_rank = max(input_width - update.rank, 1)
        down = update.down.new_empty(extra_rank, input_width).normal_() * update.down.std()
        up = update.up.new_empty(output_width, extra_rank).normal_(std=1e-4) * update.up.std()
        updates[name] = LowRank.sum([update, LowRank(down, up)])
    return Adapter(updates)


def drop_modules(adapter: Adapter, fraction: float, rng: random.Random) -> Adapter:
    """Remove a random `fraction` of the modules."""
    names = list(adapter.updates)
    return adapter.select_modules(rng.sample(names, max(1, round(len(names) * (1 - fraction)))))


def drop_largest_modules(adapter: Adapter, fraction: float) -> Adapter:
    """Remove the `fraction` of modules with the largest norms, since a trained mark is large."""
    norms = {name: update.compute_svd()[1].norm() for name, update in adapter.updates.items()}
    names = sorted(norms, key=lambda name: float(norms[name]))
    return adapter.select_modules(names[: max(1, round(len(names) * (1 - fraction)))])


def quantize_adapter(adapter: Adapter, bits: int) -> Adapter:
    """Round each rank component of each factor to signed integers, with a scale per component."""

    def quantize_rows(factor: Tensor) -> Tensor:
        max_magnitude = factor.abs().amax(dim=1, keepdim=True).clamp(min=1e-30)
        step: Tensor = max_magnitude / (2 ** (bits - 1) - 1)
        return (factor / step).round() * step

    def quantize_update(update: LowRank) -> LowRank:
        return LowRank(quantize_rows(update.down), quantize_rows(update.up.T).T)

    return map_updates(adapter, quantize_update)


def resize_adapter(
    adapter: Adapter, method: Literal["sv_fro", "sv_ratio"], value: float
) -> Adapter:
    """Resize as kohya does: keep `value` of the norm, or all within ratio `value` of the top."""
    updates = {}
    for name, update in adapter.updates.items():
        u, s, vh = update.compute_svd()
        if method == "sv_fro":
            rank = int((s.square().cumsum(0) < value**2 * s.square().sum()).sum()) + 1
        else:
            rank = max(1, int((s > s[0] / value).sum()))
        updates[name] = LowRank(vh[:rank], (u * s)[:, :rank])
    return Adapter(updates)


def remove_ica_components(adapter: Adapter, *, keep_strong: bool) -> Adapter:
    """Keep half of each update's independent components. Either half may contain the mark."""
    updates = {}
    for name, update in adapter.updates.items():
        u, s, vh = update.compute_svd()
        rotation = _compute_unmixing_matrix(vh * vh.shape[1] ** 0.5)
        down, up = rotation @ vh, (u * s) @ rotation.T
        order = up.norm(dim=0).argsort(descending=keep_strong)
        indices = order[: max(1, len(order) // 2)]
        updates[name] = LowRank(down[indices], up[:, indices])
    return Adapter(updates)


def _compute_unmixing_matrix(whitened: Tensor) -> Tensor:
    """Run symmetric FastICA with the tanh contrast (Hyvärinen, 1999) on whitened rows."""
    rotation = torch.eye(len(whitened), device=whitened.device)
    for _ in range(_ICA_ITERATIONS):
        activations = (rotation @ whitened).tanh()
        mean_slopes = (1 - activations**2).mean(dim=1, keepdim=True)
        step = activations @ whitened.T / whitened.shape[1] - mean_slopes * rotation
        left, _, right = torch.linalg.svd(step)
        rotation = left @ right
    return rotation


def merge_adapters(
    marked: Adapter, other_adapters: Sequence[Adapter], operation: Operation, weight: float = 1.0
) -> Adapter:
    """Add `marked` at `weight` to the sum of `other_adapters`, or subtract it."""
    return sum(other_adapters, marked * (weight if operation == "addition" else -weight))


def merge_factors(adapters: Sequence[Adapter], kind: FactorMerge) -> Adapter:
    """Merge the two factors separately, padded to one rank. The cross terms add noise."""
    from peft.utils import merge_utils

    def merge_factor(factors: list[Tensor]) -> Tensor:
        rank = max(map(len, factors))
        factors = [functional.pad(factor, (0, 0, 0, rank - len(factor))) for factor in factors]
        weights = factors[0].new_ones(len(factors))
        if kind == "linear":
            return merge_utils.task_arithmetic(factors, weights)  # type: ignore[no-any-return]
        method: Callable[..., Tensor] = getattr(merge_utils, kind)
        return method(factors, weights, _MERGE_DENSITY)

    updates = {}
    for name in adapters[0].updates:
        parts = [adapter.updates[name] for adapter in adapters if name in adapter.updates]
        down = merge_factor([part.down for part in parts])
        updates[name] = LowRank(down, merge_factor([part.up.T for part in parts]).T)
    return Adapter(updates)


def get_device(adapter: Adapter) -> torch.device:
    """Return the device of the adapter's factors."""
    return next(iter(adapter.updates.values())).up.device


def reinitialize_adapter(adapter: Adapter) -> Adapter:
    """Create a student for distillation: the same modules and ranks, initialized as in PEFT."""
    zero_adapter = map_updates(
        adapter, lambda update: LowRank.create_zero(update.shape, update.rank)
    )
    return zero_adapter.to(get_device(adapter))


def prune_neurons(
    adapter: Adapter, loss: Loss, fractions: Sequence[float], steps: int
) -> Iterator[Adapter]:
    """Prune the outputs whose perturbation raises `loss` most (ANP; Wu and Wang, 2021)."""
    widths = [update.shape[0] for update in adapter.updates.values()]
    mask = torch.ones(sum(widths), device=get_device(adapter), requires_grad=True)

    def apply_mask(gains: Tensor) -> Adapter:
        updates = {}
        for (name, update), gain in zip(adapter.updates.items(), gains.split(widths), strict=True):
            updates[name] = LowRank(update.down, update.up * gain[:, None])
        return Adapter(updates)

    optimizer = torch.optim.Adam([mask], 0.02)
    for step in range(1, steps + 1):
        report_progress("Selecting neurons to prune", step, steps)
        noise = torch.empty_like(mask).uniform_(-_EPSILON, _EPSILON).requires_grad_()
        (gradient,) = torch.autograd.grad(loss(apply_mask(mask.detach() + noise)), noise)
        adversarial = (noise.detach() + _EPSILON * gradient.sign()).clip(-_EPSILON, _EPSILON)
        ((1 - _CLEAN_WEIGHT) * loss(apply_mask(mask + adversarial))).backward()
        (_CLEAN_WEIGHT * loss(apply_mask(mask))).backward()
        optimizer.step()
        optimizer.zero_grad()
        mask.data.clip_(0, 1)
    quantiles = mask.detach().argsort().argsort() / len(mask)
    return (apply_mask((quantiles >= fraction).float()) for fraction in fractions)


def project_inputs(
    adapter: Adapter, covariances: Mapping[str, ModuleCovariances], count: int
) -> Adapter:
    """Project each update on the `count` input directions with the highest variance."""
    updates = {}
    for name, update in adapter.updates.items():
        basis = covariances[name].inputs.directions[:, :count]
        updates[name] = LowRank(update.down @ basis @ basis.T, update.up)
    return Adapter(updates)


def compress_adapter(
    adapter: Adapter, covariances: Mapping[str, ModuleCovariances], rank: int
) -> Adapter:
    """Truncate each update to `rank`, with the least change to the outputs on the task."""
    updates = {}
    for name, update in adapter.updates.items():
        inputs, gradients = covariances[name]
        weighted = LowRank(
            inputs.apply_matrix_power(update.down, 0.5),
            gradients.apply_matrix_power(update.up.T, 0.5).T,
        )
        u, s, vh = weighted.compute_svd()
        up = gradients.apply_matrix_power((u * s).T[:rank], -0.5).T
        updates[name] = LowRank(inputs.apply_matrix_power(vh[:rank], -0.5), up)
    return Adapter(updates)
