"""The criteria S_j that the model alone decides. They act on parameters, never on buffers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fedmoo_app.strategies.client_steps import Batch, ClientStep, Point, Training
from fedmoo_app.tasks.trial import check_scalar

# About the length of a gradient of the loss.
LONGEST_PULL = 2.0


class Criterion:
    """A criterion before its coefficient."""

    # A known lower bound on the second derivative, for the SGD stability check.
    curvature = 0.0
    # True if the gradient needs theta alone, and so works on a cohort's matrix too.
    elementwise = True
    # True if the server must keep samples of its own, and send them to the pool.
    needs_held_out = False
    # True if it is measured from the round's start, and so has no front over lambda.
    is_moving = False
    # True if it must see the other criteria's gradients.
    comes_last = False
    # Its field in a `Descent`, if the kernels know it.
    penalty = ""

    def check(self, point: Point) -> None:
        """Raise a FedmooError if it cannot be used with this model."""

    def value(self, point: Point) -> float:
        raise NotImplementedError

    def add_gradient(self, point: Point, scale: float, gradient: Tensor) -> None:
        raise NotImplementedError

    def correct(self, training: Training, scale: float, gradient: Tensor) -> None:
        self.add_gradient(training.point, scale, gradient)


class L2(Criterion):
    """|theta|^2."""

    penalty = "l2"
    curvature = 2.0

    def value(self, point: Point) -> float:
        return float(point.theta.square().sum())

    def add_gradient(self, point: Point, scale: float, gradient: Tensor) -> None:
        gradient.add_(point.theta, alpha=2 * scale)


class L1(Criterion):
    """The sum of |theta_k|, with subgradient 0 at 0."""

    penalty = "l1"

    def value(self, point: Point) -> float:
        return float(point.theta.abs().sum())

    def add_gradient(self, point: Point, scale: float, gradient: Tensor) -> None:
        gradient.add_(point.theta.sign(), alpha=scale)


class Proximal(Criterion):
    """|theta - anchor|^2, as in FedProx (Li et al., 2020)."""

    penalty = "proximal"
    curvature = 2.0
    is_moving = True

    def value(self, point: Point) -> float:
        return float((point.theta - point.anchor).square().sum())

    def add_gradient(self, point: Point, scale: float, gradient: Tensor) -> None:
        gradient.add_(point.theta - point.anchor, alpha=2 * scale)


class Rate(Criterion):
    """The sum of |theta_k - anchor_k|, which a coarse lattice's bytes grow with.

    Of the subgradients it takes the one with which a plain SGD step ends at the anchor, or as near
    as it can: soft thresholding. The sign alone would keep weights trembling around it.
    """

    is_moving = True
    comes_last = True

    def value(self, point: Point) -> float:
        return float((point.theta - point.anchor).abs().sum())

    def correct(self, training: Training, scale: float, gradient: Tensor) -> None:
        point = training.point
        homeward = (point.theta - point.anchor).div_(max(training.rate, 1e-30)).sub_(gradient)
        gradient.add_(homeward.clamp_(-scale, scale))


class Reference(Criterion):
    """The task's loss on the samples that the server shares, in evaluation mode."""

    elementwise = False
    needs_held_out = True

    def value(self, point: Point) -> float:
        x, y = self._batch(point)
        return float(point.task_loss(point.network.outputs(x), y))

    def add_gradient(self, point: Point, scale: float, gradient: Tensor) -> None:
        own = torch.empty_like(gradient)
        point.network.gradient(*self._batch(point), point.task_loss, own, training=False)
        gradient.add_(own, alpha=scale)

    def _batch(self, point: Point) -> Batch:
        """A copy, since it is used at every step and a model may change its input in place."""
        assert point.reference is not None
        x, y = point.reference
        return x.clone(), y


@dataclass(eq=False)
class UserCriterion(Criterion):
    """`function(model)`, a scalar tensor; the model is in evaluation mode."""

    function: Callable[[nn.Module], Tensor]
    elementwise = False

    def check(self, point: Point) -> None:
        module = point.network.evaluated()
        trainable: list[Tensor] = [each for each in module.parameters() if each.requires_grad]
        check_scalar(self.function(module), trainable)

    def value(self, point: Point) -> float:
        return float(self.function(point.network.evaluated()).detach())

    def add_gradient(self, point: Point, scale: float, gradient: Tensor) -> None:
        own = torch.empty_like(gradient)
        point.network.differentiate(self.function(point.network.evaluated()), own)
        gradient.add_(own, alpha=scale)


class Restraint(ClientStep):
    """Criteria under the weights that the server has given their constraints.

    Each one's gradient is shortened to `LONGEST_PULL`, so that no limit makes training diverge.
    """

    def __init__(self, weighted: Sequence[tuple[Criterion, float]]) -> None:
        self._weighted = weighted

    def correct(self, training: Training, loss: Tensor | float, gradient: Tensor) -> None:
        for criterion, weight in self._weighted:
            pull = gradient.clone()
            criterion.correct(training, weight, pull)
            pull.sub_(gradient)
            gradient.addcmul_(pull, (LONGEST_PULL / pull.norm().clamp(min=1e-30)).clamp(max=1))
