"""Choose the predictor that suits a job."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from fedmoo_app.base.errors import FedmooError, SettingError
from fedmoo_app.base.locations import expanded
from fedmoo_app.runs.clashes import is_guarded
from fedmoo_app.runs.planning.evidence import (
    beyond_evidence,
    is_predictable,
    novelty_of,
    outside_of,
)
from fedmoo_app.runs.planning.fine_tuning import FineTuningRule, is_fine_tuning
from fedmoo_app.runs.planning.guarded import GuardedRule
from fedmoo_app.runs.planning.traits import complexity_of
from fedmoo_app.runs.setup import Setup
from fedmoo_app.settings import DEFAULTS, Settings
from fedmoo_app.surrogate import keys
from fedmoo_app.surrogate.paper.fitting import Surrogate, fitted, read_surrogate_file
from fedmoo_app.surrogate.paper.predictor import RegressorPredictor
from fedmoo_app.surrogate.predictor import Predictor, ScorePredictor
from fedmoo_app.surrogate.probe.network import shipped_network
from fedmoo_app.surrogate.probe.outside import WIDEST, Outside
from fedmoo_app.surrogate.probe.predictors import NetworkPredictor, SmoothedNetwork
from fedmoo_app.surrogate.question import Question
from fedmoo_app.surrogate.rules import CautiousRule
from fedmoo_app.surrogate.search.counts import CountSpace


class Approach(NamedTuple):
    """A predictor, and the question as far as its evidence can answer it."""

    question: Question
    predictor: Predictor
    notes: Sequence[str] = ()


def approach_for(setup: Setup, question: Question) -> Approach:
    if is_guarded(setup.settings):
        return Approach(question, GuardedRule(setup))
    if question.scope == "counts":
        return _for_counts(setup, question)
    if is_fine_tuning(setup.settings):
        return Approach(question, FineTuningRule(setup))
    traits, network = question.traits, shipped_network()
    return Approach(question, NetworkPredictor(network, traits, outside_of(setup, traits, network)))


def smoothed_network(setup: Setup, question: Question) -> SmoothedNetwork:
    # Nearly all of the plain network's runs are of classifiers whose samples were dealt out.
    traits = question.traits
    is_plain = traits.metric == "accuracy" and not traits.is_natural
    is_plain = is_plain and not setup.settings.changed().keys() & keys.DEFAULT_IN_PLAIN_RUNS
    network = shipped_network("plain" if is_plain else "general")
    outside = outside_of(setup, traits, network)
    if question.are_classes_apart:
        # Nearly all measured runs of such a split are of other settings than the defaults.
        outside = Outside(
            ("clients that each hold at most half the classes", *outside.inputs), WIDEST
        )
    return SmoothedNetwork(network, traits, question.design_values, outside)


def _for_counts(setup: Setup, question: Question) -> Approach:
    settings, federation, traits = setup.settings, setup.federation, question.traits
    is_lazy = federation.data is not None and federation.data.dataset.is_lazy
    other_kind = beyond_evidence(settings, federation.schema, is_lazy)
    wants_regressors = bool(settings.surrogate or settings.regressor)
    if novelty := _reason_for_a_rule(setup, question, other_kind, wants_regressors):
        return Approach(question, CautiousRule(novelty, setup.start_bytes))

    surrogate = _surrogate(settings) if wants_regressors else None
    if not other_kind:
        points = surrogate.points if surrogate else ()
        question = replace(question, complexity=complexity_of(federation, points))
    predictor: ScorePredictor = (
        RegressorPredictor(surrogate, question, DEFAULTS)
        if surrogate
        else smoothed_network(setup, question)
    )
    notes = []
    # Smaller pools were measured closely only for classifiers whose samples are dealt at random.
    is_dealt = federation.iid or not (surrogate or traits.is_natural)
    may_shrink = is_dealt and not (other_kind or question.are_classes_apart)
    is_settled = question.given("n-ac") or question.given("n-sc") == traits.clients
    if not (may_shrink or is_settled or settings.megabytes):
        question = question.fixing("n-ac", traits.clients)
        notes.append("Every client is enrolled. Set n-ac or budget-mb for a smaller pool.")
    return Approach(question, predictor, notes)


def _reason_for_a_rule(
    setup: Setup, question: Question, other_kind: str, wants_regressors: bool
) -> str:
    """What keeps the counts from being predicted, or "". It refuses limits that allow no pair."""
    if wants_regressors and other_kind:
        return other_kind
    is_measured = is_predictable(setup, question.traits) and not question.is_warm
    if not (wants_regressors or is_measured):
        return novelty_of(setup, question.traits) or other_kind
    try:
        if question.traits.clients == 1 < len(setup.federation.roster):
            problem = "leaves one client, so there is nothing to plan"
            raise SettingError("excluded-clients", setup.settings.excluded_clients, problem, "")
        CountSpace.of(question)
    except SettingError:
        if not other_kind:
            raise
        # Such a job may end early if its budget cannot pay for all its rounds.
        return f"so small a run with {other_kind}"
    return ""


def _surrogate(settings: Settings) -> Surrogate:
    try:
        file = read_surrogate_file(expanded(settings.surrogate) if settings.surrogate else None)
    except FedmooError as error:
        if not settings.surrogate:
            raise
        problem = str(error).rstrip(".")
        raise SettingError("surrogate", settings.surrogate, problem, "surrogate.json") from error
    return fitted(file, settings.regressor or None)
