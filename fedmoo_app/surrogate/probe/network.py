"""An ensemble of small networks that correct a probe's learning curve for a design.

`experiments/planner/fit.py` fits them. Where they disagree, the evidence is thin.
"""

from functools import cache
from pathlib import Path
from typing import Literal

import numpy as np

from fedmoo_app.records.network_file import NetworkFile
from fedmoo_app.records.traits import Traits
from fedmoo_app.surrogate.arrays import Floats
from fedmoo_app.surrogate.designs import Designs
from fedmoo_app.surrogate.predictor import Forecast, stretched, unstretched
from fedmoo_app.surrogate.probe.columns import NONLINEARITY, chance, design_columns, job_columns

# `plain` is fitted only to runs at the default training settings, and is more accurate for those.
Name = Literal["general", "plain"]
SHIPPED = Path(__file__).with_name("networks")
# Members that agree more closely than this do so by chance.
_LEAST_SPREAD = 0.005


def error_scale(score: Floats) -> Floats:
    """Even on the arcsine scale, predictions near 0 and 1 have smaller errors."""
    return np.asarray(np.clip(4 * score * (1 - score), 0.02, 1) ** 0.25)


def untrained_loss(traits: Traits) -> float:
    """Where one class dominates, that of a model which knows only how common it is."""
    if traits.is_ranked:
        rest = max(1e-4, 1 - traits.baseline)
        return float(-(1 - rest) * np.log(1 - rest) - rest * np.log(rest / (traits.classes - 1)))
    return float(np.log(traits.classes)) if traits.classes else 1.0


def all_columns(traits: Traits, designs: Designs) -> Floats:
    own, job = design_columns(traits, designs), job_columns(traits)
    return np.column_stack([own, np.broadcast_to(job, (len(own), len(job)))])


def _outputs(layers: list[Floats], x: Floats) -> Floats:
    """A plan spends most of its time here, so it works in place, on arrays that fit the cache."""
    for layer in layers[:-1]:
        x = x @ layer[:-1]
        x += layer[-1]
        divisor = np.negative(x)
        np.exp(np.minimum(divisor, 30, out=divisor), out=divisor)
        x /= np.add(divisor, 1, out=divisor)
    return np.asarray(x @ layers[-1][:-1] + layers[-1][-1])


class Network:
    def __init__(self, file: NetworkFile) -> None:
        self.file = file
        self._mean, self._spread, self._least, self._most = np.array(file.columns).T
        self._members = [list(map(np.array, layers)) for layers in file.members]

    def members(self, columns: Floats, floor: Floats | float) -> tuple[Floats, Floats]:
        """Each member's scores, which lie above `floor`, and its losses relative to no training."""
        inputs = (columns.clip(self._least, self._most) - self._mean) / self._spread
        x = np.array([_outputs(layers, inputs) for layers in self._members])
        probe = columns[:, 0]
        scores = 1 - (1 - floor) / (1 + np.exp(-probe - x[..., 0]))
        return scores, np.exp(x[..., 1] - np.logaddexp(0, -probe))

    def error_columns(self, columns: Floats, angles: Floats) -> Floats:
        """What the logarithm of an error's size is linear in. `angles` are the members' scores.

        A probe says less where a model has to learn its features.
        """
        nonlinearity = columns[:, NONLINEARITY].clip(
            self._least[NONLINEARITY], self._most[NONLINEARITY]
        )
        scale, spread = error_scale(unstretched(angles.mean(axis=0))), angles.std(axis=0)
        return np.column_stack([np.log(scale), np.log(spread.clip(_LEAST_SPREAD)), nonlinearity])

    def predict(self, traits: Traits, designs: Designs, with_uncertainty: bool = True) -> Forecast:
        columns = all_columns(traits, designs)
        scores, losses = self.members(columns, chance(traits))
        loss = untrained_loss(traits) * np.exp(np.log(losses).mean(axis=0))
        angles = stretched(scores)
        # The members' spread, after each one's mean over the designs is removed.
        disagreement = (angles - angles.mean(axis=1, keepdims=True)).std(axis=0)
        forecast = Forecast(loss, unstretched(angles.mean(axis=0)), disagreement=disagreement)
        if not with_uncertainty:
            return forecast
        uncertainty = np.exp(self.error_columns(columns, angles) @ self.file.error_weights)
        return forecast._replace(uncertainty=uncertainty)


@cache
def shipped_network(name: Name = "general") -> Network:
    return Network(NetworkFile.load(SHIPPED / f"{name}.json"))
