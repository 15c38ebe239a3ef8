"""The commands, and the one place where errors become messages and exit codes."""

import io
import sys
from pathlib import Path

import typer

from fedmoo_app.base.errors import FedmooError, machine_limits_explained
from fedmoo_app.base.text import plain_lines
from fedmoo_app.cli import (
    complexity,
    evaluate,
    export,
    inspect,
    plan,
    predict,
    report,
    run,
    sites,
    surrogate,
    sweep,
)
from fedmoo_app.cli.arguments import TAKES_PAIRS

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
app.command(context_settings=TAKES_PAIRS)(run.run)
app.command(context_settings=TAKES_PAIRS)(sites.federation)
app.command()(sites.federation_keys)
app.command(context_settings=TAKES_PAIRS)(sites.federation_app)
app.command()(evaluate.evaluate)
app.command()(predict.predict)
app.command(context_settings=TAKES_PAIRS)(inspect.inspect)
app.command()(export.export)
app.command()(sweep.sweep)
app.command()(sweep.table)
app.command(context_settings=TAKES_PAIRS)(plan.plan)
app.command()(report.report)
app.command()(complexity.complexity)
app.add_typer(surrogate.app, name="surrogate")


@app.callback()
def _fedmoo() -> None:
    """Multi-objective, cost-aware federated learning, with a planner for client counts."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # As on stderr: letters that the terminal lacks are spelled out, and end nothing.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        # So that `module:function` finds the user's own files. Last, so that they shadow nothing.
        sys.path.append(_working_directory())
        with machine_limits_explained():
            app(prog_name="fedmoo")
    except FedmooError as error:
        print(plain_lines(f"Error: {error}"), file=sys.stderr)
        sys.exit(1)


def _working_directory() -> str:
    try:
        return str(Path.cwd())
    except FileNotFoundError:
        raise FedmooError("The working directory no longer exists; change to another.") from None
