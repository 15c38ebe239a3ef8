"""A run's settings: the keys that the components declare, validated together."""

import dataclasses
import difflib
import os
from collections.abc import Mapping
from functools import cache
from typing import Any, Literal, Self, TypeVar

from pydantic import ConfigDict, ValidationError

from fedmoo_app.base.errors import FedmooError, SettingError
from fedmoo_app.base.keys import AUTO, Key, Keys, declared_keys, key_name
from fedmoo_app.base.locations import expanded
from fedmoo_app.data.keys import ClientKeys, ColumnKeys, DatasetKeys, PartitionKeys
from fedmoo_app.protocol.settings import (
    CodecSettings,
    ComputeKeys,
    CriteriaKeys,
    TrainingKeys,
)
from fedmoo_app.records.base import Config
from fedmoo_app.records.checkpoint import Origin, origin_of
from fedmoo_app.records.conventions import Conventions
from fedmoo_app.records.stored_config import (
    AUTO_KEYS,
    CHOSEN_GOAL_OF_AC60215,
    StoredConfigKeys,
    migrated,
)
from fedmoo_app.records.table_keys import TableKeys
from fedmoo_app.server.keys import (
    BaselineKeys,
    DownlinkKeys,
    EvaluationKeys,
    Limits,
    NodeKeys,
    OutputKeys,
    StopSettings,
)
from fedmoo_app.stages import STAGES
from fedmoo_app.stages.attack import AttackKeys
from fedmoo_app.stages.best_model import BestModelKeys
from fedmoo_app.stages.constraints import ConstraintKeys
from fedmoo_app.stages.correction import CorrectionKeys
from fedmoo_app.stages.deadline import DeadlineKeys
from fedmoo_app.stages.masks.stage import SecureAggregationKeys
from fedmoo_app.stages.norm_bound import NormBoundKeys
from fedmoo_app.stages.personal_models import PersonalisationKeys
from fedmoo_app.stages.pilot import PilotKeys
from fedmoo_app.stages.privacy.stage import PrivacyKeys
from fedmoo_app.stages.weight_average import WeightAverageKeys
from fedmoo_app.strategies.keys import AggregatorKeys, SelectorKeys
from fedmoo_app.surrogate.keys import PlanKeys
from fedmoo_app.tasks.keys import DecisionKeys, ModelKeys, WarmStartKeys, task_defaults

Part = TypeVar("Part")

# Below this likeness, a guess at a misspelt key is more often wrong than right.
_LEAST_LIKENESS = 0.75


