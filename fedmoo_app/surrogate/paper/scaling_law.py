"""A smooth law for test loss and error, which never worsens as n_ac or n_sc grows.

With N the distinct samples of a class that a run is expected to meet, and T its sequential steps:

    odds    = level * (floor + (data^p + steps^p)^(1/p)) * (1 + noise)
    data    = a N^-b       steps = c T^-d       noise = e n_sc^-f D_c^g T^h
    overfit = 1 + i softplus(2 log(j T / N^k))

    loss  = log(K) * odds / (1 + odds) * overfit
    error = (1 - 1/K) * odds overfit / (1 + odds overfit)

As p > 1, the scarcer of data and steps dominates: a short run gains little from a larger pool,
and a long one overfits a small pool. Each coefficient (its logarithm, if it must be positive)
is linear in the dataset's difficulty and log K, and is shrunk towards a weak prior.
"""

from dataclasses import dataclass

import numpy as np
from threadpoolctl import threadpool_limits

from fedmoo_app.records.surrogate_file import Target
from fedmoo_app.surrogate.arrays import Floats
from fedmoo_app.surrogate.paper.features import Examples, Inputs

# Prior mean; then prior spreads of the intercept, of the slopes, and between datasets. The last
# lets a dataset be harder or slower than its complexity suggests without bending the shape.
PRIOR = np.array(
    [
        (-1.5, 3.0, 1.5, 0.4),  # level
        (-1.0, 1.0, 0.3, 0.0),  # floor
        (0.0, 1.0, 0.3, 0.0),  # a
        (-0.7, 0.5, 0.15, 0.0),  # b
        (-0.7, 1.0, 0.3, 0.3),  # c
        (-0.3, 0.5, 0.15, 0.0),  # d
        (0.0, 0.7, 0.1, 0.0),  # p - 1
        (-1.5, 1.0, 0.3, 0.0),  # e
        (0.0, 0.3, 0.05, 0.0),  # f
        (0.0, 0.5, 0.1, 0.0),  # g
        (0.0, 0.5, 0.1, 0.0),  # h
        (-2.0, 1.5, 0.4, 0.0),  # i
        (0.0, 1.0, 0.3, 0.0),  # j
        (-0.4, 0.4, 0.1, 0.0),  # k
    ]
)
# The error of one score, in badness. Scores of one dataset err together, hence more than noise.
SCORE_ERROR = 0.15


@dataclass(frozen=True)
class ScalingLaw:
    target: Target
    measure: str
    coefficients: Floats  # (len(PRIOR), 3): intercept and two slopes
    centre: Floats
    bounds: tuple[Floats, Floats]

    def predict(self, inputs: Inputs) -> Floats:
        # A handful of datasets gives no ground to extrapolate in difficulty or classes.
        traits = _traits(inputs, self.measure).clip(*self.bounds) - self.centre
        values = self.coefficients[:, :1] + self.coefficients[:, 1:] @ traits.T
        return _law(self.target, values, _sizes(inputs))


def fit_scaling_law(examples: Examples, target: Target, measure: str) -> ScalingLaw:
    """Penalised least squares, robust to the odd run that failed to learn."""
    from scipy.optimize import least_squares

    traits = _traits(examples.inputs, measure)
    centre = traits.mean(axis=0)
    membership = np.eye(examples.datasets.max() + 1)[examples.datasets]
    design = np.column_stack([np.ones(len(traits)), traits - centre, membership])
    spreads = np.repeat(PRIOR[:, 1:], [1, 2, membership.shape[1]], axis=1)
    owner, column = np.nonzero(spreads)
    # Unknowns are in units of their prior spread, so the penalty is their plain squared norm.
    basis = design[:, column] * spreads[owner, column]
    owned = owner == np.arange(len(PRIOR))[:, None]
    sizes, scale = _sizes(examples.inputs), np.sqrt(examples.weights)

    def values_of(unknowns: Floats) -> Floats:
        return np.asarray(PRIOR[:, :1] + (owned * unknowns) @ basis.T)

    def misfit(values: Floats) -> Floats:
        error = (_law(target, values, sizes) - examples.badness[target]) / SCORE_ERROR
        # Its square is the soft-L1 loss.
        return np.asarray(scale * error * np.sqrt(2 / (1 + np.sqrt(1 + error**2))))

    def residuals(unknowns: Floats) -> Floats:
        return np.concatenate([misfit(values_of(unknowns)), unknowns])

    def jacobian(unknowns: Floats) -> Floats:
        # One difference for each coefficient of the law serves all the unknowns behind it.
        values = values_of(unknowns)
        base, nudges = misfit(values), 1e-6 * np.eye(len(PRIOR))[:, :, None]
        slopes = np.array([(misfit(values + nudge) - base) / 1e-6 for nudge in nudges])
        return np.vstack([slopes[owner].T * basis, np.eye(len(owner))])

    # On a busy machine, BLAS threads wait for each other far longer than they work.
    with threadpool_limits(1):
        solution = least_squares(
            residuals, np.zeros(len(owner)), jacobian, ftol=1e-4, max_nfev=60
        ).x
    coefficients = np.zeros_like(spreads)
    coefficients[owner, column] = solution * spreads[owner, column]
    coefficients[:, 0] += PRIOR[:, 0]
    bounds = (traits.min(axis=0), traits.max(axis=0))
    return ScalingLaw(target, measure, coefficients[:, :3], centre, bounds)


def _traits(inputs: Inputs, measure: str) -> Floats:
    return np.column_stack([inputs.difficulty(measure), np.log(inputs.classes) / 1.5])


def _sizes(inputs: Inputs) -> tuple[Floats, ...]:
    """Logarithms of N, T, n_sc and D_c, relative to a typical run; then K."""
    clients_met = inputs.n_ac * (1 - (1 - inputs.n_sc / inputs.n_ac) ** inputs.rounds)
    return (
        np.log(clients_met * inputs.samples_per_client / inputs.classes / 100),
        np.log(inputs.rounds * inputs.steps_per_round / 500),
        np.log(inputs.n_sc),
        np.log(inputs.samples_per_client / 100),
        inputs.classes,
    )


def _law(target: Target, values: Floats, sizes: tuple[Floats, ...]) -> Floats:
    level, floor, a, b, c, d, p, e, f, g, h, i, j, k = values
    data, steps, cohort, shard, classes = sizes
    power = 1 + np.exp(p)
    data_term, steps_term = a - np.exp(b) * data, c - np.exp(d) * steps
    scarcity = steps_term + _softplus(power * (data_term - steps_term)) / power
    noise = _softplus(e - np.exp(f) * cohort + g * shard + h * steps)
    log_odds = level + floor + _softplus(scarcity - floor) + noise
    overfit = np.log1p(np.exp(i) * _softplus(2 * (j + steps - np.exp(k) * data)))
    if target == "loss":
        return np.asarray(np.log(np.log(classes)) - _softplus(-log_odds) + overfit)
    return np.asarray(np.log(classes - 1) - _softplus(np.log(classes) - log_odds - overfit))


def _softplus(x: Floats) -> Floats:
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))
