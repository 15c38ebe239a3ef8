import numpy as np
import pytest
from fedmoo_app.surrogate.pilot import Calibrated, averaged_observation, pilot_runs, pilot_share

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.records.plan import Observation
from fedmoo_app.records.surrogate_file import TARGETS
from fedmoo_app.surrogate.planner import make_plan
from fedmoo_app.surrogate.predictor import from_badness


@pytest.fixture
def prior(ask, predictor, smooth):
    return predictor(ask(), smooth)


def observed(prior, question, worse_by):
    def seen(run):
        forecast = prior.predict(question.traits, question.designs(run.n_ac, run.n_sc, run.rounds))
        badness = {t: forecast.badness(t) + worse_by(run) for t in TARGETS}
        return Observation(
            **run.plain() | {t: from_badness(t, value)[0] for t, value in badness.items()}
        )

    runs = pilot_runs(question)
    return [seen(each) for run in runs for each in (run, averaged_observation(run, 0, 0))]


@pytest.mark.parametrize("downlink", ["broadcast", "selected"])
@pytest.mark.parametrize(("partitions", "rounds"), [(5, 200), (10, 200), (80, 30), (10_000, 200)])
def test_a_pilot_costs_under_five_percent(ask, downlink, partitions, rounds):
    question = ask(
        partitions=partitions, config={"num-server-rounds": rounds, "downlink": downlink}
    )
    runs = pilot_runs(question)
    assert len(set(runs)) == 2
    assert all(2 <= run.n_sc <= run.n_ac <= partitions for run in runs)
    updates = sum(run.n_sc * run.rounds for run in runs)
    assert updates < 0.05 * partitions * rounds
    assert pilot_share(question, runs) == pytest.approx(updates / (partitions * rounds))


@pytest.mark.parametrize(("partitions", "rounds"), [(3, 1000), (10, 20), (1000, 3)])
def test_an_impossible_pilot(ask, partitions, rounds):
    with pytest.raises(FedmooError, match="No pilot fits"):
        pilot_runs(ask(partitions=partitions, config={"num-server-rounds": rounds}))


def test_expected_scores_change_nothing(ask, prior):
    same = Calibrated(prior, ask(), observed(prior, ask(), lambda run: 0))
    job = ask().traits, ask().designs([2, 20, 80], [2, 5, 80])
    for target in TARGETS:
        expected = prior.predict(*job).badness(target)
        assert same.predict(*job).badness(target) == pytest.approx(expected)


def test_the_level_follows_the_pilot(ask, prior):
    worse = Calibrated(prior, ask(), observed(prior, ask(), lambda run: 0.5))
    job = ask().traits, ask().designs([20, 80], [5, 80])
    shift = np.log(worse.predict(*job).loss / prior.predict(*job).loss)
    assert np.all((shift > 0.45) & (shift < 0.5))


def test_unlike_clients_call_for_a_larger_cohort(ask, prior):
    question = ask(goal="keep:0.99", is_iid=False)
    adjusted = Calibrated(prior, question, observed(prior, question, lambda run: 2 / run.n_sc))
    before, after = make_plan(question, prior), make_plan(question, adjusted)
    assert after.chosen.n_sc > 2 * before.chosen.n_sc
    assert after.calibrated


def test_a_diverged_pilot(ask, prior):
    with pytest.raises(FedmooError, match="diverged"):
        Calibrated(
            prior, ask(), [Observation(n_ac=4, n_sc=2, rounds=10, loss=np.nan, accuracy=0.1)]
        )
