"""Designs are ways to train one job. They are what a predictor sees of the run config."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from fedmoo_app.base.registry import names_user_code
from fedmoo_app.records.traits import Traits
from fedmoo_app.strategies.aggregators import AGGREGATORS, build_aggregator
from fedmoo_app.strategies.aggregators.optimizers import Momentum
from fedmoo_app.strategies.criteria import L2
from fedmoo_app.strategies.scalarization import Scalarization
from fedmoo_app.surrogate.arrays import Floats
from fedmoo_app.tasks.build import task_class

USUAL_RATE = 0.05
# A rate that decays to this share smooths the final model like an average over a tenth of the run.
_SMOOTHING_FALL = 0.3


@dataclass(frozen=True)
class Designs:
    """Each array has one entry for each design. `rate` and `decay` are scaled by `Traits.scale`."""

    n_ac: Floats
    n_sc: Floats
    rounds: Floats
    steps: Floats
    batch: Floats
    rate: Floats
    momentum: Floats
    decay: Floats
    average: Floats
    is_clipped: Floats
    takes_turns: Floats
    # The bits per weight of a download and of an upload.
    down_bits: Floats
    up_bits: Floats

    @classmethod
    def of(cls, **values: float | Floats) -> "Designs":
        arrays = np.broadcast_arrays(*(np.atleast_1d(values[each.name]) for each in fields(cls)))
        return cls(*(array.astype(float) for array in arrays))


def design_values(config: Mapping[str, Any], traits: Traits) -> dict[str, float]:
    """Every field of `Designs` but the counts and the bits. `config` has every key.

    A setting that was never measured counts as its nearest measured equivalent.
    """
    size, rounds = traits.samples_per_client, config["num-server-rounds"]
    batches = math.ceil(size / config["batch-size"])
    fall = config["learning-rate-decay"] ** rounds
    mean_share = (1 - fall) / -math.log(fall) if 0 < fall < 1 else max(fall, 1 / rounds)
    if config["schedule"] == "cosine":
        fall, mean_share = 0.0, mean_share / 2
    rate = config["learning-rate"] * traits.scale / (1 - config["momentum"])
    smoothing = 1 - 1 / (1 + rounds / 10) if fall <= _SMOOTHING_FALL else 0.0
    return {
        "rounds": rounds,
        "steps": config["local-steps"] or config["local-epochs"] * batches,
        "batch": size / batches,
        "rate": mean_share * (rate if config["optimizer"] == "sgd" else USUAL_RATE),
        "momentum": _server_momentum(config["aggregator"]),
        "decay": (config["weight-decay"] + criteria_decay(config)) / traits.scale,
        "average": max(config["weight-average"], smoothing),
        "is_clipped": bool(config["clip-gradient"] or task_class(config["task"]).longest_gradient),
        "takes_turns": config["selector"] == "cyclic",
    }


def criteria_decay(config: Mapping[str, Any]) -> float:
    """The weight decay that the `l2` criteria amount to."""
    mix = Scalarization(config["lambda"], config["criteria"], config["scalarization"])
    return 2 * mix.alpha * sum(t.coefficient for t in mix.terms if isinstance(t.criterion, L2))


def _server_momentum(aggregator: str) -> float:
    if names_user_code(aggregator, AGGREGATORS):
        return 0.0
    built = build_aggregator(aggregator, [(1,)])
    return built.beta if isinstance(built, Momentum) else 0.0
