"""`personalise`: how each client comes to a model of its own."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from fedmoo_app.base.registry import Method, Number, is_none, look_up
from fedmoo_app.strategies.client_steps import ClientStep, Training

# Entries of a client's state: the values of its local tensors, or else a whole model's.
LOCAL, PERSONAL = "local", "personal"


@dataclass(frozen=True)
class Personalisation:
    """At the end, each client trains its own part on the saved model, for `passes` rounds."""

    # The layers that never leave a client.
    local: Literal["", "head", "batchnorm"] = ""
    # Ditto's mu. With it, a client trains a whole model of its own beside the global one.
    pull: float | None = None
    passes: int = 1


class Pull(ClientStep):
    """Ditto (Li et al., 2021): the gradient of mu/2 |theta - global|^2."""

    def __init__(self, mu: float) -> None:
        self._mu = mu

    def correct(self, training: Training, loss: Tensor | float, gradient: Tensor) -> None:
        gradient.add_(training.point.theta - training.point.anchor, alpha=self._mu)


class Masked(ClientStep):
    """Sets the parameters outside the mask back, as an optimiser's decay would still move them."""

    def __init__(self, mask: Tensor) -> None:
        self._mask = mask

    def correct(self, training: Training, loss: Tensor | float, gradient: Tensor) -> None:
        point = training.point
        point.theta.copy_(point.theta.where(self._mask, point.anchor))
        gradient.mul_(self._mask)


PERSONALISATIONS: dict[str, Method[Callable[..., Personalisation]]] = {
    "finetune": Method(
        lambda passes: Personalisation(passes=int(passes)),
        Number("a whole number of rounds from 1 to 1000", 1, lambda n: n in range(1, 1001)),
    ),
    "ditto": Method(
        lambda mu: Personalisation(pull=mu),
        Number("a mu from 0 to 1000", 0.1, lambda mu: 0 <= mu <= 1000),
    ),
    "head": Method(lambda: Personalisation("head")),
    "batchnorm": Method(lambda: Personalisation("batchnorm")),
}


def parse_personalisation(spec: str) -> Personalisation | None:
    if is_none(spec):
        return None
    factory, numbers = look_up("personalise", spec, PERSONALISATIONS)
    return factory(*numbers)
