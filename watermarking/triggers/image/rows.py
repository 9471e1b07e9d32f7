"""Denoiser calls with a loss function per row, run in as few passes as fit in memory."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain, groupby
from typing import NamedTuple

import torch
from torch import Tensor

from watermarking.adapters.adapter import Adapter, LowRank
from watermarking.models.diffusion.model import DiffusionModel
from watermarking.models.hooks import AdapterMixture
from watermarking.training.covariances import CovarianceConfig, Covariances, record_covariances
from watermarking.training.optimizer import require_finite_loss

_COVARIANCE_CONFIG = CovarianceConfig(256, 256, damping=0.02, weighting=0)


class TrainingRow(NamedTuple):
    """One denoiser call. `loss` maps the predicted clean latent [1, ...] to a tensor [1]."""

    prompt: str
    noisy: Tensor
    level: float
    loss: Callable[[Tensor], Tensor]


def make_denoising_loss(
    model: DiffusionModel, target: Tensor, level: Tensor
) -> Callable[[Tensor], Tensor]:
    """Return the loss function of a row whose clean latent is `target`."""
    return lambda predicted: model.schedule.compute_error(predicted, target, level)


def compute_row_losses(
    model: DiffusionModel, rows: Sequence[TrainingRow], mixture: AdapterMixture
) -> Iterator[Tensor]:
    """Yield the losses of one pass at a time, so that each graph can be freed before the next."""
    start = 0
    for latent_size, group in groupby(rows, key=lambda row: row.noisy.shape[-1]):
        group_rows = list(group)
        group_mixture = mixture.select_rows(slice(start, start + len(group_rows)))
        start += len(group_rows)
        for batch in model.split_batches(len(group_rows), latent_size):
            prompts, noisy, levels, losses = zip(*group_rows[batch], strict=True)
            inputs = torch.stack(noisy)
            predictions = model.predict_clean_latents(
                prompts, inputs, inputs.new_tensor(levels), group_mixture.select_rows(batch)
            ).split(1)
            yield torch.cat([loss(row) for loss, row in zip(losses, predictions, strict=True)])


def compute_mean_loss(
    model: DiffusionModel, rows: Sequence[TrainingRow], adapter: Adapter
) -> Tensor:
    """Return the mean loss of `rows` under `adapter` at scale 1."""
    mixture = AdapterMixture.from_adapter(adapter, [1.0] * len(rows))
    return torch.cat(list(compute_row_losses(model, rows, mixture))).mean()


def _compute_random_loss(latent: Tensor) -> Tensor:
    return (latent * torch.randn_like(latent)).sum()[None]


def measure_covariances(
    model: DiffusionModel, rows: Sequence[TrainingRow], adapter: Adapter
) -> Covariances:
    """Measure the covariances of the adapter's modules on `rows`, under random linear losses."""
    pass_count = len(model.split_batches(len(rows), max(row.noisy.shape[-1] for row in rows)))
    rows = [row._replace(loss=_compute_random_loss) for row in rows]
    mixture = AdapterMixture.from_adapter(adapter, [1.0] * len(rows))
    objectives = map(torch.sum, compute_row_losses(model, rows, mixture))
    return record_covariances(model, adapter.updates, objectives, pass_count, _COVARIANCE_CONFIG)


def backpropagate_losses(
    model: DiffusionModel, rows: Sequence[TrainingRow], mixture: AdapterMixture
) -> Tensor:
    """Backpropagate the summed loss into the first adapter of `mixture`. Return each row's loss."""
    adapter, *shadows = mixture.adapters
    # Each pass frees its graph, so gradients accumulate in detached leaves first.
    factors = list(chain(*((update.down, update.up) for update in adapter.updates.values())))
    leaves = [factor.detach().requires_grad_() for factor in factors]
    leaf_updates = dict(zip(adapter.updates, map(LowRank, leaves[::2], leaves[1::2]), strict=True))
    leaf_mixture = AdapterMixture([Adapter(leaf_updates), *shadows], mixture.weights)
    row_losses = []
    for losses in compute_row_losses(model, rows, leaf_mixture):
        require_finite_loss(losses)
        losses.sum().backward()
        row_losses.append(losses.detach())
    indices = [index for index, leaf in enumerate(leaves) if leaf.grad is not None]
    gradients = [leaves[index].grad for index in indices]
    torch.autograd.backward([factors[index] for index in indices], gradients)
    return torch.cat(row_losses)
