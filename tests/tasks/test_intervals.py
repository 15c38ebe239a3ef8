from collections import Counter

import numpy as np
import pytest
import torch
from harness import classification
from scipy.stats import binomtest

from fedmoo_app.tasks.metrics.intervals import auc_interval, wilson


@pytest.mark.parametrize(("right", "samples"), [(0, 5), (1, 1), (15, 16), (201, 254)])
def test_wilsons_interval_is_scipys(right, samples):
    expected = binomtest(right, samples).proportion_ci(method="wilson")
    assert wilson(right / samples, samples) == pytest.approx(tuple(expected))


def test_a_perfect_auc_on_a_few_samples_is_not_certain():
    low, high = auc_interval(1.0, 15, 1)
    assert low < 0.5 and high == 1


@pytest.mark.parametrize(
    ("sizes", "shift"), [((8, 8), 1.5), ((200, 10), 1.5), ((40, 60), 0.5), ((30, 20, 10), 1.5)]
)
def test_intervals_cover_the_true_scores(sizes, shift):
    rng, task, trials = np.random.default_rng(0), classification(len(sizes)), 400

    def drawn(times):
        labels = np.repeat(range(len(sizes)), times * np.array(sizes))
        logits = rng.normal(size=(len(labels), len(sizes))) + shift * np.eye(len(sizes))[labels]
        return task.tally(torch.tensor(logits).float(), torch.tensor(labels))

    truth, covered = task.scores(drawn(1000)), Counter()
    for _ in range(trials):
        for name, (low, high) in task.intervals(drawn(1)).items():
            covered[name] += low <= truth[name] <= high
    assert {"auc", "average_precision", "balanced_accuracy"} < covered.keys()
    assert min(covered.values()) / trials >= 0.92, covered
    if len(sizes) == 2:
        assert covered["auc"] / trials < 0.99
