"""Aggregators by name. Each is a reducer, followed by a server optimiser."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from fedmoo_app.base.registry import Method, Number, look_up
from fedmoo_app.strategies.aggregators.reducers import MGDA, QFFL, Mean, Reducer
from fedmoo_app.strategies.aggregators.server_optimizers import Momentum, Nesterov, ServerOptimizer


@dataclass(frozen=True)
class Aggregator:
    """`new_reducer()` serves one round; the optimiser lasts for the run."""

    new_reducer: Callable[[], Reducer]
    optimizer: ServerOptimizer = field(default_factory=ServerOptimizer)


def _momentum(default: float) -> Number:
    return Number("a momentum in [0, 1)", default, lambda beta: 0 <= beta < 1)


# Each takes the number of parameters, the clients' learning rate and its own number.
AGGREGATORS: dict[str, Method[Callable[..., Aggregator]]] = {
    "mean": Method(lambda size, rate: Aggregator(partial(Mean, size))),
    "momentum": Method(
        lambda size, rate, beta: Aggregator(partial(Mean, size), Momentum(size, beta)),
        _momentum(0.8),
    ),
    "nesterov": Method(
        lambda size, rate, beta: Aggregator(partial(Mean, size), Nesterov(size, beta)),
        _momentum(0.9),
    ),
    "mgda": Method(
        lambda size, rate, epsilon: Aggregator(partial(MGDA, size, epsilon)),
        Number("an epsilon in [0, 1]", 0.1, lambda epsilon: 0 <= epsilon <= 1),
    ),
    "qffl": Method(
        lambda size, rate, q: Aggregator(partial(QFFL, size, q, rate)),
        Number("a q of 0 or more", 1, lambda q: q >= 0),
    ),
}


def build_aggregator(spec: str, size: int, learning_rate: float) -> Aggregator:
    factory, numbers = look_up("aggregator", spec, AGGREGATORS)
    return factory(size, learning_rate, *numbers)
