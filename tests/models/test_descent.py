"""The Adam loop, compared with torch's optimizer class, gradient clipping and scheduler."""

import torch

from kgcover.models.descent import MAX_GRADIENT_NORM, minimize_with_adam


def make_parameters():
    return [torch.ones(3, 4, requires_grad=True), torch.zeros(3, requires_grad=True)]


def compute_loss(weights, bias):
    # The transpose makes the gradient of `weights` non-contiguous.
    return (weights.T * torch.arange(12.0).view(4, 3) + bias).square().mean()


def test_updates_match_torch_optimizer():
    actual = make_parameters()
    minimize_with_adam(
        actual, lambda: torch.autograd.grad(compute_loss(*actual), actual), 20, 0.1, "Fitting"
    )
    expected = make_parameters()
    optimizer = torch.optim.Adam(expected, lr=0.1, betas=(0.9, 0.99))
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(1, 2 * (20 - step) / 21)
    )
    for _ in range(20):
        optimizer.zero_grad()
        compute_loss(*expected).backward()
        torch.nn.utils.clip_grad_norm_(expected, MAX_GRADIENT_NORM)
        optimizer.step()
        scheduler.step()
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
