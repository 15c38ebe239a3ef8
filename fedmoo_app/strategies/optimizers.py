"""Local optimisers on flat vectors. They act elementwise, so a cohort's matrix works as well."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

Move = Callable[[Tensor], object]


@dataclass(frozen=True)
class Optimizer:
    """`start(parameters, rate)` gives the function that moves them along each gradient."""

    start: Callable[[Tensor, float], Move]
    # Along a quadratic it diverges once learning rate * curvature reaches this.
    stable_below: float = math.inf


def sgd(parameters: Tensor, rate: float) -> Move:
    return lambda gradient: parameters.sub_(gradient, alpha=rate)


def adam(parameters: Tensor, rate: float) -> Move:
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


# An SGD step multiplies the error along a quadratic by 1 - rate * curvature.
OPTIMIZERS = {"sgd": Optimizer(sgd, stable_below=2), "adam": Optimizer(adam)}
