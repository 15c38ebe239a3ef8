"""The file in which a site counts the privacy that it has granted, over all runs."""

from typing import Literal, Self

from pydantic import Field, model_validator

from fedmoo_app.records.base import Record, Versioned


class Grant(Record):
    """What one run may spend: up to `turns` rounds, of which the site has trained in `taken`."""

    date: str
    unit: str
    epsilon: float = Field(ge=0)
    delta: float = Field(ge=0)
    noise_multiplier: float
    sampling_rate: float
    steps: int
    turns: int
    taken: int = 0
    # Whether the run may read the data as a run without privacy does. Only a migration sets it.
    allows_exact_schema: bool = False
    # A digest of the keys with which such a run reads the data.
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

    @model_validator(mode="after")
    def _migrated(self) -> Self:
        """The runs of format 1 began before schemas were noised."""
        for run, grant in self.runs.items() if self.format == 1 else ():
            self.runs[run] = grant.model_copy(update={"allows_exact_schema": True})
        return self
