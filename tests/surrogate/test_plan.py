import json
import random

import numpy as np
import pytest

import fedmoo_app
from fedmoo_app.base.cost import modelled_bits
from fedmoo_app.base.errors import SettingError
from fedmoo_app.base.traffic import Traffic
from fedmoo_app.records.design_point import Complexity
from fedmoo_app.records.surrogate_file import TARGETS
from fedmoo_app.surrogate.predictor import Forecast
from fedmoo_app.surrogate.search.counts import CountSpace, Landscape

pytestmark = pytest.mark.slow


@pytest.fixture
def exhaustive(predictor):
    def every_pair(question, surrogate):
        """Cost %, loss and accuracy of every allowed pair."""
        clients = question.traits.clients
        n_ac, n_sc = np.array(np.tril_indices(clients - 1)) + 2
        transfers = n_sc + (n_ac if question.downlink == "broadcast" else n_sc)
        allowed = transfers * 4000 * 200 <= question.budget_bytes
        allowed &= (n_ac == question.given("n-ac", n_ac)) & (n_sc == question.given("n-sc", n_sc))
        designs = question.designs(n_ac[allowed], n_sc[allowed])
        forecast = predictor(question, surrogate).predict(question.traits, designs)
        return 50 * transfers[allowed] / clients, forecast.loss, forecast.score

    return every_pair


@pytest.fixture(params=["smooth", "stepwise"])
def surrogate(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("downlink", ["broadcast", "selected"])
def test_the_genetic_search_matches_exhaustive_search(
    ask, surrogate, downlink, exhaustive, predictor
):
    question = ask(config={"downlink": downlink})
    cost, loss, _ = exhaustive(question, surrogate)
    landscape = Landscape(CountSpace.of(question), predictor(question, surrogate))
    solutions = landscape.bilevel_search()
    assert len(solutions) == 169
    for (w_cost, w_loss), pair in solutions.items():
        found = landscape.predict(np.array([pair]))
        value = w_cost * found.cost_percent[0] ** 2 + w_loss * (100 * found.loss[0]) ** 2
        assert value == pytest.approx((w_cost * cost**2 + w_loss * (100 * loss) ** 2).min())


@pytest.mark.parametrize("seed", range(3))
def test_evolution_alone_finds_one_pair_among_billions(ask, seed):
    """Its 12,000 draws, made blindly, miss by a median of 0.04 and pass one time in twenty."""
    bottom = np.log([7000, 40])

    def distance(n_ac, n_sc):
        return np.hypot(np.log(n_ac) - bottom[0], np.log(n_sc) - bottom[1])

    class Bowl:
        def predict(self, traits, designs):
            return Forecast.from_badness(
                dict.fromkeys(TARGETS, distance(designs.n_ac, designs.n_sc))
            )

    question = ask(partitions=100_000, config={"seed": seed})
    landscape = Landscape(CountSpace.of(question), Bowl())
    # Without the descent, what is left is the genetic algorithm's own work.
    landscape.descend = lambda start, rank: start
    found = landscape.bilevel_search()[1e-3, 1e3]
    assert distance(*found) < 0.01


@pytest.mark.parametrize(
    "limits",
    [{}, {"budget_bytes": 30e6}, {"n_ac": 30}, {"n_sc": 7}, {"n_ac": 9, "n_sc": 9}],
)
def test_a_plan_matches_exhaustive_search(ask, surrogate, limits, exhaustive, planned):
    question = ask(goal="best", **limits)
    cost, loss, accuracy = exhaustive(question, surrogate)
    plan = planned(question, surrogate)
    assert plan.chosen.predicted_accuracy == pytest.approx(accuracy.max())
    value = plan.trade_off.cost_percent**2 + (100 * plan.trade_off.predicted_loss) ** 2
    assert value == pytest.approx((cost**2 + (100 * loss) ** 2).min())
    settled = [c for c, a in zip(cost, accuracy, strict=True) if a * 1.001 >= accuracy.max()]
    assert plan.diminishing_returns.cost_percent == pytest.approx(min(settled))
    front = [c for c in np.unique(cost) if loss[cost == c].min() < loss[cost < c].min(initial=99)]
    assert [point.cost_percent for point in plan.front] == pytest.approx(front)
    assert plan.trade_off in plan.front


@pytest.mark.parametrize("partitions", [2, 3, 80, 600])
def test_keep_is_the_cheapest_that_keeps(ask, smooth, partitions, exhaustive, planned):
    question = ask(goal="keep:0.99", partitions=partitions)
    cost, _, accuracy = exhaustive(question, smooth)
    chosen = planned(question, smooth).chosen
    assert chosen.cost_percent == pytest.approx(cost[accuracy >= 0.99 * accuracy.max()].min())
    assert chosen.accuracy_kept == pytest.approx(chosen.predicted_accuracy / accuracy.max())


def test_a_budget_overrules_keep_and_says_so(ask, smooth, planned):
    plan = planned(ask(goal="keep:0.999", budget_bytes=8e6), smooth)
    assert plan.chosen.megabytes == 8
    assert plan.chosen.accuracy_kept < 0.999
    assert "No run within the limits" in plan.warnings[0]


def test_ten_thousand_partitions(ask, smooth, predictor, planned):
    question = ask(partitions=10_000, goal="best", budget_bytes=800e6)
    plan = planned(question, smooth)
    n_sc = np.arange(2, 501)
    best = (
        predictor(question, smooth)
        .predict(question.traits, question.designs(1000 - n_sc, n_sc))
        .score.argmax()
    )
    assert (plan.chosen.n_ac, plan.chosen.n_sc) == (1000 - n_sc[best], n_sc[best])
    assert any("available clients" in warning for warning in plan.warnings)


def test_costs(ask):
    for downlink in ("broadcast", "selected"):
        bits = modelled_bits(56, 6, 1000, 200, downlink)
        assert 8 * ask(config={"downlink": downlink}).total_bytes(56, 6) == bits
    assert ask().cost_percent(56, 6) == 38.75
    packed = ask(traffic=Traffic(download=4000, upload=500, enrolment=4000))
    assert packed.cost_percent(80, 80) == 56.25
    assert packed.total_bytes(10, 2) == 200 * (10 * 4000 + 2 * 500) + 10 * 4000


def test_an_impossible_budget_names_one_that_works(ask, smooth, planned):
    traffic = Traffic(download=4000, upload=4000, enrolment=4001)
    with pytest.raises(SettingError, match=r"budget-mb=1\.0: the smallest possible .* 3\.209 MB"):
        planned(ask(budget_bytes=1e6, traffic=traffic), smooth)
    chosen = planned(ask(budget_bytes=3.209e6, traffic=traffic), smooth).chosen
    assert (chosen.n_ac, chosen.n_sc) == (2, 2)


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({"num_partitions": 1, "plan_scope": "counts"}, "num-partitions"),
        ({"n_ac": 21}, "n-ac"),
        ({"n_ac": 5, "n_sc": 6}, "n-sc"),
        ({"plan_goal": "keep:99"}, "plan-goal"),
        ({"plan_goal": "keep"}, "plan-goal"),
        ({"plan_goal": "cheap"}, "plan-goal"),
    ],
)
def test_a_bad_question(changes, key):
    with pytest.raises(SettingError, match=f"^{key}="):
        fedmoo_app.plan(**changes)


