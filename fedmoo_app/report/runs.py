"""One run's outcome and curves, and several runs side by side."""

from collections.abc import Iterator, Sequence

from fedmoo_app.base.cost import MEGABYTE
from fedmoo_app.records.results import STOPS, Scores
from fedmoo_app.records.run_folder import Summary
from fedmoo_app.report.curves import MOST_NAMED, Curve, score_chart
from fedmoo_app.report.drawing import floats, label
from fedmoo_app.report.metric import ACCURACY, ANY_SIZE
from fedmoo_app.report.page import Cell, Facts, Part, Section, Table, Text
from fedmoo_app.report.stored import Run

_UNLISTED = ("output-dir", "data-dir", "resume", "tensorboard", "n-ac", "n-sc")


def outcome_section(run: Run) -> Section:
    summary, parts = run.summary, list[Part]()
    if summary is None:
        text = f"No summary after {len(run.rounds):,} rounds: the run goes on, or it was killed."
        return Section("Outcome", [Text(text, alarm=True)])
    ended = f"after {summary.rounds:,} round{'s' * (summary.rounds != 1)}"
    if summary.stop_reason in STOPS:
        parts.append(
            Text(f"{_setting(run, summary)} Finished {ended}: {STOPS[summary.stop_reason]}.")
        )
    else:
        verb = "was interrupted" if summary.stop_reason == "interrupted" else summary.stop_reason
        # An interruption's error is at most an exit code.
        cause = "" if summary.stop_reason == "interrupted" else summary.error
        parts += [Text(f"The run {verb} {ended}. {cause}", True), Text(_setting(run, summary))]
    if summary.skipped_rounds:
        parts.append(Text(f"Rounds skipped for want of a quorum: {summary.skipped_rounds}.", True))
    test, validation = summary.test or Scores(), summary.validation or Scores()
    metric = run.metric
    tested = metric.with_others([test.model_dump()])
    scores = {f"test {title}": test.of(name) for title, name in tested.items()}
    scores[f"validation {metric.label}"] = metric.of(validation)
    scores[f"worst client's test {metric.label}"] = summary.worst_client_accuracy
    figures = (
        ("enrolled, n_ac", summary.n_ac, "{:,}"),
        ("selected, n_sc", summary.n_sc, "{:,}"),
        ("traffic", summary.cost.total_bytes / MEGABYTE, "{:,.1f} MB"),
        ("spend", summary.cost.spend if summary.cost.priced else None, "{:,.2f}"),
    )
    facts = {name: metric.text(value) for name, value in scores.items() if value is not None}
    facts |= {name: style.format(value) for name, value, style in figures if value is not None}
    parts.append(Facts(facts))
    if metric != ACCURACY:
        parts.append(_all_scores(test, validation))
    return Section("Outcome", parts)


def _all_scores(test: Scores, validation: Scores) -> Table:
    names = {**test.model_dump(exclude_none=True), **validation.model_dump(exclude_none=True)}
    rows: list[list[Cell]] = [[name, test.of(name), validation.of(name)] for name in names]
    columns = {"score": "", "test": ANY_SIZE, "validation": ANY_SIZE}
    return Table("scores", "All final scores", columns, rows)


def _setting(run: Run, summary: Summary) -> str:
    config, clients = summary.config, ""
    if roster := run.roster:
        kind = "sites" if roster.sites else f"clients ({config.get('partition')})"
        classes = f", {len(roster.class_names):,} classes" if roster.class_names else ""
        clients = f"{classes}, {len(roster.clients):,} {kind}"
    return (
        f"Data: {run.roster.dataset if run.roster else config.get('dataset')}{clients}. "
        f"Model: {config.get('model')}, {summary.parameters:,} parameters. "
        f"Lambda {config.get('lambda')}, criteria {config.get('criteria') or 'none'}, "
        f"selector {config.get('selector')}."
    )


