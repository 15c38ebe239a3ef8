import numpy as np
import pytest
import torch

from fedmoo_app.tasks.classification import Classification


def test_f1_averages_over_the_classes_in_the_labels():
    from sklearn.metrics import f1_score, log_loss

    rng = np.random.default_rng(0)
    logits, labels = rng.normal(size=(60, 5)).astype(np.float32), rng.choice([1, 3], 60)
    task = Classification(5)
    scores = task.scores(
        task.tally(logits[:20], labels[:20]) + task.tally(logits[20:], labels[20:])
    )
    guesses = logits.argmax(axis=1)
    probabilities = torch.tensor(logits).double().softmax(dim=1).numpy()
    assert scores == pytest.approx(
        {
            "loss": log_loss(labels, probabilities, labels=range(5)),
            "accuracy": (guesses == labels).mean(),
            "f1": f1_score(labels, guesses, labels=[1, 3], average="macro"),
        }
    )
