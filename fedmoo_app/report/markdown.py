"""A sweep's results as Markdown tables, for the terminal and for pasting."""

import re
import statistics
from collections.abc import Iterable, Sequence
from typing import Any

from fedmoo_app.base.cost import MEGABYTE
from fedmoo_app.base.text import plain
from fedmoo_app.report.fronts import Front, lambda_fronts
from fedmoo_app.report.metric import by_metric, metric_of, number_format
from fedmoo_app.report.seeds import Group, group_seeds, naming_keys, score_paths
from fedmoo_app.report.stored import Point

# An underscore inside a word, as in c_index, is no markup.
_MARKUP = re.compile(r"[\\`*<>\[\]&~$]|(?<![^\W_])_|_(?![^\W_])")


def sweep_tables(points: Iterable[Point], min_accuracy: float | None = None) -> str:
    """`min_accuracy` is the worst value of the main metric that a lambda may have."""
    split, sections = by_metric(points, metric_of), []
    for metric, own in split.items():
        if len(split) > 1:
            sections.append(f"Main metric: {escaped(metric.label)}")
        groups = group_seeds(own)
        sections += _tables(groups, naming_keys(groups, len(split) > 1), min_accuracy)
    return "\n\n".join(sections)


def _tables(groups: list[Group], keys: list[str], min_accuracy: float | None) -> list[str]:
    sections = [_results(groups, keys)]
    fronts = lambda_fronts(groups)
    sections += [_front(front, keys, min_accuracy) for front in fronts]
    if min_accuracy is not None and not fronts:
        sections.append("No lambda front: no runs differ in lambda alone under a fixed criterion.")
    for group in groups:
        first_seed = min(group.points, key=lambda point: point["seed"])
        sections += _clients(first_seed, _label(group.settings, keys))
    return sections


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [[plain(str(cell)).replace("|", "\\|") for cell in row] for row in [header, *rows]]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in cells)


def spread(values: Sequence[float], digits: int = 4) -> str:
    """The mean, and the sample standard deviation where there are several."""
    return _spread(values, f".{digits}f")


def _spread(values: Sequence[float], style: str) -> str:
    if not values:
        return ""
    mean = statistics.fmean(values)
    style = number_format(mean, style)
    return f"{mean:{style}}" + (f" ± {statistics.stdev(values):{style}}" if values[1:] else "")


def escaped(name: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", plain(name))


def _label(settings: dict[str, Any], keys: list[str]) -> str:
    return plain("".join(f", {key}={settings[key]}" for key in keys if key in settings))


def _results(groups: list[Group], keys: list[str]) -> str:
    paths = score_paths(groups)
    scores = {name: path for name, path in paths.items() if any(g.values(*path) for g in groups)}
    priced = ["spend"] if any(group.is_priced for group in groups) else []
    rows = [
        [
            *(group.settings[key] for key in keys),
            len(group.points),
            *(_spread(group.values(*path), group.metric.style) for path in scores.values()),
            f"{group.mean('rounds') or 0:.0f}",
            f"{(group.mean('cost', 'total_bytes') or 0) / MEGABYTE:.1f}",
            *(spread(group.values("cost", name), digits=1) for name in priced),
        ]
        for group in groups
    ]
    return table([*keys, "seeds", *map(escaped, scores), "rounds", "MB", *priced], rows)


def _front(front: Front, keys: list[str], min_accuracy: float | None) -> str:
    metric, score = front.metric, escaped(front.score_title)
    rows = [
        [
            f"{run.lambda_:g}",
            metric.text(run.objective),
            f"{run.criteria:.4g}",
            metric.text(run.score),
            run.status,
        ]
        for run in front.runs
    ]
    text = f"Lambda front{_label(front.settings, keys)}\n\n"
    text += table(["lambda", "clients' loss", "criteria", score, "status"], rows)
    if min_accuracy is None:
        return text
    keeps = f"keeps {score} at {min_accuracy:g}"
    if largest := front.largest_lambda(min_accuracy):
        answer = (
            f"The largest lambda that {keeps} or {'more' if metric.higher_is_better else 'less'}"
        )
        return f"{text}\n\n{answer} is {largest.lambda_:g} ({metric.text(largest.score)})."
    best = min((run.score for run in front.runs), key=metric.badness)
    return f"{text}\n\nNo lambda {keeps}; the best is {metric.text(best) or 'unknown'}."


def _clients(point: Point, label: str) -> list[str]:
    """Each client's scores at rounds 1, 10, 20, ..., for runs that were evaluated from round 1."""
    entries = [
        entry
        for entry in point.get("curve", [])
        if entry.get("clients") and (entry["round"] == 1 or entry["round"] % 10 == 0)
    ]
    if not entries or entries[0]["round"] != 1:
        return []
    header = ["client", *(f"round {entry['round']}" for entry in entries)]
    metric, tables = metric_of(point), []
    for title, score in metric.with_others().items():
        rows = [
            [name, *(metric.text(entry["clients"].get(name, {}).get(score)) for entry in entries)]
            for name in entries[0]["clients"]
        ]
        if any(any(row[1:]) for row in rows):
            heading = f"Validation {escaped(title)} by client{label}, seed {point['seed']}"
            tables.append(f"{heading}\n\n{table(header, rows)}")
    return tables
