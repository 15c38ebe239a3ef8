"""The sections on a run's method, curves and personal models, and several runs side by side."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from fedmoo_app.base.cost import MEGABYTE
from fedmoo_app.base.text import counted
from fedmoo_app.records.results import STOPS, Scores
from fedmoo_app.records.run_folder import Summary
from fedmoo_app.report.charts import (
    MOST_NAMED,
    OVER_SEEDS,
    TRAINING_LOSS,
    Curve,
    floats,
    label,
    mean_curve,
    score_chart,
    traffic_chart,
)
from fedmoo_app.report.coefficients import model_sentences
from fedmoo_app.report.metric import Metric
from fedmoo_app.report.page import (
    ANY_SIZE,
    MEGABYTES,
    Cell,
    Chart,
    Facts,
    Paragraph,
    Part,
    Section,
    Spread,
    Table,
)
from fedmoo_app.report.seeds import Repeats
from fedmoo_app.report.settings import (
    differing_keys,
    has_criteria,
    labelled_settings,
    shown_settings,
    spelled_out,
)
from fedmoo_app.report.stored import Run
from fedmoo_app.report.summary import stop_sentence


def method_sections(setting: Repeats) -> Iterator[Section]:
    run = setting.first
    if (summary := run.summary) is None:
        return
    parts: list[Part] = [Paragraph(" ".join(_sentences(run, summary)))]
    if not setting.runs[1:]:
        parts += [_figures(run, summary), _all_scores(summary)]
    yield Section("Method", parts)


def _sentences(run: Run, summary: Summary) -> Iterator[str]:
    config, roster = shown_settings(run), run.roster
    classes = len(roster.class_names) if roster else 0
    with_classes = f", with {counted(classes, 'class', 'classes')}" if classes else ""
    yield f"The dataset is {run.dataset}{with_classes}."
    if roster:
        clients = counted(len(roster.clients), "site" if roster.sites else "client")
        partition = f" (partition={config['partition']})" if "partition" in config else ""
        yield f"It is held by {clients}{partition}."
    yield from model_sentences(summary.fitted)
    if not summary.fitted:
        yield f"The model ({config.get('model', 'unknown')}) has {summary.parameters:,} parameters."
    if has_criteria(run.config):
        yield f"The server's criteria are {config['criteria']}, with lambda={config['lambda']}."
    yield from (f"{label}: {value}." for label, value in labelled_settings(run).items())
    is_cyclic = summary.privacy and not run.hides_cohorts
    selects_all = roster and summary.n_sc >= len(roster.clients)
    if not (is_cyclic or selects_all) and (used := spelled_out(config, ["selector"])):
        yield f"The run used {used}."
    if summary.stop_reason in STOPS:
        yield stop_sentence(summary)


def _figures(run: Run, summary: Summary) -> Facts:
    metric = run.metric
    scores = {
        f"validation {metric.label}": metric.of(summary.validation),
        f"worst client's test {run.client_metric.label}": _worst_score(run),
    }
    counts = {"enrolled, n_ac": f"{summary.n_ac:,}", "selected, n_sc": f"{summary.n_sc:,}"}
    return Facts(counts | {name: metric.text(v) for name, v in scores.items() if v is not None})


def _worst_score(run: Run) -> float | None:
    return worst[1] if (worst := run.worst_client()) else None


def _all_scores(summary: Summary) -> Table:
    test, validation = summary.test or Scores(), summary.validation or Scores()
    names = {**test.model_dump(exclude_none=True), **validation.model_dump(exclude_none=True)}
    rows: list[list[Cell]] = [[name, test.of(name), validation.of(name)] for name in names]
    columns = {"score": "", "test": ANY_SIZE, "validation": ANY_SIZE}
    return Table("scores", "All final scores", columns, rows)


def settings_section(run: Run) -> Section:
    rows: list[list[Cell]] = [[key, value] for key, value in shown_settings(run).items()]
    table = Table("settings", "Settings in effect", {"key": "", "value": ""}, rows)
    return Section(
        "Settings", [table, Paragraph("The run's summary.json lists every key and its value.")]
    )


def personal_sections(run: Run) -> Iterator[Section]:
    if not (run.summary and (personal := run.summary.personal)):
        return
    metric, summary = run.client_metric, run.summary
    worst = _worst_score(replace(run, summary=summary.as_used()))
    figures = {
        f"own models' test {run.metric.label}": run.metric.of(personal),
        f"worst own model's test {metric.label}": worst,
    }
    # Under these, the shared model has untrained layers, and so no scores.
    is_whole = str(run.config.get("personalise")).strip().lower() not in ("head", "batchnorm")
    shared = summary.clients if is_whole else {}
    alone = summary.baselines.clients if summary.baselines else {}
    rows: list[list[Cell]] = [
        [
            name,
            metric.of(own),
            metric.of(shared[name].test) if name in shared else None,
            metric.of(alone[name].alone) if name in alone else None,
        ]
        for name, own in sorted(
            personal.clients.items(), key=lambda each: -metric.badness(metric.of(each[1]))
        )
    ]
    columns = {"client": ""} | dict.fromkeys(("own model", "shared model", "alone"), metric.style)
    text = Paragraph(
        f"With personalise={run.config.get('personalise')}, each client has a model of its own, "
        "scored on its own test samples."
        + " The curves and details below are of the shared model."
        * is_whole
    )
    facts = Facts(
        {name: metric.text(value) for name, value in figures.items() if value is not None}
    )
    table = Table("personal", f"Test {metric.label} by client", columns, rows)
    yield Section("Personal models", [text, facts, *[table] * bool(rows)], folded=False)


def score_section(run: Run) -> Section:
    metric = run.metric
    cause = "The key eval-every sets how often the model is evaluated"
    if run.config.get("eval-clients") == 0:
        cause = "With eval-clients=0, no site evaluates the model"
    parts: list[Part] = [Paragraph(f"No round was evaluated. {cause}.")]
    curves = [curve for split in ("test", "validation") if (curve := _curve(run, split, split))]
    if curves and all(len(curve.rounds) == 1 for curve in curves):
        parts = [Paragraph("Only one round was evaluated. Lower eval-every to get a curve.")]
    elif curves:
        caption = (
            f"The global model's {metric.label} against rounds, and against all bytes sent so far."
        )
        if all(curve.name != "validation" for curve in curves):
            caption += " There are no validation scores."
        parts = [score_chart(curves, metric, metric.label, caption)]
    if curves and run.summary and run.summary.threshold not in (None, 0.5):
        parts.append(Paragraph("Rounds are scored at a threshold of 0.5, unlike the final model."))
    if curves and run.roster and run.roster.sites:
        parts.append(
            Paragraph("The server has no data, so these scores combine those of the sites.")
        )
    columns = {"round": ",", "clients": ",", "failures": ",", "MB so far": MEGABYTES}
    # The main metric may be the loss, which then has one column.
    tested = {f"test {metric.label}": metric.name, "test loss": "loss"}
    scores = ("training loss", f"validation {metric.label}", *tested)
    rows = [
        [
            *(each.round, None if run.hides_cohorts else len(each.cohort)),
            *(len(each.failures), each.bytes.total / MEGABYTE),
            each.train_loss,
            metric.of(each.validation),
            *(each.test.of(name) if each.test else None for name in tested.values()),
        ]
        for each in run.rounds
    ]
    table = Table("rounds", "Rounds", columns | dict.fromkeys(scores, metric.style), rows)
    return Section(f"{metric.title} by round", [*parts, table])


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


def _test_curves(settings: Sequence[Repeats]) -> list[Curve]:
    curves = []
    for setting in settings:
        seeds = [curve for run in setting.runs if (curve := _curve(run, "test", run.name))]
        if seeds and (mean := mean_curve(seeds, label(setting.name, 50))):
            curves.append(mean)
    return curves


def opening_chart(settings: Sequence[Repeats]) -> Iterator[Chart]:
    """The score against bytes, of the runs that have the first one's data and metric."""
    run, metric = settings[0].first, settings[0].metric
    alike = [s for s in settings if (s.metric, s.first.data_name) == (metric, run.data_name)]
    curves, split = _test_curves(alike), "test"
    if len(alike) == 1 and not any(len(curve.rounds) > 1 for curve in curves):
        validation = _curve(run, "validation", run.name)
        if validation and len(validation.rounds) > 1 and not alike[0].runs[1:]:
            curves, split = [validation], "validation"
        elif losses := _loss_curve(run):
            caption = "The clients' training loss against the bytes sent so far. Too few rounds "
            caption += "were evaluated for a curve of the score, which a lower eval-every gives."
            yield traffic_chart([losses], Metric("loss", False), TRAINING_LOSS, caption)
            return
    if not curves:
        return
    whose = "shared model's " * bool(run.config.get("personalise"))
    caption = (
        f"The {whose}{split} {metric.label} on {run.data_name}, against the bytes sent so far."
    )
    caption += OVER_SEEDS * any(curve.band for curve in curves)
    if run.summary and run.summary.threshold not in (None, 0.5):
        caption += " Rounds are scored at a threshold of 0.5, unlike the final model."
    budgets = {float(each.first.config.get("budget-mb", 0)) for each in alike}
    budget = 0 if len(budgets) > 1 else budgets.pop()
    yield traffic_chart(curves, metric, f"{split} {metric.label}", caption, budget)


