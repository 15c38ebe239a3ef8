"""`fedmoo plan`."""

import contextlib
import json
import sys
from typing import Annotated

import typer

from fedmoo_app.base.machine import importing_torch
from fedmoo_app.base.text import plain_lines
from fedmoo_app.cli.arguments import AsJson, Pairs, parse_pairs


def plan(
    pairs: Pairs = None,
    as_json: AsJson = False,
    pilot: Annotated[
        bool,
        typer.Option("--pilot", help="Plan a run whose first rounds race a few learning rates."),
    ] = False,
) -> None:
    """Plan a run without training it."""
    from fedmoo_app.runs.planning.text import plan_table
    from fedmoo_app.settings import parse_settings

    settings = parse_settings({**parse_pairs(pairs), **({"pilot": True} if pilot else {})})
    # Downloads and the user's own code may print; stdout is for the plan alone.
    with contextlib.redirect_stdout(sys.stderr):
        with importing_torch():
            from fedmoo_app.runs.planning.plan import plan_settings

        result = plan_settings(settings)
    print(json.dumps(result.plain(), indent=1) if as_json else plain_lines(plan_table(result)))
