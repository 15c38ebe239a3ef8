"""The file in which a site counts the privacy that it has granted, over all runs."""

from typing import Literal

from pydantic import Field

from fedmoo_app.records.base import Record, Versioned


class Grant(Record):
    """To one run. Of its `turns`, the site has trained in `taken`."""

    date: str
    unit: str
    epsilon: float = Field(ge=0)
    delta: float = Field(ge=0)
    noise_multiplier: float
    sampling_rate: float
    steps: int
    turns: int
    taken: int = 0
    # As in `records.checkpoint.EarlierRules`. All grants of format 1 have them.
    has_first_privacy_rules: bool = True
    # A digest of the keys by which it reads the data under those.
    reading: str = ""


class Release(Record):
    """Noised statistics or scores: one Gaussian step without sampling."""

    date: str
    run: str
    noise_multiplier: float = Field(gt=0)
    delta: float = Field(ge=0)


class PrivacyFile(Versioned):
    """Format 2 has `releases`, by a digest under `secret`. Their noise derives from that secret."""

    format: Literal[1, 2]  # type: ignore[assignment]
    runs: dict[str, Grant]
    releases: dict[str, Release] = Field(default_factory=dict)
    secret: str = ""
