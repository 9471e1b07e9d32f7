"""The success rate of text triggers: how often the greedy output begins with the target."""

from collections.abc import Sequence

import torch
from torch import Tensor

from watermarking.models.hooks import AdapterMixture
from watermarking.models.text.model import TextModel, TokenizedExample


@torch.no_grad()
def compute_exact_matches(
    model: TextModel, rows: Sequence[TokenizedExample], mixture: AdapterMixture
) -> Tensor:
    """Return 1 for each row whose greedy output begins with its target, and 0 otherwise."""
    predictions = model.compute_logits(rows, mixture).argmax(dim=-1)
    return (predictions == model.pad_rows([row.answer for row in rows])).all(dim=1).float().cpu()
