"""The sections of a study: the table of the data, the outside test, calibration and importance."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from fedmoo_app.base.text import counted, score_text
from fedmoo_app.records.results import ColumnSummary, DataSummary, Evidence, Results
from fedmoo_app.report.charts import BLUE, GREY, ORANGE, label, legend
from fedmoo_app.report.metric import label_of
from fedmoo_app.report.page import (
    ANY_SIZE,
    Cell,
    Chart,
    Facts,
    Notice,
    Paragraph,
    Part,
    Score,
    Section,
    Table,
)
from fedmoo_app.report.stored import Run
from fedmoo_app.report.words import bounded, joined, quoted

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_DRAWN, _MOST_NAMED = 12, 3
_OUTSIDE_SCORES = ("auc", "sensitivity", "specificity", "balanced_accuracy", "rmse", "mae")
_ON_THE_TABLE = (
    "A column of numbers has its median, with the first and third quartiles in brackets. They are "
    "estimated from means of at least five neighbouring values, so that no single value is "
    "disclosed. Values that are “not described” are too few at their site to be told, or are of a "
    "category that the model lacks. The pooled figures leave out those and the test clients."
)


def study_sections(run: Run) -> Iterator[Section]:
    if not (summary := run.summary and run.summary.as_used()):
        return
    if parts := list(_outside_parts(summary)):
        yield Section("Outside test", parts, folded=False)
    if parts := list(_calibration_parts(summary)):
        yield Section("Calibration", parts)
    if parts := list(_importance_parts(summary)):
        yield Section("Which columns matter", parts)
    notes = [Notice(each, "note") for each in summary.study_notes]
    if parts := [*table_parts(summary), *notes]:
        yield Section("The data", parts, folded=summary.rounds > 0)


def table_parts(results: Results, most_clients: int | None = None) -> Iterator[Part]:
    """With more than `most_clients`, only the pooled column and the test clients' are shown."""
    if not (table := results.data_table):
        return
    groups = [("pooled", table.pooled)] * bool(table.pooled.columns)
    if 1 < len(table.clients) <= (most_clients or len(table.clients)):
        groups += [(f"client {n}" if n.isdigit() else n, own) for n, own in table.clients.items()]
    groups += [(f"{name} (test client)", own) for name, own in table.test_clients.items()]
    rows: list[list[Cell]] = [["rows", "", *(f"{own.rows:,}" for _, own in groups)]]
    for name in dict.fromkeys(name for _, own in groups for name in own.columns):
        rows += _rows_of(name, [own for _, own in groups])
    columns = {"column": "", "measure": ""}
    for heading, _ in groups:
        # A site may bear the name of another heading.
        columns[f"site {heading}" if heading in columns else heading] = "s"
    yield Table("data", "The data, pooled and by site", columns, rows, for_paper=True)
    yield Paragraph(_ON_THE_TABLE)


def _rows_of(name: str, groups: list[DataSummary]) -> Iterator[list[Cell]]:
    cells = [each.columns.get(name) for each in groups]
    known = [each for each in cells if each]
    if any(each.categories is None for each in known):
        yield [name, "median (quartiles)", *map(_quartiles, cells)]
    for category in dict.fromkeys(value for each in known for value in each.categories or ()):
        counts = (_count(each, category) if each else None for each in cells)
        yield [name, category, *map(_share, counts, cells)]
    if any(each.other for each in known):
        yield [
            name,
            "not described",
            *(_share(each.other, each) if each else None for each in cells),
        ]
    if any(each.gaps for each in known):
        yield [name, "missing", *(_share(each.gaps, each) if each else None for each in cells)]


def _count(column: ColumnSummary, category: str) -> int | None:
    """A category that is not named has no rows only if all values are accounted for."""
    return (column.categories or {}).get(category, None if column.other else 0)


def _quartiles(column: ColumnSummary | None) -> str | None:
    if not (column and column.quartiles):
        return None
    low, median, high = (f"{each:.10g}" for each in column.quartiles)
    return f"{median} ({low} to {high})"


def _share(count: int | None, column: ColumnSummary | None) -> str | None:
    if count is None or column is None:
        return None
    return f"{count:,} ({count / max(1, column.values + column.gaps):.0%})"


def outside_sentences(results: Results) -> Iterator[str]:
    outside, metric = results.outside_test, results.metric
    if outside and (score := outside.test.of(metric)) is not None:
        whose = f"test client{'s' * (len(outside.clients) > 1)} {joined(list(outside.clients))}"
        yield (
            f"On the {counted(outside.test_samples or 0, 'sample')} of {whose}, the "
            f"{label_of(metric)} is {bounded(score, (outside.intervals or {}).get(metric))}."
        )


