"""A run's clients: their curves, who was selected when, and each one's label mix."""

import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, PowerNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fedmoo_app.base.text import counted
from fedmoo_app.records.results import ClientScores
from fedmoo_app.records.run_folder import ClientList
from fedmoo_app.report import charts
from fedmoo_app.report.charts import (
    BLUE,
    COLOURS,
    GREY,
    MOST_NAMED,
    ORANGE,
    TRAINING_LOSS,
    Floats,
    clients_chart,
)
from fedmoo_app.report.page import Cell, Chart, Part, Section, Table
from fedmoo_app.report.status import seconds_by_site
from fedmoo_app.report.stored import Run

_MOST_ROWS_NAMED = 30
_MOST_ROWS_DRAWN = 1000
_MOST_CELLS = (250, 400)
_MOST_CLASSES = 20


def client_sections(run: Run) -> Iterator[Section]:
    if parts := [*_curves(run), *_scores(run)]:
        yield Section("Clients in detail", parts)
    if seconds := seconds_by_site(run.rounds):
        yield Section("Time by site", [_times(run, seconds)])
    if any(record.cohort for record in run.rounds):
        yield Section("Selection", [_selection(run)])
    if run.roster and run.roster.class_names:
        yield Section("Label mix", [_label_mix(run.roster), _label_counts(run.roster)])
    elif run.roster:
        yield Section("Client sizes", [_sizes(run.roster)])


def _pool(run: Run) -> list[str]:
    enrolled = [each.name for each in run.roster.clients if each.enrolled] if run.roster else []
    seen = (name for record in run.rounds for name in (*record.cohort, *record.clients))
    return list(dict.fromkeys([*enrolled, *seen]))


def _curves(run: Run) -> Iterator[Part]:
    pool, metric = _pool(run), run.client_metric
    validation, test, loss = ({name: dict[int, float]() for name in pool} for _ in range(3))
    for record in run.rounds:
        for name, scores in record.clients.items():
            for values, value in (
                (validation, metric.of(scores.validation)),
                (test, metric.of(scores.test)),
                (loss, scores.train_loss),
            ):
                if value is not None:
                    values[name][record.round] = value
    split, scored = ("validation", validation) if any(validation.values()) else ("test", test)
    measures = {f"{split} {metric.label}": scored, TRAINING_LOSS: loss}
    measures = {title: values for title, values in measures.items() if any(values.values())}
    if measures:
        who = "For each client"
        if len(pool) > MOST_NAMED:
            who = f"As a distribution over {len(pool):,} clients"
        shown = ["the local training loss"] * (TRAINING_LOSS in measures)
        if measures.keys() - {TRAINING_LOSS}:
            shown.append(f"the global model's {metric.label} on local samples")
        yield clients_chart(measures, metric, f"{who}, this shows {' and '.join(shown)}.")


def _scores(run: Run) -> Iterator[Part]:
    if not run.rounds:
        return
    selected = Counter(name for record in run.rounds for name in record.cohort)
    failed = Counter(name for record in run.rounds for name in record.failures)
    reasons = {name: why for record in run.rounds for name, why in record.failures.items()}
    sizes = {each.name: sum(each.label_counts) for each in run.roster.clients} if run.roster else {}
    metric, finals = run.client_metric, run.summary.clients if run.summary else {}
    tested = metric.with_others(each.test.model_dump() for each in finals.values() if each.test)
    if metric != run.metric:
        tested.pop(run.metric.label, None)
    rows: list[list[Cell]] = []
    for name in _pool(run):
        scores = finals.get(name) or ClientScores()
        rows.append(
            [
                *(name, sizes.get(name), None if run.hides_cohorts else selected[name]),
                metric.of(scores.validation),
                *(scores.test.of(each) if scores.test else None for each in tested.values()),
                *(scores.down_bytes, scores.up_bytes),
                *(failed.get(name), reasons.get(name)),
            ]
        )
    columns = {"client": "", "training samples": ",", "times selected": ","}
    titles = (f"validation {metric.label}", *(f"test {title}" for title in tested))
    columns |= dict.fromkeys(titles, metric.style)
    columns |= {"bytes down": ",", "bytes up": ",", "failures": ",", "last failure": ""}
    yield Table("clients", "Enrolled clients", columns, rows)


