"""The clients' own models beside the shared one."""

from collections.abc import Iterator

from fedmoo_app.report.page import Cell, Facts, Section, Table, Text
from fedmoo_app.report.stored import Run


def personal_sections(run: Run) -> Iterator[Section]:
    if not (run.summary and (personal := run.summary.personal)):
        return
    metric, summary = run.metric, run.summary
    figures = {
        f"own models' test {metric.label}": metric.of(personal),
        "the worst client's": personal.worst_client_accuracy,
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
    text = Text(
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
