"""A sweep's TOML file, expanded into the settings of each point."""

import itertools
import math
import re
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.records.base import format_number
from fedmoo_app.report.settings import spelled
from fedmoo_app.runs.sweeps.design_point import settings_id
from fedmoo_app.settings import Settings, parse_settings

FORMAT = 1
MOST_POINTS = 100_000
_SECTIONS = ("format", "settings", "grid", "runs")
_KEY_IN_A_NAME = re.compile(r"\{([a-z-]+)\}")


def read_sweep(path: Path, overrides: Mapping[str, object]) -> list[Settings]:
    """Each of `[[runs]]`, laid over `[grid]` and `[settings]`; every list in them is crossed.

    A crossed pair with n-sc above n-ac is left out.
    """
    tables = [table for _, table in _blocks(path, overrides)]
    try:
        crossed = (point for table in tables for point in _crossed(table))
        points = list({_identity(each): each for each in crossed}.values())
    except FedmooError as error:
        raise FedmooError(f"{path}: {error}") from None
    if not points:
        raise FedmooError(f"{path} describes no point: a list is empty, or n-sc is above n-ac.")
    return points


def read_methods(path: Path, overrides: Mapping[str, object]) -> dict[str, dict[str, int]]:
    """By the id of a point's settings: the methods that it belongs to, and their order.

    A name such as "FedAvg, {n-sc} clients" makes one method for each value of the key.
    """
    places: dict[str, int] = {}
    methods: dict[str, dict[str, int]] = {}
    for template, table in _blocks(path, overrides):
        for settings in _crossed(table) if template else ():
            name = _filled(template, settings.as_listed())
            place = places.setdefault(name, len(places))
            methods.setdefault(settings_id(settings), {})[name] = place
    return methods


def _filled(template: str, config: Mapping[str, Any]) -> str:
    """Braces around anything but a key stay as they are."""
    return _KEY_IN_A_NAME.sub(lambda found: str(spelled(config.get(found[1], found[0]))), template)


def _blocks(path: Path, overrides: Mapping[str, object]) -> list[tuple[str, dict[str, object]]]:
    """Each block's name, which may be empty, and all its settings."""
    document, blocks = _document(path), []
    shared = {**document.get("settings", {}), **document.get("grid", {})}
    if "name" in shared | dict(overrides):
        raise FedmooError(f"{path}: a method's name must stand in its own [[runs]] block.")
    for run in document.get("runs", [{}]):
        table = {**run, **{k: value for k, value in shared.items() if k not in run}, **overrides}
        name = table.pop("name", "")
        if not isinstance(name, str) or ("name" in run and not name.strip()):
            raise FedmooError(f'{path}: name={name!r} must be one text. Example: name = "FedAvg"')
        blocks.append((name.strip(), table))
    size = sum(math.prod(map(len, _choices(table))) for _, table in blocks)
    if size > MOST_POINTS:
        raise FedmooError(f"{path} describes {size:,} points; the limit is {MOST_POINTS:,}.")
    return blocks


def _identity(settings: Settings) -> tuple[object, ...]:
    """A key at its default and one at `auto` give the same point, unless a plan would set it."""
    return settings_id(settings), *settings.changed().items()


def _document(path: Path) -> dict[str, Any]:
    try:
        content = path.read_bytes()
        utf16 = content.startswith((b"\xff\xfe", b"\xfe\xff"))
        document = tomllib.loads(content.decode("utf-16" if utf16 else "utf-8-sig"))
    except OSError as error:
        raise FedmooError(f"Cannot read the sweep file {path}: {error.strerror}.") from None
    except (UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
        raise FedmooError(f"{path} is not valid TOML in UTF-8: {error}") from None
    for name in document:
        if name not in _SECTIONS:
            raise FedmooError(f"{path}: {name} must stand under [settings], [grid] or [[runs]].")
    format_number(document.get("format", FORMAT), FORMAT, path)
    runs = document.get("runs", [])
    tables = [document.get("settings", {}), document.get("grid", {})]
    if not isinstance(runs, list) or not all(isinstance(each, dict) for each in tables + runs):
        raise FedmooError(f"{path}: write the sections as [settings], [grid] and [[runs]].")
    if not any(tables + runs):
        raise FedmooError(f"{path} has no settings under [settings], [grid] or [[runs]].")
    return document


def _choices(table: Mapping[str, object]) -> list[list[object]]:
    return [value if isinstance(value, list) else [value] for value in table.values()]


def _crossed(table: Mapping[str, object]) -> Iterator[Settings]:
    counts_crossed = isinstance(table.get("n-ac"), list) or isinstance(table.get("n-sc"), list)
    for values in itertools.product(*_choices(table)):
        settings = parse_settings(dict(zip(table, values, strict=True)))
        n_ac, n_sc = settings.n_ac, settings.n_sc
        if counts_crossed and n_ac != "auto" and n_sc != "auto" and n_sc > n_ac:
            continue
        yield settings
