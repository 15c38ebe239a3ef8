"""Local optimisers on flat vectors. They act elementwise, so a cohort's matrix works as well."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

Step = Callable[[Tensor], object]


def sgd(parameters: Tensor, rate: float) -> Step:
    return lambda gradient: parameters.sub_(gradient, alpha=rate)


def adam(parameters: Tensor, rate: float) -> Step:
    """Kingma and Ba (2015), with torch's defaults and a fresh state."""
    mean, square = torch.zeros_like(parameters), torch.zeros_like(parameters)
    steps = 0

    def step(gradient: Tensor) -> None:
        nonlocal steps
        steps += 1
        mean.lerp_(gradient, 0.1)
        square.mul_(0.999).addcmul_(gradient, gradient, value=0.001)
        correction = math.sqrt(1 - 0.999**steps)
        scale = torch.sqrt(square, out=gradient).add_(1e-8 * correction)
        parameters.addcdiv_(mean, scale, value=-rate * correction / (1 - 0.9**steps))

    return step


OPTIMIZERS: dict[str, Callable[[Tensor, float], Step]] = {"sgd": sgd, "adam": adam}
