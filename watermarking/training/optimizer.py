"""Optimizing an adapter's factors in whitened coordinates, at the adapter's original rank."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.nn import functional

from watermarking.adapters.adapter import Adapter, LowRank
from watermarking.errors import WeakMarkError
from watermarking.training.config import ParameterScale
from watermarking.training.covariances import Covariance, Covariances, ModuleCovariances

_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_STEPS = 5
_MIN_NORM = 1e-7
_ADAMW_UPDATE_RMS = 0.2
_BLOCK_PREFIX = re.compile(r".*\.\d+\.|")


class Muon(torch.optim.Optimizer):
    """Nesterov momentum whose update is orthogonalized, then scaled to AdamW's RMS.

    `torch.optim.Muon` multiplies in bfloat16, one parameter at a time, which is several times
    slower on a CPU without native bfloat16. This one uses float32, and batches equal shapes.
    A parameter with more than two dimensions is treated as [rows, all other dimensions].
    """

    def __init__(self, parameters: Iterable[Tensor], momentum: float = 0.95) -> None:
        super().__init__(parameters, {"lr": 1e-3, "weight_decay": 0.0, "momentum": momentum})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        """Update every parameter that has a gradient."""
        (group,) = self.param_groups
        momentum = group["momentum"]
        directions_by_shape: dict[torch.Size, dict[Tensor, Tensor]] = defaultdict(dict)
        for parameter in group["params"]:
            if (gradient := parameter.grad) is not None:
                if not (state := self.state[parameter]):
                    state["momentum_buffer"] = torch.zeros_like(parameter)
                buffer = state["momentum_buffer"].lerp_(gradient, 1 - momentum)
                directions_by_shape[parameter.shape][parameter] = gradient.lerp(buffer, momentum)
        for directions in directions_by_shape.values():
            updates = _orthogonalize_matrices(torch.stack(list(directions.values())).flatten(2))
            step_size = group["lr"] * _ADAMW_UPDATE_RMS * math.sqrt(max(updates.shape[1:]))
            for parameter, update in zip(directions, updates, strict=True):
                parameter.mul_(1 - group["lr"] * group["weight_decay"])
                parameter.sub_(update.reshape_as(parameter), alpha=step_size)


def _orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Move the singular values of `matrices` [batch, rows, columns] close to 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalize_matrices(matrices.mT).mT
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    matrices = matrices.float()
    matrices = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=_MIN_NORM)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = matrices @ matrices.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=linear)
    return matrices


class _Whitening:
    """Coordinates for the rows of one factor, in which high-variance directions move least."""

    def __init__(self, covariance: Covariance, exponent: float, effect: float) -> None:
        self._covariance = covariance
        self._exponent = exponent
        self._unit = effect / math.sqrt(covariance.compute_mean_square(-exponent))

    def to_weights(self, rows: Tensor) -> Tensor:
        return self._covariance.apply_matrix_power(rows * self._unit, -self._exponent)

    def from_weights(self, rows: Tensor) -> Tensor:
        return self._covariance.apply_matrix_power(rows / self._unit, self._exponent)


class _TrainableUpdate:
    """One module's update, as fixed initial factors plus trainable `deltas`."""

    def __init__(
        self, update: LowRank, covariances: ModuleCovariances, scale: ParameterScale, rank_sum: int
    ) -> None:
        up_effect = scale.up_effect / math.sqrt(rank_sum)
        self._down = _Whitening(covariances.inputs, scale.down_whitening, scale.down_effect)
        self._up = _Whitening(covariances.gradients, scale.up_whitening, up_effect)
        down, up = self._down.from_weights(update.down), self._up.from_weights(update.up.T).T
        # Balance the factors, so that a low-magnitude direction is small in both and can be reused.
        u, s, vh = LowRank(down, up).compute_svd()
        padding = (0, 0, 0, update.rank - len(s))
        self._initial = [functional.pad(s.sqrt()[:, None] * rows, padding) for rows in (vh, u.T)]
        self.deltas = [
            (torch.randn_like(self._initial[0]) * scale.initial_noise).requires_grad_(),
            torch.zeros_like(self._initial[1]).requires_grad_(),
        ]

    def build_update(self) -> LowRank:
        down, up = map(torch.add, self._initial, self.deltas)
        return LowRank(self._down.to_weights(down), self._up.to_weights(up).T)


