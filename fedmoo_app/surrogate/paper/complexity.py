"""Dataset complexity from the spectrum of a class-similarity graph.

With e_0 <= ... <= e_{K-1} the eigenvalues of the graph's Laplacian:

    CSG     = sum of the running maximum of (e_{i+1} - e_i) / (K - i)
    AULS    = sum of (e_i + e_{i+1}) / 2
    cmsAULS = sum of the running maximum of (e_{i+1}^2 - e_i^2) / (2 (K - i))

CSG is from Branchaud-Charron et al. (2019); AULS and cmsAULS are from Li et al. (2022).
"""

import contextlib
import hashlib
import json
from dataclasses import asdict, astuple
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedmoo_app.base import locations
from fedmoo_app.base.errors import FedmooError, SettingError
from fedmoo_app.base.files import write_atomically
from fedmoo_app.base.seeds import generator
from fedmoo_app.data.dataset import Dataset
from fedmoo_app.records.design_point import Complexity
from fedmoo_app.surrogate.arrays import Floats, Integers
from fedmoo_app.surrogate.paper.embeddings import SAMPLE_BUDGET, embed

EMBEDDINGS = ("pca-tsne", "autoencoder", "none")
MEASURES = ("csg", "auls", "cmsauls")
CACHE_FORMAT = 3
NEIGHBOURS = 3
PROBES_PER_CLASS = 250
SMALLEST_VOLUME = 1e-4
MOST_EMBEDDED_CLASSES = SAMPLE_BUDGET // 15


def ceiling(classes: int) -> Complexity:
    """The complexity of classes that cannot be told apart."""
    return Complexity(classes - 1, classes * (classes - 1.5), classes * (classes - 1) / 2)


def measure_complexity(
    x: ArrayLike, y: ArrayLike, embedding: str = "pca-tsne", seed: int = 0
) -> Complexity:
    """Measure raw samples (N x H x W x C, N x H x W or N x F) with labels of any kind.

    `pca-tsne` and `autoencoder` embed a class-balanced sample of at most 1,500. Beyond 100
    classes they measure a random 100, and report the same share of the ceiling for them all.
    `none` takes every sample as it is.
    """
    if embedding not in EMBEDDINGS:
        raise SettingError("embedding", embedding, f"not one of {', '.join(EMBEDDINGS)}", "none")
    samples, labels = _checked(np.asarray(x), np.asarray(y))
    if embedding == "none":
        return _from_points(samples.reshape(len(samples), -1).astype(np.float64), labels, seed)
    if samples.ndim == 3:
        samples = samples[..., None]
    classes = int(labels.max()) + 1
    if classes <= MOST_EMBEDDED_CLASSES:
        points, labels = embed(samples, labels, embedding, seed)
        return _from_points(_rescaled(points), labels, seed)
    kept = generator(seed, "complexity-classes").permutation(classes)[:MOST_EMBEDDED_CLASSES]
    rows = np.flatnonzero(np.isin(labels, kept))
    part = measure_complexity(samples[rows], labels[rows], embedding, seed)
    scale = np.divide(astuple(ceiling(classes)), astuple(ceiling(len(kept))))
    return Complexity(*(scale * astuple(part)).tolist())


def dataset_complexity(dataset: Dataset, embedding: str = "pca-tsne", seed: int = 0) -> Complexity:
    """`measure_complexity` of the training set, cached on disk."""
    key = hashlib.sha256(f"{dataset.fingerprint}/{embedding}/{seed}".encode()).hexdigest()[:32]
    path = locations.cache() / f"complexity-v{CACHE_FORMAT}" / f"{key}.json"
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        stored = json.loads(path.read_text(encoding="utf-8"))
        return Complexity(*(float(stored[measure]) for measure in MEASURES))
    x = dataset.x_train
    if not (isinstance(x, np.ndarray) and x.ndim in (2, 4)):
        raise FedmooError("Complexity needs images or a table that fit in memory.")
    x = np.where(np.isnan(x), dataset.mean, x) if dataset.feature_names else x
    complexity = measure_complexity(x, dataset.y_train, embedding, seed)
    # A cache that cannot be written costs time, not the answer.
    with contextlib.suppress(FedmooError):
        write_atomically(path, json.dumps(asdict(complexity)).encode())
    return complexity


