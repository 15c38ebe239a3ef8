"""`personalise`: how each client comes to a model of its own."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedmoo_app.base.registry import Method, Number, is_none, look_up
from fedmoo_app.strategies.client_steps import ClientStep, Training


@dataclass(frozen=True)
class Personalisation:
    """At the end, each client trains its own part on the saved model, for `passes` rounds."""

    # The layers that never leave a client.
    local: Literal["", "head", "batchnorm"] = ""
    # Ditto's mu. With it, a client trains a whole model of its own beside the global one.
    pull: float | None = None
    passes: int = 1

    def steps(self, is_local: NDArray[np.bool_] | None, device: torch.device) -> list[ClientStep]:
        """The last ones in training a client's own model. `is_local` has a flag a parameter."""
        steps: list[ClientStep] = [Pull(self.pull)] if self.pull else []
        return (
            steps if is_local is None else [*steps, Masked(torch.tensor(is_local, device=device))]
        )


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
