"""The network as a surrogate for the counts alone, which never worsens as n_ac or n_sc grows."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from fedmoo_app.records.surrogate_file import TARGETS, Score, Target
from fedmoo_app.records.traits import Traits
from fedmoo_app.surrogate.designs import Designs
from fedmoo_app.surrogate.embeddings import Floats
from fedmoo_app.surrogate.features import Inputs, to_badness
from fedmoo_app.surrogate.fitting import Surrogate
from fedmoo_app.surrogate.network import CHOICE, Network
from fedmoo_app.surrogate.outside import Outside

_GRID = 14
# More clients always help a little, even where the network cannot tell.
_LEAST_COEFFICIENT = 0.02
_POOL_POWERS, _COHORT_POWERS = (0.1, 0.5, 1.0), (0.5, 1.0, 2.0)


def counts_surrogate(
    network: Network, traits: Traits, values: Mapping[str, float], outside: Outside
) -> Surrogate:
    """`values` are the fields of `Designs` but the counts."""
    errors, wider = network.file.count_errors, outside.widening
    level = {"accuracy": errors.score, "loss": errors.log_loss}
    scores = {
        target: Score(
            target=target,
            **CHOICE.plain(),
            level_errors=(wider * level[target][0], wider * level[target][1]),
            kept_errors=(wider * errors.kept[0], wider * errors.kept[1]),
            **dict.fromkeys(("r2", "rank_correlation", "regret")),
            mse=0.0,
        )
        for target in TARGETS
    }
    models = {t: _Smoothed(network, traits, values, t, np.empty(0)).fitted() for t in TARGETS}
    return Surrogate(models, scores, (), "datasets", outside=outside)


@dataclass(frozen=True)
class _Smoothed:
    """A sum of falling powers of the counts, fitted to the network's predictions for one job."""

    network: Network
    traits: Traits
    values: Mapping[str, float]
    target: Target
    coefficients: Floats

    def fitted(self) -> "_Smoothed":
        from scipy.optimize import nnls

        clients = self.traits.clients
        pools = np.geomspace(min(clients, max(2, clients / 20)), clients, _GRID)
        n_sc = np.geomspace(np.minimum(2, pools), pools, _GRID).T.ravel()
        n_ac = pools.repeat(_GRID)
        terms, badness = _terms(n_ac, n_sc), self._raw(n_ac, n_sc, self.values["rounds"])
        least = np.full(terms.shape[1], _LEAST_COEFFICIENT)
        found = nnls(terms, badness - terms @ least, maxiter=1000)[0]
        return replace(self, coefficients=least + found)

    def predict(self, inputs: Inputs) -> Floats:
        n_ac, n_sc, rounds = inputs.n_ac, inputs.n_sc, self.values["rounds"]
        badness = _terms(n_ac, n_sc) @ self.coefficients
        if (inputs.rounds != rounds).any():
            badness += self._raw(n_ac, n_sc, inputs.rounds) - self._raw(n_ac, n_sc, rounds)
        return np.asarray(badness)

    def _raw(self, n_ac: Floats, n_sc: Floats, rounds: Floats | float) -> Floats:
        designs = Designs.of(**{**self.values, "n_ac": n_ac, "n_sc": n_sc, "rounds": rounds})
        forecast = self.network.predict(self.traits, designs)
        return to_badness(self.target, forecast.loss if self.target == "loss" else forecast.score)


def _terms(n_ac: Floats, n_sc: Floats) -> Floats:
    """The first two make a level of either sign."""
    powers = [n_ac**-p for p in _POOL_POWERS] + [n_sc**-p for p in _COHORT_POWERS]
    ones = np.ones(len(n_ac))
    return np.column_stack([ones, -ones, *powers, (n_ac * n_sc) ** -0.5])
