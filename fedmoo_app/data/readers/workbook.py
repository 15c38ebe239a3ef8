"""The rows of one sheet of a spreadsheet."""

import itertools
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fedmoo_app.base import limits
from fedmoo_app.base.errors import FedmooError, NoSamplesError
from fedmoo_app.base.text import listed
from fedmoo_app.data.readers import reading
from fedmoo_app.data.readers.cells import normalise_name
from fedmoo_app.data.readers.header import PROBED_ROWS, Probe, Row, Sought
from fedmoo_app.data.readers.text_table import Body, cell_text, filled

ENDINGS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_CELL = re.compile(rb'<(?:\w+:)?c r="([A-Z]{1,3})([0-9]+)"[^>/]*>')


def is_workbook(path: Path) -> bool:
    """By content, since many a program calls its text .xls."""
    with reading(path), path.open("rb") as file:
        start = file.read(4)
        if start != b"PK\x03\x04":
            return start == b"\xd0\xcf\x11\xe0"
        with zipfile.ZipFile(file) as archive:
            return not {"[Content_Types].xml", "mimetype"}.isdisjoint(archive.namelist())


def body(path: Path, sought: Sought) -> Body:
    from python_calamine import CalamineWorkbook

    with reading(path):
        _check_size(path)
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
            every, given = book.sheet_names, normalise_name(sought.keys.sheet)
            names = [name for name in every if given in ("", normalise_name(name))]
            if not names:
                wanted = f'sheet="{sought.keys.sheet}"'
                raise FedmooError(f"{path} has no {wanted}; it has {listed(every)}")
            sheets = {name: book.get_sheet_by_name(name) for name in names}
    firsts = {n: list(itertools.islice(filled(_rows(sheets[n])), PROBED_ROWS)) for n in names}
    probes = {name: Probe(rows, sought) for name, rows in firsts.items() if rows}
    if not probes:
        raise NoSamplesError(f"{path} is empty")
    # A codebook lists the names too, but down a column.
    merits = {name: (probe.fits, probe.names_found) for name, probe in probes.items()}
    fitting = [name for name in probes if merits[name] == max(merits.values())]
    if len(fitting) > 1:
        raise FedmooError(
            f'{path} has the sheets {listed(fitting)}; choose one, as in sheet="{fitting[0]}"'
        )
    header = probes[fitting[0]].header(path)
    sheet = sheets[fitting[0]]
    return Body(path, "", header, _rows(sheet), sought, _with_fractions(sheet, header.first_line))


def _check_size(path: Path) -> None:
    """The library reserves every cell up to the farthest one, and aborts if it cannot."""
    limits.check_file_size(path, limits.TEXT_FILE_BYTES)
    if not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as archive:
        size = sum(member.file_size for member in archive.infolist())
        limits.check_decoded_size(path, size, limits.TEXT_FILE_BYTES)
        for name in filter(re.compile(r"xl/worksheets/.*\.xml").fullmatch, archive.namelist()):
            rows, letters = 0, set()
            for cell in _CELL.finditer(archive.read(name)):
                rows = max(rows, int(cell[2]))
                letters.add(cell[1])
            widths = (sum((c - 64) * 26**i for i, c in enumerate(each[::-1])) for each in letters)
            limits.check_table_size(path, rows, max(widths, default=0))


def _rows(sheet: Any) -> Iterator[Row]:
    for line, values in enumerate(sheet.iter_rows() if sheet.start else (), 1):
        yield line, list(map(cell_text, values))


def _with_fractions(sheet: Any, first_line: int) -> set[int]:
    """Numbers are written out with a point, but those stored as text may have either mark."""
    return {
        position
        for values in itertools.islice(sheet.iter_rows(), first_line - 1, None)
        for position, value in enumerate(values)
        if isinstance(value, float) and "." in cell_text(value)
    }
