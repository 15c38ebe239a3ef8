"""`test-clients`: sites that only score the final model, as an outside test.

They are not in the roster, and a simulation takes their rows out before it reads any column. So
nothing that chooses the schema, the plan or the model can depend on them.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.base.errors import SettingError
from fedmoo_app.base.text import listed
from fedmoo_app.data.content import Content, Piece
from fedmoo_app.data.options import ReadOptions
from fedmoo_app.data.readers.cells import TEXT, ranked
from fedmoo_app.data.tables.spellings import spelling_key

KEY = "test-clients"


def named_sites(names: str, sites: Sequence[str]) -> list[str]:
    """Those of the sites that the comma-separated names stand for, in any spelling."""
    keys = {spelling_key(name) for name in names.split(",") if name.strip()}
    return [site for site in sites if keys and spelling_key(site) in keys]


def checked_test_clients(names: str, sites: Sequence[str]) -> list[str]:
    found = named_sites(names, sites)
    for name in filter(None, map(str.strip, names.split(","))):
        if not named_sites(name, found):
            problem = f"there is no site {name}; the sites are {listed(sites)}"
            raise SettingError(KEY, names, problem, sites[-1])
    if len(found) == len(sites):
        raise SettingError(KEY, names, "leaves no site to train", "")
    return found


def own_side(content: Content, options: ReadOptions) -> Content:
    """Without the rows of the test clients, or with only theirs if the options say so."""
    pieces = content.pieces
    coded = [ranked(each.sites.astype(TEXT)) for each in pieces if each.sites is not None]
    if not (options.test_clients.strip() and coded):
        return content
    sites = sorted({name for names, _ in coded for name in names.tolist()})
    outside, kept = set(checked_test_clients(options.test_clients, sites)), []
    for piece, (names, codes) in zip(pieces, coded, strict=True):
        is_outside = np.array([name in outside for name in names.tolist()], bool)[codes]
        if (rows := is_outside == options.reads_test_clients).any():
            kept.append(piece if rows.all() else _only(piece, rows))
    if options.reads_test_clients:
        # All their rows are scored, and a site may have none in a file of training rows.
        kept = [replace(each, is_test=False) for each in kept]
    return replace(content, pieces=kept)


def _only(piece: Piece, rows: NDArray[np.bool_]) -> Piece:
    def part(whole: Any) -> Any:
        if isinstance(whole, list):
            return [whole[row] for row in np.flatnonzero(rows)]
        return whole[rows] if isinstance(whole, np.ndarray) else whole.only(rows)

    names = ("inputs", "labels", "sites", "groups", "positions", "unlabelled", "table")
    return replace(piece, **{n: part(v) for n in names if (v := getattr(piece, n)) is not None})
