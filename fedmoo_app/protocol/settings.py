"""What the clients' side is told of a run's settings."""

from dataclasses import dataclass

from fedmoo_app.protocol.protection import Terms


@dataclass(frozen=True)
class ModelSettings:
    task: str
    model: str
    trainable: str
    personalise: str
    positive_class: str
    augment: str
    seed: int
    device: str
    precision: str
    threads: int
    has_second_rules: bool = False


@dataclass(frozen=True)
class LocalSettings:
    task: str
    optimizer: str
    momentum: float
    weight_decay: float
    clip_gradient: float
    learning_rate: float
    learning_rate_decay: float
    schedule: str
    warmup_rounds: int
    num_server_rounds: int
    batch_size: int
    local_epochs: int
    local_steps: int
    augment: str
    lambda_: float
    criteria: str
    scalarization: str
    constraints: str
    correction: str
    personalise: str
    attack: str
    has_second_rules: bool = False


@dataclass(frozen=True)
class CodecSettings:
    codec: str
    downlink_codec: str


@dataclass(frozen=True)
class HostSettings:
    model: ModelSettings
    local: LocalSettings
    codecs: CodecSettings
    terms: Terms
    threads: int
