"""How well a dataset can be learnt: ridge regression on the features of a fixed random network.

Each score is left-one-out, which ridge regression gives in closed form. The evidence stores these
scores, so changing a constant here invalidates it.
"""

import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits
from torch import Tensor
from torch.nn import functional

from fedmoo_app.backends.devices import torch_threads
from fedmoo_app.base.machine import usable_cores
from fedmoo_app.base.seeds import generator
from fedmoo_app.records.traits import CURVE_PARTS, Learnability
from fedmoo_app.surrogate.arrays import Floats

MOST_SAMPLES, FEWEST_SAMPLES = 4000, 16
_MOST_OUTPUTS, _WIDTH, _WORDS = 200, 768, 1024
# By the number of a sample's axes beside its channels: the longest side, and the pooled one.
_SIDES = {1: (256, 8), 2: (32, 4), 3: (12, 2)}
_CHANNELS = (24, 48)
# As shares of the features' mean variance times their number.
_PENALTIES = (1e-3, 1e-2, 0.1, 0.5, 2.0, 10.0)
_CURVATURE_SAMPLES = 500
# So few samples' activations stay in the cache.
_CHUNK = 50
# One for each score. Each works alone, so the scores do not depend on their number.
_MOST_THREADS = 5


def sampled_rows(rows: NDArray[np.int64], most: int = MOST_SAMPLES) -> NDArray[np.int64]:
    return generator(0, "learnability").permutation(rows)[:most]


def shrunk(x: NDArray[Any]) -> Tensor:
    """Standardised samples, channels last, at a size that bounds the work; channels first."""
    samples = torch.from_numpy(np.ascontiguousarray(x, np.float32)).movedim(-1, 1)
    if (axes := x.ndim - 2) not in _SIDES:
        return samples.flatten(1)
    return _pooled(samples, [min(side, _SIDES[axes][0]) for side in samples.shape[2:]])


def word_counts(ids: NDArray[Any]) -> Tensor:
    """Texts as the counts of their commonest words, scaled as `BagOfWords` does. Id 0 pads."""
    rows, places = np.nonzero(ids > 0)
    _, words, counts = np.unique(ids[rows, places], return_inverse=True, return_counts=True)
    ranks = np.argsort(np.argsort(-counts, stable=True))[words]
    features, is_common = np.zeros((len(ids), _WORDS), np.float32), ranks < _WORDS
    np.add.at(features, (rows[is_common], ranks[is_common]), 1)
    lengths = np.bincount(rows, minlength=len(ids)).clip(min=1).astype(np.float32)
    return torch.from_numpy(features / np.sqrt(lengths)[:, None])


def measure_learnability(
    samples: Tensor, y: NDArray[Any], metric: str, hidden: str
) -> Learnability | None:
    """`samples` are `shrunk` or `word_counts`, in random order. See `Traits` for the other two.

    None where they are too few, or their targets all alike.
    """
    targets, is_linear = _targets(y, metric != "r2"), hidden in ("none", "words")
    if len(samples) < FEWEST_SAMPLES or not targets.std(axis=0).any():
        return None
    samples, threads = samples.detach(), min(usable_cores(), _MOST_THREADS)
    with (
        torch_threads(1),
        threadpool_limits(1),
        ThreadPoolExecutor(threads, initializer=_use_one_thread) as pool,
    ):
        flat = _narrowed(samples.flatten(1))
        linear = pool.submit(_error, flat, targets, metric, 1)
        if is_convolved := hidden == "convolved" and samples.ndim > 2:
            convolve = partial(_convolved, filters=_filters(samples))
            features = torch.cat(list(pool.map(convolve, torch.split(samples, _CHUNK))))
        elif is_linear:
            features = flat
        else:
            features = torch.cat([flat, (flat @ _random(flat.shape[1], _WIDTH)).relu()], dim=1)
        error = partial(_error, _narrowed(features), targets, metric)
        # The slowest starts first.
        errors = [
            linear if is_linear and parts == 1 else pool.submit(error, parts)
            for parts in reversed(CURVE_PARTS)
        ]
        curvature = pool.submit(_curvature, samples if is_convolved else flat)
    return Learnability(
        samples=len(samples),
        errors=tuple(each.result() for each in reversed(errors)),
        linear_error=linear.result(),
        curvature=curvature.result(),
        is_ranked=metric == "auc",
    )


def _use_one_thread() -> None:
    """OpenMP keeps its count for each calling thread."""
    torch.set_num_threads(1)