def test_a_plan_is_repeatable_json_and_leaves_random_alone(ask, smooth, truth, planned):
    state = random.getstate()
    plan = planned(ask(), smooth)
    assert random.getstate() == state
    random.random()
    assert plan == planned(ask(), smooth)
    assert json.loads(json.dumps(plan.plain(), allow_nan=False))["trade_off"]["n_ac"] > 2
    assert not plan.warnings
    chosen = plan.chosen
    assert f"{80 - chosen.n_ac} of 80 clients unused" in plan.notes[0]
    real = truth(0.7, chosen.n_ac, chosen.n_sc, 100, 200)
    assert chosen.loss_interval[0] < real["loss"] < chosen.loss_interval[1]
    assert chosen.accuracy_interval[0] < real["accuracy"] < chosen.accuracy_interval[1]
    kept = real["accuracy"] / truth(0.7, 80, 80, 100, 200)["accuracy"]
    assert chosen.kept_interval[0] < kept < chosen.kept_interval[1]


def test_warnings_name_what_the_points_do_not_cover(ask, smooth, planned):
    question = ask(
        config={
            "partition": "dirichlet:0.1",
            "model": "mlp",
            "codec": "fedpaq:4",
            "num-server-rounds": 1000,
        },
        samples=5,
        complexity=Complexity(8, 80, 40),
    )
    text = " ".join(planned(question, smooth).warnings)
    for phrase in ("dirichlet:0.1", "model=mlp", "fedpaq", "5 samples per", "1,000 rounds", "CSG"):
        assert phrase in text
