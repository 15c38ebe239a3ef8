"""How a run was made, for whoever would repeat it."""

from collections.abc import Iterator

from fedmoo_app.base.text import counted
from fedmoo_app.records.results import STOPS, Scores
from fedmoo_app.records.run_folder import Summary
from fedmoo_app.report.metric import ANY_SIZE
from fedmoo_app.report.page import Cell, Facts, Part, Section, Table, Text
from fedmoo_app.report.repeats import Repeats
from fedmoo_app.report.settings import has_criteria, labelled_settings, shown_settings
from fedmoo_app.report.stored import Run


def method_sections(setting: Repeats) -> Iterator[Section]:
    run = setting.first
    if (summary := run.summary) is None:
        return
    parts: list[Part] = [Text(" ".join(_sentences(run, summary)))]
    if not setting.runs[1:]:
        parts += [_figures(run, summary), _all_scores(summary)]
    yield Section("Method", parts)


def _sentences(run: Run, summary: Summary) -> Iterator[str]:
    config, roster, data = shown_settings(run), run.roster, [run.dataset]
    if roster and roster.class_names:
        data.append(counted(len(roster.class_names), "class", "classes"))
    if roster:
        clients = counted(len(roster.clients), "site" if roster.sites else "client")
        data.append(clients + (f" ({config['partition']})" if "partition" in config else ""))
    yield f"Data: {', '.join(data)}."
    yield f"Model: {config.get('model', 'unknown')}, {summary.parameters:,} parameters."
    if has_criteria(run):
        yield f"Criteria: {config['criteria']}, at lambda {config['lambda']}."
    yield from (f"{label}: {value}." for label, value in labelled_settings(run).items())
    takes_turns = summary.privacy and not run.hides_cohorts
    if (
        "selector" in config
        and not takes_turns
        and not (roster and summary.n_sc >= len(roster.clients))
    ):
        yield f"Selector: {config['selector']}."
    if summary.stop_reason in STOPS:
        yield f"Finished after {counted(summary.rounds, 'round')}: {STOPS[summary.stop_reason]}."


def _figures(run: Run, summary: Summary) -> Facts:
    metric = run.metric
    scores = {
        f"validation {metric.label}": metric.of(summary.validation),
        f"worst client's test {metric.label}": summary.worst_client_accuracy,
    }
    counts = {"enrolled, n_ac": f"{summary.n_ac:,}", "selected, n_sc": f"{summary.n_sc:,}"}
    return Facts(counts | {name: metric.text(v) for name, v in scores.items() if v is not None})


def _all_scores(summary: Summary) -> Table:
    test, validation = summary.test or Scores(), summary.validation or Scores()
    names = {**test.model_dump(exclude_none=True), **validation.model_dump(exclude_none=True)}
    rows: list[list[Cell]] = [[name, test.of(name), validation.of(name)] for name in names]
    columns = {"score": "", "test": ANY_SIZE, "validation": ANY_SIZE}
    return Table("scores", "All final scores", columns, rows)


def settings_section(run: Run) -> Section:
    rows: list[list[Cell]] = [[key, value] for key, value in shown_settings(run).items()]
    table = Table("settings", "Settings in effect", {"key": "", "value": ""}, rows)
    return Section("Settings", [table, Text("The run's summary.json has every key, as given.")])
