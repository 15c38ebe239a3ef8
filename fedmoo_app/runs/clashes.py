"""Each setting says what it needs, and here alone is a need that cannot be met refused."""

import enum
from collections.abc import Mapping

from fedmoo_app.base.cost import rounded_up
from fedmoo_app.base.errors import SettingError
from fedmoo_app.base.registry import is_none
from fedmoo_app.data.federation import Federation
from fedmoo_app.data.groups import refused
from fedmoo_app.data.readers.cells import normalise_name
from fedmoo_app.settings import DEFAULTS, Settings
from fedmoo_app.strategies.aggregators import aggregator_class
from fedmoo_app.strategies.attacks import parse_attack
from fedmoo_app.strategies.codecs import build_codec, build_downlink_codec
from fedmoo_app.strategies.personalisation import parse_personalisation
from fedmoo_app.strategies.selectors import selector_class
from fedmoo_app.strategies.selectors.base import Selector
from fedmoo_app.strategies.surveys import Parity, WorstLoss
from fedmoo_app.strategies.terms import Term, group_columns, parse_constraints, parse_criteria
from fedmoo_app.tasks.build import task_class
from fedmoo_app.tasks.classification import Classification
from fedmoo_app.tasks.threshold import ThresholdRule


class Need(enum.Flag):
    # Training samples that the server keeps to itself.
    HELD_OUT = enum.auto()
    # Every client's data in one place.
    SIMULATION = enum.auto()
    VALIDATION_SAMPLES = enum.auto()
    # Scores during the run, and not only at its end.
    EVALUATIONS = enum.auto()
    CLASSES = enum.auto()
    TWO_CLASSES = enum.auto()
    # Some clients score the model, and not only the server.
    SCORERS = enum.auto()
    LATTICE_DOWNLINK = enum.auto()
    AUTOMATIC_STEP = enum.auto()
    # Every enrolled client gets the saved model.
    EVERY_SCORER = enum.auto()
    # The model predicts the likelier class.
    NO_THRESHOLD = enum.auto()
    # All clients use the model that is saved.
    ONE_MODEL = enum.auto()
    # Every parameter that trains travels.
    NO_LOCAL_TENSORS = enum.auto()
    REAL_SITES = enum.auto()
    # No plan has reckoned the bytes of a budget with n-sc clients a round.
    NO_BUDGETED_PLAN = enum.auto()
    # Every client tells losses or sums of its training samples.
    TRAINING_FIGURES = enum.auto()


def terms_of(settings: Settings) -> list[Term]:
    return [*parse_criteria(settings.criteria), *parse_constraints(settings.constraints)]


def needs_of(settings: Settings) -> dict[str, Need]:
    """By the key that has them."""
    scores = Need.VALIDATION_SAMPLES | Need.EVALUATIONS | Need.SCORERS
    rule = ThresholdRule.parse(settings.threshold)
    choosing = Need.VALIDATION_SAMPLES | Need.SCORERS if rule.goal else Need(0)
    # A plan of the whole run chooses the lattice for the others.
    kept = settings.chosen_keys if settings.plan_scope == "all" else set(DEFAULTS)
    declared = (
        *((term.key, True, _needs_of_term(term)) for term in terms_of(settings)),
        ("correction", not is_none(settings.correction), Need.NO_LOCAL_TENSORS),
        ("personalise", not is_none(settings.personalise), Need.EVERY_SCORER | Need.NO_THRESHOLD),
        ("selector", selector_class(settings.selector).needs_held_out, Need.HELD_OUT),
        ("selector", bool(selector_class(settings.selector).signals), Need.TRAINING_FIGURES),
        (
            "aggregator",
            aggregator_class(settings.aggregator).needs_objective,
            Need.TRAINING_FIGURES,
        ),
        ("target-accuracy", settings.target_accuracy > 0, scores),
        ("patience", settings.patience > 0, scores),
        ("threshold", not rule.is_argmax, Need.TWO_CLASSES | choosing),
        ("positive-class", bool(settings.positive_class), Need.TWO_CLASSES),
        ("measure-costs", settings.measure_costs, Need.REAL_SITES),
        ("over-select", settings.over_select > 1, Need.NO_BUDGETED_PLAN),
        ("baselines", settings.baselines, Need.SCORERS),
        ("eval-clients", settings.eval_clients == 0 and not settings.privacy, Need.SIMULATION),
        ("attack", not is_none(settings.attack), Need.SIMULATION),
        ("attack", parse_attack(settings.attack)[0].flips_labels, Need.CLASSES),
        ("saved-step", settings.saved_step > 0 and "downlink-codec" in kept, Need.LATTICE_DOWNLINK),
        (
            "pace-mb",
            settings.pace_mb > 0 and {"codec", "downlink-codec"} <= kept,
            Need.AUTOMATIC_STEP,
        ),
    )
    needs: dict[str, Need] = {}
    for key, applies, need in declared:
        if applies:
            needs[key] = needs.get(key, Need(0)) | need
    return needs


