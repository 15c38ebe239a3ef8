"""What each client costs: money for its traffic, time for its work, and its availability."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.base.errors import FedmooError, SettingError
from fedmoo_app.base.locations import expanded
from fedmoo_app.base.seeds import generator
from fedmoo_app.base.text import finite_number, listed
from fedmoo_app.data.clients.federation import Roster
from fedmoo_app.data.readers.delimited import read_delimited
from fedmoo_app.data.readers.text_table import TextTable
from fedmoo_app.data.tables.spellings import matched

Values = NDArray[np.float64]

_DEFAULTS = {"price": 1.0, "bandwidth": 20.0, "speed": 500.0, "availability": 1.0}
_RANGES = {
    "price": (0.0, 1e12, "a price per MB from 0 to 1e12"),
    "bandwidth": (1e-9, 1e12, "a number of Mbit/s above 0"),
    "speed": (1e-9, 1e12, "a number of samples a second above 0"),
    "availability": (1e-9, 1.0, "a share above 0 and at most 1, such as 0.9 or 90%"),
}
_HEADERS = {
    "client": ("client", "client_id", "client_name", "name", "site", "id"),
    "price": ("price", "price_per_mb"),
    "bandwidth": ("bandwidth", "bandwidth_mbps"),
    "speed": ("speed", "compute_speed"),
    "availability": ("availability",),
}
_STEMS = {
    "price": ("pric", "cost", "tariff", "per_mb", "per_gb"),
    "bandwidth": ("band", "mbps", "mbit"),
    "speed": ("speed",),
    "availability": ("avai", "uptime"),
}
_LARGEST_SIGMA = 5


@dataclass(frozen=True)
class ClientCosts:
    """By client: price per MB, Mbit/s, training samples a second, and share of rounds present."""

    price: Values
    bandwidth: Values
    speed: Values
    availability: Values
    priced: bool
    # Whether neither the bandwidth nor the speed is a default.
    timed: bool = False

    def transfer_seconds(
        self, clients: NDArray[np.int64], nbytes: int | NDArray[np.int64]
    ) -> Values:
        return nbytes * 8e-6 / self.bandwidth[clients]


def names_file(spec: str) -> bool:
    return bool(spec) and spec.partition(":")[0].strip() != "lognormal"


def load_costs(spec: str, roster: Roster, seed: int) -> ClientCosts:
    """`spec` overrides what sites declare; what neither gives takes its default."""
    given = _declared(roster)
    if names_file(spec):
        given |= _from_file(spec, roster)
    elif spec:
        given |= _lognormal(spec, len(roster), seed)
    defaults = {key: np.full(len(roster), value) for key, value in _DEFAULTS.items()}
    timed = given.keys() >= {"bandwidth", "speed"}
    return ClientCosts(**defaults | given, priced="price" in given, timed=timed)


def _declared(roster: Roster) -> dict[str, Values]:
    """A site that leaves a value out takes the others' median, but is always available."""
    given = {}
    for key in _DEFAULTS:
        if known := [costs[key] for costs in roster.declared_costs if key in costs]:
            usual = 1.0 if key == "availability" else float(np.median(known))
            given[key] = np.array([costs.get(key, usual) for costs in roster.declared_costs], float)
            if (row := _first_invalid(key, given[key])) is not None:
                raise FedmooError(
                    f"Site {roster.names[row]!r} declares {key}={given[key][row]:g}; "
                    f"it must be {_RANGES[key][2]}."
                )
    return given


def _lognormal(spec: str, clients: int, seed: int) -> dict[str, Values]:
    _, colon, text = spec.partition(":")
    sigma = finite_number(text) if colon else 1.0
    if sigma is None or not 0 <= sigma <= _LARGEST_SIGMA:
        problem = f"lognormal takes a sigma from 0 to {_LARGEST_SIGMA}"
        raise SettingError("client-costs", spec, problem, "lognormal:1")
    return {
        key: _DEFAULTS[key] * generator(seed, key).lognormal(0, sigma, clients)
        for key in ("price", "bandwidth", "speed")
    }


def _from_file(spec: str, roster: Roster) -> dict[str, Values]:
    try:
        known = [header for headers in _HEADERS.values() for header in headers]
        table = read_delimited(expanded(spec), known)
        columns = _columns(table)
        rows = _row_of_each_client(table, columns.pop("client"), roster)
        return {key: _values(table, key, column)[rows] for key, column in columns.items()}
    except FedmooError as error:
        raise SettingError("client-costs", spec, str(error), "lognormal:1") from None


def _columns(table: TextTable) -> dict[str, str]:
    """Other columns are notes, unless they look like a cost: ignoring that would mislead."""
    columns = {}
    for key, headers in _HEADERS.items():
        exact = [header for header in headers if header in table.header]
        stems = _STEMS.get(key, ())
        alike = [header for header in table.header if any(stem in header for stem in stems)]
        if exact:
            columns[key] = exact[0]
        elif alike:
            raise FedmooError(
                f'rename its column "{alike[0]}" to "{key}" if it holds {_RANGES[key][2]}'
            )
    if "client" not in columns or len(columns) == 1:
        raise FedmooError(
            f"it needs the column client and any of {', '.join(_DEFAULTS)}, "
            f"but has {listed(table.header)}"
        )
    return columns


def _row_of_each_client(table: TextTable, column: str, roster: Roster) -> list[int]:
    """A test client may have a row too, which is not used."""
    rows: dict[str, int] = {}
    names, known = roster.names, set(roster.addresses)
    for row, name in enumerate(matched(table.column(column).tolist(), known)):
        line, number = table.lines[row], finite_number(name.replace(",", "."))
        # Spreadsheets turn client 7 into 7.0 or 07.
        if name not in known and number is not None and number.is_integer():
            name = str(int(number))
        if name not in known:
            raise FedmooError(f'line {line} names "{name}", but the clients are {listed(names)}')
        if name in rows:
            raise FedmooError(
                f'line {line} repeats client "{name}" of line {table.lines[rows[name]]}'
            )
        rows[name] = row
    if missing := [name for name in names if name not in rows]:
        raise FedmooError(f"it has no row for client {listed(missing)}")
    return [rows[name] for name in names]


def _values(table: TextTable, key: str, column: str) -> Values:
    values = table.numbers(column)
    if (row := _first_invalid(key, values)) is not None:
        raise FedmooError(
            f'"{table.column(column)[row]}" in line {table.lines[row]}, column "{column}" '
            f"must be {_RANGES[key][2]}"
        )
    return values


def _first_invalid(key: str, values: Values) -> int | None:
    lowest, highest, _ = _RANGES[key]
    valid = (values >= lowest) & (values <= highest)
    return None if valid.all() else int(valid.argmin())
