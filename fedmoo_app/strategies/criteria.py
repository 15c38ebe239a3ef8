"""The server's criteria S_j. They act on trainable parameters, never on buffers."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fedmoo_app.base.errors import SettingError
from fedmoo_app.base.plugins import load_callable
from fedmoo_app.base.registry import Method, Number, look_up, names_user_code
from fedmoo_app.base.text import finite_number
from fedmoo_app.strategies.client_steps import Batch, Point, Training
from fedmoo_app.tasks.trial import check_scalar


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

    curvature = 2.0

    def value(self, point: Point) -> float:
        return float(point.theta.square().sum())

    def add_gradient(self, point: Point, scale: float, gradient: Tensor) -> None:
        gradient.add_(point.theta, alpha=2 * scale)


class L1(Criterion):
    """The sum of |theta_k|, with subgradient 0 at 0."""

    def value(self, point: Point) -> float:
        return float(point.theta.abs().sum())

    def add_gradient(self, point: Point, scale: float, gradient: Tensor) -> None:
        gradient.add_(point.theta.sign(), alpha=scale)


class Proximal(Criterion):
    """|theta - anchor|^2, as in FedProx (Li et al., 2020)."""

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


@dataclass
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


def _coefficient(default: float) -> Number:
    return Number("a coefficient from 0 to 1e15", default, lambda value: 0 <= value <= 1e15)


CRITERIA: dict[str, Method[Callable[[], Criterion]]] = {
    "l2": Method(L2, _coefficient(0.001)),
    "l1": Method(L1, _coefficient(0.0001)),
    "proximal": Method(Proximal, _coefficient(0.05)),
    "rate": Method(Rate, _coefficient(0.005)),
    "reference": Method(Reference, _coefficient(1)),
}


@dataclass(frozen=True)
class Term:
    """S_j = coefficient * criterion."""

    spec: str
    coefficient: float
    criterion: Criterion


def parse_criteria(text: str) -> list[Term]:
    """Read `name:coefficient` and `module:function:coefficient` entries between commas."""
    specs = [spec.strip() for spec in text.split(",") if spec.strip()]
    for spec in specs:
        if specs.count(spec) > 1:
            raise SettingError("criteria", text, f"lists {spec} twice", "l2:0.01,proximal:0.05")
    return [_term(spec) for spec in specs]


def _term(spec: str) -> Term:
    if not names_user_code(spec, CRITERIA):
        factory, (number,) = look_up("criteria", spec, CRITERIA, " or module:function")
        return Term(spec, number, factory())
    example = "my_criteria:smoothness:0.1"
    module, function, *rest = spec.split(":", 2)
    coefficient = finite_number(rest[0]) if rest else 1.0
    allowed = _coefficient(1)
    if coefficient is None or not allowed.is_valid(coefficient):
        raise SettingError("criteria", spec, f"{function} takes {allowed.meaning}", example)
    user_function = load_callable("criteria", f"{module}:{function}", example)
    return Term(spec, coefficient, UserCriterion(user_function))
