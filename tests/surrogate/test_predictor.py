"""One planner serves every predictor, at both scopes."""

from dataclasses import replace

import numpy as np
import pytest

from fedmoo_app.runs.planning.question import question_of
from fedmoo_app.runs.planning.traits import traits_of
from fedmoo_app.runs.setup import set_up
from fedmoo_app.settings import all_keys, parse_settings
from fedmoo_app.surrogate import keys
from fedmoo_app.surrogate.planner import make_plan
from fedmoo_app.surrogate.predictor import BadnessErrors, Forecast, ScorePredictor
from fedmoo_app.surrogate.rules import CautiousRule

PLANNABLE = frozenset(name for name, key in all_keys().items() if key.planned)


class MoreUpdatesAreBetter(ScorePredictor):
    def __init__(self):
        self.errors, self.regressors = BadnessErrors((-0.1, 0.1), (-0.1, 0.1), None), {}

    def predict(self, traits, designs):
        error = 0.05 + 1 / np.sqrt(4 + designs.n_sc * designs.rounds)
        return Forecast(loss=2 * error, score=1 - error)

    def warnings(self, question, chosen):
        return ["It is made up."]


@pytest.fixture(scope="module")
def questions():
    setup = set_up(parse_settings({"num-partitions": 12, "budget-mb": 60, "device": "cpu"}))
    traits = traits_of(setup)
    return {scope: question_of(setup, traits, scope) for scope in ("counts", "all")}


@pytest.mark.parametrize("scope", ["counts", "all"])
def test_a_new_predictor_gets_every_goal(questions, scope):
    question = replace(questions[scope], goal="keep:0.97")
    plan = make_plan(question, MoreUpdatesAreBetter())
    front, best = plan.front, plan.front[-1].predicted_accuracy
    assert plan.warnings == ("It is made up.",) and front[-1].megabytes <= 60
    assert plan.chosen == next(point for point in front if point.accuracy_kept >= 0.97) != front[0]
    enough = next(point for point in front if 1.001 * point.predicted_accuracy >= best)
    if scope == "counts":
        assert plan.diminishing_returns == enough
    else:
        assert front[0].megabytes < plan.diminishing_returns.megabytes <= enough.megabytes
    assert plan.trade_off == min(
        front, key=lambda point: point.cost_percent**2 + (100 * point.predicted_loss) ** 2
    )
    assert plan.chosen.settings.keys() <= PLANNABLE - question.fixed | question.presets.keys()


def test_a_plan_of_the_counts_is_a_question_with_the_other_keys_fixed(questions):
    assert PLANNABLE - questions["counts"].fixed == set(keys.COUNTS)
    assert not questions["all"].fixed


def test_a_rule_predicts_nothing_and_recommends_a_design(questions):
    question, rule = questions["counts"], CautiousRule("a made-up job", start_bytes=0)
    assert rule.predict(question.traits, question.designs(12, 2)) is None
    chosen = make_plan(question, rule).chosen
    assert chosen.n_ac == 12 and chosen.predicted_accuracy is None
    assert question.total_bytes(12, chosen.n_sc) <= 60e6 < question.total_bytes(12, chosen.n_sc + 1)
