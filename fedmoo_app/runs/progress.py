"""What a run tells the person who watches it."""

from collections.abc import Callable, Mapping
from typing import Any

from fedmoo_app.base.cost import MEGABYTE
from fedmoo_app.base.text import plain, plain_lines

Log = Callable[[str], None]

STOPS = {
    "rounds": "all rounds done",
    "budget": "another round would exceed the budget",
    "target": "the validation accuracy reached its target",
    "plateau": "the validation loss stopped falling",
}


def print_now(line: str) -> None:
    print(plain_lines(line), flush=True)


def one_plain_line(log: Log) -> Log:
    """So that no name in a line can steer the terminal or pose as a line of its own."""
    return lambda line: log(plain(line))


def silent(line: str) -> None:
    pass


def round_line(record: Mapping[str, Any], total_rounds: int) -> str:
    parts = [
        f"round {record['round']:>{len(str(total_rounds))}}/{total_rounds}",
        f"{len(record['cohort'])} clients",
        _outcome(record),
        f"{record['bytes']['total'] / MEGABYTE:,.1f} MB",
        f"{record['seconds']:.2f} s",
    ]
    parts += [
        f"{split} accuracy {record[split]['accuracy']:.4f}"
        for split in ("validation", "test")
        if record[split]
    ]
    if failures := record["failures"]:
        name, reason = next(iter(failures.items()))
        parts.append(f"{len(failures)} failed (client {name}: {reason})")
    return " | ".join(parts)


def _outcome(record: Mapping[str, Any]) -> str:
    if not record["skipped"]:
        return f"train loss {record['train_loss']:.4f}"
    return f"skipped: {'no quorum' if record['failures'] else 'nobody is available'}"


def closing_lines(summary: Mapping[str, Any]) -> list[str]:
    test, cost = summary["test"], summary["cost"]
    lines = [f"Finished after round {summary['rounds']}: {STOPS[summary['stop_reason']]}."]
    if summary["skipped_rounds"]:
        lines.append(f"  skipped  {summary['skipped_rounds']} of the rounds, for want of a quorum")
    lines.append(
        f"  test     accuracy {test['accuracy']:.4f}, F1 {test['f1']:.4f}, loss {test['loss']:.4f}"
        if test
        else "  test     no site sent scores"
    )
    if summary["worst_client"] is not None:
        lines.append(
            f"  clients  worst accuracy {summary['worst_client_accuracy']:.4f} "
            f"(client {summary['worst_client']}), spread {summary['client_accuracy_std']:.4f}, "
            "each on its own test samples"
        )
    return [
        *lines,
        f"  traffic  {cost['total_bytes'] / MEGABYTE:,.1f} MB, "
        f"{cost['train_bytes'] / MEGABYTE:,.1f} MB of it for training",
        f"  cost     spend {cost['spend']:,.2f}{'' if cost['priced'] else ' at 1 per MB'}, "
        f"modelled time {cost['modelled_seconds']:,.1f} s",
        f"  folder   {summary['folder']}",
    ]