def _times(run: Run, seconds: dict[str, list[float]]) -> Table:
    timed = (record.site_seconds for record in run.rounds if record.site_seconds)
    slowest = Counter(max(each, key=each.__getitem__) for each in timed)
    rows: list[list[Cell]] = [
        [name, len(own), statistics.median(own), max(own), slowest[name]]
        for name, own in sorted(seconds.items(), key=lambda each: -statistics.median(each[1]))
    ]
    columns = {"site": "", "rounds": ",", "median seconds": ",.1f", "most seconds": ",.1f"}
    title = "Seconds from a training request to its reply, with the slowest site first"
    return Table("site-times", title, columns | {"times the slowest": ","}, rows)


def _selection(run: Run) -> Chart:
    names, last = _pool(run), max(record.round for record in run.rounds)
    times = Counter(name for record in run.rounds for name in record.cohort)
    if len(names) > _MOST_ROWS_NAMED:
        names.sort(key=lambda name: -times[name])
    row = {name: number for number, name in enumerate(names)}
    picks = [(row[name], record.round - 1) for record in run.rounds for name in record.cohort]
    failures = [(r.round, row[name]) for r in run.rounds for name in r.failures if name in row]
    # Whole clients and rounds to a cell, or the picture would show stripes that are not there.
    tall, wide = -(-len(names) // _MOST_CELLS[0]), -(-last // _MOST_CELLS[1])
    cells = np.zeros((-(-len(names) // tall), -(-last // wide)))
    np.add.at(cells, tuple((np.array(picks) // (tall, wide)).T), 1)

    def draw(figure: Figure) -> None:
        axes, side = figure.subplots(1, 2, width_ratios=(5, 1))
        shades = LinearSegmentedColormap.from_list("selected", ["#f3f5f8", BLUE])
        extent = (0.5, cells.shape[1] * wide + 0.5, cells.shape[0] * tall - 0.5, -0.5)
        # One pick among several possible must still show clearly.
        scale = PowerNorm(0.3, vmin=0)
        axes.imshow(cells, shades, scale, aspect="auto", interpolation="nearest", extent=extent)
        if failures:
            size, edge = (60, 0.6) if len(names) <= _MOST_ROWS_NAMED else (12, 0)
            x, y = np.transpose(failures)
            marks = axes.scatter(
                x, y, size, ORANGE, marker="X", edgecolors="white", linewidths=edge, rasterized=True
            )
            charts.legend(figure, [(marks, "failed")])
        axes.set_xlim(0.5, last + 0.5)
        charts.rounds_axis(axes)
        _client_rows(figure, names, charts.floats([times[name] for name in names]))
        side.set_xlabel("times\nselected")

    caption = f"Who was selected when, among the {len(names):,} enrolled clients."
    if len(names) > _MOST_ROWS_NAMED:
        caption += " The clients that were selected most often are at the top."
    if tall * wide > 1:
        caption += (
            f" Each cell covers {counted(tall, 'client')} and {counted(wide, 'round')}, and a "
            "darker cell means more selections."
        )
    return Chart("selection", caption, draw, _height(len(names)))


def _label_mix(roster: ClientList) -> Chart:
    counts = np.array([client.label_counts for client in roster.clients], dtype=np.float64)
    sizes = counts.sum(axis=1)
    shares, classes = counts / np.maximum(1, sizes)[:, None], roster.class_names
    order = np.arange(len(sizes))
    caption = "Each client's training samples by class."
    if len(order) > _MOST_ROWS_NAMED:
        order = np.lexsort((-shares.max(axis=1), shares.argmax(axis=1)))
        caption = f"The training samples of {len(order):,} clients, sorted by most common class."
    if len(order) > _MOST_ROWS_DRAWN:
        order = order[np.linspace(0, len(order) - 1, _MOST_ROWS_DRAWN).astype(int)]
        caption += f" The chart shows {len(order):,} of them, evenly spaced."
    colours = [*COLOURS, *map(colormaps["Set3"], (0, 11, 2, 3, 4, 5, 6, 7, 9, 10))]
    if len(classes) > _MOST_CLASSES:
        kept = np.sort(np.argsort(-counts.sum(axis=0), kind="stable")[: _MOST_CLASSES - 1])
        shares = np.column_stack([shares[:, kept], np.delete(shares, kept, axis=1).sum(axis=1)])
        classes = [*(classes[each] for each in kept), f"{len(classes) - len(kept):,} others"]
        colours[-1] = GREY
    names = [roster.clients[each].name for each in order]
    labels = [charts.legend_label("class", name) for name in classes]

    def draw(figure: Figure) -> None:
        axes, side = figure.subplots(1, 2, width_ratios=(5, 1))
        ends = np.column_stack([np.zeros(len(order)), shares[order].cumsum(axis=1)]).T
        bars = [_bars(axes, ends[i], ends[i + 1], colours[i]) for i in range(len(classes))]
        axes.set(xlim=(0, 1), xlabel="share of its samples")
        _client_rows(figure, names, sizes[order])
        side.set_xlabel("samples")
        charts.legend(figure, list(zip(bars, labels, strict=True)))

    return Chart("label-mix", caption, draw, _height(len(order)))


def _label_counts(roster: ClientList) -> Table:
    columns = {"client": "", "enrolled": ""}
    rows: list[list[Cell]] = [[c.name, "yes" if c.enrolled else "no"] for c in roster.clients]
    for number, name in enumerate(roster.class_names):
        columns[f"class {name}"] = ","
        for row, client in zip(rows, roster.clients, strict=True):
            row.append(client.label_counts[number])
    return Table("label-mix", "Training samples by client and class", columns, rows)


def _sizes(roster: ClientList) -> Table:
    columns = {"client": "", "enrolled": "", "training samples": ","}
    rows: list[list[Cell]] = [
        [each.name, "yes" if each.enrolled else "no", *each.label_counts] for each in roster.clients
    ]
    return Table("client-sizes", "Training samples by client", columns, rows)


def _height(rows: int) -> float:
    return 1 + 0.19 * max(3, rows) if rows <= _MOST_ROWS_NAMED else 4.2


def _bars(axes: Axes, starts: Floats, ends: Floats, colour: Any) -> Artist:
    """One shape for all rows, since a patch for each would take seconds."""
    y = np.repeat(np.arange(len(ends)), 2) + np.tile((-0.5, 0.5), len(ends))
    many = len(ends) > _MOST_ROWS_NAMED
    edges = np.repeat(starts, 2), np.repeat(ends, 2)
    return axes.fill_betweenx(y, *edges, facecolor=colour, linewidth=0, rasterized=many)


def _client_rows(figure: Figure, names: Sequence[str], totals: Floats) -> None:
    """Name the rows where they are few, and draw a total beside each."""
    (axes, side), narrow = figure.axes, charts.is_narrow(figure)
    _bars(side, np.zeros(len(totals)), totals, GREY)
    side.set(xlim=(0, None), yticks=[])
    side.xaxis.set_major_locator(MaxNLocator(1 if narrow else 2, integer=True))
    named = len(names) <= _MOST_ROWS_NAMED
    for each in (axes, side):
        each.set_ylim(len(names) - 0.5, -0.5)
        each.grid(False)
        if named:
            between = np.arange(len(names) - 1) + 0.5
            each.hlines(between, 0, 1, "white", linewidth=2, transform=each.get_yaxis_transform())
    if named:
        axes.set_yticks(range(len(names)), [charts.label(n, 14 if narrow else 24) for n in names])
    axes.set_ylabel("client" if named else "clients")