def _curvature(samples: Tensor) -> float:
    """The largest second moment of what a first layer's unit sees: a patch, or the whole sample."""
    # More channels would cost their square, and say little more.
    seen = samples[:_CURVATURE_SAMPLES]
    seen = seen if seen.ndim == 2 else seen[:, : _WIDTH // 5 ** (seen.ndim - 2)]
    for axis in range(2, samples.ndim):
        seen = seen.unfold(axis, min(5, seen.shape[axis]), 3)
    seen = seen.movedim(1, samples.ndim - 1).flatten(samples.ndim - 1).flatten(0, -2).double()
    return float(f"{float(torch.linalg.eigvalsh(seen.T @ seen)[-1]) / len(seen):.3g}")


def _targets(y: NDArray[Any], has_classes: bool) -> Floats:
    if not has_classes:
        values = y.reshape(len(y), -1)[:, :_MOST_OUTPUTS].astype(float)
        return np.asarray(values / np.where(values.std(axis=0) > 0, values.std(axis=0), 1))
    classes, labels = np.unique(y, return_inverse=True)
    # Beyond so many classes, some share a column.
    return np.eye(min(len(classes), _MOST_OUTPUTS))[labels % _MOST_OUTPUTS]


def _random(*shape: int) -> Tensor:
    inputs = shape[0] if len(shape) == 2 else math.prod(shape[1:])
    values = generator(0, f"learnability {shape}").standard_normal(shape, np.float32)
    return torch.from_numpy(values) * math.sqrt(2 / inputs)


def _narrowed(features: Tensor) -> Tensor:
    width = features.shape[1]
    return features @ _random(width, _WIDTH) if width > 1.5 * _WIDTH else features


def _pooled(x: Tensor, sides: list[int]) -> Tensor:
    pooled: Tensor = getattr(functional, f"adaptive_avg_pool{len(sides)}d")(x, sides)
    return pooled


def _filters(samples: Tensor) -> tuple[Tensor, Tensor]:
    axes, (first, second) = samples.ndim - 2, _CHANNELS
    return _random(first, samples.shape[1], *[5] * axes), _random(second, first, *[3] * axes)


def _convolved(x: Tensor, filters: tuple[Tensor, Tensor]) -> Tensor:
    axes = x.ndim - 2
    convolve, pool = (getattr(functional, f"{name}{axes}d") for name in ("conv", "max_pool"))
    x = convolve(x, filters[0], padding="same")
    x = pool(x, [2 if side > 8 else 1 for side in x.shape[2:]]).relu_()
    x = convolve(x, filters[1], padding="same").relu_()
    return _pooled(x, [min(side, _SIDES[axes][1]) for side in x.shape[2:]]).flatten(1).sqrt()


def _error(features: Tensor, targets: Floats, metric: str, parts: int) -> float:
    """Relative to a constant guess's, when each of so many parts is learnt by itself."""
    parts = max(1, min(parts, len(targets) // 4))
    pairs = zip(features.tensor_split(parts), np.array_split(targets, parts), strict=True)
    misses = np.concatenate([_left_out(x.double().numpy(), y) for x, y in pairs], axis=1)
    if metric == "auc":
        return round(2 * (1 - _best_auc(targets - misses, targets, parts)), 4)
    if metric == "accuracy":
        wrong = ((targets - misses).argmax(axis=2) != targets.argmax(axis=1)).mean(axis=1)
        return round(float(wrong.min() / (1 - targets.mean(axis=0).max())), 4)
    return round(float(np.square(misses).mean(axis=1).sum(axis=1).min() / targets.var(0).sum()), 4)


def _best_auc(guesses: Floats, targets: Floats, parts: int) -> float:
    """The classes' mean AUC, at the best of the penalties."""
    from scipy.stats import rankdata

    # A sample that is left out moves its part's mean away from itself, which would rank it wrongly.
    others = [(y.sum(axis=0) - y) / (len(y) - 1) for y in np.array_split(targets, parts)]
    ranks, positives = rankdata(guesses - np.concatenate(others), axis=1), targets.sum(axis=0)
    wins = (ranks * targets).sum(axis=1) - positives * (positives + 1) / 2
    return float((wins / (positives * (len(targets) - positives))).mean(axis=1).max())


def _left_out(x: Floats, y: Floats) -> Floats:
    """(penalties, samples, outputs): each sample's residual, were it left out of the fit."""
    x, y = x - x.mean(axis=0), y - y.mean(axis=0)
    if len(x) <= x.shape[1]:
        spectrum, directions = np.linalg.eigh(x @ x.T)
    else:
        spectrum, axes = np.linalg.eigh(x.T @ x)
        directions = x @ (axes / np.sqrt(spectrum.clip(min=1e-9)))
    spectrum, along = spectrum.clip(min=0)[:, None], directions.T @ y
    # All penalties share each pass over the directions, which are too large for the cache.
    kept = spectrum / (spectrum + np.array(_PENALTIES) * spectrum.sum() / len(x) + 1e-9)
    fitted = directions @ (kept[:, :, None] * along[:, None]).reshape(len(kept), -1)
    leverage = 1 / len(x) + np.square(directions, out=directions) @ kept
    residuals = y[:, None] - fitted.reshape(*leverage.shape, -1)
    return np.asarray((residuals / (1 - leverage)[:, :, None]).swapaxes(0, 1))
