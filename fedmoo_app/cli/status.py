"""`fedmoo status`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from fedmoo_app.cli.arguments import AsJson


def status(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder.")],
    as_json: AsJson = False,
) -> None:
    """Show how far a run has come, and what each of its sites is doing."""
    from fedmoo_app.base.locations import expanded
    from fedmoo_app.base.log import print_now
    from fedmoo_app.report.render.terminal import as_lines
    from fedmoo_app.report.status import read_status, status_page

    found = read_status(expanded(str(run)))
    if as_json:
        print(json.dumps(found.model_dump(), indent=2))
    else:
        print_now("\n".join(as_lines(status_page(found))))
