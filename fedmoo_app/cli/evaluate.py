"""`fedmoo evaluate`."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from fedmoo_app.cli.arguments import AsJson, OwnClient, OwnModel, OwnTask, TablePairs, table_keys
from fedmoo_app.report.page import Notice, Page, Paragraph, Part, Table
from fedmoo_app.report.render.terminal import as_lines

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
    from fedmoo_app.runs.saved.model import load_model

    saved = load_model(run, client=client, model=model, task=task, **table_keys(data, pairs))
    result = saved.evaluate(data, data_dir=data_dir, label_column=label_column, site_folders=sites)
    if as_json:
        print(json.dumps(finite_only(result), indent=2))
    else:
        print("\n".join(as_lines(Page.of(*_parts(result, saved.class_names)))))


def _parts(result: dict[str, Any], class_names: Sequence[str]) -> Iterator[Part]:
    from fedmoo_app.records.results import NO_SCORES
    from fedmoo_app.report.scores import score_lines, threshold_sentence

    yield from (Notice(f"{note}.", "note") for note in result["notes"])
    count, data = f"{result['samples']:,}", result["data"]
    if result["scored"] == "test":
        yield Paragraph(f"Scored the {count} samples of the test split of {data}.")
    else:
        yield Paragraph(
            f"Scored all {count} samples of {data}, including any that the run trained on."
        )
    scores = {name: result[name] for name in sorted(result.keys() - NO_SCORES)}
    intervals = result.get("intervals", {})
    if "classes" in result:
        accuracy, interval = scores.pop("accuracy"), intervals.get("accuracy")
        ends = " to ".join(f"{end:.4f}" for end in interval or ())
        yield Paragraph(
            f"The model is right for {round(accuracy * result['samples']):,} of them, which is an "
            f"accuracy of {accuracy:.4f}{ends and f' ({ends})'}."
        )
    for line in score_lines(scores, intervals, result["metric"]):
        yield Paragraph(f"{line[0].upper()}{line[1:]}.")
    if "intervals" in result:
        yield Paragraph("The brackets hold 95% intervals.")
    if "threshold" in result:
        yield Paragraph(threshold_sentence(result["positive_class"], result["threshold"]))
    if "classes" in result and len(result["classes"]) <= _LISTED_CLASSES:
        yield _by_class(result["classes"])
    if "confusion" in result and len(class_names) <= _CLASSES_IN_A_MATRIX:
        title = (
            "Confusion matrix, with a row for each actual class and a column for each prediction"
        )
        rows = [[name, *row] for name, row in zip(class_names, result["confusion"], strict=True)]
        yield Table("confusion", title, {"": "", **dict.fromkeys(class_names, "d")}, rows)


def _by_class(classes: dict[str, Any]) -> Table:
    from fedmoo_app.report.words import bounded
    from fedmoo_app.tasks.metrics.intervals import wilson

    rows = [
        [name, bounded(own["accuracy"], wilson(own["accuracy"], own["samples"])), own["samples"]]
        for name, own in classes.items()
    ]
    return Table(
        "classes", "Accuracy by class", {"class": "", "accuracy": "", "samples": ","}, rows
    )
