"""A made-up world whose truth is known; its form differs from the scaling law's."""

import numpy as np
import pytest

from fedmoo_app.base.traffic import Traffic
from fedmoo_app.records.design_point import Complexity, Measurement
from fedmoo_app.records.traits import Traits
from fedmoo_app.settings import all_keys, parse_settings
from fedmoo_app.surrogate.paper.fitting import fit, fitted
from fedmoo_app.surrogate.paper.predictor import RegressorPredictor
from fedmoo_app.surrogate.planner import make_plan
from fedmoo_app.surrogate.question import Question

PLANNABLE = frozenset(name for name, key in all_keys().items() if key.planned)

PAIRS = [(2, 2), (5, 2), (5, 5), (12, 3), (20, 2), (20, 10), (40, 5), (56, 6), (80, 3), (80, 80)]
SETTINGS = {"model": "cnn", "partition": "iid", "learning-rate": 0.05, "codec": "float32"}
CONFIG = parse_settings(SETTINGS).as_config()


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
    """A question of the counts, for 200 rounds of 1,000 weights without any evaluation."""

    def question(partitions=80, samples=100, n_ac=None, n_sc=None, config=(), **changes):
        counts = {"n-ac": n_ac, "n-sc": n_sc}
        traits = Traits(
            clients=partitions,
            samples_per_client=samples,
            classes=10,
            baseline=0.1,
            parameters=1000,
            hidden="convolved",
            axes=2,
            target_skew=0,
            size_skew=0,
            is_natural=False,
            scale=1,
            learnability=None,
        )
        defaults = {
            "scope": "counts",
            "goal": "trade-off",
            "config": CONFIG | {"num-server-rounds": 200} | counts | dict(config),
            "fixed": PLANNABLE - {key for key, count in counts.items() if not count},
            "traits": traits,
            "complexity": Complexity(0.7, 8.4, 0.49),
            "traffic": Traffic(download=4000, upload=4000),
            "clients_score": False,
        }
        return Question(**defaults | changes)

    return question


@pytest.fixture(scope="session")
def predictor():
    return lambda question, surrogate: RegressorPredictor(surrogate, question, CONFIG)


@pytest.fixture(scope="session")
def planned(predictor):
    return lambda question, surrogate: make_plan(question, predictor(question, surrogate))
