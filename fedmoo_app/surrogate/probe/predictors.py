"""The shipped networks as predictors: directly for a whole run, and smoothed for the counts."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from fedmoo_app.records.network_file import Errors
from fedmoo_app.records.plan import PlanPoint
from fedmoo_app.records.surrogate_file import TARGETS, Choice, Target
from fedmoo_app.records.traits import Traits
from fedmoo_app.surrogate.arrays import Floats
from fedmoo_app.surrogate.designs import Designs
from fedmoo_app.surrogate.predictor import (
    BadnessErrors,
    Forecast,
    Intervals,
    ScorePredictor,
    stretched,
    to_badness,
    unstretched,
)
from fedmoo_app.surrogate.probe.network import Network, error_scale
from fedmoo_app.surrogate.probe.outside import Outside
from fedmoo_app.surrogate.question import Question

# A `keep` goal aims as far above its share as the interval reaches below it. It goes at most this
# part of the way to the best run, because a little more score costs many times the bytes there.
_MOST_HEADROOM = 0.6
_GRID = 14
# More clients always help a little, even where the network cannot tell.
_LEAST_COEFFICIENT = 0.02
_POOL_POWERS, _COHORT_POWERS = (0.1, 0.5, 1.0), (0.5, 1.0, 2.0)


@dataclass(frozen=True)
class _ArcsineErrors:
    errors: Errors
    widening: float

    def intervals(self, forecast: Forecast, reference: float) -> Intervals:
        return Intervals(
            forecast.loss[:, None] * np.exp(self.widening * np.array(self.errors.log_loss)),
            self._ends(forecast.score, forecast.uncertainty, self.errors.score),
            self._kept(forecast.score) / reference,
        )

    def score_to_keep(self, share: float, reference: float, front: Forecast) -> float:
        kept = front.score / reference
        is_likely = self._kept(front.score)[:, 0] / reference >= share
        is_enough = kept >= share + _MOST_HEADROOM * (kept.max() - share)
        return float(front.score[is_likely | is_enough].min(initial=np.inf))

    def _kept(self, score: Floats) -> Floats:
        return self._ends(score, error_scale(score), self.errors.kept)

    def _ends(self, score: Floats, scale: Floats | float, errors: tuple[float, float]) -> Floats:
        moves = np.outer(self.widening * scale, errors)
        return unstretched(stretched(score)[:, None] + moves)


class NetworkPredictor(ScorePredictor):
    def __init__(self, network: Network, traits: Traits, outside: Outside) -> None:
        self._network, self._outside = network, outside
        errors = network.file.errors if traits.classes else network.file.regression_errors
        self.errors = _ArcsineErrors(errors, outside.widening)
        self.regressors = dict.fromkeys(TARGETS, Choice(regressor="network", measure="probe"))

    def predict(self, traits: Traits, designs: Designs) -> Forecast:
        return self._network.predict(traits, designs)

    def predict_for_search(self, traits: Traits, designs: Designs) -> Forecast:
        return self._network.predict(traits, designs, with_uncertainty=False)

    def warnings(self, question: Question, chosen: PlanPoint) -> tuple[str, ...]:
        return self._outside.warnings


class SmoothedNetwork(NetworkPredictor):
    """A sum of falling powers of the counts, fitted to the network's predictions for one job.

    It never predicts a worse score for a larger n_ac or n_sc. `values` has every field of
    `Designs` but the counts.
    """

    def __init__(
        self, network: Network, traits: Traits, values: Mapping[str, float], outside: Outside
    ) -> None:
        from scipy.optimize import nnls

        super().__init__(network, traits, outside)
        errors = network.file.count_errors
        self.errors = BadnessErrors(errors.log_loss, errors.score, errors.kept, outside.widening)
        clients = traits.clients
        pools = np.geomspace(min(clients, max(2, clients / 20)), clients, _GRID)
        n_sc = np.geomspace(np.minimum(2, pools), pools, _GRID).T.ravel()
        designs = Designs.of(**values, n_ac=pools.repeat(_GRID), n_sc=n_sc)
        terms = _terms(designs)
        least = np.full(terms.shape[1], _LEAST_COEFFICIENT)
        self._coefficients = {
            target: least + nnls(terms, badness - terms @ least, maxiter=1000)[0]
            for target, badness in self._unsmoothed(traits, designs).items()
        }

    def predict(self, traits: Traits, designs: Designs) -> Forecast:
        terms = _terms(designs)
        return Forecast.from_badness({t: terms @ each for t, each in self._coefficients.items()})

    predict_for_search = predict

    def _unsmoothed(self, traits: Traits, designs: Designs) -> dict[Target, Floats]:
        forecast = super().predict(traits, designs)
        return {
            "loss": to_badness("loss", forecast.loss),
            "accuracy": to_badness("accuracy", forecast.score),
        }


def _terms(designs: Designs) -> Floats:
    """The first two columns make an intercept of either sign."""
    n_ac, n_sc, ones = designs.n_ac, designs.n_sc, np.ones(len(designs.n_ac))
    powers = [n_ac**-p for p in _POOL_POWERS] + [n_sc**-p for p in _COHORT_POWERS]
    return np.column_stack([ones, -ones, *powers, (n_ac * n_sc) ** -0.5])
