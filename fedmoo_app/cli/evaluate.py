"""`fedmoo evaluate`."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from fedmoo_app.base.score_lines import bounded, confusion_lines, score_lines, threshold_text
from fedmoo_app.base.text import plain
from fedmoo_app.cli.arguments import AsJson, OwnClient, OwnModel, OwnTask, TablePairs, table_keys

_LISTED_CLASSES, _CLASSES_IN_A_MATRIX = 30, 12


def evaluate(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder.")],
    data: Annotated[str, typer.Argument(metavar="DATA", help="A dataset's name or path.")],
    pairs: TablePairs = None,
    label_column: Annotated[
        str, typer.Option(help="A table's label columns; by default the run's.")
    ] = "",
    data_dir: Annotated[str, typer.Option(help="Where datasets lie.")] = "",
    sites: Annotated[
        bool, typer.Option("--sites", help="DATA has a folder or file for each site.")
    ] = False,
    client: OwnClient = None,
    model: OwnModel = "",
    task: OwnTask = "",
    as_json: AsJson = False,
) -> None:
    """Score a run's model on DATA's test split, or on all of DATA if it has none."""
    from fedmoo_app.records.base import finite_only
    from fedmoo_app.runs.saved import load_model

    saved = load_model(run, client=client, model=model, task=task, **table_keys(data, pairs))
    result = saved.evaluate(data, data_dir=data_dir, label_column=label_column, site_folders=sites)
    if as_json:
        print(json.dumps(finite_only(result), indent=2))
    else:
        print("\n".join(map(plain, _lines(result, saved.class_names))))


def _lines(result: dict[str, Any], class_names: Sequence[str]) -> Iterator[str]:
    from fedmoo_app.records.results import NO_SCORES
    from fedmoo_app.tasks.intervals import wilson

    yield from (f"Note: {note}." for note in result["notes"])
    count, data = f"{result['samples']:,}", result["data"]
    if result["scored"] == "test":
        yield f"Scored the {count} samples of the test split of {data}."
    else:
        yield f"Scored all {count} samples of {data}, including any that the run trained on."
    scores = {name: result[name] for name in sorted(result.keys() - NO_SCORES)}
    for line in score_lines(scores, result.get("intervals", {}), result["metric"]):
        yield f"{line[0].upper()}{line[1:]}."
    if "intervals" in result:
        yield "The intervals are of 95%."
    if "threshold" in result:
        yield f"The class {threshold_text(result['positive_class'], result['threshold'])}."
    if 0 < len(result.get("classes", ())) <= _LISTED_CLASSES:
        width = max(map(len, result["classes"]))
        for name, own in result["classes"].items():
            share = bounded(own["accuracy"], wilson(own["accuracy"], own["samples"]))
            yield f"  {name:<{width}}  {share} of {own['samples']:,}"
    if "classes" in result:
        right = round(result["accuracy"] * result["samples"])
        yield f"In all, {right:,} of these {count} are right, which is {result['accuracy']:.4f}."
    if "confusion" in result and len(class_names) <= _CLASSES_IN_A_MATRIX:
        yield "A row for each actual class, a column for each predicted one:"
        yield from (f"  {line}" for line in confusion_lines(result["confusion"], class_names))
