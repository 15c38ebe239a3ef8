"""Keeps variances exact in a model that its app has joined into one vector.

They show as runs of positive values, which travel a second time in an exact tensor of their own.
"""

import numpy as np

from fedmoo_app.codecs.arrays.tensors import SMALLEST_MODEL, STORAGE, Form, Record, Tensor

_SUFFIX = "\0runs"
_SHORTEST_RUN = 16
# If runs take more than this share of a vector, they are not a model's variances.
_MOST_IN_RUNS = 1 / 8


def with_runs(record: Record) -> Record:
    """Add the positive runs of a vector that has most of the record's values."""
    name = max(record, key=lambda each: record[each].size, default=None)
    if name is None or len((tensor := record[name]).form.shape) != 1:
        return record
    is_most = 2 * tensor.size > sum(each.size for each in record.values())
    if not (is_most and tensor.size >= SMALLEST_MODEL and tensor.is_weights):
        return record
    # After this, `starts` marks each value that begins so many positive ones.
    starts, width = np.concatenate([[False], tensor.values(slice(None)) > 0, [False]]), 1
    while width < _SHORTEST_RUN:
        starts, width = starts[:-width] & starts[width:], 2 * width
    bounds = np.flatnonzero(starts[1:] != starts[:-1]).astype("<i8").reshape(-1, 2)
    bounds[:, 1] += _SHORTEST_RUN - 1
    if not 0 < np.diff(bounds).sum() <= _MOST_IN_RUNS * tensor.size:
        return record
    stored = tensor.data.view(STORAGE[tensor.form.kind])
    parts = [np.array([len(bounds)], "<i8"), bounds.ravel(), *(stored[a:b] for a, b in bounds)]
    data = np.concatenate([each.view(np.uint8) for each in parts])
    return {**record, name + _SUFFIX: Tensor(Form("", (), ""), data)}


def restored(record: Record) -> dict[str, Tensor]:
    """Write the runs back into their vector. Raises ValueError if they do not fit."""
    found = dict(record)
    for name, tensor in record.items():
        if runs := record.get(name + _SUFFIX):
            data, dtype = runs.data.tobytes(), STORAGE[tensor.form.kind]
            count = int.from_bytes(data[:8], "little")
            bounds = np.frombuffer(data, "<i8", 2 * count, 8).reshape(-1, 2)
            values, stored = np.frombuffer(data, dtype, offset=8 + 16 * count), tensor.data.copy()
            for start, stop in bounds:
                stored.view(dtype)[start:stop], values = np.split(values, [stop - start])
            found[name] = Tensor(tensor.form, stored)
    return found


def without_runs(record: Record) -> dict[str, Tensor]:
    return {name: each for name, each in record.items() if not name.endswith(_SUFFIX)}
