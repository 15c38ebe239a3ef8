"""The file in which a site counts the privacy that it has granted, over all runs."""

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


class PrivacyFile(Versioned):
    runs: dict[str, Grant]
