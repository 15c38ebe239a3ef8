"""Run config: every key, its default and its range, for every entry point."""

import dataclasses
import difflib
import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import ErrorDetails

from fedmoo_app.base.cost import Downlink
from fedmoo_app.base.errors import FedmooError, SettingError
from fedmoo_app.base.locations import expanded
from fedmoo_app.records.base import Config
from fedmoo_app.records.table_keys import DecimalMark, Missing

Count = Annotated[int, Field(ge=1)] | Literal["auto"]
Part = TypeVar("Part")

# Below this likeness, a guess at a misspelt key is more often wrong than right.
_LEAST_LIKENESS = 0.75
# Under a budget the default goal means `best`. One who chose that very goal gets its second
# spelling, which survives wherever the config is stored.
_DEFAULT_GOAL, _CHOSEN_GOAL = "keep:0.99", "keep:0.990"
# A config with more keys is a stored one or an app's declarations: it lists defaults unchosen.
_MOST_KEYS_TYPED = 30
# Likewise, but it allows for a plan's own keys beside the typed ones.
_MOST_KEYS_CHOSEN = 50


def _key(field_name: str) -> str:
    return field_name.rstrip("_").replace("_", "-")


class Settings(BaseModel):
    """Build with `parse_settings`. `pyproject.toml` says what each key means.

    Values that name a method, a file or a dataset are checked where they are put to use, all
    before training: see `runs.job.prepare`. Parts below `runs` get their own few, by `pick`.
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
    text_column: str = ""
    image_column: str = ""
    subject_column: str = ""
    drop_columns: str = ""
    keep_columns: str = ""
    category_columns: str = ""
    columns: str = ""
    encoding: str = ""
    decimal_mark: DecimalMark = "auto"
    sheet: str = ""
    header_rows: int = Field(0, ge=0, le=20)
    label_map: str = ""
    missing: Missing = "fill"
    missing_values: str = ""
    min_category_rows: int = Field(0, ge=0)
    accept_differences: str = ""
    input_kind: Literal["auto", "image", "table", "signal", "volume", "tokens", "raw"] = "auto"
    task: str = Field("classification", min_length=1)
    model: str = Field("cnn", min_length=1)
    trainable: str = "all"
    init_from: str = ""
    schema_from: str = ""
    partition: str = "iid"
    num_partitions: int = Field(20, ge=1)
    samples_per_client: int = Field(0, ge=0)
    validation_fraction: float = Field(0.1, ge=0, lt=1)

    n_ac: Count = "auto"
    n_sc: Count = "auto"
    plan_scope: Literal["counts", "all"] = "counts"
    compute_limit: float = Field(1.0, gt=0, le=1e6)
    plan_goal: str = _DEFAULT_GOAL
    surrogate: str = ""
    regressor: str = ""
    pilot: bool = False

    lambda_: float = Field(0.1, ge=0, lt=1)
    criteria: str = "l2:0.001"
    constraints: str = ""
    reference_samples: int = Field(100, ge=1)
    scalarization: str = "weighted-sum"
    objectives: str = "cross-entropy"
    priorities: str = "1"

    optimizer: Literal["sgd", "adam", "adamw"] = "sgd"
    momentum: float = Field(0.0, ge=0, lt=1)
    weight_decay: float = Field(0.0, ge=0, le=1e6)
    clip_gradient: float = Field(0.0, ge=0, le=1e15)
    learning_rate: float = Field(0.05, gt=0, le=1e6)
    learning_rate_decay: float = Field(1.0, gt=0, le=1)
    schedule: Literal["constant", "cosine"] = "constant"
    warmup_rounds: int = Field(0, ge=0)
    batch_size: int = Field(32, ge=1)
    local_epochs: int = Field(1, ge=1)
    local_steps: int = Field(0, ge=0)
    augment: str = ""
    num_server_rounds: int = Field(100, ge=1)

    selector: str = "cost-aware"
    client_costs: str = ""
    required_clients: str = ""
    excluded_clients: str = ""
    aggregator: str = "mean"
    correction: str = ""
    personalise: str = ""
    over_select: float = Field(1.0, ge=1, le=100)
    round_deadline: float = Field(0.0, ge=0, le=1e9)
    measure_costs: bool = False
    downlink: Downlink = "broadcast"
    codec: str = "float32"
    downlink_codec: str = "float32"
    saved_step: float = Field(0.0, ge=0, le=1e6)
    weight_average: float = Field(0.0, ge=0, lt=1)

    budget_mb: float = Field(0.0, ge=0)
    budget_spend: float = Field(0.0, ge=0)
    budget_seconds: float = Field(0.0, ge=0)
    pace_mb: float = Field(0.0, ge=0)
    upload_share: float = Field(0.35, gt=0, lt=1)
    target_accuracy: float = Field(0.0, ge=0)
    patience: int = Field(0, ge=0)
    eval_every: int = Field(10, ge=0)
    eval_clients: Annotated[int, Field(ge=0)] | Literal["all"] = "all"

    privacy: Literal["", "client", "sample"] = ""
    epsilon: float = Field(0.0, ge=0, le=1000)
    delta: float = Field(1e-5, ge=1e-12, le=0.1)
    clip: Annotated[float, Field(ge=1e-9, le=1e6)] | Literal["auto", "adaptive"] = "auto"
    exact_scores: bool = False
    privacy_seed: str = ""
    secure_aggregation: bool = False
    norm_bound: Annotated[float, Field(ge=0, le=1e9)] | Literal["median"] = 0.0
    attack: str = ""

    threshold: str = "0.5"
    positive_class: str = ""
    baselines: bool = False

    sites: str = ""
    wait_timeout: float = Field(300.0, gt=0)
    round_timeout: float = Field(3600.0, gt=0)
    quorum: float = Field(0.5, gt=0, le=1)

    seed: int = Field(0, ge=0, lt=2**63)
    device: Literal["auto", "cpu", "cuda"] = "auto"
    precision: Literal["float32", "bfloat16"] = "float32"
    threads: int = Field(1, ge=1, le=1024)
    output_dir: str = ""
    resume: bool = False
    tensorboard: bool = False

    @property
    def goal(self) -> str:
        """What the planner aims at."""
        is_unset = self.plan_goal == _DEFAULT_GOAL
        return "best" if self.has_budget and is_unset else usual_spelling(self.plan_goal)

    @property
    def has_budget(self) -> bool:
        return bool(self.megabytes or self.budget_spend or self.budget_seconds)

    @property
    def megabytes(self) -> float:
        """The tighter of the two limits on bytes; 0 is none."""
        return min(filter(None, (self.budget_mb, self.pace_mb)), default=0.0)

    @property
    def is_planned(self) -> bool:
        return self.plan_scope == "all" or None in self.fixed_counts

    @property
    def scope(self) -> Literal["counts", "all"]:
        """A private run's rounds, cohort and clip only work together, so all are planned unless
        the user has set a count or `plan-scope`.
        """
        is_unsteered = not any(self.fixed_counts) and "plan-scope" not in self.chosen_keys
        return "all" if self.privacy and is_unsteered else self.plan_scope

    @property
    def chosen_keys(self) -> set[str]:
        """Those that the user set. A stored config lists its defaults too, and they are not."""
        if len(self.model_fields_set) > _MOST_KEYS_CHOSEN:
            return set(self.changed())
        pairs = zip(("n-ac", "n-sc"), self.fixed_counts, strict=True)
        return set(map(_key, self.model_fields_set)) - {key for key, count in pairs if not count}

    @property
    def goal_is_in_doubt(self) -> bool:
        """True where a config listed the default goal, and that was taken as no choice."""
        return "plan_goal" in self.model_fields_set and self.goal != usual_spelling(self.plan_goal)

    @property
    def fixed_counts(self) -> tuple[int | None, int | None]:
        """n_ac and n_sc, or None for one that is to be planned."""
        n_ac, n_sc = self.n_ac, self.n_sc
        return None if n_ac == "auto" else n_ac, None if n_sc == "auto" else n_sc

    @property
    def has_second_rules(self) -> bool:
        """Whether it resumes a run that began under them: see `checkpoint.EarlierRules`."""
        # Late, as a checkpoint's plan holds settings.
        from fedmoo_app.records.checkpoint import how_it_began

        is_resumed = bool(self.resume and self.output_dir)
        return is_resumed and how_it_began(expanded(self.output_dir))[0].has_second_rules

    def as_config(self) -> Config:
        return self.model_dump(by_alias=True)

    def changed(self) -> Config:
        """The keys that are not at their defaults."""
        return {key: value for key, value in self.as_config().items() if value != DEFAULTS[key]}

    def updated(self, config: Mapping[str, object]) -> "Settings":
        """With more run config from the user."""
        given = self.model_dump(by_alias=True, exclude_unset=True)
        return parse_settings(given | as_chosen(config)) if config else self

    def replaced(self, **values: object) -> "Settings":
        """With values that fedmoo itself derived, and so need no second validation."""
        assert values.keys() <= type(self).model_fields.keys()
        return self.model_copy(update=values)

    def pick(self, part: type[Part], **others: object) -> Part:
        """Fill a dataclass whose fields are named like settings, or are such dataclasses."""
        for field in dataclasses.fields(part):  # type: ignore[arg-type]
            if field.name not in others:
                kind: Any = field.type
                is_part = dataclasses.is_dataclass(field.type)
                others[field.name] = self.pick(kind) if is_part else getattr(self, field.name)
        return part(**others)


DEFAULTS = Settings.model_validate({}).as_config()


def parse_settings(config: Mapping[str, object]) -> Settings:
    """Validate flat run config. Numbers may arrive as text; absent keys take their defaults."""
    for key, value in config.items():
        if key not in DEFAULTS:
            raise _unknown_key(key, value)
        # Pydantic would take true for 1.
        if isinstance(value, bool) and not isinstance(DEFAULTS[key], bool):
            raise SettingError(key, value, "cannot be true or false", DEFAULTS[key])
        if isinstance(value, str) and "\0" in value:
            raise SettingError(key, value, "cannot hold a null character", DEFAULTS[key])
    try:
        settings = Settings.model_validate(dict(config))
    except ValidationError as invalid:
        first = invalid.errors()[0]
        key = str(first["loc"][0])
        raise SettingError(key, config[key], _problem(key, first), DEFAULTS[key]) from None
    # Only a task of the user's own may have scores above 1.
    if settings.target_accuracy > 1 and ":" not in settings.task:
        key = "target-accuracy"
        raise SettingError(key, config[key], "must be less than or equal to 1", 0.9)
    goal = usual_spelling(settings.plan_goal)
    if settings.has_budget:
        typed = as_chosen(config) if len(config) <= _MOST_KEYS_TYPED else config
        goal = _CHOSEN_GOAL if typed.get("plan-goal") == _CHOSEN_GOAL else goal
    return settings if goal == settings.plan_goal else settings.replaced(plan_goal=goal)


def as_chosen(config: Mapping[str, object]) -> dict[str, object]:
    """Keys that the user set one by one, fit to lay over a config that lists its defaults."""
    chose_default = config.get("plan-goal") == _DEFAULT_GOAL
    return {**config, "plan-goal": _CHOSEN_GOAL} if chose_default else dict(config)


def usual_spelling(goal: str) -> str:
    return _DEFAULT_GOAL if goal == _CHOSEN_GOAL else goal


def run_config(
    config: Mapping[str, object] | None, keywords: Mapping[str, object]
) -> dict[str, object]:
    """Keywords override `config`, with underscores for hyphens. Paths become text."""
    given = {**(config or {}), **as_chosen({_key(name): each for name, each in keywords.items()})}
    return {
        key: os.fspath(value) if isinstance(value, os.PathLike) else value
        for key, value in given.items()
    }


def _problem(key: str, error: ErrorDetails) -> str:
    if error["type"] == "string_unicode":
        return "is not text in this locale; rename the file, or set PYTHONUTF8=1"
    if key in ("n-ac", "n-sc"):
        return 'must be "auto" or a whole number from 1'
    if key == "eval-clients":
        return 'must be "all" or a whole number from 0'
    if key == "clip":
        return 'must be "auto", "adaptive" or a number from 1e-9 to 1e6'
    if key == "norm-bound":
        return 'must be "median" or a number from 0 to 1e9'
    return error["msg"].replace("Input should", "must").replace("String should", "must")


def _unknown_key(key: str, value: object) -> FedmooError:
    spelt = _key(str(key).lower())
    alike = difflib.get_close_matches(spelt, DEFAULTS, n=1, cutoff=_LEAST_LIKENESS)
    # Such as `epochs`; and `rounds` seldom means those of the warm-up.
    containing = [k for k in DEFAULTS if f"-{spelt}-" in f"-{k}-" and k != "warmup-rounds"]
    alike += containing if len(containing) == 1 else []
    if not alike:
        hint = f"Example: num-server-rounds=100. The keys are {', '.join(DEFAULTS)}"
        return FedmooError(f"{key}={value}: unknown key. {hint}")
    try:
        parse_settings({alike[0]: value})
        example = value
    except FedmooError:
        example = str(DEFAULTS[alike[0]]).lower()
    return FedmooError(
        f"{key}={value}: unknown key. Did you mean {alike[0]}? Example: {alike[0]}={example}"
    )
