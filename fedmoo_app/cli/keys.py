"""`fedmoo keys`, and the part of other commands' help that describes the run config."""

import textwrap
from collections.abc import Iterator
from typing import Annotated

import typer

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.keys import Key, Topic, as_toml, key_name
from fedmoo_app.settings import all_keys, closest_key

_FIRST_KEYS = ("dataset", "label-column", "partition", "budget-mb")
_WIDTH = 76


def keys(
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY]...", help="Without any, all keys.", show_default=False),
    ] = None,
) -> None:
    """Explain run-config keys, and show their defaults."""
    if names:
        print("\n\n".join(_explained(_found(name)) for name in names))
    else:
        sections = (
            "\n\n".join([topic.upper(), *map(_explained, own)]) for topic, own in _by_topic()
        )
        print("\n\n".join(sections))


def run_config_help() -> str:
    """Click does not reflow a paragraph that starts with a backspace."""
    first = [_explained(all_keys()[name]) for name in _FIRST_KEYS]
    names = [f"{topic}\n{_indented(', '.join(k.name for k in own))}" for topic, own in _by_topic()]
    return "\n".join(
        [
            *("A first run needs four keys at most:\n\n\b", *first),
            *("\n`fedmoo keys KEY` explains any of these keys:\n\n\b", *names),
        ]
    )


def _by_topic() -> Iterator[tuple[Topic, list[Key]]]:
    for topic in Topic:
        yield topic, [key for key in all_keys().values() if key.topic is topic]


def _found(name: str) -> Key:
    if key := all_keys().get(key_name(name.partition("=")[0])):
        return key
    guess = closest_key(name)
    hint = f"Did you mean {guess}?" if guess else "`fedmoo keys` lists them all."
    raise FedmooError(f"{name} is not a run-config key. {hint}")


def _explained(key: Key) -> str:
    return f"{key.name} = {as_toml(key.listed_default)}\n{_indented(key.plain_help)}"


def _indented(text: str) -> str:
    return textwrap.fill(
        text, _WIDTH, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False
    )