class Settings(
    DatasetKeys,
    ColumnKeys,
    TableKeys,
    PartitionKeys,
    ModelKeys,
    WarmStartKeys,
    PlanKeys,
    PilotKeys,
    StoredConfigKeys,
    CriteriaKeys,
    ConstraintKeys,
    ClientKeys,
    TrainingKeys,
    AggregatorKeys,
    CorrectionKeys,
    PersonalisationKeys,
    WeightAverageKeys,
    SelectorKeys,
    DeadlineKeys,
    CodecSettings,
    DownlinkKeys,
    Limits,
    StopSettings,
    EvaluationKeys,
    BestModelKeys,
    PrivacyKeys,
    SecureAggregationKeys,
    NormBoundKeys,
    AttackKeys,
    DecisionKeys,
    BaselineKeys,
    NodeKeys,
    ComputeKeys,
    OutputKeys,
):
    """Build with `parse_settings`. A key that is `auto` holds the value it has without a plan.

    Values that name a method, a file or a dataset are checked where they are put to use, all
    before training: see `runs.job.prepare`. A component gets only its own keys, by `pick`.
    """

    model_config = ConfigDict(extra="forbid")

    @property
    def declared(self) -> dict[str, Key]:
        return declared_keys(type(self))

    @property
    def chosen_keys(self) -> set[str]:
        """Those that the user or a plan has set."""
        given = (self.declared[key_name(field)] for field in self.model_fields_set)
        return {k.name for k in given if not (k.takes_auto and getattr(self, k.field) == AUTO)}

    @property
    def task_defaults(self) -> Config:
        """Of the keys that nobody has set, those whose default depends on the task or the model."""
        return dict(task_defaults(self._values(), self.chosen_keys))

    @property
    def goal(self) -> str:
        """What the planner aims at."""
        if "plan-goal" in self.chosen_keys:
            return self.plan_goal
        unlimited = "diminishing-returns" if self.scope == "all" else self.plan_goal
        return "best" if self.has_budget else unlimited

    @property
    def scope(self) -> Literal["counts", "all"]:
        """What a plan sets. The paper's regressors predict only the counts."""
        if "plan-scope" in self.chosen_keys:
            return self.plan_scope
        return "counts" if any(self.fixed_counts) or self.surrogate or self.regressor else "all"

    @property
    def has_budget(self) -> bool:
        return bool(self.megabytes or self.budget_spend or self.budget_seconds)

    @property
    def is_planned(self) -> bool:
        return self.plan_scope == "all" or None in self.fixed_counts

    @property
    def fixed_counts(self) -> tuple[int | None, int | None]:
        """n_ac and n_sc, or None for one that is to be planned."""
        n_ac, n_sc = self.n_ac, self.n_sc
        return None if n_ac == "auto" else n_ac, None if n_sc == "auto" else n_sc

    @property
    def origin(self) -> Origin:
        """That of the run which it resumes, if any."""
        return origin_of(expanded(self.output_dir)) if self.resume and self.output_dir else Origin()

    @property
    def conventions(self) -> Conventions:
        return self.origin.conventions

    def as_config(self) -> Config:
        """Every key with the value in effect, as a run stores it. It parses to these settings."""
        chosen = self.chosen_keys
        left = (
            name
            for name, key in self.declared.items()
            if key.listed_default != key.default and name not in chosen
        )
        return self._values() | {AUTO_KEYS: ",".join(left)}

    def as_listed(self) -> Config:
        """Every key as a Flower app declares it, with `auto` where that is left to a plan."""
        chosen, values = self.chosen_keys, self._values()
        return {
            name: values[name] if name in chosen else key.listed_default
            for name, key in self.declared.items()
        }

    def changed(self) -> Config:
        """The keys that are not at their defaults."""
        keys = self.declared
        return {
            name: value for name, value in self._values().items() if value != keys[name].default
        }

    def updated(self, config: Mapping[str, object]) -> Self:
        """With more run config, from the user or a plan."""
        if not config:
            return self
        chosen = self.chosen_keys
        given = {name: value for name, value in self._values().items() if name in chosen}
        return self._parsed(given | migrated(config))

    def pick(self, part: type[Part], **others: object) -> Part:
        """Fill a `Keys` class or a dataclass, whose fields are named like keys or are nested."""
        for name, kind in _fields(part).items():
            if name not in others:
                others[name] = self.pick(kind) if _fields(kind) else getattr(self, name)
        return part(**others)

    def __reduce__(self) -> tuple[Any, ...]:
        # A class that a stage has extended cannot be pickled by its name.
        return _restored, ({field: getattr(self, field) for field in self.model_fields_set},)

    def _values(self) -> Config:
        return {name: getattr(self, key.field) for name, key in self.declared.items()}

    @classmethod
    def _parsed(cls, config: Mapping[str, object]) -> Self:
        keys = declared_keys(cls)
        for name, value in config.items():
            if name not in keys:
                raise _unknown_key(name, value, keys)
            # Pydantic would take true for 1.
            if isinstance(value, bool) and not isinstance(keys[name].default, bool):
                raise SettingError(name, value, "cannot be true or false", keys[name].default)
            if isinstance(value, str) and "\0" in value:
                raise SettingError(name, value, "cannot hold a null character", keys[name].default)
        given = {
            keys[name].field: value
            for name, value in config.items()
            if not (keys[name].takes_auto and isinstance(value, str) and value == AUTO)
        }
        try:
            settings = cls.model_validate(given)
        except ValidationError as invalid:
            raise _invalid_value(invalid, config, keys) from None
        # Only a perplexity, or a score of the user's own, may be above 1.
        is_unbounded = ":" in settings.task or settings.task == "language-model"
        if settings.target_accuracy > 1 and not is_unbounded:
            name = "target-accuracy"
            raise SettingError(name, config[name], "must be less than or equal to 1", 0.9)
        if settings.plan_goal == CHOSEN_GOAL_OF_AC60215:
            settings = settings.replaced(plan_goal=keys["plan-goal"].default)
        settings = settings._without_listed_defaults() if AUTO_KEYS in config else settings
        return settings._with_task_defaults()._with_implied_keys()

    def _with_implied_keys(self) -> Self:
        """Those of the checkpoint that it resumes. They turn a key on or off, and no more."""
        implied = {self.declared[name].field: v for name, v in self.origin.implied_keys.items()}
        return self.replaced(
            **{key: v for key, v in implied.items() if bool(v) != bool(getattr(self, key))}
        )

    def _with_task_defaults(self) -> Self:
        """They do not count as set."""
        own = {self.declared[name].field: value for name, value in self.task_defaults.items()}
        settings = self.replaced(**own)
        settings.model_fields_set.difference_update(own.keys() - self.model_fields_set)
        return settings

    def _without_listed_defaults(self) -> Self:
        """A config that has `auto-keys` lists keys that nobody chose, and they count as not set."""
        keys, listed = self.declared, _names(self.auto_keys)
        if wrong := [name for name in listed if not (name in keys and keys[name].takes_auto)]:
            problem = f"{wrong[0]} is not a key whose default is auto"
            raise SettingError(AUTO_KEYS, self.auto_keys, problem, "learning-rate,codec")
        values, given = self._values(), self.chosen_keys - {AUTO_KEYS}
        kept = {name for name in given if keys[name].takes_auto and name not in listed}
        # Such a config was stored for another model, so it does not list a pretrained one's values.
        is_plain = "trainable" in listed and self.trainable == keys["trainable"].default
        is_plain &= self.model != "linear"
        while True:
            # A changed key may alter the default of another, which then keeps its listed value.
            usual = {} if is_plain else task_defaults(values, kept)
            changed = {
                name for name in given if values[name] != usual.get(name, keys[name].default)
            }
            if changed <= kept:
                return self.model_validate({keys[name].field: values[name] for name in kept})
            kept |= changed


