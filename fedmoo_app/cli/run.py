"""`fedmoo run`."""

import contextlib
import enum
import importlib
from typing import Annotated

import typer

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.machine import collector_paused, importing_torch
from fedmoo_app.cli.arguments import Pairs, parse_pairs
from fedmoo_app.settings import parse_settings


class Engine(enum.StrEnum):
    AUTO = "auto"
    FLOWER = "flower"
    LOCAL = "local"


def run(
    pairs: Pairs = None,
    engine: Annotated[
        Engine,
        typer.Option(
            help="Flower's Ray engine, or threads in this process. With auto, Flower is used "
            "only for a Ray cluster, several GPUs or --nodes."
        ),
    ] = Engine.AUTO,
    nodes: Annotated[
        int, typer.Option(min=0, help="The flower engine's nodes; 0: to fit the machine.")
    ] = 0,
) -> None:
    """Plan a run, train it, and fill a run folder."""
    config = parse_pairs(pairs)
    for name in config.keys() & {"engine", "nodes"}:
        raise FedmooError(f"{name} is an option and not a key. Example: --{name} {config[name]}")
    with collector_paused():
        from fedmoo_app.launch import api
        from fedmoo_app.launch.stream import exit_on_sigterm
        from fedmoo_app.report.drawing_process import drawing_process

    exit_on_sigterm()
    with contextlib.ExitStack() as stack:
        # On Flower, the ServerApp writes the report, and Flower starts before torch is imported.
        if engine is not Engine.FLOWER and not nodes:
            # A misspelt key is reported before the slow imports.
            parse_settings(config)
            stack.enter_context(drawing_process())
            # This must precede the user's own modules, whose files are closed by the collector.
            with importing_torch():
                importlib.import_module("fedmoo_app.runs.execute")
        api.run(config, engine=engine.value, nodes=nodes)
