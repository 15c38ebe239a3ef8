"""A sweep's named methods compared: each is tuned on validation data, and then tested.

A problem is one combination of the keys that a method may not tune, such as the dataset, the
partition and the budget. Methods are tuned and compared separately on each.
"""

import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from fedmoo_app.base.keys import Topic
from fedmoo_app.report.metric import Interval, Metric, by_metric, metric_of
from fedmoo_app.report.page import (
    MEGABYTES,
    Cell,
    Notice,
    Paragraph,
    Part,
    Score,
    Section,
    Spread,
    Table,
    number_format,
)
from fedmoo_app.report.seeds import Group, group_seeds, mean, scorers_of, varying_keys
from fedmoo_app.report.settings import spelled, spelled_out
from fedmoo_app.report.stored import LOCAL_KEYS, Point
from fedmoo_app.report.words import joined
from fedmoo_app.settings import all_keys

# The values of a comparison's keys.
Problem = tuple[Any, ...]
# Scores on different targets never share a comparison.
_TARGET_KEYS = ("dataset", "label-column", "label-map")
_MODEL_KEYS = ("model", "trainable", "init-from")
# To tune one of these would be to pick the easiest problem.
_CONDITION_KEYS = (
    *("budget-mb", "budget-spend", "budget-seconds", "pace-mb", "client-costs"),
    *("excluded-clients", "test-clients", "round-deadline", "constraints", "privacy", "epsilon"),
    *("delta", "attack"),
)


@dataclass(frozen=True)
class Choice:
    """The settings that a method tried on a problem. `best` is None if none can be chosen."""

    method: str
    tried: list[Group]
    best: Group | None


@dataclass(frozen=True)
class Comparison:
    metric: Metric
    keys: list[str]
    # In the order of the sweep file, whose first method is the baseline.
    choices: dict[Problem, list[Choice]]
    baseline: str

    def __iter__(self) -> Iterator[tuple[list[Cell], Choice, Group | None]]:
        """Each row's first cells, its choice, and the baseline's setting to compare it with."""
        for problem, choices in self.choices.items():
            base = next((each.best for each in choices if each.method == self.baseline), None)
            for each in choices:
                names = [*(str(spelled(value)) for value in problem), each.method]
                yield [*names], each, None if each.method == self.baseline else base


def comparisons(points: Iterable[Point]) -> Iterator[Comparison]:
    """One for each main metric. Points without a method's name are left out."""
    for metric, named in by_metric((p for p in points if p.get("methods")), metric_of).items():
        places = sorted({(place, name) for p in named for name, place in p["methods"].items()})
        methods = {name: [p for p in named if name in p["methods"]] for _, name in places}
        keys = _problem_keys(list(methods.values()))
        choices: dict[Problem, list[Choice]] = {}
        for method, own in methods.items():
            for problem, runs in _by_problem(own, keys).items():
                tried = group_seeds(runs)
                choices.setdefault(problem, []).append(Choice(method, tried, _best(tried)))
        order = sorted(choices, key=lambda problem: [(isinstance(v, str), v) for v in problem])
        yield Comparison(metric, keys, {each: choices[each] for each in order}, places[0][1])


def _by_problem(points: Iterable[Point], keys: Sequence[str]) -> dict[Problem, list[Point]]:
    found: dict[Problem, list[Point]] = {}
    for point in points:
        settings = point["settings"] | {"dataset": point["dataset"]}
        found.setdefault(tuple(settings.get(key, "") for key in keys), []).append(point)
    return found


def _problem_keys(methods: Sequence[Sequence[Point]]) -> list[str]:
    """A key that differs only between methods is part of them, as is epsilon of a private one."""
    every = [point for own in methods for point in own]
    keys = [key for key in _TARGET_KEYS if len(_by_problem(every, [key])) > 1]
    on_data = (name for name, key in all_keys().items() if key.topic is Topic.DATA)
    for key in (*on_data, *_CONDITION_KEYS):
        if key not in (*_MODEL_KEYS, *LOCAL_KEYS) and any(
            len(_by_problem(own, [*keys, key])) > len(_by_problem(own, keys)) for own in methods
        ):
            keys.append(key)
    return keys


def _scores(group: Group, split: str, name: str = "") -> dict[int, float]:
    """The finite ones, by seed. They are of the clients' own models, if there are any."""
    found = {}
    for point in group.points:
        own = point.get("personal")
        scores = (own if split == "test" else own.get(split)) if own else point.get(split)
        if (score := (scores or {}).get(name or group.metric.name)) is not None:
            found[point["seed"]] = score
    return found


def _best(tried: Sequence[Group]) -> Group | None:
    """A setting must not win because the seeds on which it failed are missing."""
    if len(tried) == 1:
        return tried[0]

    def rank(group: Group) -> tuple[float, ...]:
        scores, losses = (_scores(group, "validation", name).values() for name in ("", "loss"))
        loss = mean(losses)
        return -len(scores), group.metric.badness(mean(scores)), math.inf if loss is None else loss

    best = min(tried, key=rank)
    return best if _scores(best, "validation") else None


