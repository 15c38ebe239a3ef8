"""Aggregators by name."""

from fedmoo_app.base.errors import SettingError
from fedmoo_app.base.plugins import load_subclass, require_override
from fedmoo_app.base.registry import Method, Number, build_method, look_up, names_user_code
from fedmoo_app.strategies.aggregators.base import Aggregator, Shapes
from fedmoo_app.strategies.aggregators.optimizers import (
    Adagrad,
    Adam,
    Momentum,
    Muon,
    Nesterov,
    Yogi,
)
from fedmoo_app.strategies.aggregators.reducers import MGDA, QFFL, FedNova
from fedmoo_app.strategies.aggregators.robust import Krum, Median, Trimmed

__all__ = ["AGGREGATORS", "Aggregator", "build_aggregator"]


def _momentum(default: float) -> Number:
    return Number("a momentum in [0, 1)", default, lambda beta: 0 <= beta < 1)


def _rate(default: float) -> Number:
    return Number("a rate above 0 and up to 1000", default, lambda rate: 0 < rate <= 1000)


# Each takes the parameters' shapes and its own number.
AGGREGATORS: dict[str, Method[type[Aggregator]]] = {
    "mean": Method(Aggregator),
    "momentum": Method(Momentum, _momentum(0.8)),
    "nesterov": Method(Nesterov, _momentum(0.9)),
    "adam": Method(Adam, _rate(0.01)),
    "yogi": Method(Yogi, _rate(0.01)),
    "adagrad": Method(Adagrad, _rate(0.03)),
    "muon": Method(Muon, _rate(0.1)),
    "fednova": Method(FedNova),
    "median": Method(Median),
    "trimmed": Method(
        Trimmed, Number("a share from 0.001 to below 0.5", 0.2, lambda share: 0.001 <= share < 0.5)
    ),
    "krum": Method(
        Krum,
        Number("the most hostile clients in a round, from 1", 1, lambda f: f >= 1 and f % 1 == 0),
    ),
    "mgda": Method(MGDA, Number("an epsilon in [0, 1]", 0.1, lambda epsilon: 0 <= epsilon <= 1)),
    "qffl": Method(QFFL, Number("a q of 0 or more", 1, lambda q: q >= 0)),
}


def build_aggregator(spec: str, shapes: Shapes) -> Aggregator:
    built = build_method("aggregator", spec, AGGREGATORS, Aggregator, shapes)
    if names_user_code(spec, AGGREGATORS):
        require_override("aggregator", spec, built, Aggregator, ("reduce", "step", "new_reducer"))
        if not hasattr(built, "size"):
            raise SettingError("aggregator", spec, "must call super().__init__(shapes)", "mean")
    return built


def aggregator_class(spec: str) -> type[Aggregator]:
    """For what it declares."""
    if names_user_code(spec, AGGREGATORS):
        reference = ":".join(part.strip() for part in spec.split(":")[:2])
        return load_subclass("aggregator", reference, Aggregator, "my_methods:MyAggregator")
    return look_up("aggregator", spec, AGGREGATORS, " or module:Class")[0]
