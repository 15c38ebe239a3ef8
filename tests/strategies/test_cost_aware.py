import itertools
from dataclasses import replace

import numpy as np
import pytest

from fedmoo_app.strategies.selectors.cheap_pool import thin_classes
from fedmoo_app.strategies.selectors.cost_aware import CostAware
from fedmoo_app.strategies.selectors.uniform import Uniform


def weights_by_round(selector, rounds):
    weights = np.zeros((rounds, len(selector.enrolment.roster)))
    for number, row in enumerate(weights, 1):
        if len(present := selector.enrolment.present(selector.pool, number)):
            cohort = selector.select(number, present, None)
            assert len(cohort) == min(len(present), selector.enrolment.n_sc)
            row[list(cohort)] = list(cohort.values())
    return weights


@pytest.mark.parametrize("availability", [[1] * 5, [0.3, 1, 0.5, 0.9, 0.6]])
def test_each_client_weighs_its_share_of_the_data_on_average(enrol, availability):
    sizes = np.array([10, 20, 30, 40, 100])
    costs = {"price": [0.1, 1, 9, 2, 30], "availability": availability}
    weights = weights_by_round(CostAware(enrol(sizes, 5, 2, costs)), 2500)
    error = weights.std(axis=0) / np.sqrt(len(weights))
    assert (np.abs(weights.mean(axis=0) - sizes / 200) < 3.5 * error).all()
    assert error.max() < 0.015


def test_probabilities_go_with_data_over_the_root_of_the_price(enrol):
    selector = CostAware(enrol([10, 10, 20, 10], 4, 1, {"price": [1, 4, 4, 16]}))
    np.testing.assert_allclose(selector.probabilities, np.array([4, 2, 4, 1]) / 11)


def test_nobody_starves_beside_free_clients(enrol):
    selector = CostAware(enrol([10] * 4, 4, 2, {"price": [0, 0, 1, 1e9]}))
    np.testing.assert_allclose(selector.probabilities, [0.95, 0.95, 0.05, 0.05])
    assert (weights_by_round(selector, 200) > 0).any(axis=0).all()


def test_lognormal_prices_cost_a_share_of_uniforms_spend_that_theory_predicts(enrol):
    enrolment = enrol([10] * 10_000, 10_000, 50, client_costs="lognormal:1")
    price = enrolment.costs.price
    spend = CostAware(enrolment).probabilities @ price
    assert spend / (50 * price.mean()) == pytest.approx(np.exp(-0.5), abs=0.02)


def test_without_prices_an_iid_pool_is_uniforms(enrol):
    enrolment = enrol([10, 11] * 10, 7, 2)
    assert np.array_equal(CostAware(enrolment).pool, Uniform(enrolment).pool)


def test_the_pool_is_the_cheapest_for_each_sample_that_is_there(enrol):
    costs = {"price": [1, 1, 3, 2, 9], "availability": [1, 0.1, 1, 1, 1]}
    assert CostAware(enrol([10, 10, 60, 10, 10], 2, 1, costs)).pool.tolist() == [0, 2]


def test_a_dear_class_is_neither_dropped_nor_left_a_token_share(enrol):
    counts = [[50, 0], [50, 0], [49, 1], [50, 0], [0, 50], [0, 50]]
    costs = {"price": [1, 2, 3, 4, 900, 800]}
    assert CostAware(enrol(counts, 3, 1, costs, partition="dirichlet:1")).pool.tolist() == [0, 1, 5]


@pytest.mark.parametrize("seed", range(4))
def test_the_covering_pool_is_the_cheapest_by_brute_force(enrol, seed):
    rng = np.random.default_rng(seed)
    counts = np.array([rng.multinomial(100, p) for p in rng.dirichlet([0.2] * 4, 12)])
    price = rng.lognormal(size=12)
    enrolment = enrol(counts, 5, 1, {"price": price}, partition="dirichlet:0.2", required_clients=3)
    pools = [np.array(pool) for pool in itertools.combinations(range(12), 5) if 3 in pool]
    fair = [pool for pool in pools if not len(thin_classes(enrolment, pool))]
    assert CostAware(enrolment).pool.tolist() == min(fair, key=lambda p: price[p].sum()).tolist()


def test_a_pool_too_small_for_every_class_is_warned_of(train):
    labels = {"partition": "labels:0,1/2,3/4,5/6,7/8,9", "num_partitions": 5, "n_ac": 4}
    run = train(**labels, client_costs="lognormal:1", num_server_rounds=1)
    assert "few or no samples of class" in run.log


def test_the_log_names_prices_only_if_there_are_any(train):
    assert "price" not in train(num_server_rounds=1).log
    assert "price per MB" in train(num_server_rounds=1, client_costs="lognormal:1").log


def test_spend_and_modelled_time_by_hand(train, tmp_path):
    costs = tmp_path / "costs.csv"
    costs.write_text("client,price,bandwidth,speed\n0,2,8,10\n1,5,0.08,1000\n")
    run = train(client_costs=str(costs), num_partitions=2, n_ac=2, num_server_rounds=3)
    model_mb = run.weights.nbytes / 1e6
    assert run.ledger.spend == pytest.approx((2 + 5) * (3 * 2 + 1) * model_mb)
    size = run.server.enrolment.roster.sizes[0]
    slowest = max(2 * model_mb + size / 10, 200 * model_mb + size / 1000)
    assert run.records[0]["modelled_seconds"] == pytest.approx(slowest)
    assert run.ledger.modelled_seconds == pytest.approx(3 * slowest + 100 * model_mb)


def test_many_classes_are_covered_by_swaps_at_nearly_the_programmes_price(enrol, monkeypatch):
    rng = np.random.default_rng(0)
    counts, price = rng.multinomial(100, rng.dirichlet([0.1] * 40, 200)), rng.lognormal(size=200)
    dearest = int(price.argmax())
    enrolment = enrol(
        counts, 30, 1, {"price": price}, partition="dirichlet:1", required_clients=dearest
    )
    swapped = CostAware(enrolment).pool
    assert (
        len(thin_classes(enrolment, np.argsort(price)[:30]))
        > 0
        == len(thin_classes(enrolment, swapped))
    )
    assert len(swapped) == 30 and dearest in swapped
    monkeypatch.setattr("fedmoo_app.strategies.selectors.cheap_pool._MOST_CLASSES_SOLVED", 40)
    solved = CostAware(enrolment).pool
    assert price[swapped].sum() < 1.2 * price[solved].sum()
    monkeypatch.undo()
    assert np.array_equal(CostAware(replace(enrolment, resumed_pool=solved)).pool, solved)


def test_a_weight_that_overshoots_is_warned_of(train, tmp_path):
    (costs := tmp_path / "costs.csv").write_text("client,price\n0,0\n1,0\n2,0\n3,1\n")
    settings = {"client_costs": str(costs), "num_partitions": 4, "n_ac": 4, "num_server_rounds": 1}
    assert "multiplied by up to 5.0" in train(**settings, n_sc=2).log
    assert "multiplied" not in train(**settings, n_sc=4).log
