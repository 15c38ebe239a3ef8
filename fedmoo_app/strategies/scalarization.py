"""How an agent's objective C and the coordinator's criteria S_1..S_N become one direction."""

import math

from torch import Tensor

from fedmoo_app.base.errors import SettingError
from fedmoo_app.base.registry import Method, Number, look_up
from fedmoo_app.records.settings import Settings
from fedmoo_app.strategies.criteria import Point, parse_criteria

_IS_CHEBYSHEV = {
    "weighted-sum": Method(False),
    "chebyshev": Method(True, Number("a smoothing above 0", 0.05, lambda value: value > 0)),
}


class Scalarization:
    """With a = (1 - lambda) C, b = lambda/N sum S_j and alpha = lambda / ((1 - lambda) N):

    weighted sum, a + b:                    grad C + alpha grad sum S_j
    Chebyshev, mu log(e^(a/mu) + e^(b/mu)): (1 - w) grad C + w alpha grad sum S_j,
                                            w = sigmoid((b - a) / mu)

    The second is the smooth form of max(a, b) of Lin et al. (2024), with the ideal point at 0.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.terms = parse_criteria(settings.criteria)
        self._chebyshev, self._smoothing = look_up(
            "scalarization", settings.scalarization, _IS_CHEBYSHEV
        )
        mix = settings.lambda_
        self.alpha = mix / ((1 - mix) * len(self.terms)) if self.terms else 0.0

    @property
    def elementwise(self) -> bool:
        return self.alpha == 0 or (
            not self._chebyshev and all(term.criterion.elementwise for term in self.terms)
        )

    def values(self, point: Point) -> dict[str, float]:
        return {term.spec: term.coefficient * term.criterion.value(point) for term in self.terms}

    def mix(self, point: Point, objective: Tensor | float, gradient: Tensor) -> None:
        """Turn `gradient`, the objective's, into the scalarized direction."""
        if self.alpha == 0:
            return
        scale = self.alpha
        if self._chebyshev:
            criteria = self.alpha * sum(self.values(point).values())
            gap = (1 - self._settings.lambda_) * (criteria - float(objective))
            share = 0.5 * (1 + math.tanh(gap / (2 * self._smoothing)))
            gradient.mul_(1 - share)
            scale *= share
        for term in self.terms:
            term.criterion.add_gradient(point, scale * term.coefficient, gradient)

    def check_stability(self) -> None:
        """An SGD step multiplies the error along a quadratic by 1 - rate * curvature."""
        settings = self._settings
        curvature = self.alpha * sum(
            term.coefficient * term.criterion.curvature for term in self.terms
        )
        product = settings.learning_rate * curvature
        if settings.optimizer == "sgd" and product >= 2:
            problem = (
                f"SGD must diverge: it needs learning-rate * 2 * alpha * (sum of l2 and proximal "
                f"coefficients) < 2, and this is {product:.4g} (learning-rate "
                f"{settings.learning_rate:g}, alpha {self.alpha:.4g} from lambda "
                f"{settings.lambda_:g}). Lower the coefficients, lambda or the learning rate"
            )
            raise SettingError("criteria", settings.criteria, problem, "l2:0.001")
