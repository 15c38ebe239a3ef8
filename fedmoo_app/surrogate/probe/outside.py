"""Where a job differs from the networks' measured runs. It gets a warning and wider intervals."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fedmoo_app.records.traits import Traits
from fedmoo_app.surrogate import keys

MARGIN = 1.25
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
        effect = "The intervals are therefore wider, and the plan is more cautious."
        warning = f"The planner's measured runs do not cover {', '.join(self.inputs)}. {effect}"
        return (warning,) if self.inputs else ()


def unmeasured_keys(changed: Mapping[str, Any]) -> list[str]:
    """`changed` has the keys that are not at their defaults."""
    found = [key for key in keys.NEVER_VARIED if key in changed]
    # Without criteria, a run only lacks the little weight decay that the measured runs vary.
    found = [key for key in found if key not in ("lambda", "criteria") or changed[key]]
    for key, names in keys.MEASURED_METHODS.items():
        if key in changed and changed[key].split(":")[0].strip() not in names:
            found.append(key)
    return [f"{key}={changed[key] if changed[key] != '' else 'none'}" for key in found]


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
