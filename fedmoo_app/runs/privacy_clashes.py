"""What would break privacy, secure aggregation or a defence, refused before any site is met."""

from collections.abc import Iterator

from fedmoo_app.base.errors import SettingError
from fedmoo_app.runs.clashes import terms_of
from fedmoo_app.server.protection import may_act_on_scores
from fedmoo_app.settings import DEFAULTS, Settings
from fedmoo_app.strategies.aggregators import aggregator_class
from fedmoo_app.strategies.aggregators.robust import Robust
from fedmoo_app.strategies.attacks import parse_attack
from fedmoo_app.strategies.codecs import build_codec
from fedmoo_app.strategies.corrections import build_correction
from fedmoo_app.strategies.personalisation import parse_personalisation
from fedmoo_app.strategies.selectors import selector_class
from fedmoo_app.strategies.surveys import Surveyed, WorstLoss
from fedmoo_app.tasks.objectives import uses_label_counts
from fedmoo_app.tasks.threshold import ThresholdRule

# A key, whether it clashes, and why.
Clash = tuple[str, object, str]


def is_defended(settings: Settings) -> bool:
    return bool(settings.norm_bound) or issubclass(aggregator_class(settings.aggregator), Robust)


def is_guarded(settings: Settings) -> bool:
    """Such a run lies outside the planner's evidence, and its data are not to be measured."""
    return bool(settings.privacy or settings.secure_aggregation or is_defended(settings))


def refuse_unprotected(settings: Settings) -> None:
    config = settings.as_config()
    parse_attack(settings.attack)
    if settings.privacy and not settings.epsilon >= 0.01:
        problem = f"must be from 0.01 on for privacy={settings.privacy}"
        raise SettingError("epsilon", settings.epsilon, problem, 4)
    for key in settings.changed():
        if not settings.privacy and settings.declared[key].needs == "privacy":
            problem = "needs privacy=client or privacy=sample"
            problem += "; without privacy, norm-bound shortens updates" * (key == "clip")
            raise SettingError(key, config[key], problem, DEFAULTS[key])
    private, is_of_clients = f"privacy={settings.privacy}", settings.privacy == "client"
    personal = parse_personalisation(settings.personalise)
    is_withheld = settings.privacy and not settings.exact_scores
    defence = "norm-bound" if settings.norm_bound else f"aggregator={settings.aggregator}"
    for asker, applies, clashes in (
        (private, settings.privacy, _with_privacy),
        (private, not may_act_on_scores(settings.privacy, personal), _with_unnoised_scores),
        (f"{private} unless exact-scores=true", is_withheld, _with_unnoised_scores),
        (private, is_of_clients, _with_a_sum),
        (private, is_of_clients, _with_clients_privacy),
        (private, settings.privacy == "sample", _with_samples_privacy),
        ("secure-aggregation", settings.secure_aggregation, _with_a_sum),
        ("secure-aggregation", settings.secure_aggregation, _with_masks),
        (defence, is_defended(settings), _with_a_defence),
    ):
        for key, clashes_here, why in clashes(settings) if applies else ():
            if clashes_here:
                problem = f"does not go with {asker}: {why}"
                raise SettingError(key, config[key], problem, DEFAULTS[key])


def _with_privacy(settings: Settings) -> Iterator[Clash]:
    yield _on_the_selector(settings)
    yield from _on_timing(settings, "a client's time tells of its data, and has no noise")
    for term in terms_of(settings):
        is_surveyed = isinstance(term.criterion, Surveyed)
        yield term.key, is_surveyed, f"{term.spec} needs sums of the samples without noise"
        yield term.key, term.criterion.needs_held_out, f"{term.spec} hands out training samples"
    needs_objective = aggregator_class(settings.aggregator).needs_objective
    yield "aggregator", needs_objective, "it needs the clients' losses"
    yield "baselines", settings.baselines, "their models are trained and scored without noise"
    for key in ("pilot", "surrogate", "regressor"):
        yield key, getattr(settings, key), "such a plan measures the data"


def _with_a_sum(settings: Settings) -> Iterator[Clash]:
    why = "it needs single updates"
    yield "aggregator", not aggregator_class(settings.aggregator).needs_only_sum(), why
    yield "correction", _has_memory(settings), why
    yield "norm-bound", settings.norm_bound, why


def _with_unnoised_scores(settings: Settings) -> Iterator[Clash]:
    why = "it acts on the clients' validation scores, which have no noise"
    yield "target-accuracy", settings.target_accuracy, why
    yield "patience", settings.patience, why
    yield "threshold", ThresholdRule.parse(settings.threshold).goal, why


def _with_clients_privacy(settings: Settings) -> Iterator[Clash]:
    yield "priorities", settings.priorities.strip() != "1", "all clients count equally"
    why = "the updates' lengths, which have no noise, would steer training"
    yield "pace-mb", settings.pace_mb, why
    codec = build_codec(settings.codec)
    is_steered = settings.has_budget and not (codec.fixed_length or settings.secure_aggregation)
    yield "codec", is_steered, f"under a budget {why}; take dither:4"
    yield (
        "codec",
        codec.step and settings.secure_aggregation,
        "a masked sum's step follows the clip",
    )


def _with_samples_privacy(settings: Settings) -> Iterator[Clash]:
    is_weighted = any(map(uses_label_counts, settings.objectives.split("/")))
    yield "objectives", is_weighted, "one sample would change the others' weights"
    is_plain = settings.scalarization.strip() == DEFAULTS["scalarization"]
    yield "scalarization", not is_plain, "it goes by each batch's loss, which has no noise"


def _with_masks(settings: Settings) -> Iterator[Clash]:
    yield _on_the_selector(settings)
    yield from _on_timing(settings, "a late update's mask would have been given away")
    codec = build_codec(settings.codec)
    why = "masked values need one step for all, which float32 and lattice give"
    yield "codec", not (codec.verbatim or codec.coarsens), why
    yield "pace-mb", settings.pace_mb, "masked values take the bits that their sum needs"


def _with_a_defence(settings: Settings) -> Iterator[Clash]:
    yield "correction", _has_memory(settings), "a hostile client would steer the memories' mean"
    for term in terms_of(settings):
        yield term.key, isinstance(term.criterion, WorstLoss), "a claimed loss would buy weight"


def _on_the_selector(settings: Settings) -> Clash:
    why = "it goes by single clients' updates or losses"
    return "selector", not selector_class(settings.selector).draws_plainly, why


def _on_timing(settings: Settings, why: str) -> Iterator[Clash]:
    yield "over-select", settings.over_select > 1, why
    yield "round-deadline", settings.round_deadline, why
    yield "measure-costs", settings.measure_costs and settings.privacy, why


def _has_memory(settings: Settings) -> bool:
    correction = build_correction(settings.correction)
    return bool(correction and correction.has_memory)