def _needs_of_term(term: Term) -> Need:
    need = Need(0) if term.limit is None else Need.ONE_MODEL
    if isinstance(term.criterion, Parity):
        return need | Need.TWO_CLASSES | Need.NO_THRESHOLD | Need.TRAINING_FIGURES
    if isinstance(term.criterion, WorstLoss):
        return need | Need.EVERY_SCORER | Need.TRAINING_FIGURES
    return need | Need.HELD_OUT if term.criterion.needs_held_out else need


def refuse_unmet(needs: Mapping[str, Need], settings: Settings, federation: Federation) -> None:
    config, data = settings.as_config(), federation.data
    personal = parse_personalisation(settings.personalise)
    if normalise_name(settings.label_column) in group_columns(terms_of(settings)):
        raise refused(settings.label_column, "is the label itself")
    for key, need in needs.items():
        asker = f"{key}={str(config[key]).lower()}"
        if Need.TRAINING_FIGURES in need and (silent := sorted(federation.roster.withholding)):
            name = federation.roster.names[silent[0]]
            problem = (
                f"needs figures of the training samples, which site {name!r} withholds (scores)"
            )
            raise SettingError(key, config[key], problem, DEFAULTS[key])
        if Need.HELD_OUT in need and data is None:
            problem = "needs samples of the server's own, and with sites it has none"
            raise SettingError(key, config[key], problem, DEFAULTS[key])
        if Need.SIMULATION in need and data is None:
            problem = "needs simulated clients, and with real sites the server has no data"
            raise SettingError(key, config[key], problem, DEFAULTS[key])
        if Need.REAL_SITES in need and data is not None:
            problem = "needs real sites; simulated clients take the time that client-costs gives"
            raise SettingError(key, config[key], problem, DEFAULTS[key])
        if Need.NO_BUDGETED_PLAN in need and settings.is_planned and settings.has_budget:
            problem = "asks more clients than a plan would pay for; set n-ac and n-sc yourself"
            raise SettingError(key, config[key], problem, DEFAULTS[key])
        if Need.CLASSES in need and not federation.schema.class_names:
            raise SettingError(key, config[key], "is for a task with classes", DEFAULTS[key])
        if Need.TWO_CLASSES in need and (instead := _instead_of_two_classes(settings, federation)):
            problem = f"is for task=classification with two classes, and this run has {instead}"
            raise SettingError(key, config[key], problem, DEFAULTS[key])
        if Need.VALIDATION_SAMPLES in need and not _has_validation_samples(settings, federation):
            problem = f"gives no client a validation sample, which {asker} needs"
            raise SettingError("validation-fraction", settings.validation_fraction, problem, 0.5)
        if Need.EVALUATIONS in need and not settings.eval_every:
            problem = f"leaves {asker} no validation scores to act on"
            raise SettingError("eval-every", 0, problem, DEFAULTS["eval-every"])
        if Need.SCORERS in need and settings.eval_clients == 0:
            problem = f"leaves {asker} without the clients' scores that it needs"
            raise SettingError("eval-clients", 0, problem, DEFAULTS["eval-clients"])
        if Need.EVERY_SCORER in need and settings.eval_clients != "all":
            problem = f"leaves out clients, and {asker} needs every one to get the saved model"
            raise SettingError("eval-clients", settings.eval_clients, problem, "all")
        if Need.NO_THRESHOLD in need and not ThresholdRule.parse(settings.threshold).is_argmax:
            problem = f"does not go with {asker}, which is measured at the likelier class"
            raise SettingError("threshold", settings.threshold, problem, DEFAULTS["threshold"])
        if Need.ONE_MODEL in need and personal:
            problem = f"gives each client its own model, and {asker} holds for the shared one alone"
            raise SettingError("personalise", settings.personalise, problem, "")
        if Need.NO_LOCAL_TENSORS in need and personal and personal.local:
            problem = f"keeps parameters local, and {asker} needs all of them to be shared"
            raise SettingError("personalise", settings.personalise, problem, "finetune")
        if Need.AUTOMATIC_STEP in need and not _has_automatic_step(settings):
            problem = "needs codec=lattice or downlink-codec=lattice, without a step, to steer"
            raise SettingError(key, config[key], problem, DEFAULTS[key])
        if Need.LATTICE_DOWNLINK in need and not _sends_differences(settings):
            problem = f"is for downlink-codec=lattice, and this run has {settings.downlink_codec}"
            raise SettingError(key, config[key], problem, DEFAULTS[key])


