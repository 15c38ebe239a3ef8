"""`fedmoo export`."""

from pathlib import Path
from typing import Annotated

import typer

from fedmoo_app.cli.arguments import OwnClient, OwnModel, OwnTask


def export(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder.")],
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="A new folder.")],
    client: OwnClient = None,
    model: OwnModel = "",
    task: OwnTask = "",
) -> None:
    """Write a run's model so that it runs without fedmoo, as ONNX or with its own library."""
    from fedmoo_app.base.log import print_now
    from fedmoo_app.runs.saved.model import load_model

    written = load_model(run, client=client, model=model, task=task).export(folder)
    print_now(f"Wrote {written}.\n\n{(written / 'README.md').read_text(encoding='utf-8')}")
