"""What the server asks of a private run's data beside updates, and what comes back."""

from dataclasses import dataclass
from typing import Literal

from fedmoo_app.protocol.message import Message


@dataclass(frozen=True)
class Channel:
    """One quantity of a sample. `key` is a column's name, or else a position.

    A "class" or a "level" is a name. "filled" is 1 unless that input is a gap, and "stranger" is 1
    if the sample's class is not among the query's. Moments clip it to `centre` and `radius`.
    """

    source: Literal["class", "level", "input", "target", "highest id", "filled", "stranger"]
    key: str | int = 0
    centre: float = 0.5
    radius: float = 0.5


@dataclass(frozen=True)
class Query:
    """One Gaussian mechanism, paid for by `run`.

    With probability `delta`, it may let out a name that depends on one sample or client alone.
    """

    run: str
    kind: Literal["histogram", "mean", "deviation"]
    channels: tuple[Channel, ...]
    noise_multiplier: float
    delta: float = 0.0
    classes: tuple[str, ...] = ()


@dataclass(frozen=True)
class ScoreQuery(Message):
    """For noised counts of the test samples. Two classes are binned at `edges`, in log-odds."""

    noise_multiplier: float
    edges: tuple[float, ...] = ()


@dataclass(frozen=True)
class Answer:
    """By channel: a histogram's bins or a moment's one sum, and the weight of each name.

    `units` is the number of samples or clients behind it, which is public.
    """

    sums: list[list[float]]
    names: list[dict[str, float]]
    units: int
