"""Local optimisers on flat vectors. They act elementwise, so a cohort's matrix works as well.

Each follows its namesake in torch, and starts every round with a fresh state.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

Move = Callable[[Tensor], object]


@dataclass(frozen=True)
class Tuning:
    rate: float
    momentum: float = 0.0
    weight_decay: float = 0.0


@dataclass(frozen=True)
class Optimizer:
    """`start(parameters, tuning)` gives the function that moves them along each gradient."""

    start: Callable[[Tensor, Tuning], Move]
    takes_momentum: bool = False
    # Along a quadratic it diverges once learning rate * curvature reaches this * (1 + momentum).
    stable_below: float = math.inf


def sgd(parameters: Tensor, tuning: Tuning) -> Move:
    velocity = torch.zeros_like(parameters) if tuning.momentum else None

    def step(gradient: Tensor) -> None:
        if tuning.weight_decay:
            gradient.add_(parameters, alpha=tuning.weight_decay)
        if velocity is not None:
            gradient = velocity.mul_(tuning.momentum).add_(gradient)
        parameters.sub_(gradient, alpha=tuning.rate)

    return step


def adam(parameters: Tensor, tuning: Tuning) -> Move:
    """Kingma and Ba (2015)."""
    mean, square = torch.zeros_like(parameters), torch.zeros_like(parameters)
    steps = 0

    def step(gradient: Tensor) -> None:
        nonlocal steps
        steps += 1
        if tuning.weight_decay:
            gradient.add_(parameters, alpha=tuning.weight_decay)
        mean.lerp_(gradient, 0.1)
        square.mul_(0.999).addcmul_(gradient, gradient, value=0.001)
        correction = math.sqrt(1 - 0.999**steps)
        scale = torch.sqrt(square, out=gradient).add_(1e-8 * correction)
        parameters.addcdiv_(mean, scale, value=-tuning.rate * correction / (1 - 0.9**steps))

    return step


def adamw(parameters: Tensor, tuning: Tuning) -> Move:
    """Loshchilov and Hutter (2019): the decay does not pass through Adam's scaling."""
    move = adam(parameters, Tuning(tuning.rate))

    def step(gradient: Tensor) -> None:
        parameters.mul_(1 - tuning.rate * tuning.weight_decay)
        move(gradient)

    return step


# An SGD step multiplies the error along a quadratic by 1 - rate * curvature.
OPTIMIZERS = {
    "sgd": Optimizer(sgd, takes_momentum=True, stable_below=2),
    "adam": Optimizer(adam),
    "adamw": Optimizer(adamw),
}
