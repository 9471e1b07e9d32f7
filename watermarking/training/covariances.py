"""Covariances of each module's inputs and output gradients on reference prompts.

A trainer moves the mark along their low-variance directions. Noise shadows lie along the
high-variance directions, as the updates of trained adapters do.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from watermarking.models.compatibility import AdaptableModel

_MAX_EIGH_WIDTH = 1024
_MAX_SAMPLES = 16_384
_MAX_VALUES = 2**30


class CovarianceConfig(NamedTuple):
    """How many directions a covariance keeps, and how its samples are weighted."""

    input_directions: int = 1024
    """A large mark fits only in the lowest-variance directions, so all are kept if possible."""
    gradient_directions: int = 128
    damping: float = 0.002
    weighting: float = 0.3
    """An input is weighted by this power of its gradient norm, which measures its influence."""


@dataclass(frozen=True, eq=False)
class Covariance:
    """A second-moment matrix, stored as its top eigenvectors over an isotropic floor."""

    directions: Tensor
    """[width, count], orthonormal."""
    relative_variances: Tensor
    """[count], as multiples of `floor`."""
    floor: float

    @classmethod
    def from_samples(cls, samples: Tensor, max_directions: int, damping: float) -> Self:
        """Estimate from `samples` [count, width], adding `damping` times the mean variance."""
        count, width = samples.shape
        # With few samples, the directions that they miss would appear to have zero variance.
        rank = max(1, min(max_directions, width, count // 4))
        if width <= _MAX_EIGH_WIDTH:
            variances, directions = torch.linalg.eigh(samples.T @ samples / count)
            variances = variances.flip(0)[:rank].clamp(min=0)
            directions = directions.flip(1)[:, :rank].contiguous()
        else:
            _, singular_values, directions = torch.svd_lowrank(samples, q=rank)
            variances = singular_values**2 / count
        trace = float(samples.square().sum() / count)
        residual = max(0.0, trace - float(variances.sum())) / max(1, width - rank)
        floor = max(residual + damping * trace / width, 1e-30)
        return cls(directions, 1 + variances / floor, floor)

    @classmethod
    def from_blocks(cls, blocks: Sequence[Self]) -> Self:
        """Return the covariance of concatenated samples, assuming that they are uncorrelated."""
        directions = torch.block_diag(*(block.directions for block in blocks))
        variances = torch.cat([block.relative_variances for block in blocks])
        return cls(directions, variances, sum(block.floor for block in blocks) / len(blocks))

    def compute_mean_square(self, exponent: float) -> float:
        """Return E[(x · r)²], for a sample x and a Gaussian row r after `apply_matrix_power`."""
        above_floor = float((self.relative_variances ** (1 + 2 * exponent) - 1).sum())
        return self.floor * (len(self.directions) + above_floor)

    def apply_matrix_power(self, rows: Tensor, exponent: float) -> Tensor:
        """Multiply `rows` [count, width] by (covariance / floor) to the power `exponent`."""
        gains = self.relative_variances**exponent - 1
        return rows + (rows @ self.directions * gains) @ self.directions.T


class ModuleCovariances(NamedTuple):
    """The covariances of one module's inputs, and of the gradients at its output."""

    inputs: Covariance
    gradients: Covariance


Covariances = dict[str, ModuleCovariances]


def record_covariances(
    model: AdaptableModel,
    modules: Collection[str],
    objectives: Iterable[Tensor],
    objective_count: int,
    config: CovarianceConfig,
) -> Covariances:
    """Sample `modules` while each of the lazy `objectives` is computed and backpropagated."""
    total_width = sum(sum(model.layout[name]) for name in modules)
    samples_per_batch = min(_MAX_SAMPLES, _MAX_VALUES // total_width) // objective_count + 1
    weights: dict[str, list[Tensor]] = defaultdict(list)
    inputs: dict[str, list[Tensor]] = defaultdict(list)
    gradients: dict[str, list[Tensor]] = defaultdict(list)

    def record_samples(name: str, module_input: Tensor, gradient: Tensor) -> None:
        if isinstance(module := model.modules[name], nn.Conv2d):
            geometry: Any = (module.kernel_size, module.dilation, module.padding, module.stride)
            module_input = functional.unfold(module_input, *geometry).mT  # One patch per position.
            gradient = gradient.movedim(1, -1)
        gradient = gradient.flatten(0, -2)
        unpadded = gradient.any(dim=-1).nonzero()[:, 0]  # Padding gets no gradient.
        indices = unpadded[torch.randperm(len(unpadded))[:samples_per_batch]]
        gradients[name].append(gradient[indices].bfloat16().cpu())
        weights[name].append(gradient[indices].float().norm(dim=1).cpu() ** config.weighting)
        if module_input.is_floating_point():
            inputs[name].append(module_input.flatten(0, -2)[indices].bfloat16().cpu())

    def hook_output(name: str, _: nn.Module, args: tuple[Any, ...], output: Tensor) -> Tensor:
        output = output if output.requires_grad else output.detach().requires_grad_()
        output.register_hook(partial(record_samples, name, args[0].detach()))
        return output.clone()

    def create_isotropic(width: int) -> Covariance:
        directions = torch.empty(width, 0, device=model.device)
        return Covariance(directions, directions.new_empty(0), floor=1 / width)

    def estimate_covariances(name: str) -> ModuleCovariances:
        output_width, input_width = model.layout[name]
        if not sum(map(len, gradients[name])):
            return ModuleCovariances(create_isotropic(input_width), create_isotropic(output_width))
        estimate = partial(Covariance.from_samples, damping=config.damping)
        samples = torch.cat(gradients.pop(name)).to(model.device, torch.float32)
        gradient_covariance = estimate(samples, config.gradient_directions)
        if not inputs[name]:
            return ModuleCovariances(create_isotropic(input_width), gradient_covariance)
        weight = torch.cat(weights[name])[:, None]
        samples = (torch.cat(inputs.pop(name)) * weight / weight.square().mean().sqrt()).to(samples)
        return ModuleCovariances(estimate(samples, config.input_directions), gradient_covariance)

    with ExitStack() as hooks:
        for name in modules:
            hook = partial(hook_output, name)
            hooks.enter_context(model.modules[name].register_forward_hook(hook))
        for objective in objectives:
            objective.backward()
    return {name: estimate_covariances(name) for name in modules}
