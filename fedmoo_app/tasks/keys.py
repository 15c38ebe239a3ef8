"""The run-config keys that say what is learned, by which model, and how it decides."""

from collections.abc import Mapping, Set
from typing import Any

from fedmoo_app.base.keys import Keys, Topic, Value, When, key
from fedmoo_app.base.registry import is_none
from fedmoo_app.data.model_names import ModelName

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
        "Training changes `all` weights, only the `head`, or adapters with `lora:RANK`. With "
        "`auto` it is `all`, except [for a pretrained model](../how-to/fine-tune.md#the-defaults).",
        derived=True,
    )


def adapts_pretrained(model: str, trainable: str) -> bool:
    """Whether they are those of a pretrained model."""
    return bool(ModelName.parse(model)) and trainable.strip().lower().startswith("lora")


def task_defaults(values: Mapping[str, Any], chosen: Set[str]) -> dict[str, Value]:
    """The values that keys take under this task and model, unless they are `chosen` or planned.

    `runs.planning.adapter` may then choose another `trainable`.
    """
    if values["model"] == "linear":
        # So that it is the plain fit to all training rows.
        validates = values["patience"] or values["target-accuracy"]
        validates = validates or any(map(str.isalpha, values["threshold"].replace("e-", "")))
        unused = {"lambda": "criteria" not in chosen, "validation-fraction": not validates}
        return {name: 0.0 for name, holds in unused.items() if holds and name not in chosen}
    is_token_task, has_own_loop = values["task"] in FINE_TUNED, not is_none(values["trainer"])
    # A rate, or a method that goes with SGD, suits only the training that the user had in mind.
    is_tuned = values["momentum"] or not is_none(values["correction"])
    is_tuned = is_tuned or has_own_loop or chosen & {"optimizer", "learning-rate"}
    trains_norms = values["personalise"].strip().lower() == "batchnorm"
    defaults: dict[str, Value] = {}
    is_pretrained = ModelName.parse(values["model"])
    if is_token_task or (is_pretrained and not (is_tuned or trains_norms)):
        defaults["trainable"] = "lora:4"
    trainable = values["trainable"] if "trainable" in chosen else defaults.get("trainable", "all")
    adapts = adapts_pretrained(values["model"], str(trainable))
    if not has_own_loop:
        defaults |= {"precision": "frozen-16-bit"} if adapts else {}
        defaults |= {"optimizer": "adamw"} if is_token_task or (adapts and not is_tuned) else {}
    optimizer = values["optimizer"] if "optimizer" in chosen else defaults.get("optimizer", "sgd")
    if is_token_task or (adapts and optimizer != "sgd"):
        defaults["learning-rate"] = 0.00005 if str(trainable).strip().lower() == "all" else 0.002
    if is_pretrained and optimizer != "sgd" and not chosen & {"criteria", "scalarization"}:
        # Where the data give no gradient, Adam scales that of the default `l2` up to full steps.
        # They erase the embeddings of the words that a client lacks, for example.
        defaults["lambda"] = 0.0
    if is_token_task:
        defaults |= {"batch-size": 16, "num-server-rounds": 20}
        defaults |= {} if has_own_loop or "local-epochs" in chosen else {"local-steps": 8}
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