def settings_class() -> type[Settings]:
    """A stage's keys need not be a base of `Settings`, which only gives them typed attributes."""
    return _extended(tuple(each.Config for each in STAGES if not issubclass(Settings, each.Config)))


@cache
def _extended(more: tuple[type[Keys], ...]) -> type[Settings]:
    return type("Settings", (Settings, *more), {"__module__": __name__}) if more else Settings


def all_keys() -> dict[str, Key]:
    """The declaration of every key, by its name, in the order of the reference."""
    return declared_keys(settings_class())


def parse_settings(config: Mapping[str, object]) -> Settings:
    """Validate flat run config. Numbers may arrive as text; absent keys take their defaults."""
    return settings_class()._parsed(migrated(config))


def run_config(
    config: Mapping[str, object] | None, keywords: Mapping[str, object]
) -> dict[str, object]:
    """Keywords override `config`, with underscores for hyphens. Paths become text."""
    given = migrated(config or {})
    named = {key_name(name): value for name, value in keywords.items()}
    if isinstance(listed := given.get(AUTO_KEYS), str):
        given[AUTO_KEYS] = ",".join(name for name in _names(listed) if name not in named)
    return {
        name: os.fspath(value) if isinstance(value, os.PathLike) else value
        for name, value in (given | named).items()
    }


def closest_key(name: object) -> str:
    """The key that a misspelt one most likely means, or nothing."""
    spelt, keys = key_name(str(name).lower()), all_keys()
    if meant := [key.name for key in keys.values() if spelt in key.guesses]:
        return meant[0]
    alike = difflib.get_close_matches(spelt, keys, n=1, cutoff=_LEAST_LIKENESS)
    # Such as `epochs`; and `rounds` seldom means those of the warm-up.
    containing = [k for k in keys if f"-{spelt}-" in f"-{k}-" and k != "warmup-rounds"]
    alike += containing if len(containing) == 1 else []
    return alike[0] if alike else ""


def _unknown_key(name: str, value: object, keys: Mapping[str, Key]) -> FedmooError:
    if not (guess := closest_key(name)):
        hint = f"Example: num-server-rounds=100. The keys are {', '.join(keys)}"
        return FedmooError(f"{name}={value}: unknown key. {hint}")
    hint = f"Did you mean {guess}? Example: {example_of(guess, value)}"
    return FedmooError(f"{name}={value}: unknown key. {hint}")


def example_of(name: str, value: object) -> str:
    """KEY=VALUE, with the key's default if it does not take `value`."""
    try:
        parse_settings({name: value})
    except FedmooError:
        value = str(all_keys()[name].default).lower()
    return f"{name}={value}"


def _invalid_value(
    invalid: ValidationError, config: Mapping[str, object], keys: Mapping[str, Key]
) -> SettingError:
    error = invalid.errors()[0]
    key = keys[key_name(str(error["loc"][0]))]
    problem = error["msg"].replace("Input should", "must").replace("String should", "must")
    problem = key.problem or problem
    if error["type"] == "string_unicode":
        problem = "is not text in this locale; rename the file, or set PYTHONUTF8=1"
    return SettingError(key.name, config[key.name], problem, key.default)


def _fields(part: Any) -> dict[str, Any]:
    """The fields' types, or nothing for a type that is neither a `Keys` class nor a dataclass."""
    if isinstance(part, type) and issubclass(part, Keys):
        return {name: info.annotation for name, info in part.model_fields.items()}
    is_dataclass = dataclasses.is_dataclass(part)
    return {field.name: field.type for field in dataclasses.fields(part)} if is_dataclass else {}


def _names(listed: str) -> list[str]:
    return [name.strip() for name in listed.split(",") if name.strip()]


def _restored(values: dict[str, Any]) -> Settings:
    return settings_class().model_construct(**values)._with_task_defaults()


# The value of each key if neither the user nor a plan sets it, as a stored config has them.
DEFAULTS = parse_settings({}).as_config()
