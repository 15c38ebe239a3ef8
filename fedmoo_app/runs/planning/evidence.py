"""What a plan cannot vouch for: a job outside the evidence, and bytes that it cannot foresee."""

from collections.abc import Collection, Iterator

from fedmoo_app.data.model_names import ModelName
from fedmoo_app.records.schema import ID_KINDS
from fedmoo_app.records.settings import DEFAULTS, Settings
from fedmoo_app.records.traits import Traits
from fedmoo_app.runs.plan_classes import are_classes_apart
from fedmoo_app.runs.setup import Setup
from fedmoo_app.strategies.selectors import selector_class
from fedmoo_app.surrogate.design_keys import design_values
from fedmoo_app.surrogate.network import Network
from fedmoo_app.surrogate.outside import WIDEST, Outside, beyond, sizes_of, unmeasured_keys

MEASURED_TASKS = ("classification", "regression")
_MEASURED_MODELS = ("cnn", "lenet", "mlp")
# The fields of a design that the evidence has a range of, by the keys that set them.
RANGED_KEYS = {
    "num-server-rounds": "rounds",
    "learning-rate": "rate",
    "batch-size": "batch",
    "local-steps": "steps",
    "local-epochs": "steps",
    "weight-decay": "decay",
}


def is_probed(settings: Settings) -> bool:
    """Whether random features of the inputs say what the model will learn."""
    is_new = settings.trainable == "all" and not settings.init_from
    return settings.task in MEASURED_TASKS and is_new and not ModelName.parse(settings.model)


def is_predictable(setup: Setup, traits: Traits) -> bool:
    """A job that the probe suits gets a prediction even where its samples were too few for one."""
    takes_ids = setup.federation.schema.input_kind in ID_KINDS
    return bool(traits.learnability) or (is_probed(setup.settings) and not takes_ids)


def novelty_of(setup: Setup, traits: Traits) -> str:
    """What sets the model or the task apart from all of the evidence."""
    settings, kind = setup.settings, setup.federation.schema.input_kind
    if settings.task not in MEASURED_TASKS:
        return f"task={settings.task}"
    if settings.init_from:
        return f"init-from={settings.init_from}"
    if traits.hidden == "none" and traits.learnability:
        return ""
    if ModelName.parse(settings.model):
        return "a pretrained model"
    for key in ("trainable", "text-column"):
        if (value := settings.as_config()[key]) != DEFAULTS[key]:
            return f"{key}={value}"
    if kind in (*ID_KINDS, "volume"):
        return f"{kind} inputs"
    return "" if settings.model in _MEASURED_MODELS else f"model={settings.model}"


def outside_of(setup: Setup, traits: Traits, network: Network, kept: Collection[str]) -> Outside:
    """`kept` are the keys that the plan leaves as they are."""
    settings, ranges = setup.settings, network.file.ranges
    config, changed = settings.as_config(), settings.changed()
    values = design_values(config, traits)
    inputs = unmeasured_keys(changed) + beyond(sizes_of(traits), ranges)
    inputs += [
        f"{key}={changed[key]}"
        for key, field in RANGED_KEYS.items()
        if key in kept and key in changed and beyond({field: values[field]}, ranges)
    ]
    novelties = [novelty_of(setup, traits)]
    if not traits.learnability:
        sites = not setup.federation.data
        novelties.append(
            "sites that gave no scores" if sites else "samples too few or too alike to probe"
        )
    elif not setup.federation.data and traits.learnability.samples < ranges["samples"][0]:
        inputs.append(f"sites of about {traits.learnability.samples} samples")
    outside = Outside.of(inputs, [each for each in novelties if each])
    if are_classes_apart(setup):
        return Outside(("clients that each hold at most half the classes", *outside.inputs), WIDEST)
    return outside


def traffic_warnings(setup: Setup, kept: Collection[str]) -> Iterator[str]:
    """What a given step costs depends on the size of the updates, which no plan knows."""
    settings, path = setup.settings, setup.path
    steps = {
        "codec": path.codec.step,
        "downlink-codec": path.downlink_codec.step,
        "saved-step": settings.saved_step,
    }
    config = settings.as_config()
    if given := ", ".join(f"{key}={config[key]}" for key, step in steps.items() if step):
        yield (
            f"The plan counts the bytes of a lattice's automatic steps. With {given} the run may "
            "take many times fewer or more; leave the steps out to use a budget well."
        )
    if "selector" in kept and not selector_class(settings.selector).draws_plainly:
        yield (
            f"The plan counts n_sc updates a round. If selector={settings.selector} probes clients "
            "or grows its cohort, the run costs more, and a budget ends it early."
        )
