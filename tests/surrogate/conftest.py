"""A made-up world whose truth is known; its form differs from the scaling law's."""

import numpy as np
import pytest

from fedmoo_app.records.design_point import Complexity, Measurement
from fedmoo_app.surrogate.fitting import fit, fitted
from fedmoo_app.surrogate.question import Question

PAIRS = [(2, 2), (5, 2), (5, 5), (12, 3), (20, 2), (20, 10), (40, 5), (56, 6), (80, 3), (80, 80)]
SETTINGS = {"model": "cnn", "partition": "iid", "learning-rate": 0.05, "codec": "float32"}


def true_scores(csg, n_ac, n_sc, samples, rounds):
    steps = rounds * np.ceil(samples / 32)
    odds = (0.05 + 0.3 * csg) * (0.4 + 9 / (n_ac * samples) ** 0.4 + 0.2 / n_sc + 40 / steps)
    return {"loss": 2.3 * odds / (1 + odds), "accuracy": 1 - 0.9 * odds / (1 + odds)}


def make_points(csgs, shards=(100, 30)):
    rng = np.random.default_rng(0)

    def noisy(*run):
        scores = true_scores(*run)
        return {key: min(v * rng.normal(1, 0.001), 2.3) for key, v in scores.items()}

    return [
        Measurement(
            format=1,
            id=f"{csg}-{n_ac}-{n_sc}-{samples}",
            dataset=f"set-{csg}",
            seed=0,
            settings={**SETTINGS, "num-partitions": 80},
            n_ac=n_ac,
            n_sc=n_sc,
            samples_per_client=samples,
            classes=10,
            parameters=1000,
            rounds=200,
            complexity=Complexity(csg, 12 * csg, csg**2),
            curve=[{"round": r, **noisy(csg, n_ac, n_sc, samples, r)} for r in (10, 40, 100, 200)],
            **noisy(csg, n_ac, n_sc, samples, 200),
        )
        for csg in csgs
        for samples in shards
        for n_ac, n_sc in PAIRS
    ]


@pytest.fixture(scope="session")
def truth():
    return true_scores


@pytest.fixture(scope="session")
def points():
    return make_points([0.1, 0.4, 1.0, 2.5])


@pytest.fixture(scope="session")
def surrogate_file(points):
    return fit(points, regressors=["scaling-law", "tree"], measures=["csg", "none"])


@pytest.fixture(scope="session")
def smooth(surrogate_file):
    return fitted(surrogate_file, "scaling-law")


@pytest.fixture(scope="session")
def stepwise(surrogate_file):
    return fitted(surrogate_file, "tree")


@pytest.fixture(scope="session")
def ask():
    defaults = {
        "partitions": 80,
        "samples_per_client": 100,
        "classes": 10,
        "complexity": Complexity(0.7, 8.4, 0.49),
        "rounds": 200,
        "parameters": 1000,
        "settings": SETTINGS,
    }
    return lambda **changes: Question(**{**defaults, **changes})
