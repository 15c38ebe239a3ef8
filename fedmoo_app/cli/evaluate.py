"""`fedmoo evaluate`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.text import plain, score_text
from fedmoo_app.cli.arguments import AsJson, OwnModel, OwnTask

_LISTED_CLASSES = 30


def evaluate(
    context: typer.Context,
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder.")],
    data: Annotated[str, typer.Argument(metavar="DATA", help="A dataset's name or path.")],
    label_column: Annotated[
        str, typer.Option(help="A table's label columns; by default the run's.")
    ] = "",
    data_dir: Annotated[str, typer.Option(help="Where datasets lie.")] = "",
    sites: Annotated[
        bool, typer.Option("--sites", help="DATA has a folder or file for each site.")
    ] = False,
    model: OwnModel = "",
    task: OwnTask = "",
    as_json: AsJson = False,
) -> None:
    """Score a run's model on DATA's test split, or on all of DATA if it has none."""
    from fedmoo_app.records.base import finite_only
    from fedmoo_app.runs.saved import load_model

    _refuse_pairs(data, context.args)
    result = load_model(run, model=model, task=task).evaluate(
        data, data_dir=data_dir, label_column=label_column, site_folders=sites
    )
    if as_json:
        print(json.dumps(finite_only(result), indent=2))
    else:
        print("\n".join(map(plain, _lines(result))))


def _refuse_pairs(data: str, extra: list[str]) -> None:
    """A habit from `fedmoo run`."""
    if extra or data.startswith("dataset="):
        raise FedmooError(
            f"{(extra or [data])[0]!r}: evaluate takes a run, one dataset and options, not "
            "KEY=VALUE. Example: fedmoo evaluate results/first new.csv --label-column outcome"
        )


def _lines(result: dict[str, Any]) -> list[str]:
    from fedmoo_app.records.results import NO_SCORES

    count, data = f"{result['samples']:,}", result["data"]
    if result["scored"] == "test":
        scored = f"Scored the {count} samples of the test split of {data}."
    else:
        scored = f"Scored all {count} samples of {data}, including any that the run trained on."
    names = sorted(result.keys() - NO_SCORES, key=lambda n: (n != result["metric"], n == "loss", n))
    scores = ", ".join(
        f"{'F1' if name == 'f1' else name} {score_text(result[name])}" for name in names
    )
    lines = [
        *(f"Note: {note}." for note in result["notes"]),
        scored,
        f"{scores[0].upper()}{scores[1:]}.",
    ]
    if 0 < len(result.get("classes", ())) <= _LISTED_CLASSES:
        width = max(map(len, result["classes"]))
        for name, own in result["classes"].items():
            lines.append(f"  {name:<{width}}  {own['accuracy']:.4f} of {own['samples']:,}")
    return lines
