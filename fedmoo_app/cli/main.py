"""The commands, and the one place where errors become messages and exit codes."""

import importlib.util
import io
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from fedmoo_app.base.errors import FedmooError, light_install_explained, machine_limits_explained
from fedmoo_app.base.text import plain_lines
from fedmoo_app.cli import (
    complexity,
    evaluate,
    export,
    inspect,
    keys,
    plan,
    predict,
    report,
    run,
    sites,
    status,
    surrogate,
    sweep,
)
from fedmoo_app.cli.arguments import TAKES_PAIRS

_GROUPS: dict[str, tuple[Callable[..., None], ...]] = {
    "Train": (run.run, status.status, plan.plan, inspect.inspect, keys.keys),
    "Use a model": (predict.predict, evaluate.evaluate, report.report, export.export),
    "Real sites": (
        *(sites.federation, sites.federation_setup, sites.check_site, sites.check_server),
        *(sites.federation_app, sites.federation_keys),
    ),
    "Research": (sweep.sweep, sweep.table, complexity.complexity),
}
_TAKE_RUN_CONFIG = (
    *(run.run, plan.plan, inspect.inspect, sweep.sweep),
    *(sites.federation, sites.federation_app, sites.check_site),
)

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    epilog="Start with: fedmoo run budget-mb=0.3"
    if importlib.util.find_spec("torch")
    else "This light installation serves a site, and cannot train alone. Start with check-site.",
)
for _group, _commands in _GROUPS.items():
    for _command in _commands:
        app.command(
            context_settings=TAKES_PAIRS if _command in _TAKE_RUN_CONFIG else None,
            help=f"{_command.__doc__}\n\n{keys.run_config_help()}"
            if _command in (run.run, plan.plan)
            else None,
            rich_help_panel=_group,
        )(_command)
app.add_typer(surrogate.app, name="surrogate", rich_help_panel="Research")


def _show_version(is_asked: bool) -> None:
    if is_asked:
        from fedmoo_app.flower.fingerprint import code_fingerprint

        print(f"fedmoo, code {code_fingerprint()}")
        raise typer.Exit


@app.callback()
def _fedmoo(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_show_version, help="Show what a server and its sites must share."
        ),
    ] = False,
) -> None:
    """Multi-objective, cost-aware federated learning that plans each run to keep traffic low."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # As on stderr: letters that the terminal lacks are spelled out, and end nothing.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        # So that `module:function` finds the user's own files. Last, so that they shadow nothing.
        sys.path.append(_working_directory())
        with machine_limits_explained(), light_install_explained():
            app(prog_name="fedmoo")
    except FedmooError as error:
        print(plain_lines(f"Error: {error}"), file=sys.stderr)
        sys.exit(1)


def _working_directory() -> str:
    try:
        return str(Path.cwd())
    except FileNotFoundError:
        raise FedmooError("The working directory no longer exists; change to another.") from None
