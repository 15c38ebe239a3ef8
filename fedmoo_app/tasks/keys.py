"""The run-config keys that say what is learned, by which model, and how it decides."""

from collections.abc import Mapping

from fedmoo_app.base.keys import Keys, Topic, Value, When, key
from fedmoo_app.base.registry import is_none

# These always fine-tune a pretrained model.
FINE_TUNED = ("language-model", "token-classification")


class ModelKeys(Keys):
    topic = Topic.DATA

    task: str = key(
        "classification",
        "The task is `classification`, `regression`, `multilabel`, `language-model`, "
        "`token-classification`, or your own `module:Name`.",
        min_length=1,
        names_code=True,
        inspected=True,
    )
    model: str = key(
        "cnn",
        "The model is `trees`, `linear`, `trees-or-linear`, `cnn`, `lenet`, `mlp`, `resnet18`, "
        "`resnet18-gn`, `timm:NAME`, `hf:NAME`, or your own `module:factory`. With `auto` it is "
        "`trees-or-linear` for [a planned run on a table](table-models.md#the-default), and "
        "otherwise `cnn`.",
        derived=True,
        min_length=1,
        names_code=True,
        inspected=True,
    )
    trainable: str = key(
        "all",
        "Training changes `all` weights, only the `head`, or adapters with `lora:RANK`. By "
        "default it is `all`, unless the task has [its own defaults](language.md#defaults).",
        derived=True,
    )


def task_defaults(task: str, chosen: Mapping[str, object]) -> dict[str, Value]:
    """The values that keys take under this task and model, unless they are `chosen` or planned."""
    if chosen.get("model") == "linear":
        # So that it is the plain fit to all training rows.
        validates = any(chosen.get(name) for name in ("patience", "target-accuracy"))
        validates |= any(map(str.isalpha, str(chosen.get("threshold", "")).replace("e-", "")))
        unused = {"lambda": "criteria" not in chosen, "validation-fraction": not validates}
        return {name: 0.0 for name, holds in unused.items() if holds and name not in chosen}
    if task not in FINE_TUNED:
        return {}
    trains_all = str(chosen.get("trainable")).strip() == "all"
    defaults: dict[str, Value] = {
        "trainable": "lora:4",
        "learning-rate": 0.00005 if trains_all else 0.003,
        "batch-size": 16,
        "num-server-rounds": 20,
    }
    if is_none(str(chosen.get("trainer", ""))):
        defaults |= {
            "optimizer": "adamw",
            "precision": "float32" if trains_all else "frozen-bfloat16",
        }
        defaults |= {} if "local-epochs" in chosen else {"local-steps": 8}
    return {name: value for name, value in defaults.items() if name not in chosen}


class WarmStartKeys(Keys):
    topic = Topic.DATA

    init_from: str = key(
        "", "Training starts from the weights in this run folder or safetensors file.", path=True
    )


class DecisionKeys(Keys):
    topic = Topic.SCORES

    threshold: str = key(
        "0.5",
        "With two classes, the decision threshold is this probability, or is chosen on validation "
        "samples by `sensitivity:SHARE`, `specificity:SHARE` or `balanced`.",
        resume="free",
        needs=When.TWO_CLASSES,
    )
    # Unlike the threshold it is fixed on a resume, since the scores of past rounds depend on it.
    positive_class: str = key(
        "",
        "Sensitivity, average precision and the threshold refer to this class. "
        "Empty means that it is chosen by the names of the classes.",
    )
