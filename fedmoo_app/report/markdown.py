"""A sweep's results as Markdown tables, for the terminal and for pasting."""

import statistics
from collections.abc import Iterable, Sequence
from typing import Any

from fedmoo_app.base.cost import MEGABYTE
from fedmoo_app.base.text import plain
from fedmoo_app.report.groups import SCORES, Group, Point, group_seeds, varying_keys
from fedmoo_app.report.lambda_front import Front, lambda_fronts


def sweep_tables(points: Iterable[Point], min_accuracy: float | None = None) -> str:
    groups = group_seeds(points)
    keys = varying_keys([group.settings for group in groups])
    sections = [_results(groups, keys)]
    fronts = lambda_fronts(groups)
    sections += [_front(front, keys, min_accuracy) for front in fronts]
    if min_accuracy is not None and not fronts:
        sections.append("No lambda front: no runs differ in lambda alone under a fixed criterion.")
    for group in groups:
        first_seed = min(group.points, key=lambda point: point["seed"])
        sections += _clients(first_seed, _label(group.settings, keys))
    return "\n\n".join(sections)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [[plain(str(cell)).replace("|", "\\|") for cell in row] for row in [header, *rows]]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in cells)


def spread(values: Sequence[float], digits: int = 4) -> str:
    """The mean, and the sample standard deviation where there are several."""
    if not values:
        return ""
    mean = f"{statistics.fmean(values):.{digits}f}"
    return f"{mean} ± {statistics.stdev(values):.{digits}f}" if len(values) > 1 else mean


def _label(settings: dict[str, Any], keys: list[str]) -> str:
    return plain("".join(f", {key}={settings[key]}" for key in keys if key in settings))


def _results(groups: list[Group], keys: list[str]) -> str:
    scores = {name: path for name, path in SCORES.items() if any(g.values(*path) for g in groups)}
    priced = ["spend"] if any(group.settings.get("client-costs") for group in groups) else []
    rows = [
        [
            *(group.settings[key] for key in keys),
            len(group.points),
            *(spread(group.values(*path)) for path in scores.values()),
            f"{group.mean('rounds') or 0:.0f}",
            f"{(group.mean('cost', 'total_bytes') or 0) / MEGABYTE:.1f}",
            *(spread(group.values("cost", name), digits=1) for name in priced),
        ]
        for group in groups
    ]
    return table([*keys, "seeds", *scores, "rounds", "MB", *priced], rows)


def _front(front: Front, keys: list[str], min_accuracy: float | None) -> str:
    accuracy = f"{front.accuracy_split} accuracy"
    rows = [
        [
            f"{run.lambda_:g}",
            f"{run.objective:.4f}",
            f"{run.criteria:.4g}",
            f"{run.accuracy:.4f}",
            run.status,
        ]
        for run in front.runs
    ]
    text = f"Lambda front{_label(front.settings, keys)}\n\n"
    text += table(["lambda", "clients' loss", "criteria", accuracy, "status"], rows)
    if min_accuracy is None:
        return text
    if largest := front.largest_lambda(min_accuracy):
        answer = f"The largest lambda that keeps {accuracy} at {min_accuracy:g} or more"
        return f"{text}\n\n{answer} is {largest.lambda_:g} ({largest.accuracy:.4f})."
    best = max(run.accuracy for run in front.runs)
    return f"{text}\n\nNo lambda keeps {accuracy} at {min_accuracy:g}; the best is {best:.4f}."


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
    return [
        f"Validation {title} by client{label}, seed {point['seed']}\n\n"
        + table(
            header,
            [
                [name, *(f"{entry['clients'][name][score]:.4f}" for entry in entries)]
                for name in entries[0]["clients"]
            ],
        )
        for title, score in (("accuracy", "accuracy"), ("F1", "f1"))
    ]
