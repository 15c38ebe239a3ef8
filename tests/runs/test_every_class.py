"""No planned pool lacks a class, and a plan that cannot avoid it predicts nothing."""

from dataclasses import replace

import numpy as np
import pytest

import fedmoo_app
from fedmoo_app.base.log import silent
from fedmoo_app.runs.job import prepare
from fedmoo_app.settings import parse_settings, run_config
from fedmoo_app.strategies.selectors import SELECTORS, build_selector
from fedmoo_app.strategies.selectors.class_cover import smallest_cover
from fedmoo_app.strategies.selectors.enrolment import Admission
from fedmoo_app.strategies.selectors.uniform import Uniform

pytestmark = pytest.mark.slow

PAIRS = {"partition": "labels:2,8/4,9/1,6/3,7/0,5", "num_partitions": 5, "device": "cpu"}
PAIRS["plan_scope"] = "counts"


class FirstClients(Uniform):
    def enrol(self):
        return np.arange(self.enrolment.n_ac)


def job_of(**keys):
    return prepare(parse_settings(run_config({}, keys)), silent)


def classes_in_pool(job):
    return np.count_nonzero(job.federation.roster.label_counts[job.server.selector.pool].sum(0))


def test_five_clients_of_two_digits_all_train_and_reach_the_prediction(tmp_path):
    summary = fedmoo_app.run(**PAIRS, output_dir=tmp_path / "run", log=silent)
    assert (summary["n_ac"], summary["n_sc"], summary["warnings"]) == (5, 5, [])
    assert summary["test"]["accuracy"] > max(
        0.94, summary["plan"]["chosen"]["accuracy_interval"][0]
    )


@pytest.mark.parametrize(
    "keys",
    [
        {"budget_mb": 30, "selector": "uniform"},
        {"budget_mb": 0.06, "plan_scope": "all", "downlink": "broadcast"},
        # A job without predictions, whose budget would otherwise cut the pool before the rounds.
        {"budget_mb": 2, "model": "mlp", "input_kind": "raw"},
    ],
    ids=str,
)
def test_a_budget_that_can_pay_for_every_class_does(keys, tmp_path):
    if "input_kind" in keys:
        x, y = np.random.default_rng(0).normal(size=(400, 4, 8)), np.arange(400) % 10
        np.savez(tmp_path / "signals.npz", x=x, y=y)
        keys = keys | {"dataset": str(tmp_path / "signals.npz")}
    job = job_of(**PAIRS | {"num_partitions": 20} | keys)
    assert classes_in_pool(job) == 10 and job.counts.n_ac < 20
    assert all(point.n_ac >= 5 for point in getattr(job.counts.plan, "front", ()))


def test_a_class_of_one_sample_is_enrolled_from_an_even_deal(tmp_path):
    rng, y = np.random.default_rng(0), np.arange(1200) % 2
    y[:3] = 2, 3, 4
    x = rng.normal(size=(1200, 4)) + 3 * y[:, None]
    np.savez(tmp_path / "a.npz", x_train=x, y_train=y, x_test=x[3:99], y_test=y[3:99])
    keys = {"num_partitions": 60, "validation_fraction": 0, "model": "mlp", "plan_scope": "counts"}
    job = job_of(dataset=str(tmp_path / "a.npz"), **keys)
    assert classes_in_pool(job) == 5 and job.counts.n_ac < 60


@pytest.mark.parametrize(
    ("keys", "limit"), [({"n_ac": 3}, "n-ac=3"), ({"budget_mb": 16}, "The budget")], ids=str
)
def test_a_limit_that_leaves_classes_out_is_named_and_nothing_is_predicted(keys, limit):
    job = job_of(**PAIRS, **keys)
    plan = job.counts.plan
    assert plan.chosen.predicted_accuracy is None and plan.warnings[0].startswith(limit)
    assert "cannot learn class" in job.warnings[0] and "at least 5" in job.warnings[0]
    assert classes_in_pool(job) == 2 * job.counts.n_ac < 10


def test_a_selector_that_enrols_by_its_own_rule_is_given_everyone():
    keys = {"partition": "dirichlet:0.1", "num_partitions": 12, "plan_scope": "counts"}
    assert job_of(**keys, selector=f"{__name__}:FirstClients").counts.n_ac == 12


def test_a_class_of_excluded_clients_alone_is_named():
    (warning,) = job_of(**PAIRS, excluded_clients="0", n_ac=4, n_sc=2).warnings
    assert warning.startswith("Only excluded-clients have samples of class 2, 8")


@pytest.mark.parametrize("name", SELECTORS)
def test_every_selector_enrols_every_class_that_it_has_room_for(enrol, name):
    counts = np.tile(np.eye(4, dtype=int) * 10, (5, 1))
    for seed in range(5):
        pool = build_selector(name, enrol(counts, 4, 2, seed=seed)).pool
        assert len(pool) == 4 and counts[pool].sum(axis=0).all()


def test_a_pool_that_lacks_nothing_is_the_random_one_and_a_resumed_pool_stays(enrol):
    counts = np.tile(np.eye(4, dtype=int) * 10, (5, 1))
    ample = Uniform(enrol(counts, 16, 2))
    assert ample.pool.tolist() == sorted(ample.candidates()[:16])
    drawn = np.sort(ample.candidates()[:4])
    assert not counts[drawn].sum(axis=0).all()
    resumed = replace(enrol(counts, 4, 2), resumed_pool=drawn)
    assert Uniform(resumed).pool.tolist() == drawn.tolist()


def test_the_smallest_cover_beats_the_greedy_one_and_has_the_required_clients():
    sets = [(0, 1, 3, 4), (0, 1, 2), (3, 4, 5), (0,)]
    holds = np.array([np.isin(range(6), each) for each in sets])
    nobody, everyone = np.zeros(4, bool), np.ones(4, bool)
    assert sorted(smallest_cover(holds, Admission(nobody, everyone))) == [1, 2]
    assert sorted(smallest_cover(holds, Admission(np.arange(4) == 3, everyone))) == [1, 2, 3]


def test_sites_are_enrolled_by_the_classes_that_they_name(make_grid, on_grid, tmp_path):
    nodes = []
    for number, name in enumerate("abcdef"):
        y = np.arange(100) % 2 + 2 * (name == "f")
        x = np.random.default_rng(number).normal(size=(100, 4)) + y[:, None]
        np.savez(tmp_path / f"{name}.npz", x=x, y=y, class_names=np.array(list("wxyz")))
        nodes.append({"data-path": str(tmp_path / f"{name}.npz")})
    config = {"sites": "6", "n-ac": 2, "n-sc": 2, "num-server-rounds": 1, "selector": "uniform"}
    summary = on_grid(make_grid(nodes), config | {"model": "mlp"}).summary
    assert "f" in summary["clients"] and len(summary["clients"]) == 2
