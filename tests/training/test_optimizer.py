"""The Muon optimizer, against torch's implementation."""

import pytest
import torch

from watermarking.training.optimizer import Muon


@pytest.mark.parametrize("shape", [(8, 64), (64, 8), (32, 32), (16, 4, 3, 3)])
def test_muon_agrees_with_torch(shape):
    generator = torch.Generator().manual_seed(0)
    initial = torch.randn(2, *shape, generator=generator)
    parameters = [tensor.clone().requires_grad_() for tensor in initial]
    expected = [tensor.flatten(1).clone().requires_grad_() for tensor in initial]
    optimizers = [
        Muon(parameters, momentum=0.9),
        torch.optim.Muon(expected, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
    ]
    for _ in range(5):
        for parameter, reference in zip(parameters, expected, strict=True):
            parameter.grad = torch.randn(shape, generator=generator)
            reference.grad = parameter.grad.flatten(1).clone()
        for optimizer in optimizers:
            optimizer.param_groups[0].update(lr=0.1, weight_decay=0.01)
            optimizer.step()
    for start, parameter, reference in zip(initial, parameters, expected, strict=True):
        change = reference - start.flatten(1)
        # torch rounds its products to bfloat16.
        assert (parameter.flatten(1) - reference).norm() < 0.03 * change.norm()
