"""Where a job differs from the runs that the predictors were fitted to."""

from collections.abc import Iterator

import numpy as np

from fedmoo_app.base.registry import is_none
from fedmoo_app.data.model_names import ModelName
from fedmoo_app.records.schema import Schema
from fedmoo_app.records.traits import Traits
from fedmoo_app.runs.setup import Setup
from fedmoo_app.settings import DEFAULTS, Settings
from fedmoo_app.strategies.selectors import enrols_by_own_rule, selector_class
from fedmoo_app.strategies.selectors.class_cover import smallest_cover
from fedmoo_app.surrogate import keys
from fedmoo_app.surrogate.designs import design_values
from fedmoo_app.surrogate.probe.network import Network
from fedmoo_app.surrogate.probe.outside import Outside, beyond, sizes_of, unmeasured_keys
from fedmoo_app.surrogate.probe.skew import label_skew

MEASURED_TASKS = ("classification", "regression")
_MEASURED_MODELS = ("cnn", "lenet", "mlp")
# Ten classes, of which each client holds three, have a skew of 0.26.
_LEAST_SKEW = 0.2


def beyond_evidence(settings: Settings, schema: Schema | None = None, is_lazy: bool = False) -> str:
    """What sets the job apart from the design points, which train classifiers from scratch.

    The regressors and the complexity scores are only for jobs like those.
    """
    config = settings.as_config()
    if ModelName.parse(settings.model):
        return "a pretrained model"
    for key in ("task", "trainable", "init-from", "text-column"):
        if config[key] != DEFAULTS[key]:
            return f"{key}={config[key]}"
    kind = schema.input_kind if schema else settings.input_kind
    if kind == "tensors":
        return "several inputs or a collate function"
    if kind not in ("auto", "image", "table"):
        return f"{kind} inputs"
    return "a dataset that is read lazily" if is_lazy else ""


def is_probed(settings: Settings) -> bool:
    """Whether random features of the inputs say what the model will learn."""
    is_whole = settings.trainable == "all"
    return settings.task in MEASURED_TASKS and is_whole and not ModelName.parse(settings.model)


def is_predictable(setup: Setup, traits: Traits) -> bool:
    """A job that suits the probe gets a prediction even if it had too few samples to probe."""
    takes_ids = setup.federation.schema.input_kind in ("tokens", "tensors")
    return bool(traits.learnability) or (is_probed(setup.settings) and not takes_ids)


def novelty_of(setup: Setup, traits: Traits) -> str:
    """What sets the model or the task apart from all of the networks' runs."""
    settings, kind = setup.settings, setup.federation.schema.input_kind
    if settings.task not in MEASURED_TASKS:
        return f"task={settings.task}"
    if not is_none(settings.trainer):
        return f"trainer={settings.trainer}"
    if traits.hidden == "none" and traits.learnability:
        return ""
    if ModelName.parse(settings.model):
        return "a pretrained model"
    if settings.trainable != DEFAULTS["trainable"]:
        return f"trainable={settings.trainable}"
    if kind == "tensors":
        return "several inputs or a collate function"
    if kind in ("tokens", "volume"):
        return f"{kind} inputs"
    return "" if settings.model in _MEASURED_MODELS else f"model={settings.model}"


def outside_of(setup: Setup, traits: Traits, network: Network) -> Outside:
    settings, ranges = setup.settings, network.file.ranges
    config, changed = settings.as_config(), settings.changed()
    values = design_values(config, traits)
    inputs = unmeasured_keys(changed) + beyond(sizes_of(traits), ranges)
    inputs += [
        f"{key}={changed[key]}"
        for key, field in keys.RANGED.items()
        if key in changed and beyond({field: values[field]}, ranges)
    ]
    # A warm start suits the settings of a cold one, but its score is less certain.
    novelties = [
        novelty_of(setup, traits),
        settings.init_from and f"init-from={settings.init_from}",
    ]
    if not traits.learnability:
        sites = not setup.federation.data
        novelties.append(
            "sites that gave no scores" if sites else "samples too few or too alike to probe"
        )
    elif not setup.federation.data and traits.learnability.samples < ranges["samples"][0]:
        inputs.append(f"sites of about {traits.learnability.samples} samples")
    return Outside.of(inputs, [each for each in novelties if each])


def covering_pool_size(setup: Setup) -> int:
    """The smallest n_ac for which the selector's pool is sure to hold every class."""
    holds, admission = setup.federation.roster.label_counts > 0, setup.admission
    eligible = holds[admission.eligible]
    if enrols_by_own_rule(setup.settings.selector) and (eligible != eligible[0]).any():
        return len(eligible)
    return len(smallest_cover(holds, admission))


def are_classes_apart(setup: Setup) -> bool:
    """Whether no client holds more than half of the classes, and not just for lack of samples.

    Under a split like this one, a model forgets the classes that a cohort lacks.
    """
    counts = setup.federation.roster.label_counts[setup.admission.eligible]
    most, classes = np.count_nonzero(counts, axis=1).max(), np.count_nonzero(counts.any(axis=0))
    return bool(2 * most <= classes) and label_skew(counts) >= _LEAST_SKEW


def traffic_warnings(setup: Setup) -> Iterator[str]:
    """Name the settings whose bytes depend on the training itself, so that no plan knows them."""
    settings, path = setup.settings, setup.path
    steps = {
        "codec": path.codec.step,
        "downlink-codec": path.downlink_codec.step,
        "saved-step": settings.saved_step,
    }
    config = settings.as_config()
    if given := ", ".join(f"{key}={config[key]}" for key, step in steps.items() if step):
        yield (
            f"The plan counts the bytes of the lattice codec's automatic steps. With {given} the "
            "run may send many times fewer or more. Leave the steps out to use a budget well."
        )
    if not selector_class(settings.selector).draws_plainly:
        yield (
            f"The plan counts n-sc updates per round. If selector={settings.selector} probes "
            "clients or grows its cohort, the run costs more, and a budget ends it early."
        )
