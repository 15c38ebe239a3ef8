"""What a run prints while it trains, and when it ends."""

import shlex
from collections.abc import Iterator

from fedmoo_app.base.text import counted, score_text
from fedmoo_app.protocol.exchange import LATE
from fedmoo_app.records.run_folder import ClientList, RoundLine, Summary
from fedmoo_app.report.render.terminal import as_lines
from fedmoo_app.report.stored import Run
from fedmoo_app.report.summary import summary_page
from fedmoo_app.report.words import is_known, megabytes_text
from fedmoo_app.tasks.base import Task


def round_line(line: RoundLine, total_rounds: int, metric: str) -> str:
    parts = [
        f"round {line.round:>{len(str(total_rounds))}}/{total_rounds}",
        *[counted(len(line.cohort), "client")] * bool(line.cohort or line.skipped),
        *filter(None, [_outcome(line)]),
        megabytes_text(line.bytes.total),
        *[f"{line.seconds:.2f} s"] * bool(line.seconds),
    ]
    for split, scores in (("validation", line.validation), ("test", line.test)):
        if scores and (score := scores.of(metric)) is not None:
            parts.append(f"{split} {metric} {score_text(score)}")
    for spec, own in (line.constraints or {}).items():
        if (value := next(filter(is_known, (own.validation, own.test)), None)) is not None:
            parts.append(f"{spec} {value:.4g}")
    faults = {name: reason for name, reason in line.failures.items() if reason != LATE}
    if late := len(line.failures) - len(faults):
        parts.append(f"{late} late")
    if faults:
        name, reason = next(iter(faults.items()))
        parts.append(f"{len(faults)} failed (client {name}: {reason})")
    return " | ".join(parts)


def _outcome(line: RoundLine) -> str:
    if not line.skipped:
        return "" if line.train_loss is None else f"train loss {line.train_loss:.4f}"
    return f"skipped: {'too few clients answered' if line.failures else 'no client is available'}"


def positive_class_lines(task: Task, given: str) -> Iterator[str]:
    if task.decision:
        names, positive = task.schema.class_names, task.decision.positive
        other = shlex.quote(names[1 - positive])
        advice = "" if given else f" To choose the other class, set positive-class={other}."
        yield f"The positive class is {names[positive]!r}.{advice}"


def closing_lines(summary: Summary, roster: ClientList) -> list[str]:
    return as_lines(summary_page(Run("", summary, roster, [])))