def paired_difference(
    first: dict[int, float], second: dict[int, float]
) -> tuple[float, Interval | None] | None:
    """The mean over the seeds that both have, with its 95% interval by Student's t."""
    from scipy.stats import t

    differences = [score - second[seed] for seed, score in first.items() if seed in second]
    if not differences:
        return None
    centre, count = statistics.fmean(differences), len(differences)
    if count == 1:
        return centre, None
    margin = float(t.ppf(0.975, count - 1)) * statistics.stdev(differences) / math.sqrt(count)
    return centre, (centre - margin, centre + margin)


def method_sections(points: Iterable[Point]) -> Iterator[Section]:
    found = list(comparisons(points))
    for each in found:
        title = f"Methods: {each.metric.label}" if found[1:] else "Methods"
        yield Section(title, list(_parts(each)), folded=False)


def _parts(comparison: Comparison) -> Iterator[Part]:
    metric, baseline = comparison.metric, comparison.baseline
    choices = [choice for _, choice, _ in comparison]
    yield from map(Notice, _caveats(choices))
    yield _results(comparison)
    notes = ["Scores are means ± standard deviations over seeds."]
    notes += [] if metric.higher_is_better else [f"A lower {metric.label} is better."]
    if any(base for _, _, base in comparison):
        notes.append(
            f"A difference is the mean over shared seeds of a method's score minus that of "
            f"{baseline}. The range with it is the 95% interval of a paired t test, which needs "
            "two seeds. It covers the variation between seeds only, and is not corrected for "
            "multiple comparisons."
        )
    yield Paragraph(" ".join(notes))
    if any(choice.tried[1:] for choice in choices):
        yield _settings(comparison)


def _caveats(choices: Sequence[Choice]) -> Iterator[str]:
    def names(some: Iterable[Choice]) -> str:
        return joined(list(dict.fromkeys(each.method for each in some)))

    tuned = [each for each in choices if each.best and each.tried[1:]]
    if unchosen := names(each for each in choices if not each.best):
        yield (
            f"No setting was chosen for {unchosen}, because there are no validation scores. They "
            "need a validation-fraction and eval-clients above 0, and under privacy "
            "exact-scores=true."
        )
    if uneven := names(
        c for c in tuned if len({len(_scores(g, "validation")) for g in c.tried}) > 1
    ):
        yield (
            f"Some settings of {uneven} have validation scores for fewer seeds than others, and "
            "were passed over."
        )
    if few := names(c for c in tuned if any(scorers_of(p) for g in c.tried for p in g.points)):
        yield (
            f"Only some of the clients validated {few}, so the choice of a setting is noisy. "
            "Set eval-clients=all."
        )


def _results(comparison: Comparison) -> Table:
    metric, rows = comparison.metric, list[list[Cell]]()
    for names, choice, base in comparison:
        if not (best := choice.best):
            rows.append([*names, None, "not chosen", None, None])
            continue
        scores = _scores(best, "test")
        difference = _difference(metric, scores, _scores(base, "test")) if base else None
        spread = Spread.of(list(scores.values()))
        rows.append([*names, len(scores), spread, difference, best.megabytes])
    columns = dict.fromkeys([*comparison.keys, "method"], "") | {"seeds": "d"}
    scored = (f"test {metric.label}", f"difference from {comparison.baseline}")
    columns |= dict.fromkeys(scored, metric.style) | {"MB": MEGABYTES}
    title = "Test scores of each method, with the setting chosen on validation data"
    return Table("methods", title, columns, rows, for_paper=True)


def _difference(metric: Metric, scores: dict[int, float], base: dict[int, float]) -> Score | None:
    if not (found := paired_difference(scores, base)):
        return None
    centre, interval = found
    # With the digits of the scores themselves.
    style = "+" + number_format(statistics.fmean(base.values()), metric.style)
    ends = " to ".join(format(end, style) for end in interval or ())
    return Score(centre, format(centre, style), ends, interval)


def _settings(comparison: Comparison) -> Table:
    metric, rows = comparison.metric, list[list[Cell]]()
    for names, choice, _ in comparison:
        if best := choice.best:
            tuned = spelled_out(best.settings, varying_keys([g.settings for g in choice.tried]))
            validation = Spread.of(list(_scores(best, "validation").values()))
            rows.append([*names, tuned, len(choice.tried), validation])
    columns = dict.fromkeys([*comparison.keys, "method", "setting"], "") | {"settings tried": "d"}
    columns[f"validation {metric.label}"] = metric.style
    title = f"The settings with the {metric.best} mean validation {metric.label}"
    return Table("method-settings", title, columns, rows, for_paper=True)
