"""Permutation importance (Breiman, 2001) of a table's columns, on the clients' held-out rows.

A column's importance is the rise in the loss when its value is taken from another row of the same
client. It needs only the model's losses, and all the features that encode a column move together.

A wide table is permuted in blocks, which are drawn anew for each row. A column is credited with
its block's rise, less the share that the other columns are expected to have in it.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.base.seeds import generator
from fedmoo_app.data.clients.federation import HostData
from fedmoo_app.data.clients.partitions import Shard
from fedmoo_app.data.dataset import Dataset
from fedmoo_app.data.sites.quantiles import LEAST_WINDOW
from fedmoo_app.data.tables.features import TableColumn, table_columns
from fedmoo_app.records.results import Importance
from fedmoo_app.records.schema import Schema
from fedmoo_app.tasks.metrics.tally import Tally

# The loss of each training row of a dataset, in their order.
Losses = Callable[[Dataset], NDArray[np.floating]]

MOST_BLOCKS = 64
# At most this many clients are asked, and each tells of this many columns.
MOST_ASKED, MOST_TOLD = 100, 100
# For all the clients of a host: the rows of each block, and the input values of all blocks.
_MOST_ROWS, _MOST_VALUES = 4096, 2**26
_MOST_REPEATS, _FEWEST_DONORS = 10, 256
# A constant is no accident if it lies this many standard errors from the pooled mean.
_SIGNIFICANT = 4
# Deflated, at most.
_BASE_BYTES, _COLUMN_BYTES = 40, 14


def importance_bytes(columns: int) -> int:
    return _BASE_BYTES + _COLUMN_BYTES * min(columns, MOST_TOLD)


def importance_split(shard: Shard) -> str:
    """By default `model=linear` holds out no validation rows."""
    return "validation" if len(shard.validation) else "test"


def permutation_importance(data: HostData, shard: Shard, losses: Losses) -> dict[int, list[float]]:
    """By the number of a column: the mean rise of the loss, and its standard error."""
    dataset, least = data.dataset, max(data.least_rows, LEAST_WINDOW)
    columns, width = table_columns(dataset.schema), dataset.schema.input_size
    is_test = importance_split(shard) == "test"
    split, held_out = ("test", shard.test) if is_test else ("train", shard.validation)
    if len(held_out) < least or not len(shard.train) or not columns:
        return {}
    rng, blocks = generator(0, "importance", len(shard.train)), min(len(columns), MOST_BLOCKS)
    most = min(_MOST_ROWS, _MOST_VALUES // (blocks * width)) // min(len(data.clients), MOST_ASKED)
    rows = rng.permutation(held_out)[: max(least, most)]
    repeats = min(max(1, most // len(rows)), _MOST_REPEATS)
    x, y = dataset.raw(split, np.tile(rows, repeats))
    own = rng.permutation(np.concatenate([shard.train, shard.validation]))
    pool = dataset.raw("train", own[: max(len(x), _FEWEST_DONORS)])[0]
    donors = pool[np.resize(np.arange(len(pool)), len(x))].astype(np.float32)
    _vary_constants(donors, pool, columns, dataset.schema, rng)

    # By row and column.
    block = np.tile(np.arange(len(columns), dtype=np.int32) % blocks, (len(x), 1))
    block = rng.permuted(block, axis=1) if blocks < len(columns) else block
    column_of = np.empty(width, np.intp)
    for number, column in enumerate(columns):
        column_of[column.positions] = number
    by_feature = block[:, column_of]

    def losses_of(samples: np.ndarray) -> NDArray[np.float64]:
        return losses(replace(dataset, x_train=samples, y_train=y)).astype(np.float64)

    permuted = [losses_of(np.where(by_feature == each, donors, x)) for each in range(blocks)]
    rises = np.transpose(permuted - losses_of(x))
    sizes = np.bincount(block[0])
    # The chance that two columns share a block.
    shared = float(sizes @ (sizes - 1)) / max(1, len(columns) * (len(columns) - 1))
    credits = np.take_along_axis(rises, block, axis=1) - shared * rises.sum(axis=1, keepdims=True)
    by_row = credits.reshape(repeats, len(rows), -1).mean(axis=0) / (1 - shared)
    means, errors = by_row.mean(axis=0), by_row.std(axis=0, ddof=1) / math.sqrt(len(rows))
    told = np.sort(np.argsort(-abs(means), stable=True)[:MOST_TOLD]).tolist()
    return {n: [float(f"{means[n]:.4g}"), float(f"{errors[n]:.2g}")] for n in told}


def _vary_constants(
    donors: np.ndarray,
    pool: np.ndarray,
    columns: Sequence[TableColumn],
    schema: Schema,
    rng: np.random.Generator,
) -> None:
    """A column that varies only between clients, such as the age of a client that is one patient,
    cannot be permuted within one. It is drawn from the pooled mean and deviation, or frequencies.
    """
    mean, std = np.array(schema.mean), np.array(schema.std)
    is_constant = (pool == pool[0]).all(axis=0)
    is_apart = len(pool) * (pool[0] - mean) ** 2 > (_SIGNIFICANT * std) ** 2
    for column in columns if (is_constant & is_apart).any() else ():
        own = column.positions
        if column.number is not None:
            if is_constant[n := column.number] and is_apart[n]:
                donors[:, n] = rng.normal(mean[n], std[n], len(donors))
        elif is_constant[own].all() and is_apart[own].any():
            drawn = mean[own].cumsum().searchsorted(rng.random(len(donors)))
            donors[:, own] = drawn[:, None] == np.arange(len(own))


def pooled_importance(
    tallies: Iterable[Tally], schema: Schema, has_errors: bool
) -> dict[str, Importance]:
    """The most important columns first. Each client counts by its held-out rows."""
    columns, samples = table_columns(schema), 0
    sums, squares = np.zeros((2, len(columns)))
    told: set[int] = set()
    for tally in tallies:
        own = tally.importance
        is_sound = all(
            0 <= number < len(columns) and len(pair) == 2 and all(abs(v) < 1e15 for v in pair)
            for number, pair in own.items()
        )
        if own and is_sound:
            means, errors = tally.samples * np.transpose(list(own.values()))
            sums[list(own)] += means
            squares[list(own)] += errors**2
            samples, told = samples + tally.samples, told | own.keys()
    return {
        columns[n].name: Importance(
            loss_increase=sums[n] / samples,
            standard_error=math.sqrt(squares[n]) / samples if has_errors else None,
        )
        for n in sorted(told, key=lambda n: (-sums[n], n))[:MOST_TOLD]
    }
