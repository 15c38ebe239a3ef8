"""The regressors that can stand in for training."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from fedmoo_app.base.errors import SettingError
from fedmoo_app.base.seeds import integer_seed
from fedmoo_app.records.surrogate_file import Target
from fedmoo_app.surrogate.arrays import Floats
from fedmoo_app.surrogate.paper.complexity import MEASURES
from fedmoo_app.surrogate.paper.features import Examples, Inputs, Model
from fedmoo_app.surrogate.paper.scaling_law import fit_scaling_law

_SEED = integer_seed(0, "regressor")

# Each library is imported when its regressor is first built.
_ESTIMATORS: dict[str, Callable[[], Any]] = {
    "linear": lambda: import_module("sklearn.linear_model").Ridge(alpha=1e-3),
    "xgboost": lambda: import_module("xgboost").XGBRegressor(
        n_estimators=100, max_depth=4, learning_rate=0.15, n_jobs=1, random_state=_SEED
    ),
    "tree": lambda: import_module("sklearn.tree").DecisionTreeRegressor(
        min_samples_leaf=3, random_state=_SEED
    ),
    "adaboost": lambda: import_module("sklearn.ensemble").AdaBoostRegressor(
        import_module("sklearn.tree").DecisionTreeRegressor(max_depth=8),
        n_estimators=25,
        random_state=_SEED,
    ),
    "svm": lambda: import_module("sklearn.svm").SVR(C=3.0, epsilon=0.05, gamma=0.05, tol=1e-2),
    "mlp": lambda: import_module("sklearn.neural_network").MLPRegressor(
        hidden_layer_sizes=(16,),
        activation="tanh",
        solver="lbfgs",
        alpha=0.1,
        max_iter=120,
        random_state=_SEED,
    ),
}
MEASURE_CHOICES = (*MEASURES, "none")


@dataclass(frozen=True)
class _Estimated:
    estimator: Any
    measure: str
    mean: Floats
    spread: Floats

    def predict(self, inputs: Inputs) -> Floats:
        scaled = (_columns(inputs, self.measure) - self.mean) / self.spread
        return np.asarray(self.estimator.predict(scaled), dtype=np.float64)


def check_names(regressor: str, measure: str = "none") -> None:
    for key, name, known in (
        ("regressor", regressor, REGRESSORS),
        ("measure", measure, MEASURE_CHOICES),
    ):
        if name not in known:
            raise SettingError(key, name, f"not one of {', '.join(known)}", known[0])


def fit_model(examples: Examples, target: Target, regressor: str, measure: str) -> Model:
    """Deterministic: the same examples give the same model."""
    check_names(regressor, measure)
    return _FITS[regressor](examples, target, measure)


def _fit_estimator(
    build: Callable[[], Any], examples: Examples, target: Target, measure: str
) -> Model:
    from sklearn.exceptions import ConvergenceWarning

    columns = _columns(examples.inputs, measure)
    mean, spread = columns.mean(axis=0), columns.std(axis=0)
    # A feature that never varied has no known effect.
    spread = np.where(spread > 1e-9, spread, np.inf)
    estimator = build()
    with warnings.catch_warnings(), threadpool_limits(1):
        # The MLP's iteration limit is its early stopping.
        warnings.simplefilter("ignore", ConvergenceWarning)
        estimator.fit(
            (columns - mean) / spread, examples.badness[target], sample_weight=examples.weights
        )
    return _Estimated(estimator, measure, mean, spread)


def _columns(inputs: Inputs, measure: str) -> Floats:
    pool = inputs.n_ac * inputs.samples_per_client
    steps = inputs.rounds * inputs.steps_per_round
    sizes = (inputs.n_ac, inputs.n_sc, inputs.samples_per_client, inputs.rounds, pool, steps)
    return np.column_stack([*np.log(sizes), np.log(inputs.classes), inputs.difficulty(measure)])


_FITS: dict[str, Callable[[Examples, Target, str], Model]] = {
    "scaling-law": fit_scaling_law,
    **{name: partial(_fit_estimator, build) for name, build in _ESTIMATORS.items()},
}
REGRESSORS = tuple(_FITS)
