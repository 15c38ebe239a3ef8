import numpy as np
import pytest

from fedmoo_app.records.surrogate_file import TARGETS
from fedmoo_app.surrogate.paper.features import examples_of, inputs_of
from fedmoo_app.surrogate.paper.regressors import REGRESSORS, fit_model
from fedmoo_app.surrogate.paper.scaling_law import PRIOR, _law, _sizes
from fedmoo_app.surrogate.predictor import from_badness


@pytest.fixture
def inputs(ask, predictor, smooth):
    question = ask()
    return lambda *run: predictor(question, smooth).inputs(question.traits, question.designs(*run))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("regressor", REGRESSORS)
def test_every_regressor_learns_and_repeats_itself(points, regressor, target):
    first, second = (
        fit_model(examples_of(order), target, regressor, "auls").predict(inputs_of(points))
        for order in (points, points[::-1])
    )
    measured = np.array([getattr(point, target) for point in points])
    assert np.mean((from_badness(target, first) - measured) ** 2) < 0.1 * measured.var()
    assert np.array_equal(first, second)


@pytest.mark.parametrize("target", TARGETS)
def test_the_law_is_monotone_whatever_its_coefficients(inputs, target):
    counts = np.unique(np.geomspace(2, 10_000, 25).round())
    n_ac, n_sc = np.meshgrid(counts, counts, indexing="ij")
    sizes = _sizes(inputs(n_ac.ravel(), np.minimum(n_sc, n_ac).ravel()))
    for draw in np.random.default_rng(0).normal(PRIOR[:, 0], 1, (50, len(PRIOR))):
        badness = _law(target, draw[:, None], sizes).reshape(n_ac.shape)
        assert np.isfinite(badness).all()
        assert max(np.diff(badness, axis=0).max(), np.diff(badness, axis=1).max()) < 1e-12


def test_the_law_finds_the_shape_of_an_unseen_dataset(smooth, inputs, truth):
    n_ac, n_sc = np.array([(3, 2), (10, 4), (30, 5), (80, 80), (10_000, 10_000)]).T
    predicted = from_badness("accuracy", smooth.models["accuracy"].predict(inputs(n_ac, n_sc)))
    expected = truth(0.7, n_ac, n_sc, 100, 200)["accuracy"]
    assert (predicted / predicted[3])[:3] == pytest.approx((expected / expected[3])[:3], abs=0.01)
    assert predicted == pytest.approx(expected, abs=0.03)


def test_a_small_pool_hurts_a_long_run_more(smooth, inputs):
    badness = smooth.models["loss"].predict(inputs([2, 80] * 2, [2] * 4, [5, 5, 200, 200]))
    assert badness[0] - badness[1] < (badness[2] - badness[3]) / 2
