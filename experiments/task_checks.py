"""The figures beside tasks.toml that a sweep does not give. Run from the repository's root:

PYTHONPATH=examples python experiments/task_checks.py bigram|c-index|cache DATA
"""

import contextlib
import csv
import os
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np

import fedmoo_app
from fedmoo_app.records.run_folder import read_rounds
from fedmoo_app.runs.sweeps.sweep_file import read_sweep


def published(data, dataset):
    points = read_sweep(Path(__file__).with_name("tasks.toml"), {"data-dir": data})
    return [point.as_config() for point in points if point.dataset == dataset]


def trained(config, scratch):
    folder = tempfile.mkdtemp(dir=scratch)
    return fedmoo_app.run(config, output_dir=folder, log=lambda line: None)


def bigram(data, scratch):
    """Counts over the pooled training windows, with the smoothing that suits the test set best."""
    from next_character import CHARACTERS, roles

    counts = np.zeros((2, CHARACTERS, CHARACTERS))
    for splits in roles(data).values():
        for table, split in zip(counts, splits, strict=True):
            np.add.at(table, tuple(each.numpy() for each in split.tensors), 1)
    train, test = counts

    def perplexity(smoothing):
        chances = (train + smoothing) / (train + smoothing).sum(axis=1, keepdims=True)
        return np.exp(-(test * np.log(chances)).sum() / test.sum())

    accuracy = test[np.arange(CHARACTERS), train.argmax(axis=1)].sum() / test.sum()
    print(f"perplexity {min(map(perplexity, (1e-3, 1e-2, 0.1, 1))):.2f}, accuracy {accuracy:.3f}")


def c_index(data, scratch):
    """Over all comparable pairs, without the example's grid; and the mean over the centres."""
    file = Path(data, "tcga-brca", "test.csv")
    with file.open(encoding="utf-8", newline="") as lines:
        rows = list(csv.DictReader(lines))
    event, days = (np.array([float(row[name]) for row in rows]) for name in "ET")
    centres = np.array([row["centre"] for row in rows])
    comparable = (event[:, None] > 0) & (days[:, None] < days)
    by_partition = {}
    for config in published(data, "tcga-brca"):
        own = {key: config[key] for key in ("model", "task")}
        risk = fedmoo_app.load_model(trained(config, scratch)["folder"], **own).predict(file)
        ordered = (np.sign(risk[:, None] - risk) + 1) / 2
        within = [comparable & np.outer(centres == c, centres == c) for c in np.unique(centres)]
        figures = ordered[comparable].mean(), np.mean([ordered[pairs].mean() for pairs in within])
        by_partition.setdefault(config["partition"], []).append(figures)
    for partition, figures in by_partition.items():
        mean, std = np.mean(figures, axis=0), np.std(figures, axis=0, ddof=1)
        print(f"{partition}: all pairs {mean[0]:.3f} ± {std[0]:.3f}, ", end="")
        print(f"mean of centres {mean[1]:.3f} ± {std[1]:.3f}")


def cache(data, scratch):
    """Round 1, with an empty cache, against the later ones; and a round with no cache at all."""
    from fedmoo_app.backends.cached_head import CachedHead

    os.environ["FEDMOO_SCRATCH_CACHE"] = scratch
    config = published(data, "eurosat.npz")[0] | {"samples-per-client": 100}

    def seconds(rounds):
        def stop_in_time(line):
            if line.split("/")[0].split() == ["round", str(rounds)]:
                raise KeyboardInterrupt

        # The final evaluation would take longer than all that is timed.
        folder = Path(tempfile.mkdtemp(dir=scratch))
        with contextlib.suppress(KeyboardInterrupt):
            fedmoo_app.run(config, output_dir=folder, log=stop_in_time)
        return [line.seconds for line in read_rounds(folder)][:rounds]

    first, *later = seconds(11)
    CachedHead.of = lambda *_: None
    (uncached,) = seconds(1)
    typical = statistics.median(later)
    print(f"first {first:.1f} s, later {typical:.3f} s ({min(later):.3f} to {max(later):.3f})")
    print(f"without the cache {uncached:.1f} s: {uncached / typical:.0f} times as long")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        {"bigram": bigram, "c-index": c_index, "cache": cache}[sys.argv[1]](sys.argv[2], folder)