def _loss_curve(run: Run) -> Curve | None:
    trained = [record for record in run.rounds if record.train_loss is not None]
    if len(trained) < 2:
        return None
    return Curve(
        run.name,
        floats([record.round for record in trained]),
        floats([record.bytes.total / MEGABYTE for record in trained]),
        floats([record.train_loss for record in trained]),
    )


def comparison_parts(runs: Sequence[Run], settings: Sequence[Repeats]) -> Iterator[Part]:
    """For runs of one main metric, and the same runs with their seeds taken together."""
    metric, has_seeds = runs[0].metric, len(settings) < len(runs)
    if has_seeds:
        yield _over_seeds(settings)
    if curves := _test_curves(settings):
        caption = f"Test {metric.label} against rounds, and against all bytes sent so far."
        if has_seeds:
            caption += OVER_SEEDS
        if len(curves) > MOST_NAMED:
            caption += f" The curves after the first {MOST_NAMED} are grey."
        yield score_chart(curves, metric, f"test {metric.label}", caption)
    yield _each_run(runs)


def _over_seeds(settings: Sequence[Repeats]) -> Table:
    metric, rows = settings[0].metric, list[list[Cell]]()
    for setting in (each for each in settings if each.finals):
        spread = Spread.of(setting.scores(metric.name))
        mean, deviation = (spread.mean, spread.deviation) if spread else (None, None)
        rows.append([setting.name, len(setting.runs), mean, deviation, setting.megabytes])
    columns = {"runs": "", "seeds": ",", f"test {metric.label}": metric.style}
    columns |= {"SD": metric.style, "MB": MEGABYTES}
    return Table("seeds", "Means and standard deviations over seeds", columns, rows)


def _each_run(runs: Sequence[Run]) -> Table:
    metric, keys = runs[0].metric, differing_keys(runs)
    columns = {"run": "", "ended by": "", "rounds": ",", "n_ac": ",", "n_sc": ",", "MB": MEGABYTES}
    own = runs[0].client_metric
    worst = "worst client" if own == metric else f"worst client's {own.label}"
    scores = (f"test {metric.label}", f"validation {metric.label}", worst)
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
                _worst_score(run),
                *map(shown_settings(run).get, keys),
            ]
        )
    title = "Results, and the settings that differ"
    return Table("runs", title, columns | dict.fromkeys(keys, ""), rows)