def site_complexity(dataset: Dataset) -> dict[str, float] | None:
    """None for one class, or too few samples of each: the planner does without that site's."""
    try:
        return asdict(dataset_complexity(dataset))
    except (FedmooError, ValueError):
        return None


def _checked(x: NDArray[Any], y: NDArray[Any]) -> tuple[NDArray[Any], Integers]:
    """The samples, and their labels renumbered 0..K-1."""
    if y.ndim != 1 or x.shape[:1] != y.shape:
        raise FedmooError(f"Complexity needs one label a sample; got shapes {x.shape}, {y.shape}.")
    if len(y) <= NEIGHBOURS:
        raise FedmooError(f"Complexity needs at least {NEIGHBOURS + 1} samples; got {len(y)}.")
    if x.dtype.kind not in "buif" or x.size == 0:
        raise FedmooError(f"Complexity needs numeric features; got {x.dtype} of shape {x.shape}.")
    for name, values in (("features", x), ("label", y)):
        if values.dtype.kind == "f" and not np.isfinite([values.min(), values.max()]).all():
            row = next(i for i, value in enumerate(values) if not np.isfinite(value).all())
            raise FedmooError(f"Sample {row} has NaN or infinity in its {name}.")
    classes, labels = np.unique(y, return_inverse=True)
    if len(classes) < 2:
        raise FedmooError(f"Complexity needs at least two classes; every label is {classes[0]}.")
    return x, labels.astype(np.int64)


def _rescaled(points: Floats) -> Floats:
    """A plane scaled so that its median neighbourhood has the smallest volume that counts.

    t-SNE's scale is arbitrary. At its own, one chance cluster of four points can outweigh the
    rest of a class; at this one, no point weighs more than the median.
    """
    from scipy.spatial import KDTree

    nearest = KDTree(points).query(points, NEIGHBOURS + 1)[1]
    volumes = (2 * np.abs(points[nearest] - points[:, None]).max(axis=1)).prod(axis=1)
    typical = max(float(np.median(volumes)), SMALLEST_VOLUME)
    return np.asarray(points * np.sqrt(SMALLEST_VOLUME / typical))


def _from_points(points: Floats, labels: Integers, seed: int) -> Complexity:
    from scipy.spatial.distance import pdist, squareform

    classes = int(labels.max()) + 1
    rng = generator(seed, "complexity-probes")
    overlap = [
        _overlap(points, labels, rng.permutation(np.flatnonzero(labels == c))[:PROBES_PER_CLASS])
        for c in range(classes)
    ]
    similarity = squareform(1 - pdist(np.array(overlap), "braycurtis"))
    spectrum = np.linalg.eigvalsh(np.diag(similarity.sum(axis=1)) - similarity).clip(min=0)
    remaining = classes - np.arange(classes - 1)
    return Complexity(
        csg=float(np.maximum.accumulate(np.diff(spectrum) / remaining).sum()),
        auls=float(np.trapezoid(spectrum)),
        cmsauls=float(np.maximum.accumulate(np.diff(spectrum**2) / (2 * remaining)).sum()),
    )


def _overlap(points: Floats, labels: Integers, probes: Integers) -> Floats:
    """Each class's share of the density around `probes`: one row of the matrix S."""
    from sklearn.metrics import pairwise_distances

    nearest = pairwise_distances(points[probes], points).argsort(axis=1)[:, : NEIGHBOURS + 1]
    # Among duplicates a probe need not come first in its own list.
    others = np.array([row[row != p][:NEIGHBOURS] for row, p in zip(nearest, probes, strict=True)])
    sides = 2 * np.abs(points[others] - points[probes, None]).max(axis=1)
    # In logarithms, because a volume in thousands of dimensions overflows.
    with np.errstate(divide="ignore"):
        log_volumes = np.log(sides).sum(axis=1).clip(min=np.log(SMALLEST_VOLUME))
    weights = np.exp(log_volumes.min() - log_volumes).repeat(NEIGHBOURS)
    density = np.bincount(labels[others].ravel(), weights, minlength=int(labels.max()) + 1)
    return np.asarray(density / density.sum(), dtype=np.float64)
