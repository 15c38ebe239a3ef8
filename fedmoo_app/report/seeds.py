"""Runs and design points that differ only in their seed, grouped by setting."""

import json
import statistics
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fedmoo_app.base.cost import MEGABYTE
from fedmoo_app.base.keys import AUTO
from fedmoo_app.records.results import STOPS, Evidence
from fedmoo_app.records.run_folder import Summary
from fedmoo_app.report.metric import Interval, Metric, metric_of
from fedmoo_app.report.settings import differing_keys, shown_settings, spelled_out
from fedmoo_app.report.stored import LOCAL_KEYS, Point, Run, Sweep
from fedmoo_app.report.words import joined

# Runs that differ only in these are repeats of one another.
INCIDENTAL = ("seed", "eval-every")
_MOST_KEYS_IN_A_NAME, _LONGEST_LABEL = 3, 40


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

    @property
    def methods(self) -> list[str]:
        return list(dict.fromkeys(name for each in self.points for name in each.get("methods", ())))

    @property
    def megabytes(self) -> float:
        return (self.mean("cost", "total_bytes") or 0) / MEGABYTE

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
    """A key that a plan set becomes `auto`, since its stored default went unused."""
    settings = completed([point["settings"] for point in points], defaults)
    for point, own in zip(points, settings, strict=True):
        used = point.get("planned_settings", {})
        planned = own.keys() & used.keys() & defaults.keys()
        # A pretrained model has defaults of its own.
        own |= {key: AUTO for key in planned if own[key] == defaults[key] or own[key] != used[key]}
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
    paths = {
        **{f"test {label}": ("test", name) for label, name in tested.items()},
        "worst client": ("worst_client_accuracy",),
        f"validation {metric.label}": ("validation", metric.name),
        "worst validation": ("worst_validation_accuracy",),
        f"personal {metric.label}": ("personal", metric.name),
        **{f"test {spec}": ("constraints", spec, "test") for spec in constrained},
    }
    points = [point for group in groups for point in group.points]
    has_few_scorers = any((n := scorers_of(p)) and n < max(2, p["n_ac"] / 2) for p in points)
    if has_few_scorers or metric.for_clients(p.get("test") or {} for p in points) != metric:
        del paths["worst client"], paths["worst validation"]
    return paths


def scorers_of(point: Point) -> int | None:
    """How many clients scored the model, if that is fewer than all the enrolled ones."""
    count = (point["settings"] | point.get("planned_settings", {})).get("eval-clients")
    return count if isinstance(count, int) and count < point.get("n_ac", 0) else None


def naming_keys(groups: list[Group], is_part: bool) -> list[str]:
    """A table of a part of a file also says which data that part is of."""
    keys = varying_keys([group.settings for group in groups])
    unsaid = is_part and "dataset" in groups[0].settings and "dataset" not in keys
    return ["dataset", *keys] if unsaid else keys


def varying_keys(settings: list[dict[str, Any]]) -> list[str]:
    return [key for key in settings[0] if len({each[key] for each in settings}) > 1]


@dataclass(frozen=True, eq=False)
class Repeats:
    """One run, or the seeds of one setting. A run that did not finish stands alone."""

    name: str
    runs: Sequence[Run]

    @property
    def first(self) -> Run:
        return self.runs[0]

    @property
    def metric(self) -> Metric:
        return self.first.metric

    @property
    def finals(self) -> list[Summary]:
        return [run.summary for run in self.runs if run.summary and _has_finished(run)]

    @property
    def of_same_clients(self) -> list[Summary]:
        """The finals in which a client's name stands for the same data.

        Sites keep theirs. Each seed deals any other partition anew, so only the lowest counts.
        """
        kind = str(self.first.config.get("partition", "")).partition(":")[0].strip().lower()
        if self.first.has_sites or kind == "site":
            return self.finals
        return sorted(self.finals, key=lambda final: int(final.config.get("seed", 0)))[:1]

    @property
    def label(self) -> str:
        """A name that spells out many settings is too long to repeat."""
        return self.name if len(self.name) <= _LONGEST_LABEL else self.first.data_name or self.name

    @property
    def noun(self) -> str:
        return "site" if self.first.has_sites else "client"

    @property
    def megabytes(self) -> float:
        return statistics.fmean(map(_bytes_sent, self.runs)) / MEGABYTE

    def scores(self, name: str, split: str = "test") -> list[float]:
        scored = (scores for final in self.finals if (scores := getattr(final, split)))
        return [value for scores in scored if (value := scores.of(name)) is not None]

    def score(self, name: str, split: str = "test") -> float | None:
        return mean(self.scores(name, split))


def mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else None


def interval_of(seeds: Iterable[Evidence], name: str) -> Interval | None:
    """Seeds share their test samples, so more of them do not narrow it."""
    known = [each.intervals[name] for each in seeds if each.intervals and name in each.intervals]
    if not known:
        return None
    lows, highs = zip(*known, strict=True)
    return statistics.fmean(lows), statistics.fmean(highs)


def of_runs(runs: Sequence[Run]) -> list[Repeats]:
    groups: dict[object, list[Run]] = {}
    seen = Counter[object]()
    for run in runs:
        setting = _setting(run) if _has_finished(run) else run.name
        # The same seed twice is no new evidence, and may be a sign that the data changed.
        seen[setting, run.config.get("seed")] += 1
        groups.setdefault((setting, seen[setting, run.config.get("seed")]), []).append(run)
    return _named(list(groups.values()))


def _named(groups: Sequence[Sequence[Run]]) -> list[Repeats]:
    """Seeds go by the settings that set them apart, if those are few, or by their folders."""
    finished = [own[0] for own in groups if _has_finished(own[0])]
    keys = [key for key in differing_keys(finished) if key not in INCIDENTAL]
    names = {run.name: spelled_out(shown_settings(run), keys) for run in finished}
    is_apt = len(keys) <= _MOST_KEYS_IN_A_NAME and len(set(names.values()) - {""}) == len(names)
    return [
        Repeats(names[own[0].name] if is_apt and own[1:] else joined([r.name for r in own], 3), own)
        for own in groups
    ]


def of_sweep(sweep: Sweep) -> list[Repeats]:
    """A design point holds what a summary does."""
    found = []
    datasets = dict.fromkeys((point["dataset"], metric_of(point)) for point in sweep.points)
    for dataset in datasets:
        groups = group_seeds(p for p in sweep.points if (p["dataset"], metric_of(p)) == dataset)
        keys = varying_keys([group.settings for group in groups])
        for group in groups:
            stored = [
                {**point, "format": 1, "config": point["settings"] | {"dataset": point["dataset"]}}
                for point in group.points
            ]
            runs = [
                Run(sweep.name, Summary.parse(each, sweep.name).as_used(), None, [])
                for each in stored
            ]
            own = spelled_out(shown_settings(runs[0]), keys)
            names = [dataset[0] if len(datasets) > 1 else "", *group.methods, own]
            found.append(Repeats(", ".join(filter(None, names)) or sweep.name, runs))
    return found


def _has_finished(run: Run) -> bool:
    return run.summary is not None and run.summary.stop_reason in STOPS


def _setting(run: Run) -> str:
    config = {k: v for k, v in run.config.items() if k not in (*LOCAL_KEYS, *INCIDENTAL)}
    # Nothing in the config says which sites came.
    sites = [each.name for each in run.roster.clients] if run.roster and run.has_sites else []
    return json.dumps([config, run.dataset, sites, repr(run.metric)], sort_keys=True)


def _bytes_sent(run: Run) -> int:
    if run.summary:
        return run.summary.cost.total_bytes
    return run.rounds[-1].bytes.total if run.rounds else 0
