"""Numbers that stand for a gap without being declared, such as -999 among glucose levels."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.data.identifiers import TELLING_ROWS
from fedmoo_app.records.schema import Schema

Codes = tuple[float, ...]

# These are gaps unless the column is known to reach that far. The cell alone decides, so the rule
# also holds under privacy.
PLAIN_CODES: Codes = (-9999999, -999999, -99999, -9999.9, -9999, -999.99, -999.9, -999)
_OTHER_CODES: Codes = (-8888, -7777, -998, -888, -777, -99.9, -99, -9, 99, 777, 888, 997, 998, 999)
_OTHER_CODES += (999.9, 7777, 8888, 9998, 9999, 9999.9, 99999, 999999, 9999999)
# A code that training never saw is a gap this many standard deviations from the training mean.
_FAR_DEVIATIONS = 20


def are_among(values: np.ndarray, codes: Sequence[float]) -> NDArray[np.bool_]:
    """Also where a file held them in float32."""
    with np.errstate(over="ignore"):
        return np.isin(values, [*codes, *np.array(codes, np.float32).tolist()])


def codes_in(train: np.ndarray, every: np.ndarray) -> Codes | None:
    """Those far outside the other `train` values; None if `usual_codes` reads `every` alike."""
    rest = train[~(np.isnan(train) | are_among(train, PLAIN_CODES + _OTHER_CODES))]
    if not len(rest):
        return None
    low, high = float(rest.min()), float(rest.max())
    codes = tuple(code for code in PLAIN_CODES if low > code / 2)
    suspects = every[are_among(every, _OTHER_CODES)]
    seen = [code for code in _OTHER_CODES if len(suspects) and are_among(suspects, [code]).any()]
    if len(rest) >= TELLING_ROWS:
        floor = 0 if low >= 0 else low - max(high - low, -low)
        ceiling = high + max(high - low, abs(high))
        far = tuple(code for code in _OTHER_CODES if not floor <= code <= max(ceiling, 0))
        codes += far if set(far) & set(seen) else ()
    if codes == PLAIN_CODES and seen:
        kept = train[~(np.isnan(train) | are_among(train, codes))]
        return codes if set(usual_codes(kept.mean(), kept.std())) & set(seen) else None
    return None if codes == PLAIN_CODES else codes


def usual_codes(mean: float, std: float) -> Codes:
    far = (code for code in _OTHER_CODES if abs(code - mean) > _FAR_DEVIATIONS * std)
    return (*PLAIN_CODES, *(code for code in far if abs(code) >= 99))


def codes_of(schema: Schema) -> dict[str, Codes]:
    """By feature, as a model with this schema reads any table."""
    if schema.input_kind != "table":
        return {}
    scalings = zip(schema.feature_names, schema.mean, schema.std, strict=False)
    return {name: usual_codes(mean, std) for name, mean, std in scalings} | _parsed(schema)


def as_stored(codes: Mapping[str, Codes | None]) -> tuple[str, ...]:
    """For `Schema.gap_codes`."""
    given = ((name, own) for name, own in codes.items() if own is not None)
    return tuple(f"{name}={','.join(map(str, sorted(map(float, own))))}" for name, own in given)


def united_codes(schemas: Iterable[Schema]) -> tuple[str, ...]:
    """A plain code is a value if one site's column reaches it; another is a gap if one says so."""
    united: dict[str, Codes] = {}
    for schema in schemas:
        for name, own in _parsed(schema).items():
            before, plain = set(united.get(name, PLAIN_CODES)), set(PLAIN_CODES)
            united[name] = tuple(before & set(own) | (before | set(own)) - plain)
    return as_stored(united)


def _parsed(schema: Schema) -> dict[str, Codes]:
    entries = (entry.rpartition("=") for entry in schema.gap_codes)
    return {name: tuple(map(float, filter(None, own.split(",")))) for name, _, own in entries}
