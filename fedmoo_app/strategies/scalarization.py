"""How a client's objective C and the server's criteria S_1..S_N become one direction."""

import math
from collections.abc import Callable

from torch import Tensor

from fedmoo_app.base.errors import SettingError
from fedmoo_app.base.registry import Method, Number, look_up
from fedmoo_app.strategies.client_steps import ClientStep, Point, Training
from fedmoo_app.strategies.criteria import Criterion
from fedmoo_app.strategies.terms import parse_criteria

# From b - a, the share w that the criteria get; None where the two simply add.
_Share = Callable[[float], float] | None


def _chebyshev(smoothing: float) -> _Share:
    return lambda gap: 0.5 * (1 + math.tanh(gap / (2 * smoothing)))


SCALARIZATIONS: dict[str, Method[Callable[..., _Share]]] = {
    "weighted-sum": Method(lambda: None),
    "chebyshev": Method(_chebyshev, Number("a smoothing above 0", 0.05, lambda value: value > 0)),
}


class Scalarization(ClientStep):
    """With a = (1 - lambda) C, b = lambda/N sum S_j and alpha = lambda / ((1 - lambda) N):

    weighted sum, a + b:                    grad C + alpha grad sum S_j
    Chebyshev, mu log(e^(a/mu) + e^(b/mu)): (1 - w) grad C + w alpha grad sum S_j,
                                            w = sigmoid((b - a) / mu)

    The second is the smooth form of max(a, b) of Lin et al. (2024), with the ideal point at 0.
    """

    def __init__(self, lambda_: float, criteria: str, form: str) -> None:
        self._lambda = lambda_
        self.terms = terms = parse_criteria(criteria)
        # The server weighs the others, by what the clients report.
        self._own = own = {t: t.criterion for t in terms if isinstance(t.criterion, Criterion)}
        self._in_order = sorted(own.items(), key=lambda pair: pair[1].comes_last)
        factory, numbers = look_up("scalarization", form, SCALARIZATIONS)
        self._share = factory(*numbers)
        self.alpha = lambda_ / ((1 - lambda_) * len(terms)) if terms else 0.0
        self.is_the_clients_own = len(own) == len(terms)
        if self._share and not self.is_the_clients_own:
            problem = f"needs every criterion's value at each step, which {criteria} cannot give"
            raise SettingError("scalarization", form, problem, "weighted-sum")
        self.curvature = self.alpha * sum(t.coefficient * own[t].curvature for t in own)
        self.elementwise = self.alpha == 0 or (
            self._share is None and all(criterion.elementwise for criterion in own.values())
        )

    def penalties(self) -> dict[str, float] | None:
        """As the fields of a `Descent`, or None if they cannot say what it does."""
        penalties: dict[str, float] = {}
        for term, own in self._own.items() if self.alpha else ():
            if self._share or not own.penalty:
                return None
            penalties[own.penalty] = penalties.get(own.penalty, 0) + self.alpha * term.coefficient
        return penalties

    def values(self, point: Point) -> dict[str, float]:
        return {term.spec: term.coefficient * own.value(point) for term, own in self._own.items()}

    def correct(self, training: Training, loss: Tensor | float, gradient: Tensor) -> None:
        if self.alpha == 0:
            return
        scale = self.alpha
        if self._share:
            criteria = self.alpha * sum(self.values(training.point).values())
            share = self._share((1 - self._lambda) * (criteria - float(loss)))
            gradient.mul_(1 - share)
            scale *= share
        for term, criterion in self._in_order:
            criterion.correct(training, scale * term.coefficient, gradient)