def refuse_unvalidated(settings: Settings, federation: Federation, scorers: list[int]) -> None:
    """A stop would never act if the few that score hold no validation sample."""
    data, config = federation.data, settings.as_config()
    if settings.eval_clients == "all" or data is None:
        return
    if not any(len(data.clients[client].shard.validation) for client in scorers):
        for key, need in needs_of(settings).items():
            if Need.EVALUATIONS in need:
                problem = (
                    f"draws no client with a validation sample, which {key}={config[key]} needs"
                )
                raise SettingError("eval-clients", settings.eval_clients, problem, "all")


def refuse_closing(settings: Settings, selector: Selector) -> None:
    """Those of an early end to a round that show only with the counts."""
    enrolment = selector.enrolment
    if not (closing := enrolment.closing):
        return
    key = "round-deadline" if closing.seconds else "over-select"
    if selector.demand(1).downloads > enrolment.n_sc:
        problem = f"does not go with selector={settings.selector}, whose probes wait for everyone"
        raise SettingError(key, settings.as_config()[key], problem, DEFAULTS[key])
    quickest = float(enrolment.round_seconds()[selector.pool].min())
    is_simulated = not (enrolment.roster.declared_costs or enrolment.measured)
    if is_simulated and 0 < closing.seconds < quickest:
        problem = f"is less than the {quickest:.3g} s that the quickest client needs"
        raise SettingError(key, closing.seconds, problem, rounded_up(2 * quickest))


def _has_automatic_step(settings: Settings) -> bool:
    codecs = build_codec(settings.codec), build_downlink_codec(settings.downlink_codec)
    return any(codec.coarsens and not codec.step for codec in codecs)


def _sends_differences(settings: Settings) -> bool:
    return build_downlink_codec(settings.downlink_codec).sends_differences


def _instead_of_two_classes(settings: Settings, federation: Federation) -> str:
    if not issubclass(task_class(settings.task), Classification):
        return f"task={settings.task}"
    classes = len(federation.schema.class_names)
    return "" if classes == 2 else f"{classes} classes"


def _has_validation_samples(settings: Settings, federation: Federation) -> bool:
    if federation.data is None:
        return settings.validation_fraction > 0 and federation.validates
    return any(len(client.shard.validation) for client in federation.data.clients.values())
