"""`fedmoo run`."""

import enum
from typing import Annotated

import typer

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.cli.arguments import Pairs, parse_pairs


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
    from fedmoo_app.launch import api
    from fedmoo_app.launch.stream import exit_on_sigterm

    exit_on_sigterm()
    api.run(config, engine=engine.value, nodes=nodes)
