"""Each setting says what it needs. A need that a stage bans, or the run lacks, is refused here."""

from collections.abc import Iterator, Mapping

from fedmoo_app.base.errors import SettingError
from fedmoo_app.base.registry import is_none, names_user_code
from fedmoo_app.codecs import build_codec, build_downlink_codec
from fedmoo_app.data.clients.federation import Federation
from fedmoo_app.data.groups import refused
from fedmoo_app.data.readers.cells import normalise_name
from fedmoo_app.protocol.exchange import Work
from fedmoo_app.runs.light_sites import plain_needs
from fedmoo_app.settings import DEFAULTS, Settings
from fedmoo_app.stages import stages_for
from fedmoo_app.stages.base import Ban, Need
from fedmoo_app.stages.norm_bound import defence_ban
from fedmoo_app.strategies.aggregators import aggregator_class
from fedmoo_app.strategies.aggregators.reducers import FedNova
from fedmoo_app.strategies.aggregators.robust import Robust
from fedmoo_app.strategies.criteria import L1, L2, Rate
from fedmoo_app.strategies.fairness import Parity, WorstLoss
from fedmoo_app.strategies.personalisation import parse_personalisation
from fedmoo_app.strategies.scalarization import Scalarization
from fedmoo_app.strategies.selectors import SELECTORS, selector_class
from fedmoo_app.strategies.terms import Term, group_columns, parse_constraints, parse_criteria
from fedmoo_app.tabular import EITHER
from fedmoo_app.tasks.build import task_class
from fedmoo_app.tasks.classification import Classification
from fedmoo_app.tasks.metrics.threshold import ThresholdRule
from fedmoo_app.tasks.objectives import uses_label_counts

# Each of these keys has its need at any value but its default.
_NEEDS_IF_SET = {
    Need.LOCAL_STEPS: (
        *("optimizer", "momentum", "weight-decay", "clip-gradient", "local-steps", "augment"),
        *("precision", "scalarization"),
    ),
    Need.FITTING_ALONE: ("baselines",),
    Need.MODEL_UPDATES: (
        *("trainer", "learning-rate", "learning-rate-decay", "schedule", "warmup-rounds"),
        *("batch-size", "local-epochs", "aggregator", "pace-mb", "pilot"),
        *("codec", "downlink-codec", "saved-step", "upload-share"),
        *("trainable", "weight-average", "keep-best"),
    ),
}
NETWORK_KEYS = (*_NEEDS_IF_SET[Need.LOCAL_STEPS], *_NEEDS_IF_SET[Need.MODEL_UPDATES])
# Only the planner of networks can act on these.
OF_THE_PLANNER = ("plan-goal", "compute-limit", "surrogate", "regressor")


def terms_of(settings: Settings) -> list[Term]:
    return [*parse_criteria(settings.criteria), *parse_constraints(settings.constraints)]


def steering_term(settings: Settings) -> Term | None:
    """A constraint, or a criterion whose weight the server adapts."""
    terms = terms_of(settings)
    steering = (
        t for t in terms if t.limit is not None or isinstance(t.criterion, Parity | WorstLoss)
    )
    return next(steering, None)


def is_defended(settings: Settings) -> bool:
    return bool(settings.norm_bound) or issubclass(aggregator_class(settings.aggregator), Robust)


def is_guarded(settings: Settings) -> bool:
    """Such a run lies outside the planner's evidence, and its data are not to be measured."""
    return bool(settings.privacy or settings.secure_aggregation or is_defended(settings))


def needs_of(settings: Settings) -> dict[str, Need]:
    """By the key that has them."""
    needs: dict[str, Need] = {}
    for key, applies, need in _needs_outside_stages(settings):
        if applies:
            needs[key] = needs.get(key, Need(0)) | need
    for key, need in plain_needs(settings).items():
        needs[key] = needs.get(key, Need(0)) | need
    config = settings.as_config()
    for need, keys in _NEEDS_IF_SET.items():
        for key in keys:
            value = str(config[key]).strip()
            if value != str(DEFAULTS[key]) and not is_none(value):
                needs[key] = needs.get(key, Need(0)) | need
    return needs


