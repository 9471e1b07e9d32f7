"""Fine-tuning an adapter on a loss."""

from collections.abc import Iterator, Sequence
from itertools import chain

import torch

from watermarking.adapters.adapter import Adapter
from watermarking.attacks.edits import Loss, map_factors
from watermarking.progress import report_progress


def fine_tune(
    adapter: Adapter, loss: Loss, rate: float, checkpoints: Sequence[int], label: str = "Training"
) -> Iterator[Adapter]:
    """Train with Adam at learning `rate`, and yield a copy after each step in `checkpoints`."""
    trainable = map_factors(adapter, lambda factor: factor.clone().requires_grad_())
    pairs = [(update.down, update.up) for update in trainable.updates.values()]
    optimizer = torch.optim.Adam(chain.from_iterable(pairs), rate)
    for step in range(1, max(checkpoints) + 1):
        report_progress(label, step, max(checkpoints))
        loss(trainable).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step in checkpoints:
            yield map_factors(trainable, lambda factor: factor.detach().clone())
