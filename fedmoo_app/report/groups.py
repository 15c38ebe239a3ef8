"""A sweep's points, with the seeds of one setting taken together."""

import json
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fedmoo_app.report.metric import Metric, metric_of

Point = Mapping[str, Any]
# Runs that differ only in these are repeats of one another.
INCIDENTAL = ("seed", "eval-every")


@dataclass(frozen=True)
class Group:
    settings: dict[str, Any]
    points: list[Point]

    @property
    def metric(self) -> Metric:
        return metric_of(self.points[0])

    @property
    def is_priced(self) -> bool:
        return any(self.values("cost", "priced"))

    def values(self, *path: str) -> list[float]:
        """The number at `path` in each point that has one."""
        found = []
        for point in self.points:
            value: Any = point
            for key in path:
                value = value.get(key) if isinstance(value, Mapping) else None
            if value is not None:
                found.append(value)
        return found

    def mean(self, *path: str) -> float | None:
        values = self.values(*path)
        return statistics.fmean(values) if values else None


def completed(configs: Sequence[Point], defaults: Point) -> list[dict[str, Any]]:
    """A run from before a key existed ran as with its default, which the others may spell out."""
    keys = dict.fromkeys(key for config in configs for key in config if key in defaults)
    return [{**config, **{k: defaults[k] for k in keys if k not in config}} for config in configs]


def with_defaults(points: Sequence[Point], defaults: Point) -> list[Point]:
    settings = completed([point["settings"] for point in points], defaults)
    return [{**point, "settings": own} for point, own in zip(points, settings, strict=True)]


def group_seeds(points: Iterable[Point]) -> list[Group]:
    """Groups in the order of their settings, for points of one main metric."""
    points = list(points)
    keys = list(dict.fromkeys(k for p in points for k in p["settings"] if k not in INCIDENTAL))
    # A key that older points lack does not tell them from newer ones, unless the newer ones
    # differ in it or repeat an older one's seed.
    telling = [
        key
        for key in keys
        if all(key in point["settings"] for point in points)
        or len({point["settings"][key] for point in points if key in point["settings"]}) > 1
    ]
    groups = _grouped(points, telling)
    repeats = any(len(set(group.values("seed"))) < len(group.points) for group in groups)
    return _grouped(points, keys) if repeats else groups


def _grouped(points: list[Point], keys: list[str]) -> list[Group]:
    groups: dict[str, Group] = {}
    for point in points:
        settings = {key: point["settings"].get(key, "default") for key in keys}
        groups.setdefault(json.dumps(settings), Group(settings, [])).points.append(point)
    return sorted(
        groups.values(),
        key=lambda group: [(isinstance(value, str), value) for value in group.settings.values()],
    )


def score_paths(groups: list[Group]) -> dict[str, tuple[str, ...]]:
    """The headings of a table of results, and where a point has each one's number."""
    metric = groups[0].metric
    tested = metric.with_others(point.get("test") or {} for g in groups for point in g.points)
    constrained = (spec for group in groups for spec in group.points[0].get("constraints") or {})
    return {
        **{f"test {label}": ("test", name) for label, name in tested.items()},
        "worst client": ("worst_client_accuracy",),
        f"validation {metric.label}": ("validation", metric.name),
        "worst validation": ("worst_validation_accuracy",),
        f"personal {metric.label}": ("personal", metric.name),
        **{f"test {spec}": ("constraints", spec, "test") for spec in constrained},
    }


def naming_keys(groups: list[Group], is_part: bool) -> list[str]:
    """A table of a part of a file also says which data that part is of."""
    keys = varying_keys([group.settings for group in groups])
    unsaid = is_part and "dataset" in groups[0].settings and "dataset" not in keys
    return ["dataset", *keys] if unsaid else keys


def varying_keys(settings: list[dict[str, Any]]) -> list[str]:
    return [key for key in settings[0] if len({each[key] for each in settings}) > 1]
