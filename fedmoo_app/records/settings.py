"""Run config: every key, its default and its range, for every entry point."""

import difflib
import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from fedmoo_app.base.cost import Downlink
from fedmoo_app.base.errors import FedmooError, SettingError

Scalar = bool | int | float | str
Count = Annotated[int, Field(ge=1)] | Literal["auto"]


def _key(field_name: str) -> str:
    return field_name.rstrip("_").replace("_", "-")


class Settings(BaseModel):
    """Build with `parse_settings`. `pyproject.toml` says what each key means.

    Values that name a method, a file or a dataset are checked where they are put to use, all
    before training: see `runs.job.prepare`.
    """

    model_config = ConfigDict(
        alias_generator=_key,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        extra="forbid",
        frozen=True,
    )

    dataset: str = Field("digits", min_length=1)
    data_dir: str = ""
    label_column: str = "label"
    model: str = Field("cnn", min_length=1)
    partition: str = "iid"
    num_partitions: int = Field(20, ge=1)
    samples_per_client: int = Field(0, ge=0)
    validation_fraction: float = Field(0.1, ge=0, lt=1)

    n_ac: Count = "auto"
    n_sc: Count = "auto"
    plan_goal: str = "keep:0.99"
    surrogate: str = ""
    regressor: str = ""
    pilot: bool = False

    lambda_: float = Field(0.1, ge=0, lt=1)
    criteria: str = "l2:0.001"
    reference_samples: int = Field(100, ge=1)
    scalarization: str = "weighted-sum"
    objectives: str = "cross-entropy"
    priorities: str = "1"

    optimizer: Literal["sgd", "adam"] = "sgd"
    learning_rate: float = Field(0.05, gt=0, le=1e6)
    learning_rate_decay: float = Field(1.0, gt=0, le=1)
    batch_size: int = Field(32, ge=1)
    local_epochs: int = Field(1, ge=1)
    num_server_rounds: int = Field(100, ge=1)

    selector: str = "cost-aware"
    client_costs: str = ""
    required_clients: str = ""
    excluded_clients: str = ""
    aggregator: str = "mean"
    downlink: Downlink = "broadcast"
    codec: str = "float32"
    downlink_codec: str = "float32"

    budget_mb: float = Field(0.0, ge=0)
    target_accuracy: float = Field(0.0, ge=0, le=1)
    patience: int = Field(0, ge=0)
    eval_every: int = Field(10, ge=0)

    sites: str = ""
    wait_timeout: float = Field(300.0, gt=0)
    round_timeout: float = Field(3600.0, gt=0)
    quorum: float = Field(0.5, gt=0, le=1)

    seed: int = Field(0, ge=0, lt=2**63)
    device: Literal["auto", "cpu", "cuda"] = "auto"
    threads: int = Field(1, ge=1, le=1024)
    output_dir: str = ""
    resume: bool = False
    tensorboard: bool = False

    def as_config(self) -> dict[str, Scalar]:
        return self.model_dump(by_alias=True)

    def updated(self, config: Mapping[str, object]) -> "Settings":
        return parse_settings({**self.as_config(), **config})


DEFAULTS = Settings.model_validate({}).as_config()


def parse_settings(config: Mapping[str, object]) -> Settings:
    """Validate flat run config. Numbers may arrive as text; absent keys take their defaults."""
    for key, value in config.items():
        if key not in DEFAULTS:
            raise _unknown_key(key, value)
        # Pydantic would take true for 1.
        if isinstance(value, bool) and not isinstance(DEFAULTS[key], bool):
            raise SettingError(key, value, "cannot be true or false", DEFAULTS[key])
    try:
        settings = Settings.model_validate(dict(config))
    except ValidationError as invalid:
        first = invalid.errors()[0]
        key = str(first["loc"][0])
        raise SettingError(key, config[key], _problem(key, first["msg"]), DEFAULTS[key]) from None
    return settings


def check_counts(settings: Settings, clients: int) -> None:
    """Require n_sc <= n_ac <= P for the counts that are given."""
    n_ac, n_sc = settings.n_ac, settings.n_sc
    for key, count in (("n-ac", n_ac), ("n-sc", n_sc)):
        if count != "auto" and count > clients:
            problem = f"is more than the {clients} clients there are (num-partitions)"
            raise SettingError(key, count, problem, clients)
    if n_ac != "auto" and n_sc != "auto" and n_sc > n_ac:
        problem = f"is above n-ac={n_ac}, the pool that each round selects from"
        raise SettingError("n-sc", n_sc, problem, math.ceil(n_ac / 2))


def _problem(key: str, pydantic_message: str) -> str:
    if key in ("n-ac", "n-sc"):
        return 'must be "auto" or a whole number from 1'
    return pydantic_message.replace("Input should", "must").replace("String should", "must")


def _unknown_key(key: str, value: Any) -> FedmooError:
    closest = difflib.get_close_matches(_key(key.lower()), DEFAULTS, n=1, cutoff=0.5)
    if closest:
        hint = f"Did you mean {closest[0]}? Example: {closest[0]}={DEFAULTS[closest[0]] or value}"
    else:
        hint = f"Example: num-server-rounds=100. The keys are {', '.join(DEFAULTS)}"
    return FedmooError(f"{key}={value}: unknown key. {hint}")
