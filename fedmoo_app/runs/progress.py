"""What a run tells the person who watches it."""

import math
import shlex
from collections.abc import Iterable, Iterator

from fedmoo_app.base.cost import MEGABYTE
from fedmoo_app.base.score_lines import bounded, score_lines, threshold_text
from fedmoo_app.base.text import counted, score_text
from fedmoo_app.protocol.exchange import LATE
from fedmoo_app.records.plan import Plan
from fedmoo_app.records.results import STOPS
from fedmoo_app.records.run_folder import BEST_MODEL, RoundLine, Summary
from fedmoo_app.runs.baseline_text import baseline_lines
from fedmoo_app.runs.planning.text import outcome_line
from fedmoo_app.tasks.base import Task


def round_line(line: RoundLine, total_rounds: int, metric: str) -> str:
    parts = [
        f"round {line.round:>{len(str(total_rounds))}}/{total_rounds}",
        *[counted(len(line.cohort), "client")] * bool(line.cohort or line.skipped),
        *filter(None, [_outcome(line)]),
        _megabytes(line.bytes.total),
        *[f"{line.seconds:.2f} s"] * bool(line.seconds),
    ]
    for split, scores in (("validation", line.validation), ("test", line.test)):
        if scores and (score := scores.of(metric)) is not None:
            parts.append(f"{split} {metric} {score_text(score)}")
    for spec, own in (line.constraints or {}).items():
        if (value := next(filter(_is_known, (own.validation, own.test)), None)) is not None:
            parts.append(f"{spec} {value:.4g}")
    faults = {name: reason for name, reason in line.failures.items() if reason != LATE}
    if late := len(line.failures) - len(faults):
        parts.append(f"{late} late")
    if faults:
        name, reason = next(iter(faults.items()))
        parts.append(f"{len(faults)} failed (client {name}: {reason})")
    return " | ".join(parts)


def _is_known(value: float | None) -> bool:
    return value is not None and math.isfinite(value)


def _megabytes(nbytes: int) -> str:
    return f"{nbytes / MEGABYTE:,.{1 if nbytes >= MEGABYTE else 3}f} MB"


def _outcome(line: RoundLine) -> str:
    if not line.skipped:
        return "" if line.train_loss is None else f"train loss {line.train_loss:.4f}"
    return f"skipped: {'no quorum' if line.failures else 'nobody is available'}"


def positive_class_lines(task: Task, given: str) -> Iterator[str]:
    if task.decision:
        names, positive = task.schema.class_names, task.decision.positive
        source = "as positive-class says"
        if not given:
            source = f"unless you set positive-class={shlex.quote(names[1 - positive])}"
        yield f"The positive class is {names[positive]!r}, {source}."


def closing_lines(summary: Summary, metric: str) -> Iterator[str]:
    test, cost = summary.test, summary.cost
    yield f"Finished after round {summary.rounds}: {STOPS[summary.stop_reason]}."
    if summary.skipped_rounds:
        yield f"  skipped  {summary.skipped_rounds} of the rounds, for want of a quorum"
    silence = "no site sent scores"
    if summary.privacy and not summary.config.get("exact-scores"):
        silence += "; under privacy, exact-scores=true asks for them"
    yield from _labelled("test", _test_lines(summary, metric) if test else [silence])
    if summary.worst_client is not None:
        bounds = (summary.clients[summary.worst_client].intervals or {}).get(metric)
        scored = sum(each.test is not None for each in summary.clients.values())
        few = f"; that covers {scored:,} of the {summary.n_ac:,}" * (scored < summary.n_ac)
        yield (
            f"  clients  worst {metric} {bounded(summary.worst_client_accuracy or 0, bounds)} "
            f"at client {summary.worst_client}, spread "
            f"{score_text(summary.client_accuracy_std or 0, bounds)}, each on its own test samples"
            f"{few}"
        )
    yield from _labelled("personal", _personal_lines(summary, metric))
    yield from _labelled("limits", _constraint_lines(summary))
    yield from _labelled("privacy", _privacy_lines(summary))
    if isinstance(summary.plan, Plan):
        yield outcome_line(summary.plan)
    yield from baseline_lines(summary.as_used())
    if summary.best and summary.best.round != summary.rounds:
        yield (
            f"  best     round {summary.best.round} had the lowest validation loss, "
            f"{score_text(summary.best.validation_loss)}; it is kept as {BEST_MODEL}"
        )
    directed = ""
    if cost.down_bytes is not None and cost.up_bytes is not None:
        directed = f"; {_megabytes(cost.down_bytes)} down and {_megabytes(cost.up_bytes)} up"
    if cost.is_upper_bound:
        directed = "; that is an upper bound, as the cohorts are secret"
    yield (
        f"  traffic  {_megabytes(cost.total_bytes)}, {_megabytes(cost.train_bytes)} of it for "
        f"training{directed}"
    )
    yield (
        f"  cost     spend {cost.spend:,.2f}{'' if cost.priced else ' at 1 per MB'}, "
        f"modelled time {cost.modelled_seconds:,.1f} s"
    )
    yield f"  folder   {summary.folder}"


def _test_lines(summary: Summary, metric: str) -> Iterator[str]:
    assert summary.test is not None
    yield from score_lines(summary.test.plain(), summary.intervals or {}, metric)
    if summary.intervals:
        noised = ", from noised counts" * bool(summary.privacy and summary.privacy.noised_scores)
        yield f"on {summary.test_samples:,} samples, with 95% intervals{noised}"
    if summary.positive_class is not None and summary.threshold is not None:
        yield threshold_text(summary.positive_class, summary.threshold)


def _personal_lines(summary: Summary, metric: str) -> Iterator[str]:
    if (personal := summary.personal) and (score := personal.of(metric)) is not None:
        few = f"; that covers the {len(personal.clients):,} enrolled" * (
            summary.test_samples != summary.as_used().test_samples
        )
        yield (
            f"{metric} {score_text(score)} with each client's own model on its own test samples; "
            f"worst {score_text(personal.worst_client_accuracy or 0)} at client "
            f"{personal.worst_client}{few}"
        )


def _constraint_lines(summary: Summary) -> Iterator[str]:
    for spec, own in (summary.constraints or {}).items():
        values = {"validation": own.validation, "test": own.test, "weight": own.weight}
        figures = ", ".join(f"{name} {v:.4g}" for name, v in values.items() if _is_known(v))
        yield f"{spec} <= {own.limit:g} is {'met' if own.met else 'not met'}: {figures}"


def _privacy_lines(summary: Summary) -> Iterator[str]:
    if (own := summary.privacy) and own.private:
        yield f"epsilon {own.epsilon:.3g} at delta {own.delta:g}, for each {own.unit}"
        yield from (f"not covered: {each}" for each in own.not_covered)


def _labelled(label: str, lines: Iterable[str]) -> Iterator[str]:
    for number, line in enumerate(lines):
        yield f"  {'' if number else label:<8} {line}"
