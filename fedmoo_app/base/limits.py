"""Sizes beyond which input is refused before it is decoded. All lie well above real use."""

from pathlib import Path

from fedmoo_app.base.errors import FedmooError

CLIENTS = 100_000
CLASSES = 25_000
CATEGORIES = 250
GROUPS = 50
VOCABULARY = 1_000_000
COLUMNS = 100_000
CELLS = 200_000_000
IMAGE_PIXELS = 80_000_000
SAMPLE_VALUES = 80_000_000
TEXT_FILE_BYTES = 10**9
FILE_BYTES = 32 * 10**9
DECODED_BYTES = 32 * 10**9


def check_clients(what: object, count: int) -> None:
    if count > CLIENTS:
        raise FedmooError(f"{what} has {count:,} sites; the limit is {CLIENTS:,}")


def check_file_size(path: Path, limit: int) -> None:
    _check_bytes(f"{path} has", path.stat().st_size, limit)


def check_decoded_size(what: object, size: int, limit: int = 0) -> None:
    _check_bytes(f"{what} would decode to", size, limit or DECODED_BYTES)


def check_sample_size(what: object, values: int) -> None:
    if values > SAMPLE_VALUES:
        raise FedmooError(
            f"a sample of {what} has {values:,} values; the limit is {SAMPLE_VALUES:,}"
        )


def check_table_size(what: object, rows: int, columns: int) -> None:
    if columns > COLUMNS:
        raise FedmooError(f"{what} has {columns:,} columns; the limit is {COLUMNS:,}")
    if rows * columns > CELLS:
        raise FedmooError(f"{what} has more than {CELLS:,} cells, the limit; save it as .npz")


def _check_bytes(subject: str, size: int, limit: int) -> None:
    if size > limit:
        raise FedmooError(f"{subject} {size / 1e9:,.1f} GB; the limit is {limit / 1e9:g} GB")
