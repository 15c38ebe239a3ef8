"""KEY=VALUE arguments."""

import itertools
import os
import shlex
from pathlib import Path
from typing import Annotated

import typer

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.records.table_keys import TableKeys
from fedmoo_app.settings import closest_key, example_of

Pairs = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Run config.", show_default=False),
]
TablePairs = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[KEY=VALUE]...",
        help="How a table is read, where it differs from the run's: columns, encoding and so on.",
        show_default=False,
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
OwnModel = Annotated[
    str,
    typer.Option(
        help="The run's own module:factory, to allow importing it; or its base's new folder."
    ),
]
OwnClient = Annotated[
    str | None, typer.Option(help="Use this client's own model, of a run that set personalise.")
]
OwnTask = Annotated[str, typer.Option(help="The run's own module:Name, to allow importing it.")]
# Lets `--dataset x` reach `parse_pairs`, which can say how to write it.
TAKES_PAIRS = {"ignore_unknown_options": True}


def parse_pairs(pairs: list[str] | None) -> dict[str, str]:
    config = {}
    for pair, following in itertools.zip_longest(pairs or [], (pairs or [])[1:], fillvalue=""):
        key, equals, value = (part.strip() for part in pair.partition("="))
        if key.startswith("-") or not (key and equals):
            is_value = not (equals or "=" in following or following.startswith("--"))
            raise _not_a_pair(pair, key, following if is_value else value)
        # Values pasted from a `flwr run` command still carry their quotes.
        if len(value) >= 2 and value[0] == value[-1] and value[0] in "\"'":
            value = value[1:-1]
        # Not every shell expands a tilde after an equals sign.
        config[key] = str(Path(value).expanduser()) if value.startswith("~/") else value
    return config


def _not_a_pair(pair: str, key: str, value: str) -> FedmooError:
    problem, example = f"{pair!r} is not KEY=VALUE.", "dataset=digits"
    if key.startswith("-"):
        problem = f"{key!r} is not an option; --help lists those. Settings are KEY=VALUE."
    elif key and os.path.lexists(pair):
        return FedmooError(f"{problem} Example: dataset={shlex.quote(pair)}")
    if guess := closest_key(key.lstrip("-")):
        problem, example = f"{problem} Did you mean {guess}?", example_of(guess, value or None)
    return FedmooError(f"{problem} Example: {example}")


def table_keys(data: str, pairs: list[str] | None) -> dict[str, str]:
    """As keywords for `load_model`."""
    if data.startswith("dataset=") or not all("=" in pair for pair in pairs or ()):
        raise FedmooError(
            f"{(pairs or [data])[0]!r}: DATA is one name or path, not KEY=VALUE. "
            "Example: results/first new.csv"
        )
    keys = {key.replace("-", "_"): value for key, value in parse_pairs(pairs).items()}
    if unknown := keys.keys() - TableKeys.model_fields.keys():
        known = ", ".join(TableKeys.model_fields)
        problem = f"{min(unknown)!r}: the only keys here are {known}".replace("_", "-")
        raise FedmooError(f"{problem}. --help lists the options, such as --label-column outcome.")
    return keys
