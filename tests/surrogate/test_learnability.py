import numpy as np
import pytest
from sklearn.linear_model import Ridge

from fedmoo_app.records.traits import Learnability
from fedmoo_app.surrogate.probe import learnability
from fedmoo_app.surrogate.probe.learnability import measure_learnability, shrunk
from fedmoo_app.surrogate.probe.skew import label_skew, target_skew
from fedmoo_app.surrogate.site_scores import pooled_learnability

RNG = np.random.default_rng(0)


@pytest.mark.parametrize("features", [5, 60])
def test_left_out_residuals_are_those_of_refitting_without_each_sample(features):
    x, y = RNG.normal(size=(30, features)), RNG.normal(size=(30, 2))
    penalty = learnability._PENALTIES[3] * x.var(axis=0).sum()
    refits = [
        y[n] - Ridge(penalty).fit(np.delete(x, n, 0), np.delete(y, n, 0)).predict(x[[n]])[0]
        for n in range(30)
    ]
    np.testing.assert_allclose(learnability._left_out(x, y)[3], refits, atol=1e-6)


def stripes(shape, count=600):
    """Waves of either of two lengths, at any phase: no linear model tells them apart."""
    y, phase = np.arange(count) % 2, RNG.uniform(0, 7, (count, 1))
    waves = np.sin(np.arange(shape[0]) * (0.8 + 1.2 * y[:, None]) + phase)
    x = waves.reshape(count, -1, *[1] * (len(shape) - 1)) + RNG.normal(0, 0.3, (count, *shape))
    return shrunk(x), y


@pytest.mark.parametrize("shape", [(40, 2), (16, 50, 3), (10, 5, 5, 1)])
def test_convolutions_see_what_a_linear_probe_cannot(shape):
    found = measure_learnability(*stripes(shape), "accuracy", "convolved")
    assert found.errors[-1] < 0.1 < 0.7 < found.linear_error


def test_noise_is_as_good_as_a_constant_guess_and_a_curve_falls():
    x = RNG.normal(size=(1600, 30))
    noise = measure_learnability(shrunk(x), RNG.normal(size=1600), "r2", "dense")
    assert noise.errors[-1] == pytest.approx(1, abs=0.02)
    few, some, many = measure_learnability(shrunk(x), x[:, :8].argmax(1), "accuracy", "none").errors
    assert few > some > many


def test_curvature_is_a_patchs_size_for_flat_images_and_1_for_noise():
    y, flat = np.arange(400) % 2, RNG.choice([-1.0, 1.0], (400, 1, 1, 1)) * np.ones((9, 9, 3))
    assert measure_learnability(shrunk(flat), y, "accuracy", "convolved").curvature == 75
    noise = shrunk(RNG.normal(size=(400, 30, 30, 1)))
    assert measure_learnability(noise, y, "accuracy", "convolved").curvature == pytest.approx(
        1, abs=0.1
    )


def test_a_rare_class_is_judged_by_how_well_it_is_ranked():
    y = (np.arange(1000) % 20 == 0) * 1
    x = shrunk(np.random.default_rng(1).normal(size=(1000, 4)) + 0.6 * y[:, None])
    by_accuracy, by_rank = (measure_learnability(x, y, m, "none") for m in ("accuracy", "auc"))
    assert by_rank.is_ranked and by_rank.errors[-1] < 0.6 < 0.9 < by_accuracy.errors[-1]


def test_too_little_gives_no_score():
    x = shrunk(RNG.normal(size=(40, 3)))
    assert measure_learnability(x, np.zeros(40, int), "accuracy", "dense") is None
    assert measure_learnability(x[:9], np.arange(9) % 2, "accuracy", "dense") is None
    assert measure_learnability(0 * x, np.arange(40) % 2, "accuracy", "dense").errors[-1] >= 1


def test_skew_is_0_for_an_even_deal_however_small_the_clients_and_1_for_one_class_each():
    assert label_skew(RNG.multinomial(4, np.full(10, 0.1), 3000)) < 0.01
    assert label_skew(50 * np.eye(4, dtype=int)) == 1
    sizes, means = np.full(4, 10**6), np.array([[-1.0], [1], [-1], [1]])
    assert target_skew(sizes, means, np.ones((4, 1))) == pytest.approx(0.5, abs=1e-3)
    assert target_skew(sizes, 0 * means, 0 * means) == 0


def test_sites_scores_pool_by_their_samples_and_impossible_ones_are_left_out():
    def scores(samples, error):
        errors = dict.fromkeys(("probe_16", "probe_4", "probe_1", "probe_linear"), error)
        return errors | {"probe_samples": samples, "curvature": 9}

    bad = [None, {"csg": 1}, scores(100, -1), scores(0, 0.1), scores(100, float("nan"))]
    assert pooled_learnability(bad, False) is None
    one = Learnability(samples=300, errors=(0.2, 0.2, 0.2), linear_error=0.2, curvature=9)
    assert pooled_learnability([*bad, scores(300, 0.2)], False) == one
    assert 0.2 < pooled_learnability([scores(300, 0.2), scores(30, 0.8)], False).errors[0] < 0.25


def test_the_probes_scores_do_not_depend_on_the_cores(monkeypatch):
    rng, found = np.random.default_rng(0), []
    x, y = shrunk(rng.normal(size=(230, 12, 12, 1))), rng.normal(size=230)
    for cores in (1, 4):
        monkeypatch.setattr(f"{measure_learnability.__module__}.usable_cores", lambda n=cores: n)
        found.append(measure_learnability(x, y, "r2", "convolved"))
    assert found[0] == found[1]