def _needs_outside_stages(settings: Settings) -> Iterator[tuple[str, object, Need]]:
    """A key, whether its value has a need, and that need."""
    for term in terms_of(settings):
        yield term.key, True, _needs_of_term(term)
    yield (
        "objectives",
        any(map(uses_label_counts, settings.objectives.split("/"))),
        Need.LABEL_COUNTS,
    )
    is_plain = settings.scalarization.strip() == DEFAULTS["scalarization"]
    yield "scalarization", not is_plain, Need.BATCH_LOSSES
    mix = Scalarization(settings.lambda_, settings.criteria, settings.scalarization)
    yield "scalarization", mix.alpha and not is_plain, Need.TORCH
    yield "criteria", not mix.is_the_clients_own or mix.penalties() is None, Need.TORCH
    yield "priorities", settings.priorities.strip() != "1", Need.UNEQUAL_WEIGHTS

    selector, aggregator = selector_class(settings.selector), aggregator_class(settings.aggregator)
    yield "selector", selector.needs_held_out, Need.HELD_OUT
    yield "selector", selector.signals, Need.TRAINING_FIGURES
    yield "selector", not selector.draws_plainly, Need.FEEDBACK | Need.MODEL_UPDATES
    yield "selector", Work.GRADIENT_NORM in selector.signals, Need.TORCH | Need.LOCAL_STEPS
    yield "selector", names_user_code(settings.selector, SELECTORS), Need.FIXED_CLIENTS
    yield "aggregator", aggregator.needs_objective, Need.TRAINING_FIGURES
    yield "aggregator", not aggregator.needs_only_sum(), Need.SINGLE_UPDATES
    yield "aggregator", issubclass(aggregator, FedNova), Need.LOCAL_STEPS
    yield "measure-costs", settings.measure_costs, Need.REAL_SITES | Need.CLIENT_TIMES

    rule, personal = (
        ThresholdRule.parse(settings.threshold),
        parse_personalisation(settings.personalise),
    )
    steering = Need.VALIDATION_SAMPLES | Need.SCORERS | Need.STEERING_SCORES
    if personal and personal.local == "batchnorm":
        steering |= Need.SCORES_OF_LOCAL_STATISTICS
    yield "target-accuracy", settings.target_accuracy, steering | Need.EVALUATIONS
    yield "patience", settings.patience, steering | Need.EVALUATIONS
    yield "threshold", not rule.is_argmax, Need.TWO_CLASSES
    yield "threshold", rule.goal, steering
    yield "positive-class", settings.positive_class, Need.TWO_CLASSES
    yield "eval-clients", settings.eval_clients == 0 and not settings.privacy, Need.SIMULATION
    yield "baselines", settings.baselines, Need.SCORERS | Need.EXACT_DATA
    for key in ("surrogate", "regressor"):
        yield key, getattr(settings, key), Need.EXACT_DATA

    codec, is_masked = build_codec(settings.codec), settings.secure_aggregation
    # A plan of the whole run chooses the lattice for the others.
    kept = settings.chosen_keys if settings.scope == "all" else set(DEFAULTS)
    yield "saved-step", settings.saved_step and "downlink-codec" in kept, Need.LATTICE_DOWNLINK
    yield "pace-mb", settings.pace_mb and {"codec", "downlink-codec"} <= kept, Need.AUTOMATIC_STEP
    yield "pace-mb", settings.pace_mb, Need.UPDATE_LENGTHS | Need.OWN_ENCODING
    yield "codec", not (codec.verbatim or codec.coarsens), Need.OWN_ENCODING
    yield (
        "codec",
        settings.has_budget and not (codec.fixed_length or is_masked),
        Need.UPDATE_LENGTHS,
    )
    yield "codec", codec.step and is_masked, Need.FIXED_SUM_STEP


def _needs_of_term(term: Term) -> Need:
    need = Need(0) if term.limit is None else Need.ONE_MODEL | Need.MODEL_UPDATES
    if not isinstance(term.criterion, L2):
        need |= Need.L1_PENALTY if isinstance(term.criterion, L1) else Need.MODEL_UPDATES
    of_samples = need | Need.TRAINING_FIGURES | Need.FIXED_CLIENTS
    if isinstance(term.criterion, Parity):
        return of_samples | Need.TWO_CLASSES | Need.NO_THRESHOLD | Need.LOCAL_STEPS
    if isinstance(term.criterion, WorstLoss):
        return of_samples | Need.EVERY_SCORER | Need.HONEST_CLIENTS
    if term.limit is not None or isinstance(term.criterion, Rate):
        need |= Need.LOCAL_STEPS
    return need | Need.HELD_OUT if term.criterion.needs_held_out else need


def _bans(settings: Settings) -> Iterator[Ban]:
    for stage in stages_for(settings.model, settings.trainer):
        yield from stage.bans(settings.pick(stage.Config))
    if issubclass(aggregator_class(settings.aggregator), Robust):
        yield defence_ban(f"aggregator={settings.aggregator}")


def banned_keys(settings: Settings) -> set[str]:
    """Those that must keep their defaults in this run, so that no plan may set them."""
    return {key for ban in _bans(settings) for key in _NEEDS_IF_SET.get(ban.need, ())}


def refuse_banned(settings: Settings) -> None:
    """What would break the algorithm, privacy, masks or a defence, before any site is met."""
    for stage in stages_for(settings.model, settings.trainer):
        stage.check(settings.pick(stage.Config))
    bans = list(_bans(settings))
    needs = needs_of(settings) if bans else {}
    for ban in bans:
        for key in (key for key, need in needs.items() if ban.need in need):
            problem = f"does not go with {ban.by}: {ban.reason}"
            raise SettingError(
                key, settings.as_config()[key], problem, settings.declared[key].default
            )


def needs_a_network(settings: Settings) -> bool:
    """Whether `model=trees-or-linear` would refuse one of these settings."""
    try:
        refuse_banned(settings.updated({"model": EITHER}))
    except SettingError:
        return True
    return any(key in OF_THE_PLANNER for key in settings.changed())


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
        if Need.VALIDATION_SAMPLES in need and not has_validation_samples(settings, federation):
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
        if Need.NO_CONSTRAINTS in need and (term := steering_term(settings)):
            problem = f"goes by the validation scores alone, and so would ignore {term.spec}"
            raise SettingError(key, config[key], problem, DEFAULTS[key])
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


def has_validation_samples(settings: Settings, federation: Federation) -> bool:
    if federation.data is None:
        return settings.validation_fraction > 0 and federation.validates
    return any(len(client.shard.validation) for client in federation.data.clients.values())
