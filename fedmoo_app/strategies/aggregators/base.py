"""What an aggregator is given, and what it returns."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.protocol.arrays import Vector
from fedmoo_app.protocol.recycling import empty_vector
from fedmoo_app.records.checkpoint import State
from fedmoo_app.strategies.vectors import add_scaled

Shapes = Sequence[tuple[int, ...]]


@dataclass(frozen=True)
class Contribution:
    """`delta` is the client's parameters minus the global ones, as the codec delivered them.

    `objective` is C_i before it trained. It took `steps` steps at the learning rate `rate`; under
    local momentum each counts for as far as its gradient was carried.
    """

    client: int
    weight: float
    delta: Vector
    objective: float = math.nan
    steps: float = 1.0
    rate: float = 1.0


class Reducer:
    """Takes one round's updates in client order, so that it need not hold them."""

    def __init__(self, size: int) -> None:
        self._total = empty_vector(size)
        self._total.fill(0)

    def add(self, contribution: Contribution) -> None:
        raise NotImplementedError

    def result(self, rescale: float) -> Vector:
        """Called once. `rescale` multiplies every weight, to make up for failed clients."""
        raise NotImplementedError


class Mean(Reducer):
    def add(self, contribution: Contribution) -> None:
        add_scaled(self._total, contribution.weight, contribution.delta)

    def result(self, rescale: float) -> Vector:
        if rescale != 1:
            self._total *= np.float32(rescale)
        return self._total


class _Holding(Reducer):
    def __init__(self, reduce: Callable[[Sequence[Contribution]], Vector]) -> None:
        self._reduce = reduce
        self._held: list[Contribution] = []

    def add(self, contribution: Contribution) -> None:
        self._held.append(contribution)

    def result(self, rescale: float) -> Vector:
        reduced = self._reduce([replace(each, weight=rescale * each.weight) for each in self._held])
        if isinstance(reduced, np.ndarray) and np.isnan(reduced).any():
            raise FedmooError(
                "The aggregator's reduce made NaN of finite updates. If it reads their objective, "
                "its class must set needs_objective = True."
            )
        return reduced


class Aggregator:
    """FedAvg (McMahan et al., 2017), until a subclass overrides `reduce`, `step` or both.

    Neither is called for a round that does not count. An update is one vector of `size` values:
    the model's parameters, which have these `shapes`.
    """

    # True if clients must report their objective before they train.
    needs_objective = False
    # The fewest updates among which it can outvote a hostile one; 1 if it does not try.
    least_cohort = 1

    def __init__(self, shapes: Shapes) -> None:
        self.shapes, self.size = shapes, sum(map(math.prod, shapes))

    def reduce(self, contributions: Sequence[Contribution]) -> Vector:
        """A round's updates as one. With an override, the server holds them all in memory."""
        mean = Mean(self.size)
        for each in contributions:
            mean.add(each)
        return mean.result(1)

    def step(self, update: Vector, decay: float) -> Vector:
        """From the reduced update to the step that the global model takes.

        `decay` is the share of `learning-rate` that the schedule gave the clients in this round.
        """
        return update

    def state(self) -> State:
        return {}

    def restore(self, state: State) -> None:
        pass

    @classmethod
    def needs_only_sum(cls) -> bool:
        """Then the sum may be taken under masks, or have noise added."""
        return cls.reduce is Aggregator.reduce and cls.new_reducer is Aggregator.new_reducer

    def new_reducer(self) -> Reducer:
        return Mean(self.size) if type(self).reduce is Aggregator.reduce else _Holding(self.reduce)
