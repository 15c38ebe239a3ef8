"""`fedmoo run`."""

import enum
from typing import Annotated

import typer

from fedmoo_app.cli.arguments import Pairs, parse_pairs


class Engine(enum.StrEnum):
    FLOWER = "flower"
    LOCAL = "local"


def run(
    pairs: Pairs = None,
    engine: Annotated[
        Engine, typer.Option(help="Flower's Ray engine, or threads in this process.")
    ] = Engine.FLOWER,
    nodes: Annotated[
        int, typer.Option(min=0, help="The flower engine's nodes; 0: to fit the machine.")
    ] = 0,
) -> None:
    """Plan the client counts, train, and fill a run folder."""
    from fedmoo_app.launch import api
    from fedmoo_app.launch.stream import exit_on_sigterm

    exit_on_sigterm()
    api.run(parse_pairs(pairs), engine=engine.value, nodes=nodes)
