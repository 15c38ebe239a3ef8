import numpy as np
import pytest
import torch
from harness import classification
from sklearn.metrics import roc_curve

from fedmoo_app.tasks.metrics.decision import positive_class
from fedmoo_app.tasks.metrics.threshold import ThresholdRule


@pytest.mark.parametrize(
    ("names", "given", "positive"),
    [
        (("ill", "well"), "", "ill"),
        (("0", "1"), "", "1"),
        (("1", "2"), "", "2"),
        (("Malignant", "other"), "", "Malignant"),
        (("flu", "HEALTHY"), "", "flu"),
        (("cancer", "no cancer"), "", "cancer"),
        (("cat", "dog"), "", "dog"),
        (("ill", "well"), "Well", "well"),
    ],
)
def test_the_positive_class_goes_by_name(names, given, positive):
    assert names[positive_class(names, given)] == positive


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize(
    "spec", ["sensitivity:0.9", "specificity:0.8", "sensitivity:1", "balanced"]
)
def test_a_rule_finds_the_best_point_of_the_roc_curve(seed, spec):
    rng, positive = np.random.default_rng(seed), seed % 2
    labels = np.r_[0, 1, rng.integers(2, size=rng.choice([5, 200]))]
    margins = np.round(rng.normal(size=len(labels)) + labels, 1) * rng.choice([1e-6, 1, 500])
    logits, task = torch.tensor(np.c_[0 * margins, margins]).float(), classification(2)
    plain, rule = task.tally(logits, torch.tensor(labels)), ThresholdRule.parse(spec)
    task = task.deciding(rule.decision(positive, plain.ranks))
    scores = task.scores(task.recounted(plain))
    assert scores == task.scores(task.tally(logits, torch.tensor(labels)))
    assert scores["accuracy"] == (task.predictions(logits).numpy() == labels).mean()
    ranked = margins * (2 * positive - 1)
    alarms, hits, _ = roc_curve(labels == positive, ranked, drop_intermediate=False)
    if spec == "balanced":
        assert scores["balanced_accuracy"] == pytest.approx((hits + 1 - alarms).max() / 2)
    else:
        curve = {"sensitivity": hits, "specificity": 1 - alarms}
        meeting = curve.pop(rule.goal) >= rule.value - 1e-12
        ((name, other),) = curve.items()
        assert scores[rule.goal] >= rule.value
        assert scores[name] == pytest.approx(other[meeting].max())


@pytest.mark.parametrize("positive", [0, 1])
def test_one_half_decides_as_argmax(positive):
    logits = torch.tensor([[0, 0], [1, 1], [0, 1e-30], [1e-30, 0], [3, -3.0]])
    task = classification(2).deciding(ThresholdRule.parse("0.50").decision(positive, b""))
    assert torch.equal(task.predictions(logits), logits.argmax(dim=1))
