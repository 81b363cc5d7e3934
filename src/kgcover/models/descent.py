"""The Adam loop that fits the reranker and the text model.

It calls the functional form of `torch.optim.Adam`, because instantiating any optimizer class
imports `torch._dynamo`, which takes longer than fitting a small graph.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.optim.adam import adam

from kgcover.common.progress import track_progress

BETAS = (0.9, 0.99)
# The gradient norm is clipped to this, so that one outlier batch cannot destabilize training.
MAX_GRADIENT_NORM = 0.5


def _clip_gradients(gradients: Sequence[Tensor]) -> list[Tensor]:
    """Return `gradients`, scaled down if their joint L2 norm exceeds MAX_GRADIENT_NORM."""
    norm = math.hypot(*(torch.linalg.vector_norm(gradient).item() for gradient in gradients))
    scale = MAX_GRADIENT_NORM / max(norm, MAX_GRADIENT_NORM)
    # The fused kernel requires a gradient to have the memory layout of its parameter.
    return [gradient.contiguous() * scale for gradient in gradients]


def minimize_with_adam(
    parameters: list[Tensor],
    compute_gradients: Callable[[], Sequence[Tensor]],
    step_count: int,
    learning_rate: float,
    progress_label: str,
) -> None:
    """Update the contiguous `parameters` in place for `step_count` steps.

    Each step calls `compute_gradients`, which returns a minibatch gradient for each parameter.
    The learning rate decays linearly to zero over the second half of the steps.
    """
    first_moments = [torch.zeros_like(parameter) for parameter in parameters]
    second_moments = [torch.zeros_like(parameter) for parameter in parameters]
    step_counters = [torch.zeros(()) for _ in parameters]
    with track_progress(progress_label, step_count) as advance:
        for step in range(1, step_count + 1):
            gradients = _clip_gradients(compute_gradients())
            decay = min(1, 2 * (1 - step / (step_count + 1)))
            with torch.no_grad():
                adam(
                    parameters,
                    gradients,
                    exp_avgs=first_moments,
                    exp_avg_sqs=second_moments,
                    max_exp_avg_sqs=[],
                    state_steps=step_counters,
                    lr=learning_rate * decay,
                    beta1=BETAS[0],
                    beta2=BETAS[1],
                    eps=1e-8,
                    weight_decay=0,
                    amsgrad=False,
                    maximize=False,
                    fused=True,
                )
            advance(1)
