"""The shipped surrogate: small networks that correct a probe's learning curve for a design.

`experiments/planner/fit.py` fits them. Where its members disagree, the evidence is thin.
"""

from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from fedmoo_app.records.network_file import NetworkFile
from fedmoo_app.records.surrogate_file import Choice
from fedmoo_app.records.traits import Traits
from fedmoo_app.surrogate.designs import Designs, chance, design_columns, job_columns
from fedmoo_app.surrogate.embeddings import Floats

# `plain` is fitted to the runs at the default training settings alone, where it is the sharper.
Name = Literal["general", "plain"]
SHIPPED = Path(__file__).with_name("networks")
CHOICE = Choice(regressor="network", measure="probe")


class Forecast(NamedTuple):
    """`doubt` is the members' spread in `stretched` score, once they agree on the designs' mean."""

    score: Floats
    loss: Floats
    doubt: Floats


def stretched(score: Floats) -> Floats:
    """The arcsine scale, on which scores err about alike, whether they are high or low."""
    return np.asarray(np.arcsin(np.sqrt(np.clip(score, 0, 1))))


def unstretched(angle: Floats) -> Floats:
    return np.asarray(np.sin(np.clip(angle, 0, np.pi / 2)) ** 2)


def error_scale(score: Floats) -> Floats:
    """Even on that scale, predictions near either end err less."""
    return np.asarray(np.clip(4 * score * (1 - score), 0.02, 1) ** 0.25)


def untrained_loss(traits: Traits) -> float:
    return float(np.log(traits.classes)) if traits.classes else 1.0


def all_columns(traits: Traits, designs: Designs) -> Floats:
    own, job = design_columns(traits, designs), job_columns(traits)
    return np.column_stack([own, np.broadcast_to(job, (len(own), len(job)))])


class Network:
    def __init__(self, file: NetworkFile) -> None:
        self.file = file
        self._mean, self._spread, self._least, self._most = np.array(file.columns).T
        self._layers = [np.array(layers) for layers in zip(*file.members, strict=True)]

    def members(self, columns: Floats, floor: Floats | float) -> tuple[Floats, Floats]:
        """(members, designs) scores above `floor`, and losses relative to the untrained one."""
        x = (columns.clip(self._least, self._most) - self._mean) / self._spread
        for layer in self._layers[:-1]:
            # In place, as a plan spends most of its time here.
            x = x @ layer[:, :-1]
            x += layer[:, -1:]
            divisor = np.negative(x)
            np.exp(np.minimum(divisor, 30, out=divisor), out=divisor)
            x /= np.add(divisor, 1, out=divisor)
        x = x @ self._layers[-1][:, :-1] + self._layers[-1][:, -1:]
        probe = columns[:, 0]
        scores = 1 - (1 - floor) / (1 + np.exp(-probe - x[..., 0]))
        return scores, np.exp(x[..., 1] - np.logaddexp(0, -probe))

    def predict(self, traits: Traits, designs: Designs) -> Forecast:
        scores, losses = self.members(all_columns(traits, designs), chance(traits))
        loss = untrained_loss(traits) * np.exp(np.log(losses).mean(axis=0))
        angles = stretched(scores)
        doubt = (angles - angles.mean(axis=1, keepdims=True)).std(axis=0)
        return Forecast(unstretched(angles.mean(axis=0)), loss, doubt)


@cache
def shipped_network(name: Name = "general") -> Network:
    return Network(NetworkFile.load(SHIPPED / f"{name}.json"))
