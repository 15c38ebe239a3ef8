"""The Task seam: what is learned. The round knows a model's outputs only through it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray
from torch import Tensor

from fedmoo_app.tasks.tally import Tally

# A batch's outputs (N x K) and targets to the scalar that a client minimises.
Objective = Callable[[Tensor, Tensor], Tensor]


class Task(ABC):
    # K, the width of the model's output.
    outputs: int
    # The score that stops and summaries go by; higher is better.
    main_metric: str

    @property
    @abstractmethod
    def loss(self) -> Objective:
        """The mean of `sample_losses`: a client's objective, unless it has one of its own."""

    @abstractmethod
    def sample_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """One loss a sample."""

    @abstractmethod
    def trial_targets(self, count: int) -> Tensor:
        """Made-up targets, for trying a model before there are data."""

    @abstractmethod
    def predictions(self, outputs: Tensor) -> Tensor:
        """What a user of the saved model gets."""

    @abstractmethod
    def tally(self, outputs: NDArray[Any], targets: NDArray[Any]) -> Tally:
        """A batch's sums. Those of its parts must add up to the same."""

    @abstractmethod
    def scores(self, tally: Tally) -> dict[str, float]:
        """The metrics by name, `loss` and `main_metric` among them."""

    @abstractmethod
    def is_possible(self, tally: Tally) -> bool:
        """Whether some outputs could have given these sums, which a client sent."""
