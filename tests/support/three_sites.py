"""Three small sites with different classes."""

import json
from pathlib import Path

import numpy as np
import pytest

CONFIG = {
    "model": "mlp",
    "n-ac": 3,
    "n-sc": 3,
    "num-server-rounds": 4,
    "device": "cpu",
    "learning-rate": 0.2,
    "batch-size": 8,
}
CLASSES = {"east": ["cat", "dog"], "north": ["dog", "emu"], "west": ["emu"]}
EAST, NORTH, WEST = 100, 101, 102


@pytest.fixture(scope="session", name="sites")
def three_sites(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("sites"), np.random.default_rng(0)
    for name, classes in CLASSES.items():
        y = np.array(classes * (60 // len(classes)))
        centres = 6 * np.eye(3)[np.searchsorted(["cat", "dog", "emu"], y)]
        np.savez(folder / f"{name}.npz", x_train=centres + rng.normal(size=(60, 3)), y_train=y)
    return [{"data-path": str(folder / f"{name}.npz")} for name in CLASSES]


def rounds(summary):
    return list(map(json.loads, Path(summary["folder"], "rounds.jsonl").read_text().splitlines()))


def failures(summary):
    return [line["failures"] for line in rounds(summary)]