def score_section(run: Run) -> Section:
    metric = run.metric
    parts: list[Part] = [Text("No round was evaluated. eval-every says how often that happens.")]
    curves = [curve for split in ("test", "validation") if (curve := _curve(run, split, split))]
    if curves and all(len(curve.rounds) == 1 for curve in curves):
        parts = [Text("Only one round was evaluated. A lower eval-every gives a curve.")]
    elif curves:
        caption = (
            f"The global model's {metric.label} against rounds, and against all bytes sent so far."
        )
        if all(curve.name != "validation" for curve in curves):
            caption += " There are no validation scores."
        parts = [score_chart(curves, metric, metric.label, caption)]
    if curves and run.roster and run.roster.sites:
        parts.append(Text("The server has no data, so scores are those of the sites pooled."))
    columns = {"round": ",", "clients": ",", "failures": ",", "MB so far": ",.2f"}
    # The main metric may be the loss, which then has one column.
    tested = {f"test {metric.label}": metric.name, "test loss": "loss"}
    scores = ("training loss", f"validation {metric.label}", *tested)
    rows = [
        [
            *(each.round, len(each.cohort), len(each.failures), each.bytes.total / MEGABYTE),
            each.train_loss,
            metric.of(each.validation),
            *(each.test.of(name) if each.test else None for name in tested.values()),
        ]
        for each in run.rounds
    ]
    table = Table("rounds", "Rounds", columns | dict.fromkeys(scores, metric.style), rows)
    return Section(metric.title, [*parts, table])


def _curve(run: Run, split: str, name: str) -> Curve | None:
    scored = [record for record in run.rounds if getattr(record, split)]
    if not scored:
        return None
    return Curve(
        name,
        floats([record.round for record in scored]),
        floats([record.bytes.total / MEGABYTE for record in scored]),
        floats([run.metric.of(getattr(record, split)) for record in scored]),
    )


def settings_section(summary: Summary) -> Section:
    rows = [[key, spelled(value)] for key, value in summary.config.items()]
    return Section("Settings", [Table("settings", "Run config", {"key": "", "value": ""}, rows)])


def spelled(value: Cell) -> Cell:
    return str(value).lower() if isinstance(value, bool) else value


def comparison_parts(runs: Sequence[Run]) -> Iterator[Part]:
    """For runs of one main metric."""
    metric = runs[0].metric
    configs = [run.summary.config for run in runs if run.summary]
    keys = [
        key
        for key in dict.fromkeys(key for config in configs for key in config)
        if key not in _UNLISTED and len({config.get(key) for config in configs}) > 1
    ]
    columns = {"run": "", "ended by": "", "rounds": ",", "n_ac": ",", "n_sc": ",", "MB": ",.1f"}
    scores = (f"test {metric.label}", f"validation {metric.label}", "worst client")
    columns |= dict.fromkeys(scores, metric.style)
    rows: list[list[Cell]] = []
    for run in runs:
        if (each := run.summary) is None:
            rows.append([run.name, "unfinished", len(run.rounds), *[None] * (6 + len(keys))])
            continue
        rows.append(
            [
                *(run.name, each.stop_reason, each.rounds, each.n_ac, each.n_sc),
                each.cost.total_bytes / MEGABYTE,
                metric.of(each.test),
                metric.of(each.validation),
                each.worst_client_accuracy,
                *(spelled(each.config.get(key)) for key in keys),
            ]
        )
    title = "Results, and the settings that differ"
    yield Table("runs", title, columns | dict.fromkeys(keys, ""), rows)
    if curves := [curve for run in runs if (curve := _curve(run, "test", label(run.name, 50)))]:
        caption = f"Test {metric.label} against rounds, and against all bytes sent so far."
        if len(curves) > MOST_NAMED:
            caption += f" Runs after the first {MOST_NAMED} are grey."
        yield score_chart(curves, metric, f"test {metric.label}", caption)
