"""`fedmoo predict`."""

import io
import sys
from pathlib import Path
from typing import Annotated

import typer

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.text import counted
from fedmoo_app.cli.arguments import OwnClient, OwnModel, OwnTask, TablePairs, table_keys


def predict(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder, or a model in it.")],
    data: Annotated[
        str, typer.Argument(metavar="DATA", help="A table, arrays, images, or a dataset's name.")
    ],
    pairs: TablePairs = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The CSV file; by default it is printed.")
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace an output file that fedmoo did not write.")
    ] = False,
    id_columns: Annotated[
        str, typer.Option(help="The columns to copy; by default all that the model does not read.")
    ] = "",
    data_dir: Annotated[str, typer.Option(help="Where datasets lie.")] = "",
    max_new_tokens: Annotated[
        int, typer.Option(min=1, help="The most tokens that a language model writes for a row.")
    ] = 256,
    client: OwnClient = None,
    model: OwnModel = "",
    task: OwnTask = "",
) -> None:
    """Write a run's prediction for each row of DATA, which needs no labels."""
    keys = table_keys(data, pairs)
    from fedmoo_app.base.log import print_now
    from fedmoo_app.base.notes import tell_once
    from fedmoo_app.base.outputs import replacing_own
    from fedmoo_app.data.loading import locate_dataset
    from fedmoo_app.data.prediction.new_data import new_data
    from fedmoo_app.runs.saved.model import load_model
    from fedmoo_app.runs.saved.prediction import write_predictions

    saved = load_model(run, client=client, model=model, task=task, **keys)
    notes: list[str] = []
    parts = new_data(data, data_dir, saved.preprocessing, id_columns, notes)
    if output:
        output = output.expanduser()
        _check_output(output, locate_dataset(data, data_dir))
        with replacing_own(output, overwrite) as file:
            text = io.TextIOWrapper(file, "utf-8", "backslashreplace", newline="")
            count = write_predictions(saved, parts, text, max_new_tokens)
            text.detach()
    else:
        count = write_predictions(saved, parts, sys.stdout, max_new_tokens)
    for note in notes:
        tell_once(f"Note: {note}.")
    if output:
        print_now(f"Wrote {counted(count, 'prediction')} to {output}.")


def _check_output(output: Path, data: Path | None) -> None:
    if data and output.exists() and output.samefile(data):
        raise FedmooError(f"--output {output} is DATA itself, which would be lost.")
    if output.is_dir() or output.suffix.lower() not in (".csv", ".txt"):
        raise FedmooError(f"--output {output} must name a .csv file. Example: predictions.csv")
