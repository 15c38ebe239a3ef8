"""Quantiles from sketches: how close they are, and that they give away no single value."""

import numpy as np
import pytest

from fedmoo_app.data.sites.quantiles import Sketch, quantiles, sketch

QUARTILES = (0.25, 0.5, 0.75)
DRAWS = {
    "normal": lambda rng, n: rng.normal(size=n),
    "heavy tail": lambda rng, n: rng.lognormal(0, 3, n),
    "time stamps": lambda rng, n: 1.7e9 + 1e4 * rng.random(n),
    "tiny": lambda rng, n: 1e-9 * rng.exponential(size=n),
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_pooled_quartiles_lie_within_a_percentile_of_the_exact_ones(draw):
    values = draw(np.random.default_rng(0), 3000)
    # One site has only low values, and the others differ in size.
    low = values < np.quantile(values, 0.3)
    sites = [values[low], values[~low][:200], values[~low][200:]]
    found = quantiles([sketch(each, 5) for each in sites], QUARTILES)
    assert [(values < each).mean() for each in found] == pytest.approx(QUARTILES, abs=0.01)


def test_discrete_columns_keep_their_values():
    rng = np.random.default_rng(0)
    sites = [rng.choice([0.0, 1.0, 7.0], 400, p=[0.3, 0.4, 0.3]) for _ in range(3)]
    assert quantiles([sketch(each, 5) for each in sites], QUARTILES) == [0, 1, 7]


@pytest.mark.parametrize("least", [0, 5, 12])
@pytest.mark.parametrize("count", [48, 49, 101, 777])
def test_one_value_moves_no_knot_by_more_than_its_share(count, least):
    """The values are far apart, so a knot that followed one of them would show it."""
    values = 1000.0 * np.arange(count)
    knots = np.array(sketch(values, least).knots)
    for row in range(0, count, 1 + count // 101):
        moved = values.copy()
        moved[row] += 900
        changes = np.array(sketch(moved, least).knots) - knots
        assert np.count_nonzero(changes) <= 1 and changes.max() <= 900 / max(least, 5) + 100
    extreme = np.r_[-1e9, values[1:-1], 1e9]
    assert sketch(extreme, least).knots == knots.tolist()


def test_rare_values_beside_a_common_one_stay_hidden():
    for zeros in range(14, 20):
        values = np.r_[np.zeros(zeros), 4062 + 17 * np.arange(20 - zeros)]
        assert sketch(values, 5).knots == [0, 0, 0]


def test_too_few_values_give_no_quantiles_and_gaps_do_not_count():
    few = sketch(np.r_[np.arange(19.0), np.full(50, np.nan)], 5)
    assert few == Sketch(19, []) and quantiles([few], QUARTILES) == []
    assert not sketch(np.arange(39.0), 10).knots and sketch(np.arange(40.0), 10).knots
