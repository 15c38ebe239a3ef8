"""Writes the datasets that recipes are tuned on: parts of three training sets, and no test image.

python experiments/validation_sets.py DATA

Each `NAME-validation.npz` holds 8,000 images to train on, and 4,000 others as its test set.
"""

import sys
from pathlib import Path

import numpy as np

from fedmoo_app.data.loading import load_dataset

SOURCES = {"mnist": "mnist.npz", "cifar10": "./cifar10", "devanagari": "devanagari.npz"}
TRAINED, SCORED = 8000, 4000


def write(path, dataset, trained, scored):
    rows = np.random.default_rng(0).permutation(len(dataset.y_train))
    x_train, y_train = dataset.raw("train", rows[:trained])
    x_test, y_test = dataset.raw("train", rows[-scored:])
    np.savez(path, x_train=x_train, y_train=y_train, x_test=x_test, y_test=y_test)


def main(data):
    for name, source in SOURCES.items():
        dataset = load_dataset(source, data_dir=data)
        write(Path(data, f"{name}-validation.npz"), dataset, TRAINED, SCORED)
        if name == "mnist":
            write(Path(data, "mnist-large-validation.npz"), dataset, 55000, 5000)


if __name__ == "__main__":
    main(*sys.argv[1:])
