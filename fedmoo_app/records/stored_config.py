"""A stored config lists every key with a value. Its `auto-keys` says which ones were `auto`."""

from collections.abc import Mapping
from typing import TypeVar

from fedmoo_app.base.keys import Keys, Topic, key

Value = TypeVar("Value")

AUTO_KEYS = "auto-keys"
# How release ac60215 stored the default goal when the user had chosen it.
CHOSEN_GOAL_OF_AC60215 = "keep:0.990"
# The keys that became `auto` by default when `auto-keys` was added.
_EARLIER_AUTO_KEYS = (
    *("plan-scope", "plan-goal", "weight-decay", "clip-gradient", "learning-rate", "batch-size"),
    *("local-epochs", "local-steps", "num-server-rounds", "aggregator", "weight-average"),
    *("selector", "codec", "downlink-codec", "downlink", "pace-mb", "upload-share"),
    *("eval-every", "eval-clients", "patience", "pilot", "keep-best"),
    # Not `model`: a config that stored the network's name keeps that network.
    *("lambda", "validation-fraction"),
)
# No plan of an earlier release set these. The first three now depend on the model.
_OF_THE_MODEL = ("trainable", "optimizer", "precision")
_LATER_AUTO_KEYS = (*_OF_THE_MODEL, "schedule", "warmup-rounds")
_LATER_TASKS = ("language-model", "token-classification")
# Every summary, checkpoint, design point and full Flower app of those releases has these.
_ALWAYS_STORED = {
    *("dataset", "label-column", "model", "partition", "num-partitions", "samples-per-client"),
    *("validation-fraction", "n-ac", "n-sc", "plan-goal", "surrogate", "regressor", "pilot"),
    *("lambda", "criteria", "reference-samples", "scalarization", "objectives", "priorities"),
    *("optimizer", "learning-rate", "learning-rate-decay", "batch-size", "local-epochs"),
    *("num-server-rounds", "selector", "client-costs", "required-clients", "excluded-clients"),
    *("aggregator", "downlink", "codec", "downlink-codec", "budget-mb", "target-accuracy"),
    *("patience", "eval-every", "sites", "quorum", "seed", "resume", "tensorboard"),
}


class StoredConfigKeys(Keys):
    topic = Topic.PLANNING

    auto_keys: str = key(
        "",
        "You need not set this. A run's stored config has the value that each key took, and "
        "lists here the keys that were `auto`. They are `auto` again in a run from that config, "
        "unless you change them.",
        resume="free",
        local=True,
    )


def migrated(config: Mapping[str, Value]) -> dict[str, Value | str]:
    """An earlier release stored its defaults as if they were chosen. Other config is unchanged."""
    result: dict[str, Value | str] = dict(config)
    if AUTO_KEYS in config or not config.keys() >= _ALWAYS_STORED:
        return result
    unchosen = [*_EARLIER_AUTO_KEYS, *_LATER_AUTO_KEYS]
    if config["plan-goal"] == CHOSEN_GOAL_OF_AC60215:
        result["plan-goal"] = "keep:0.99"
        unchosen.remove("plan-goal")
    is_pretrained = str(config["model"]).strip().lower().startswith(("hf:", "timm:"))
    if is_pretrained and config.get("task") not in _LATER_TASKS:
        # A pretrained model has other defaults now.
        result = {"trainable": "all", "precision": "float32"} | result
        unchosen = [key for key in unchosen if key not in _OF_THE_MODEL]
    if not config.get("privacy"):
        # What was then the default has to be asked for now.
        result.setdefault("plan-scope", "counts")
        unchosen.remove("plan-scope")
    return result | {AUTO_KEYS: ",".join(unchosen)}


def migrated_app(config: Mapping[str, Value]) -> dict[str, Value | str]:
    """A Flower app must declare a key before `flwr run` can set it. One from before `auto-keys`
    declared some keys at their defaults, and left them to a plan of the whole run all the same.
    """
    result = migrated(config)
    if result.get("plan-scope") == "all":
        result.setdefault(AUTO_KEYS, ",".join(k for k in _EARLIER_AUTO_KEYS if k != "plan-goal"))
    return result
