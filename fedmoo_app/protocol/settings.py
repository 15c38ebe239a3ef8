"""The settings that clients receive, and the run-config keys that only they act on."""

from dataclasses import dataclass
from typing import Literal

from fedmoo_app.base.keys import Keys, Topic, When, key
from fedmoo_app.protocol.protection import Terms
from fedmoo_app.records.conventions import USUAL_CONVENTIONS, Conventions
from fedmoo_app.tasks.keys import ModelKeys

# Of these criteria, where `criteria` gives none.
USUAL_COEFFICIENTS = {"l2": 0.001, "l1": 0.0001}


class CriteriaKeys(Keys):
    topic = Topic.TRAINING

    lambda_: float = key(
        0.1,
        "This is the weight of the criteria against the clients' objectives. With `auto` it is "
        "0.1. Unless you set `criteria`, it is 0 for `model=linear`, and for a pretrained model "
        "that trains with Adam or AdamW.",
        derived=True,
        ge=0,
        lt=1,
        needs="criteria",
    )
    criteria: str = key(
        "l2:0.001",
        "The server's criteria are a comma-separated list of `l2`, `l1`, `proximal`, `rate`, "
        "`reference`, `parity:COLUMN`, `opportunity:COLUMN`, `worst-loss` or `module:function`, "
        "each followed by `:COEFFICIENT`.",
        needs=When.CRITERIA_WEIGHTED,
        names_code=True,
    )
    scalarization: str = key(
        "weighted-sum",
        "Objectives and criteria are combined by `weighted-sum` or `chebyshev:SMOOTHING`.",
        needs=When.CRITERIA_WEIGHTED,
    )


class TrainingKeys(Keys):
    topic = Topic.TRAINING

    trainer: str = key(
        "",
        "Clients train by [your own loop](../how-to/own-loop.md), given as `module:function`.",
        names_code=True,
        label="Trainer",
    )
    optimizer: Literal["sgd", "adam", "adamw"] = key(
        "sgd",
        "Clients train with `sgd`, `adam` or `adamw`, whose state is reset in every round. With "
        "`auto` it is `sgd`, except [for a pretrained model](../how-to/fine-tune.md#the-defaults).",
        derived=True,
    )
    momentum: float = key(0.0, "This is the momentum of `sgd` on the clients.", ge=0, lt=1)
    weight_decay: float = key(
        0.0,
        "Weight decay acts as in PyTorch's optimiser of the same name.",
        ge=0,
        le=1e6,
        planned=True,
    )
    clip_gradient: float = key(
        0.0,
        "Each batch's gradient is clipped to this L2 norm. 0 means 1 for regression, language "
        "models and tagging, and no clipping otherwise.",
        ge=0,
        le=1e15,
        planned=True,
    )
    learning_rate: float = key(
        0.05,
        "This is the learning rate of the clients' optimiser.",
        gt=0,
        le=1e6,
        planned=True,
        guesses="lr rate step-size client-lr local-lr",
    )
    learning_rate_decay: float = key(
        1.0, "The learning rate is multiplied by this factor after every round.", gt=0, le=1
    )
    schedule: Literal["constant", "cosine"] = key(
        "constant",
        "The learning rate stays `constant`, or follows a `cosine` over the rounds.",
        planned=True,
    )
    warmup_rounds: int = key(
        0, "The learning rate rises over this many first rounds.", ge=0, planned=True
    )
    batch_size: int = key(
        32,
        "An epoch is cut into equal batches of at most this many samples.",
        ge=1,
        planned=True,
        guesses="batch bs",
    )
    local_epochs: int = key(
        1,
        "A selected client makes this many passes over its data in a round.",
        ge=1,
        planned=True,
        guesses="epochs num-epochs",
    )
    local_steps: int = key(
        0,
        "A selected client trains on this many batches in a round. 0 means that `local-epochs` "
        "decides.",
        ge=0,
        planned=True,
    )
    augment: str = key(
        "",
        "Training samples are augmented by a comma-separated list of `flip`, `crop`, "
        "`crop:PIXELS` or `module:function`.",
        names_code=True,
    )
    num_server_rounds: int = key(
        100,
        "Training lasts this many rounds. 0 gives only [a table of the data](../how-to/study.md).",
        ge=0,
        planned=True,
        resume="checked",
        guesses="rounds num-rounds n-rounds",
    )


class CodecSettings(Keys):
    topic = Topic.TRAFFIC

    codec: str = key(
        "float32",
        "Updates are encoded by `float32`, `lattice`, `lattice:STEP`, `fedpaq:BITS`, "
        "`dither:BITS`, `topk:SHARE`, or your own `module:Class`.",
        planned=True,
        names_code=True,
        guesses="compression",
    )
    downlink_codec: str = key(
        "float32",
        "The models that clients download are encoded by this codec, which cannot be top-k.",
        planned=True,
        names_code=True,
    )


class ComputeKeys(Keys):
    topic = Topic.RUN

    seed: int = key(
        0,
        "Every random draw derives from this seed, except those that protect privacy.",
        ge=0,
        lt=2**63,
        inspected=True,
        always_shown=True,
    )
    device: Literal["auto", "cpu", "cuda"] = key(
        "auto",
        "Models compute on `cpu` or `cuda`. With `auto`, a GPU is used if there is one.",
        resume="free",
        local=True,
        guesses="gpu",
    )
    precision: Literal["float32", "bfloat16", "frozen-16-bit"] = key(
        "float32",
        "Local training uses `float32`, [mixed precision](../how-to/run.md#gpus) with `bfloat16`, "
        "or [`frozen-16-bit`](models.md#a-frozen-base). With `auto` it is `float32`, unless a "
        "pretrained model trains adapters.",
        derived=True,
        resume="free",
    )
    threads: int = key(
        1,
        "Each client uses this many PyTorch threads. The number affects rounding, and therefore "
        "the weights.",
        ge=1,
        le=1024,
        resume="free",
        local=True,
    )


class ModelSettings(ModelKeys, ComputeKeys):
    personalise: str
    positive_class: str
    augment: str
    conventions: Conventions = USUAL_CONVENTIONS


class LocalSettings(TrainingKeys, CriteriaKeys):
    task: str
    constraints: str
    correction: str
    personalise: str
    attack: str
    conventions: Conventions = USUAL_CONVENTIONS


@dataclass(frozen=True)
class HostSettings:
    model: ModelSettings
    local: LocalSettings
    codecs: CodecSettings
    terms: Terms
    threads: int
