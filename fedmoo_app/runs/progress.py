"""What a run tells the person who watches it."""

from collections.abc import Iterator

from fedmoo_app.base.cost import MEGABYTE
from fedmoo_app.base.text import score_text
from fedmoo_app.data.federation import Federation
from fedmoo_app.records.results import STOPS, Scores
from fedmoo_app.records.run_folder import RoundLine, Summary

_SPELLINGS = {"f1": "F1"}
_LIKELY_CAUSES = (
    "The criteria may outweigh the objectives, or the learning rate or rounds may be off."
)


def round_line(line: RoundLine, total_rounds: int, metric: str) -> str:
    parts = [
        f"round {line.round:>{len(str(total_rounds))}}/{total_rounds}",
        f"{len(line.cohort)} clients",
        _outcome(line),
        f"{line.bytes.total / MEGABYTE:,.1f} MB",
        f"{line.seconds:.2f} s",
    ]
    for split, scores in (("validation", line.validation), ("test", line.test)):
        if scores and (score := scores.of(metric)) is not None:
            parts.append(f"{split} {metric} {score_text(score)}")
    if line.failures:
        name, reason = next(iter(line.failures.items()))
        parts.append(f"{len(line.failures)} failed (client {name}: {reason})")
    return " | ".join(parts)


def _outcome(line: RoundLine) -> str:
    if not line.skipped:
        return f"train loss {line.train_loss:.4f}"
    return f"skipped: {'no quorum' if line.failures else 'nobody is available'}"


def warning_lines(summary: Summary, federation: Federation) -> Iterator[str]:
    # Adam under an overwhelming criterion collapses the model without ever overflowing.
    class_sizes = federation.roster.label_counts.sum(axis=0)
    guessing = class_sizes.max() / class_sizes.sum()
    accuracy = summary.test.accuracy if summary.test else None
    if federation.schema.class_names and accuracy is not None and accuracy <= guessing + 0.01:
        yield (
            f"Warning: the model is no better than always guessing one class ({guessing:.2f}). "
            + _LIKELY_CAUSES
        )
    r2 = summary.test.of("r2") if summary.test else None
    if r2 is not None and r2 <= 0:
        yield f"Warning: the model is no better than always guessing the mean. {_LIKELY_CAUSES}"
    # A simulation tests on the whole test set, but real sites only on the pool's.
    scored, clients = sum(bool(each.test) for each in summary.clients.values()), federation.roster
    if federation.data is None and 0 < scored < len(clients):
        yield (
            f"Warning: the test scores cover {scored} of the {len(clients)} sites. "
            "The model may serve the others worse."
        )


def closing_lines(summary: Summary, metric: str) -> Iterator[str]:
    test, cost = summary.test, summary.cost
    yield f"Finished after round {summary.rounds}: {STOPS[summary.stop_reason]}."
    if summary.skipped_rounds:
        yield f"  skipped  {summary.skipped_rounds} of the rounds, for want of a quorum"
    yield f"  test     {_listed_scores(test, metric) if test else 'no site sent scores'}"
    if summary.worst_client is not None:
        yield (
            f"  clients  worst {metric} {score_text(summary.worst_client_accuracy or 0)} "
            f"(client {summary.worst_client}), spread "
            f"{score_text(summary.client_accuracy_std or 0)}, each on its own test samples"
        )
    yield (
        f"  traffic  {cost.total_bytes / MEGABYTE:,.1f} MB, "
        f"{cost.train_bytes / MEGABYTE:,.1f} MB of it for training"
    )
    yield (
        f"  cost     spend {cost.spend:,.2f}{'' if cost.priced else ' at 1 per MB'}, "
        f"modelled time {cost.modelled_seconds:,.1f} s"
    )
    yield f"  folder   {summary.folder}"


def _listed_scores(scores: Scores, metric: str) -> str:
    """The main metric first, and the loss last."""
    values = scores.model_dump(exclude_none=True)
    names = sorted(values, key=lambda name: (name != metric, name == "loss"))
    return ", ".join(f"{_SPELLINGS.get(name, name)} {score_text(values[name])}" for name in names)
