"""How a component declares its run-config keys. `fedmoo_app.settings` puts them together."""

import enum
import inspect
import json
import re
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

AUTO = "auto"
Value = bool | int | float | str
# On a resume, a fixed key must not change and a free one may. A checked key is compared by its
# effect, so that a file may move. A budget may grow but not shrink.
OnResume = Literal["fixed", "free", "checked", "grows"]
# A larger upper bound only guards against overflow, so the help leaves it out.
_LARGEST_BOUND_SHOWN = 1000


class Topic(enum.StrEnum):
    """The sections of the key reference, in their order."""

    DATA = "Data and model"
    PLANNING = "Planning"
    TRAINING = "Objectives and local training"
    TRAFFIC = "Traffic and stops"
    PRIVACY = "Privacy and defences"
    SCORES = "Scores and baselines"
    RUN = "Nodes and the run"


class When(enum.Enum):
    """A circumstance without which a key has no effect."""

    PLANNED = enum.auto()
    WHOLE_RUN_PLANNED = enum.auto()
    CRITERIA_WEIGHTED = enum.auto()
    REAL_SITES = enum.auto()
    SIMULATED = enum.auto()
    PARTITIONED = enum.auto()
    TABLE = enum.auto()
    TWO_CLASSES = enum.auto()


@dataclass(frozen=True)
class Key:
    """What `key` was told, with the name and the topic from the class that declares it."""

    default: Value
    help: str
    interval: str
    problem: str
    planned: bool
    derived: bool
    resume: OnResume
    needs: str | When | None
    local: bool
    path: bool
    names_code: bool
    secret: bool
    inspected: bool
    always_shown: bool
    label: str
    guesses: tuple[str, ...]
    name: str = ""
    field: str = ""
    topic: Topic = Topic.RUN

    @property
    def takes_auto(self) -> bool:
        return self.planned or self.derived

    @property
    def listed_default(self) -> Value:
        """The default as a user writes it."""
        return AUTO if self.takes_auto else self.default

    @property
    def markdown(self) -> str:
        sentences = [self.help]
        if self.interval:
            sentences.append(f"Its range is {self.interval}.")
        if self.planned and self.default != AUTO:
            sentences.append(f"Unless a plan sets it, it is {as_toml(self.default)}.")
        return " ".join(sentences)

    @property
    def plain_help(self) -> str:
        return re.sub(r"\[([^][]+)]\([^)]+\)", r"\1", self.markdown).replace("`", "")


def key(
    default: Value,
    help: str,
    *,
    ge: float | None = None,
    gt: float | None = None,
    le: float | None = None,
    lt: float | None = None,
    min_length: int | None = None,
    problem: str = "",
    planned: bool = False,
    derived: bool = False,
    resume: OnResume = "fixed",
    needs: str | When | None = None,
    local: bool = False,
    path: bool = False,
    names_code: bool = False,
    secret: bool = False,
    inspected: bool = False,
    always_shown: bool = False,
    label: str = "",
    guesses: str = "",
) -> Any:
    """Declare a field of a `Keys` class.

    Args:
        default: The value that a component sees if neither the user nor a plan sets the key.
        help: Whole sentences in Markdown, with links relative to `docs/reference/`.
        problem: Replaces pydantic's message for a bad value, which is poor for a union of types.
        planned: A plan may set the key. Users see the default `auto`, and any other value is kept.
        derived: The default is `auto` too, but other keys decide what that means, as `help` says.
        resume: What a resumed run may do with the key.
        needs: Another key that must be set, or a circumstance, for this one to have any effect.
        local: The key says where or how fast a run executes, so comparisons of runs ignore it.
        path: The value is a path, which is made absolute for processes that run elsewhere.
        names_code: The value may name the user's code, as `module:name`.
        secret: Reports do not show the value.
        inspected: The key changes what a site reads or discloses, so `fedmoo inspect` takes it.
        always_shown: Zero is an ordinary value, and does not turn a feature off.
        label: If the key is set, a report's description of the method gives it under this label.
        guesses: Names that users try for the key, between spaces. Their errors name the key.
    """
    lower, upper = (ge if gt is None else gt), (le if lt is None else lt)
    interval = ""
    if lower is not None and upper is not None and upper <= _LARGEST_BOUND_SHOWN:
        interval = f"{'[' if gt is None else '('}{lower:g}, {upper:g}{']' if lt is None else ')'}"
    field: Any = Field(default, ge=ge, gt=gt, le=le, lt=lt, min_length=min_length)
    field.metadata.append(
        Key(
            default=default,
            help=help,
            interval=interval,
            problem=problem,
            planned=planned,
            derived=derived,
            resume=resume,
            needs=needs,
            local=local,
            path=path,
            names_code=names_code,
            secret=secret,
            inspected=inspected,
            always_shown=always_shown,
            label=label,
            guesses=tuple(guesses.split()),
        )
    )
    return field


class Keys(BaseModel):
    """The settings of one component, which `Settings.pick` fills.

    A field made by `key` declares a run-config key, whose name has hyphens for underscores.
    A plain field receives the value of a key that another class declares.
    """

    model_config = ConfigDict(
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        defer_build=True,
        extra="forbid",
        frozen=True,
    )
    topic: ClassVar[Topic] = Topic.RUN

    def replaced(self, **values: object) -> Self:
        """With values that fedmoo itself derived, and so need no second validation."""
        assert values.keys() <= type(self).model_fields.keys()
        return self.model_copy(update=values)


@cache
def declared_keys(keys: type[Keys]) -> dict[str, Key]:
    """The keys of a class and its bases, by name, in the order of the reference."""
    found: dict[str, Key] = {}
    for owner in keys.__mro__:
        if not issubclass(owner, Keys):
            continue
        for field, info in owner.model_fields.items():
            declaration = next((each for each in info.metadata if isinstance(each, Key)), None)
            if declaration and field in inspect.get_annotations(owner):
                name = key_name(field)
                if name in found:
                    raise TypeError(f"{name} is declared twice, once by {owner.__name__}.")
                found[name] = replace(declaration, name=name, field=field, topic=owner.topic)
    return {name: each for topic in Topic for name, each in found.items() if each.topic is topic}


def key_name(field: str) -> str:
    return field.rstrip("_").replace("_", "-")


def as_toml(value: Value) -> str:
    return json.dumps(value)
