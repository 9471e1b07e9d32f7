"""Forward hooks that run every batch row under a different adapter mixture, changing no weight."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from watermarking.adapters.adapter import Adapter, LowRank, stack_factors

Modules = Mapping[str, nn.Module]
_Run = tuple[int, list[LowRank]]
"""The index of the first adapter, and the updates of adjacent adapters of equal rank."""


@dataclass(frozen=True, eq=False)
class AdapterMixture:
    """Row i runs as base ⊕ Σⱼ weights[i, j] · adapters[j]. A negative weight is ⊖."""

    adapters: Sequence[Adapter]
    weights: Tensor

    @classmethod
    def from_adapter(cls, adapter: Adapter, weights: Sequence[float] | Tensor) -> Self:
        """Create a mixture of one adapter, with `weights` [rows]."""
        return cls([adapter], torch.as_tensor(weights, dtype=torch.float32)[:, None])

    def __add__(self, other: Self) -> Self:
        weights = torch.cat([self.weights, other.weights], dim=1)
        return type(self)([*self.adapters, *other.adapters], weights)

    def select_rows(self, rows: slice) -> Self:
        return type(self)(self.adapters, self.weights[rows])

    def updates_module(self, module: str) -> bool:
        return any(module in adapter.updates for adapter in self.adapters)


def enable_autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    """Autocast if `dtype` is bfloat16. Otherwise any autocast of the caller stays in effect."""
    return torch.autocast(device.type, dtype) if dtype == torch.bfloat16 else nullcontext()


@contextmanager
def apply_mixture(
    modules: Modules, mixture: AdapterMixture, checkpointed: Sequence[nn.Module] = ()
) -> Iterator[None]:
    """Hook `mixture` onto `modules`, and recompute the `checkpointed` layers in the backward pass.

    The libraries' checkpointing needs dropout, or recomputes without `mixture`.
    """
    updates: dict[str, list[LowRank]] = defaultdict(list)
    columns: dict[str, list[int]] = defaultdict(list)
    for index, adapter in enumerate(mixture.adapters):
        for name, update in adapter.updates.items():
            updates[name].append(update)
            columns[name] += [index] * update.rank

    @cache
    def get_gate(device: torch.device, *indices: int) -> Tensor:
        return mixture.weights[:, None, list(indices)].to(device)

    with ExitStack() as hooks:
        for name in updates:
            update = LowRank.sum(updates[name])
            add_update = _add_conv2d if isinstance(modules[name], nn.Conv2d) else _add_linear
            hook = partial(add_update, update, get_gate(update.down.device, *columns[name]))
            hooks.enter_context(modules[name].register_forward_hook(hook))
        for layer in checkpointed if torch.is_grad_enabled() else ():
            layer.forward = partial(
                checkpoint,
                layer.forward,
                use_reentrant=False,
                context_fn=lambda: (nullcontext(), apply_mixture(modules, mixture)),
            )
            hooks.callback(delattr, layer, "forward")
        yield


def _add_conv2d(
    update: LowRank, gate: Tensor, module: Any, args: tuple[Any, ...], output: Tensor
) -> Tensor:
    inputs = args[0]
    kernels = update.down.to(inputs.dtype).reshape(update.rank, -1, *module.kernel_size)
    hidden = functional.conv2d(
        inputs, kernels, None, module.stride, module.padding, module.dilation
    )
    hidden = (hidden * gate.mT[..., None]).to(output.dtype)
    return output + functional.conv2d(hidden, update.up.to(output.dtype)[..., None, None])


def _add_linear(
    update: LowRank, gate: Tensor, module: nn.Module, args: tuple[Any, ...], output: Tensor
) -> Tensor:
    """Add `update` to `output`. `gate` [rows, 1, rank] scales every rank component per row."""
    inputs = args[0]
    if inputs.is_floating_point():
        hidden = functional.linear(inputs, update.down.to(inputs.dtype))
    else:
        hidden = functional.embedding(inputs, update.down.T) * getattr(module, "embed_scale", 1.0)
    if len(hidden) == 1:  # Position embeddings are looked up once for all rows.
        hidden = hidden.expand(len(gate), *hidden.shape[1:])
    hidden = (hidden.reshape(len(gate), -1, update.rank) * gate).reshape(hidden.shape)
    return output + functional.linear(hidden.to(output.dtype), update.up.to(output.dtype))


@contextmanager
def apply_stacked_adapters(
    modules: Modules, adapters: Sequence[Adapter], weights: Tensor
) -> Iterator[None]:
    """Apply one adapter to every contiguous group of rows. `weights` is [adapters, rows].

    The modules must be linear layers. Sort by rank: adjacent equal ranks use one matmul.
    """
    runs: dict[str, list[_Run]] = defaultdict(list)
    for index, adapter in enumerate(adapters):
        for name, update in adapter.updates.items():
            start, run = runs[name][-1] if runs[name] else (0, [])
            if run and start + len(run) == index and run[0].rank == update.rank:
                run.append(update)
            else:
                runs[name].append((index, [update]))
    with ExitStack() as hooks:
        for name, module_runs in runs.items():
            hook = partial(_add_stacked_updates, module_runs, weights)
            hooks.enter_context(modules[name].register_forward_hook(hook))
        yield


def _add_stacked_updates(
    runs: list[_Run], weights: Tensor, module: nn.Module, args: tuple[Any, ...], output: Tensor
) -> Tensor:
    inputs = args[0].reshape(len(weights), -1, args[0].shape[-1])
    outputs = output.reshape(len(weights), -1, output.shape[-1])
    gates = weights.repeat_interleave(inputs.shape[1] // weights.shape[1], dim=1)[..., None]
    with torch.autocast(output.device.type, enabled=False):
        for start, run in runs:
            group = slice(start, start + len(run))
            down, up = stack_factors(run)
            hidden = (inputs[group].float() @ down.mT).mul_(gates[group])
            outputs[group].baddbmm_(hidden.to(output.dtype), up.to(output.dtype).mT)
    return outputs.view(output.shape)