def _outside_parts(results: Results) -> Iterator[Part]:
    if not (outside := results.outside_test):
        return
    yield Paragraph(
        "The test clients neither trained nor shaped the model, and scored it on all their rows. "
        "The last row has the held-out samples of the clients that trained."
    )
    scored = [(name, own.test, own) for name, own in outside.clients.items()]
    together = [("all test clients", outside.test, outside)] * (len(scored) > 1)
    every = [*scored, *together, ("training clients", results.test, results)]
    names = list(dict.fromkeys([results.metric, *_OUTSIDE_SCORES]))
    rows: list[list[Cell]] = [
        [
            name,
            own.test_samples,
            *(_score(s.of(n) if s else None, own, n) for n in names),
            own.brier,
        ]
        for name, s, own in every
    ]
    columns = {"scored on": "", "samples": ","}
    columns |= dict.fromkeys([*map(label_of, names), "Brier score"], ANY_SIZE)
    yield Table("outside-test", "Scores, with their 95% intervals", columns, rows, for_paper=True)


def _score(value: float | None, evidence: Evidence, name: str) -> Cell:
    if value is None or not (interval := (evidence.intervals or {}).get(name)):
        return value
    ends = " to ".join(score_text(end, interval) for end in interval)
    return Score(value, score_text(value, interval), ends, interval)


def _calibration_parts(results: Results) -> Iterator[Part]:
    given = {"test samples": results, "outside test": results.outside_test}
    curves: Mapping[str, Evidence] = {
        n: each for n, each in given.items() if each and each.calibration
    }
    if not curves:
        return
    yield Facts({f"Brier score, {n}": score_text(each.brier or 0) for n, each in curves.items()})

    def draw(figure: Figure) -> None:
        axes = figure.subplots()
        entries = [(axes.plot([0, 1], [0, 1], "--", color=GREY, linewidth=1)[0], "calibrated")]
        for (name, evidence), colour in zip(curves.items(), (BLUE, ORANGE), strict=False):
            bins = evidence.calibration or []
            x, y = [each.predicted for each in bins], [each.observed for each in bins]
            most = max(each.count for each in bins)
            axes.scatter(x, y, [8 + 70 * each.count / most for each in bins], colour)
            entries.append((axes.plot(x, y, color=colour, linewidth=1.2)[0], name))
        axes.set(xlabel="predicted probability", ylabel="observed share")
        legend(figure, entries)

    what = "each class or label, against the rest"
    what = what if results.positive_class is None else f"class “{results.positive_class}”"
    caption = (
        f"The predicted probability of {what}, in ten equal bins, and how often it came true. A "
        "larger dot has more samples. The Brier score is the mean squared error of the "
        "probabilities, so lower is better."
    )
    yield Chart("calibration", caption, draw, 3)
    rows: list[list[Cell]] = [
        [name, each.count, each.predicted, each.observed]
        for name, evidence in curves.items()
        for each in evidence.calibration or ()
    ]
    columns = {"scored on": "", "count": ",", "predicted": ".3f", "observed": ".3f"}
    yield Table("calibration", "The bins", columns, rows)


def importance_sentences(results: Results) -> Iterator[str]:
    """It names only columns whose importance is beyond chance."""
    ranked = (results.importance or {}).items()
    if clear := [name for name, own in ranked if own.loss_increase > 2 * (own.standard_error or 0)]:
        yield f"The model relies most on {quoted(clear[:_MOST_NAMED])}."


def _importance_parts(results: Results) -> Iterator[Part]:
    if not (importance := results.importance):
        return
    drawn = list(importance.items())[:_MOST_DRAWN][::-1]

    def draw(figure: Figure) -> None:
        axes, places = figure.subplots(), range(len(drawn))
        margins = [1.96 * (own.standard_error or 0) for _, own in drawn]
        axes.barh(places, [own.loss_increase for _, own in drawn], xerr=margins, color=BLUE)
        axes.set_yticks(places, [label(name) for name, _ in drawn])
        axes.set_xlabel("rise of the held-out loss")

    caption = (
        "How much the held-out loss rises when a column's values are taken from other rows, with "
        "95% intervals. This shows what the model relies on, and not what causes the outcome. "
        "Columns that repeat each other share their importance."
    )
    yield Chart("importance", caption, draw, 0.9 + 0.2 * len(drawn))
    rows: list[list[Cell]] = [[n, e.loss_increase, e.standard_error] for n, e in importance.items()]
    columns = {"column": "", "rise of the loss": ANY_SIZE, "standard error": ANY_SIZE}
    yield Table("importance", "Permutation importance", columns, rows, for_paper=True)
