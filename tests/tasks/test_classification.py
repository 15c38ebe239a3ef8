import numpy as np
import pytest
import torch
from harness import classification

from fedmoo_app.tasks.metrics.tally import Tally


def test_f1_averages_over_the_classes_in_the_labels():
    from sklearn.metrics import average_precision_score, f1_score, log_loss, roc_auc_score

    rng = np.random.default_rng(0)
    logits, labels = rng.normal(size=(60, 5)).astype(np.float32), rng.choice([1, 3], 60)
    task = classification(5)
    x, y = torch.tensor(logits), torch.tensor(labels)
    scores = task.scores(task.tally(x[:20], y[:20]) + task.tally(x[20:], y[20:]))
    guesses = logits.argmax(axis=1)
    probabilities = torch.tensor(logits).double().softmax(dim=1).numpy()
    assert scores == pytest.approx(
        {
            "loss": log_loss(labels, probabilities, labels=range(5)),
            "accuracy": (guesses == labels).mean(),
            "f1": f1_score(labels, guesses, labels=[1, 3], average="macro"),
            "balanced_accuracy": np.mean([(guesses[labels == k] == k).mean() for k in (1, 3)]),
            **{
                name: np.mean([oracle(labels == k, probabilities[:, k]) for k in (1, 3)])
                for name, oracle in (
                    ("auc", roc_auc_score),
                    ("average_precision", average_precision_score),
                )
            },
        }
    )


def test_large_logits_have_a_finite_loss():
    logits = torch.tensor([[1000.0, 990], [-1000, -1000]])
    tally = classification(2).tally(logits, torch.tensor([1, 0]))
    assert tally.loss_sum == pytest.approx(np.logaddexp(0, 10) + np.log(2))


@pytest.mark.parametrize(
    ("samples", "predicted", "actual", "possible"),
    [
        (3, [2, 1], [1, 2], True),
        (4, [2, 1], [1, 2], False),
        (3, [2, 2], [1, 2], False),
        (3, [2, 1], [2, 2], False),
    ],
)
def test_a_tallys_counts_must_add_up_to_its_samples(samples, predicted, actual, possible):
    tally = Tally(samples, 1.0, {"correct": [1, 1], "predicted": predicted, "actual": actual})
    assert classification(2).is_possible(tally) == possible
