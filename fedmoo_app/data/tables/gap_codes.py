"""Numbers that stand for a gap without being declared, such as -999 among glucose levels."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.data.tables.identifiers import TELLING_ROWS
from fedmoo_app.records.schema import Schema

Codes = tuple[float, ...]

# These are gaps unless the column is known to reach that far. The cell alone decides, so the rule
# also holds under privacy.
PLAIN_CODES: Codes = (-9999999, -999999, -99999, -9999.9, -9999, -999.99, -999.9, -999)
_OTHER_CODES: Codes = (-8888, -7777, -998, -888, -777, -99.9, -99, -9, 99, 777, 888, 997, 998, 999)
_OTHER_CODES += (999.9, 7777, 8888, 9998, 9999, 9999.9, 99999, 999999, 9999999)
# A code that training never saw is a gap this many standard deviations from the training mean.
_FAR_DEVIATIONS = 20
_FEW_ROWS, _MOST_REACH = 5, 8


def are_among(values: np.ndarray, codes: Sequence[float]) -> NDArray[np.bool_]:
    """Also where a file held them in float32."""
    with np.errstate(over="ignore"):
        return np.isin(values, [*codes, *np.array(codes, np.float32).tolist()])


def codes_in(train: np.ndarray, every: np.ndarray) -> Codes | None:
    """Those far outside the other `train` values; None if `usual_codes` reads `every` alike."""
    train = train[~np.isnan(train)]
    rest = train[~are_among(train, PLAIN_CODES + _OTHER_CODES)]
    suspects = every[are_among(every, _OTHER_CODES)]
    seen = [code for code in _OTHER_CODES if len(suspects) and are_among(suspects, [code]).any()]
    if not len(rest):
        is_one_code = len(train) >= _FEW_ROWS and len(seen) == 1 and abs(seen[0]) > 100
        return (*PLAIN_CODES, *seen) if is_one_code else None
    low, high = float(rest.min()), float(rest.max())
    codes = tuple(code for code in PLAIN_CODES if low > code / 2)
    if seen and len(rest) >= TELLING_ROWS:
        floor = 0 if low >= 0 else low - max(high - low, -low)
        ceiling = high + max(high - low, abs(high)) if low < 0 else high * _reach(rest)
        far = tuple(code for code in _OTHER_CODES if not floor <= code <= max(ceiling, 0))
        codes += far if set(far) & set(seen) else ()
    elif len(train) >= _FEW_ROWS:
        # A few values show less of their column's range, so the margin is wider.
        codes += tuple(c for c in seen if abs(c) >= 99 and abs(c) > 4 * max(high, -low))
    if codes == PLAIN_CODES and seen:
        kept = train[~are_among(train, codes)]
        return codes if set(usual_codes(kept.mean(), kept.std())) & set(seen) else None
    return None if codes == PLAIN_CODES else codes


def _reach(values: np.ndarray) -> float:
    """The factor by which a real value may exceed the highest of these, which are not negative.

    It is larger for a heavy tail, and for levels that lie far apart, as in a price list.
    """
    levels, counts = np.unique(values[values > 0], return_counts=True)
    if len(levels) < 2:
        return 2
    step = levels[-1] / levels[-2] if counts[-1] > 2 else 1
    return float(np.clip(max(1 + values.std() / values.mean(), 1.5 * step), 2, _MOST_REACH))


def doubtful_code(values: np.ndarray) -> float | None:
    """A code that is read as a value, although it is over twice as high as any other."""
    top = float(np.fmax.reduce(values, initial=0))
    if not is_code(top):
        return None
    return top if 0 < 2 * values[values < top].max(initial=0) < top else None


def is_code(value: float) -> bool:
    return bool(np.isclose(value, _OTHER_CODES, 1e-7, 0).any())


def usual_codes(mean: float, std: float) -> Codes:
    # A heavy tail reaches many more deviations than a normal one.
    margin = _FAR_DEVIATIONS * std * (min(4, std / mean) if 0 < mean < std else 1)
    far = (code for code in _OTHER_CODES if abs(code - mean) > margin)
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
