"""What of a job lies outside the evidence: one warning for all of it, and a wider interval."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fedmoo_app.records.traits import Traits

MARGIN = 1.25
# Every run had these at their defaults.
_NEVER_VARIED = (
    *("lambda", "criteria", "scalarization", "objectives", "priorities", "optimizer", "momentum"),
    *("learning-rate-decay", "schedule", "warmup-rounds", "augment"),
    *("constraints", "correction", "personalise"),
)
_MEASURED = {
    "selector": ("cyclic", "cost-aware", "uniform"),
    "aggregator": ("mean", "nesterov"),
    "codec": ("float32", "lattice"),
    "downlink-codec": ("float32", "lattice"),
}
_FOR_EACH_INPUT, _FOR_NOVELTY, WIDEST = 0.2, 1.0, 3.0


class Outside(NamedTuple):
    inputs: tuple[str, ...] = ()
    # Multiplies the intervals, and the margin of a `keep` goal.
    widening: float = 1.0

    @classmethod
    def of(cls, inputs: Sequence[str], novelties: Sequence[str] = ()) -> "Outside":
        widening = 1 + _FOR_EACH_INPUT * len(inputs) + _FOR_NOVELTY * len(novelties)
        return cls((*novelties, *inputs), min(widening, WIDEST))

    @property
    def warnings(self) -> tuple[str, ...]:
        effect = "The intervals are wider for it, and the plan is more cautious."
        return (f"Outside the evidence: {', '.join(self.inputs)}. {effect}",) * bool(self.inputs)


def unmeasured_keys(changed: Mapping[str, Any]) -> list[str]:
    """Of the keys that are not at their defaults."""
    keys = [key for key in _NEVER_VARIED if key in changed]
    for key, names in _MEASURED.items():
        if key in changed and changed[key].split(":")[0].strip() not in names:
            keys.append(key)
    return [f"{key}={changed[key] if changed[key] != '' else 'none'}" for key in keys]


def sizes_of(traits: Traits) -> dict[str, float]:
    return {
        "clients": traits.clients,
        "samples a client": traits.samples_per_client,
        "samples": traits.clients * traits.samples_per_client,
        "classes": max(2, traits.classes),
        "parameters": traits.parameters,
    }


def beyond(sizes: Mapping[str, float], ranges: Mapping[str, Sequence[float]]) -> list[str]:
    found = []
    for name, size in sizes.items():
        least, most = ranges[name]
        if not least / MARGIN <= size <= most * MARGIN:
            found.append(f"{_figure(size)} {name} (measured: {_figure(least)} to {_figure(most)})")
    return found


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 else f"{value:.2g}"