class TrainableFactors:
    """An adapter plus a trainable change in whitened coordinates, with its optimizer.

    A step then changes the reference outputs about equally in every direction and module. Only
    the change is a parameter, so weight decay penalizes the distance from the adapter.
    """

    def __init__(
        self, adapter: Adapter, covariances: Covariances, get_scale: Callable[[str], ParameterScale]
    ) -> None:
        self._original = adapter
        rank_sum = sum(update.rank for update in adapter.updates.values())
        self._updates = {
            name: _TrainableUpdate(update, covariances[name], get_scale(name), rank_sum)
            for name, update in adapter.updates.items()
        }
        self._deltas = [delta for update in self._updates.values() for delta in update.deltas]
        # Muon moves all singular directions of a factor equally. Adam favors the top few.
        self._optimizer = Muon(self._deltas, momentum=0.9)

    def step(self, learning_rate: float, weight_decay: float) -> None:
        """Apply the accumulated gradients, and clear them."""
        torch.nn.utils.clip_grad_norm_(self._deltas, 1.0)
        self._optimizer.param_groups[0].update(lr=learning_rate, weight_decay=weight_decay)
        self._optimizer.step()
        self._optimizer.zero_grad()

    def build_adapter(self) -> Adapter:
        """Build the current adapter, differentiable with respect to the parameters."""
        return Adapter({name: update.build_update() for name, update in self._updates.items()})

    @torch.no_grad()
    def export_adapter(self) -> Adapter:
        """Build the current adapter, with factors that resemble the original's."""
        trained, original = self.build_adapter().updates, self._original.updates
        return Adapter({name: trained[name].refactor_like(original[name]) for name in original})


def require_finite_loss(loss: Tensor) -> None:
    """Raise WeakMarkError if `loss` has a NaN or infinite value."""
    if not loss.isfinite().all():
        raise WeakMarkError("training overflowed: the adapter's values may be far too large")


class FusedModules:
    """Projections that a file stores fused, and that must keep sharing one `down` factor.

    A group is the modules of one block whose `down` is equal. It has its first module's name.
    """

    def __init__(self, adapter: Adapter) -> None:
        self._original = adapter.updates
        self._groups: dict[str, list[str]] = {}
        groups_by_block: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for name, update in adapter.updates.items():
            downs = groups_by_block[_BLOCK_PREFIX.findall(name)[0]]
            group = next((other for other in downs if torch.equal(downs[other], update.down)), name)
            downs.setdefault(group, update.down)
            self._groups.setdefault(group, []).append(name)

    def fuse_adapter(self, covariances: Covariances) -> tuple[Adapter, Covariances]:
        """Return one update per group, with the `up` factors concatenated, and its covariances."""
        updates = {}
        fused_covariances = {}
        for group, names in self._groups.items():
            up = torch.cat([self._original[name].up for name in names])
            updates[group] = LowRank(self._original[group].down, up)
            gradients = Covariance.from_blocks([covariances[name].gradients for name in names])
            fused_covariances[group] = ModuleCovariances(covariances[group].inputs, gradients)
        return Adapter(updates), fused_covariances

    def split_adapter(self, fused: Adapter) -> Adapter:
        """Invert `fuse_adapter`."""
        updates = {}
        for group, names in self._groups.items():
            ups = fused.updates[group].up.split([len(self._original[name].up) for name in names])
            for name, up in zip(names, ups, strict=True):
                updates[name] = LowRank(fused.updates[group].down, up)
        return Adapter({name: updates[name] for name in self._original})
