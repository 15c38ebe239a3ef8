"""The local loop: each batch's gradient, then the client steps, then the optimiser."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from torch import Tensor

from fedmoo_app.base.errors import SettingError
from fedmoo_app.protocol.exchange import Work
from fedmoo_app.strategies.client_steps import Batch, ClientStep, GradientNorm, Training
from fedmoo_app.strategies.optimizers import OPTIMIZERS
from fedmoo_app.strategies.scalarization import Scalarization

# Writes a batch's gradient into its last argument and returns the objective's value.
Differentiate = Callable[[Tensor, Tensor, Tensor], Tensor | float]


@dataclass(frozen=True)
class LocalSettings:
    optimizer: str
    learning_rate: float
    learning_rate_decay: float
    batch_size: int
    local_epochs: int
    lambda_: float
    criteria: str
    scalarization: str


def standing_steps(settings: LocalSettings, scalarization: Scalarization) -> tuple[ClientStep, ...]:
    """The steps of every client in every round, in the order in which they act."""
    return (scalarization,)


class LocalTraining:
    def __init__(self, settings: LocalSettings) -> None:
        self.settings = settings
        self.scalarization = Scalarization(
            settings.lambda_, settings.criteria, settings.scalarization
        )
        self._optimizer = OPTIMIZERS[settings.optimizer]
        self._steps = standing_steps(settings, self.scalarization)
        self.keeps = tuple(name for step in self._steps for name in step.keeps)

    def rate(self, server_round: int) -> float:
        return self.settings.learning_rate * self.settings.learning_rate_decay ** (server_round - 1)

    def steps_for(self, work: Work) -> tuple[ClientStep, ...]:
        if Work.GRADIENT_NORM in work:
            return (GradientNorm(self.settings.local_epochs), *self._steps)
        return self._steps

    def descend(
        self,
        training: Training,
        steps: tuple[ClientStep, ...],
        batches: Iterable[Batch],
        differentiate: Differentiate,
        gradient: Tensor,
    ) -> Tensor | float:
        """Train one client's vector or a cohort's matrix; return the objective's mean."""
        move = self._optimizer.start(training.point.theta, training.rate)
        total: Tensor | float = 0.0
        count = 0
        for x, y in batches:
            loss = differentiate(x, y, gradient)
            for step in steps:
                step.correct(training, loss, gradient)
            move(gradient)
            total = total + loss
            count += 1
        for step in steps:
            step.finish(training)
        return total / count

    def check_stability(self) -> None:
        settings, alpha = self.settings, self.scalarization.alpha
        product = settings.learning_rate * self.scalarization.curvature
        if product >= (limit := self._optimizer.stable_below):
            problem = (
                f"{settings.optimizer.upper()} must diverge: it needs learning-rate * 2 * alpha * "
                f"(sum of l2 and proximal coefficients) < {limit:g}, and this is {product:.4g} "
                f"(learning-rate {settings.learning_rate:g}, alpha {alpha:.4g} from lambda "
                f"{settings.lambda_:g}). Lower the coefficients, lambda or the learning rate"
            )
            raise SettingError("criteria", settings.criteria, problem, "l2:0.001")

    def suspects(self) -> str:
        """The settings to lower when training diverges."""
        settings = self.settings
        text = f"learning-rate={settings.learning_rate:g}"
        if self.scalarization.alpha:
            text += f', lambda={settings.lambda_:g} or criteria="{settings.criteria}"'
        return text
