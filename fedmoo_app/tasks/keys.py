"""The run-config keys that say what is learned, by which model, and how it decides."""

from fedmoo_app.base.keys import Keys, Topic, When, key


class ModelKeys(Keys):
    topic = Topic.DATA

    task: str = key(
        "classification",
        "The task is `classification`, `regression`, `multilabel`, or your own `module:Name`.",
        min_length=1,
        names_code=True,
        inspected=True,
    )
    model: str = key(
        "cnn",
        "The model is `cnn`, `lenet`, `mlp`, `resnet18`, `resnet18-gn`, `timm:NAME`, `hf:NAME`, "
        "or your own `module:factory`.",
        min_length=1,
        names_code=True,
    )
    trainable: str = key(
        "all", "Training changes `all` weights, only the `head`, or adapters with `lora:RANK`."
    )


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
