import math

import numpy as np
import pytest
from prv_accountant import GaussianMechanism, PoissonSubsampledGaussianMechanism, PRVAccountant
from scipy import stats

from fedmoo_app.privacy.accounting import Accountant
from fedmoo_app.privacy.clipping import deviations
from fedmoo_app.privacy.randomness import secret_stream
from fedmoo_app.protocol.protection import Noising

pytestmark = pytest.mark.slow


def independent(noise, rate, steps, delta, near, statistics=None):
    mechanisms, counts = [PoissonSubsampledGaussianMechanism(rate, noise)], [steps]
    if statistics:
        mechanisms, counts = [*mechanisms, GaussianMechanism(statistics)], [steps, 1]
    accountant = PRVAccountant(mechanisms, near / 200, delta / 1000, counts)
    return accountant.compute_epsilon(delta, counts)[1]


@pytest.mark.parametrize(
    ("epsilon", "delta", "rate", "steps"),
    [(1, 1e-5, 0.05, 100), (8, 1e-6, 0.2, 300), (0.3, 1e-5, 0.01, 1000), (4, 1e-3, 1, 20)],
)
def test_the_noise_spends_its_epsilon_by_another_accountant(epsilon, delta, rate, steps):
    accountant = Accountant(epsilon, delta, rate, 1)
    noise = accountant.noise_for(steps)
    assert 0.98 * epsilon < accountant.spent(noise, steps) <= epsilon
    expected = independent(noise, rate, steps, delta, epsilon)
    assert accountant.spent(noise, steps) == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize(
    "changes",
    [
        {"privacy": "client"},
        {"privacy": "client", "client_costs": "lognormal:1"},
        {"privacy": "client", "secure_aggregation": True},
        {"privacy": "sample", "local_epochs": 2, "batch_size": 16},
    ],
)
def test_a_summarys_figures_give_its_epsilon(fit, changes):
    common = {"model": "mlp", "num_partitions": 12, "samples_per_client": 40, "n_ac": 12, "n_sc": 4}
    own = fit(**common, epsilon=3, num_server_rounds=6, **changes)["privacy"]
    figures = (own[key] for key in ("noise_multiplier", "sampling_rate", "steps"))
    delta, statistics = own["delta"] - own["statistics_delta"], own["statistics_noise_multiplier"]
    assert own["epsilon"] == pytest.approx(independent(*figures, delta, 3, statistics), rel=0.02)
    assert 2.9 < own["epsilon"] <= 3 and own["private"] and own["unit"] == changes["privacy"]
    # The dearest client is drawn least. Under masks, and for samples, clients take two turns each.
    expected = {"secure_aggregation": (1, 2), "local_epochs": (1 / 3, 12)}
    if "client_costs" in changes:
        assert own["sampling_rate"] > 0.45
    else:
        due = next((expected[key] for key in expected.keys() & changes), (1 / 3, 6))
        assert (own["sampling_rate"], own["steps"]) == due


def test_the_most_turns_are_the_last_within_the_budget():
    accountant = Accountant(2, 1e-5, 0.1, 3)
    turns = accountant.most_turns(2.0)
    assert accountant.spent(2.0, turns) <= 2 < accountant.spent(2.0, turns + 1)


def test_an_adaptive_clip_is_paid_for():
    total, count = deviations(Noising("", 3.0, True, 1.7, 1, 1, 1))
    assert math.hypot(3.0 / total, 0.5 / count) == pytest.approx(1 / 1.7)


def test_the_noise_is_normal_and_only_a_privacy_seed_repeats_it():
    def drawn(seed, server_round=1):
        return secret_stream(seed, "noise", server_round).normal(50_000)

    assert stats.kstest(drawn("a"), "norm").pvalue > 0.01
    assert np.array_equal(drawn("a"), drawn("a")) and not (drawn("a") == drawn("a", 2)).any()
    assert not (drawn("") == drawn("")).any()
