"""Finds the columns of new data that plainly have another unit or coding than a model's data."""

from collections.abc import Iterable, Iterator

import numpy as np

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.data.dataset import Dataset
from fedmoo_app.data.encoding import aligned
from fedmoo_app.data.inputs import UNIT_RATIO
from fedmoo_app.data.readers.cells import MISSING
from fedmoo_app.data.sites.disagreements import Tolerance, input_columns
from fedmoo_app.data.tables.features import column_of, feature_name
from fedmoo_app.data.tables.identifiers import TELLING_ROWS
from fedmoo_app.records.schema import Schema

# A sample of the training distribution looks that small with a chance of about exp(-this).
_EVIDENCE = 7
# Around 0, the moments do not bound that chance, so the factor must be this large.
_CENTRED_RATIO = 300
_MOST_NAMED, _CELLS_AT_ONCE = 3, 1 << 20


class ShiftCheck:
    """Takes a table's unscaled rows a part at a time, and judges them as a whole."""

    def __init__(self, schema: Schema, accept_differences: str, refuses: bool = True) -> None:
        self._schema, self._tolerance, self._refuses = (
            schema,
            Tolerance(accept_differences),
            refuses,
        )
        # Many features without names, such as pixels, are not each a quantity with a unit.
        columns = input_columns(schema) if schema.input_kind == "table" else {}
        is_whole = not schema.feature_names and len(columns) < schema.input_shape[0]
        self._columns = {} if is_whole else columns
        self._positions = list(self._columns)
        self._mean, self._std = np.array([schema.mean, schema.std])[:, self._positions]
        self._size = np.hypot(self._mean, self._std)
        self._sums = np.zeros((5, len(self._columns)))

    def add(self, raw: np.ndarray) -> None:
        step = 1 + _CELLS_AT_ONCE // (len(self._columns) or 1)
        for start in range(0, len(raw) if self._columns else 0, step):
            x = raw[start : start + step, self._positions].astype(np.float64)
            terms = (x == x, abs(x) > 0, x < 0, abs(x) > UNIT_RATIO * self._size, x**2)
            self._sums += [np.nansum(each, axis=0) for each in terms]

    def judge(self, unknown_columns: Iterable[str]) -> list[str]:
        """`unknown_columns` have only unknown categories. Returns notes unless it refuses."""
        found = dict(self._on_units()) | {name: self._on_coding(name) for name in unknown_columns}
        found = {key: text for key, text in found.items() if not self._tolerance.accepts(key)}
        if not (found and self._refuses):
            return list(found.values())
        keys = ",".join(filter(None, [self._tolerance.accept_differences.strip(), *found]))
        raise FedmooError(
            f"{'; '.join(list(found.values())[:_MOST_NAMED])}. Convert the values to those of the "
            "model's training data. If the difference is real, set "
            f'accept-differences="{keys if len(found) <= 10 else "all"}"'
        )

    def _on_units(self) -> Iterator[tuple[str, str]]:
        count, nonzero, negative, far, squares = self._sums
        size, typical = self._size, np.sqrt(squares / nonzero.clip(1))
        # Most values must be far, so that neither an outlier nor a sparse column counts.
        is_larger = (2 * far > nonzero) & (squares > count * (UNIT_RATIO * size) ** 2)
        # By the Paley-Zygmund inequality, a share of about (mean / size)^2 is not that small.
        is_telling = count * self._mean**2 >= _EVIDENCE * size**2
        is_centred = 4 * np.minimum(negative, nonzero - negative) > count
        is_smaller = (is_telling & (UNIT_RATIO * typical < size)) | (
            is_centred & (_CENTRED_RATIO * typical < size)
        )
        is_enough = (count >= TELLING_ROWS) & (2 * nonzero >= TELLING_ROWS)
        for number in np.flatnonzero(is_enough & (is_larger | is_smaller)):
            key, title = self._columns[self._positions[number]]
            own, mean, std = (
                f"{float(f'{each[number]:.3g}'):,g}" for each in (typical, self._mean, self._std)
            )
            trained = f"had mean {mean} and deviation {std} in training"
            yield key, f"{title[0].lower()}{title[1:]} is around {own}, but {trained}"

    def _on_coding(self, column: str) -> str:
        known = next(iter(_categories(self._schema, column)), f"={MISSING}").partition("=")[2]
        return f'column "{column}" has none of the model\'s categories, such as "{known}"'


def refuse_shifted(dataset: Dataset, schema: Schema, accept_differences: str) -> None:
    """For a run that takes its schema from elsewhere. Of a column it tells only the size."""
    x, own = dataset.x_train, dataset.feature_names
    if schema.input_kind != "table" or not isinstance(x, np.ndarray):
        return
    x = aligned(x, own, schema.feature_names) if own and schema.feature_names else x
    check = ShiftCheck(schema, accept_differences)
    check.add(x)
    check.judge(
        column.name
        for column in dataset.columns
        if len(x) - column.gaps >= TELLING_ROWS
        and (positions := _categories(schema, column.name).values())
        and not x[:, list(positions)].any()
    )


def _categories(schema: Schema, column: str) -> dict[str, int]:
    """The positions of its one-hot features."""
    gap = feature_name(column, MISSING)
    return {
        name: position
        for position, name in enumerate(schema.feature_names)
        if name not in (column, gap) and column_of(name) == column_of(gap)
    }
