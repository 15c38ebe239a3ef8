"""Two-dimensional embeddings of a dataset, on which class overlap is measured.

Design points store complexity values, so changing a constant here invalidates them.
"""

from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.seeds import generator, integer_seed
from fedmoo_app.surrogate.arrays import Floats, Integers

SAMPLE_BUDGET = 1500
IMAGE_SIDE = 32
CODE_SIZE = 50
TSNE_ITERATIONS = 500
AUTOENCODER_EPOCHS = 20
SHARED_SAMPLES = 0.1
JITTER = 0.01


def embed(x: NDArray[Any], y: Integers, embedding: str, seed: int) -> tuple[Floats, Integers]:
    """(n, 2) coordinates and the labels of a class-balanced sample of at most SAMPLE_BUDGET."""
    from sklearn.manifold import TSNE
    from threadpoolctl import threadpool_limits

    rows = _balanced_rows(y, seed)
    samples = np.stack([_shrunk(x[row]) for row in rows])
    labels, keys = y[rows], [sample.tobytes() for sample in samples]
    distinct = {pair: i for i, pair in enumerate(zip(labels.tolist(), keys, strict=True))}
    classes_of = Counter(key for _, key in distinct)
    # Where classes share samples, as in a table of a few categories, the counts are the overlap.
    counts_matter = np.mean([classes_of[key] > 1 for key in keys]) > SHARED_SAMPLES
    if not counts_matter:
        # Copies of a sample enclose no volume, and would outweigh the rest of their class.
        kept = list(distinct.values())
        samples, labels = samples[kept], labels[kept]
    if len(samples) < 4 or (samples == samples[0]).all():
        raise FedmooError("Complexity needs at least 4 samples that differ from one another.")
    encode = _autoencoder_codes if embedding == "autoencoder" else _principal_components
    tsne = TSNE(
        perplexity=min(30.0, (len(samples) - 1) / 3),
        max_iter=TSNE_ITERATIONS,
        random_state=integer_seed(seed, "complexity-tsne"),
    )
    # t-SNE magnifies rounding, which would make the result depend on the number of cores.
    with threadpool_limits(1):
        codes = encode(_standardised(samples), seed)
        codes = np.pad(codes, ((0, 0), (0, max(0, 2 - codes.shape[1]))))
        if counts_matter:
            codes = codes + generator(seed, "complexity-jitter").normal(0, JITTER, codes.shape)
        return np.asarray(tsne.fit_transform(codes), dtype=np.float64), labels


def _balanced_rows(y: Integers, seed: int) -> Integers:
    """The same number of rows from each class, or all of a class that has fewer."""
    rng = generator(seed, "complexity-sample")
    classes = np.unique(y)
    share = SAMPLE_BUDGET // len(classes)
    return np.concatenate([rng.permutation(np.flatnonzero(y == c))[:share] for c in classes])


def _shrunk(sample: NDArray[Any]) -> Floats:
    """An H x W x C image averaged down to IMAGE_SIDE; anything else flattened."""
    if sample.ndim != 3:
        return sample.astype(np.float64).ravel()
    # Skipping pixels first bounds the work on very large images.
    row_step, column_step = (max(1, side // (2 * IMAGE_SIDE)) for side in sample.shape[:2])
    image = sample[::row_step, ::column_step].astype(np.float64)
    for axis in (0, 1):
        side = image.shape[axis]
        if side > IMAGE_SIDE:
            edges = np.arange(IMAGE_SIDE + 1) * side // IMAGE_SIDE
            widths = np.diff(edges).reshape((-1, 1, 1) if axis == 0 else (1, -1, 1))
            image = np.add.reduceat(image, edges[:-1], axis=axis) / widths
    return image


def _standardised(samples: Floats) -> Floats:
    """Zero mean and unit variance for each image channel or table column."""
    axes = tuple(range(samples.ndim - 1))
    spread = samples.std(axis=axes)
    scaled: Floats = (samples - samples.mean(axis=axes)) / np.where(spread > 0, spread, 1.0)
    return scaled


def _principal_components(samples: Floats, seed: int) -> Floats:
    from sklearn.decomposition import PCA

    flat = samples.reshape(len(samples), -1)
    if flat.shape[1] <= CODE_SIZE:
        return flat
    pca = PCA(
        min(CODE_SIZE, len(flat)),
        svd_solver="randomized",
        iterated_power=3,
        random_state=integer_seed(seed, "complexity-pca"),
    )
    return np.asarray(pca.fit_transform(flat), dtype=np.float64)


def _autoencoder_codes(samples: Floats, seed: int) -> Floats:
    """The bottleneck of a small autoencoder: convolutional for images, dense for tables."""
    import torch
    from torch import nn

    inputs = torch.from_numpy(samples).float()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(integer_seed(seed, "complexity-autoencoder"))
        if inputs.ndim == 4:
            _, height, width, channels = inputs.shape
            inputs = nn.functional.pad(inputs.permute(0, 3, 1, 2), (0, -width % 4, 0, -height % 4))
            grid = (16, inputs.shape[2] // 4, inputs.shape[3] // 4)
            cells = int(np.prod(grid))
            encoder = nn.Sequential(
                *(nn.Conv2d(channels, 8, 4, stride=2, padding=1), nn.ReLU()),
                *(nn.Conv2d(8, 16, 4, stride=2, padding=1), nn.ReLU()),
                *(nn.Flatten(), nn.Linear(cells, CODE_SIZE)),
            )
            decoder = nn.Sequential(
                *(nn.Linear(CODE_SIZE, cells), nn.ReLU(), nn.Unflatten(1, grid)),
                *(nn.ConvTranspose2d(16, 8, 4, stride=2, padding=1), nn.ReLU()),
                nn.ConvTranspose2d(8, channels, 4, stride=2, padding=1),
            )
        else:
            features = inputs.shape[1]
            encoder = nn.Sequential(nn.Linear(features, 128), nn.ReLU(), nn.Linear(128, CODE_SIZE))
            decoder = nn.Sequential(nn.Linear(CODE_SIZE, 128), nn.ReLU(), nn.Linear(128, features))
        optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], lr=3e-3)
        for _ in range(AUTOENCODER_EPOCHS):
            for batch in torch.split(inputs[torch.randperm(len(inputs))], 64):
                optimizer.zero_grad()
                torch.autograd.backward(nn.functional.mse_loss(decoder(encoder(batch)), batch))
                optimizer.step()
    return np.asarray(encoder(inputs).detach().numpy(), dtype=np.float64)
