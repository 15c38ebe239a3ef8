from dataclasses import replace

import numpy as np
import pytest
import torch
from harness import classification
from scipy.special import logsumexp
from sklearn import metrics

from fedmoo_app.tasks.metrics.decision import Decision
from fedmoo_app.tasks.metrics.ranking import MOST_COLUMNS, ranks_of, sealed
from fedmoo_app.tasks.metrics.tally import total

SHAPES = {
    "usual": lambda z: z,
    "bunched": lambda z: -3.5 + 1e-4 * z,
    "bunched at 0": lambda z: 1e-9 * z,
    "saturated": lambda z: 300 * z,
    "tied": np.round,
    "bunched among wide ones": lambda z: np.where(abs(z) < 2, 5 + 1e-4 * z, 40 * z),
}


def sent(task, logits, labels, clients=1):
    parts = zip(np.array_split(logits, clients), np.array_split(labels, clients), strict=True)
    tallies = [task.tally(torch.tensor(x), torch.tensor(y)) for x, y in parts]
    tallies = [replace(each, ranks=sealed(each.ranks)) for each in tallies]
    assert all(map(task.is_possible, tallies))
    return total(tallies)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("samples", "positives"), [(16, 15), (300, 100), (60_000, 25)])
@pytest.mark.parametrize("positive", [0, 1])
def test_two_classes_score_as_in_scikit_learn(shape, samples, positives, positive):
    rng = np.random.default_rng(samples)
    labels = rng.permutation(np.arange(samples) < positives).astype(int)
    margins = SHAPES[shape](rng.normal(size=samples) + 2.5 * labels).astype(np.float32)
    task = classification(2).deciding(Decision(positive))
    tally = sent(task, np.c_[np.zeros_like(margins), margins], labels, clients=3)
    was, said, ranked = labels == positive, (margins > 0) == positive, margins * (2 * positive - 1)
    expected = {
        "auc": metrics.roc_auc_score(was, ranked),
        "average_precision": metrics.average_precision_score(was, ranked),
        "balanced_accuracy": metrics.balanced_accuracy_score(was, said),
        "sensitivity": metrics.recall_score(was, said),
        "specificity": metrics.recall_score(~was, ~said),
    }
    scores = task.scores(tally)
    assert {name: scores[name] for name in expected} == pytest.approx(
        expected, abs=0.002 if samples > 512 else 1e-12
    )
    assert task.confusion(tally) == metrics.confusion_matrix(labels, margins > 0).tolist()
    assert len(tally.ranks) < 50_000


@pytest.mark.parametrize("scale", [1e-3, 1, 1000])
@pytest.mark.parametrize("samples", [16, 5000])
def test_more_classes_are_each_ranked_against_the_rest(scale, samples):
    rng = np.random.default_rng(0)
    labels = np.r_[0:4, rng.choice(4, samples - 4, p=[0.6, 0.3, 0.09, 0.01])]
    logits = (scale * (rng.normal(size=(samples, 4)) + np.eye(4)[labels])).astype(np.float32)
    wide, task = logits.astype(float), classification(4)
    odds = np.stack([wide[:, k] - logsumexp(np.delete(wide, k, 1), 1) for k in range(4)], 1)
    tally = sent(task, logits, labels, clients=2)
    scores, flags = task.scores(tally), np.eye(4)[labels]
    assert scores["auc"] == pytest.approx(metrics.roc_auc_score(flags, odds), abs=0.002)
    precision = metrics.average_precision_score(flags, odds)
    assert scores["average_precision"] == pytest.approx(precision, abs=0.002)
    assert task.confusion(tally) == metrics.confusion_matrix(labels, logits.argmax(1)).tolist()


def test_one_class_has_no_ranking_scores():
    task = classification(2)
    tally = sent(task, np.float32([[0, 1], [0, -1]]), np.array([1, 1]))
    undefined = {name for name, score in task.scores(tally).items() if np.isnan(score)}
    assert undefined == {"auc", "average_precision", "balanced_accuracy", "specificity"}
    assert task.intervals(tally).keys() == {"accuracy", "sensitivity"}


def test_too_many_classes_get_neither_auc_nor_confusion():
    task = classification(MOST_COLUMNS + 1)
    tally = sent(task, np.eye(MOST_COLUMNS + 1, dtype=np.float32), np.arange(MOST_COLUMNS + 1))
    assert task.scores(tally).keys() == {"loss", "accuracy", "f1", "balanced_accuracy"}
    assert not tally.ranks and task.confusion(tally) is None


def test_what_is_sent_does_not_show_the_samples_order():
    logits, labels = np.float32([[0, 1, 2], [2, 0, 1], [5, 5, 0]]), np.array([0, 1, 2])
    task = classification(3)
    assert (
        sent(task, logits, labels).ranks
        == sent(task, logits[::-1].copy(), labels[::-1].copy()).ranks
    )


def changed_entries(change):
    return lambda tally: replace(tally, ranks=change(np.frombuffer(tally.ranks, "<i8")).tobytes())


FORGERIES = {
    "torn": lambda tally: replace(tally, ranks=tally.ranks[:-1]),
    "short": changed_entries(lambda entries: entries[1:]),
    "inflated": changed_entries(lambda entries: entries + 1),
    "empty bins": changed_entries(lambda entries: np.r_[entries, entries[0] - 1]),
    "other columns": changed_entries(lambda entries: entries + (1 << 49)),
    "negative": changed_entries(lambda entries: -entries),
    "not numbers": changed_entries(lambda entries: entries | (2**32 - 1) << 17),
    "other labels": lambda tally: replace(tally, ranks=ranks_of(np.eye(3), np.ones((3, 3), bool))),
    "no mistakes": lambda tally: replace(tally, mistakes={}),
    "far cell": lambda tally: replace(tally, mistakes=tally.mistakes | {9: 0}),
    "below zero": lambda tally: replace(tally, mistakes=tally.mistakes | {-1: 0}),
    "diagonal": lambda tally: replace(tally, mistakes=tally.mistakes | {4: 0}),
}


@pytest.mark.parametrize("forge", FORGERIES.values(), ids=FORGERIES)
def test_forged_counts_are_impossible(forge):
    task = classification(3)
    tally = sent(task, np.float32([[0, 1, 2], [2, 0, 1], [0, 0, 5]]), np.array([0, 1, 2]))
    assert not task.is_possible(forge(tally))


def test_a_reply_without_its_ranks_is_dropped(train):
    def tamper(request, reply):
        if reply.client == min(request.work):
            reply.tallies = {
                split: replace(each, ranks=b"", mistakes={})
                for split, each in reply.tallies.items()
            }
        return reply

    (reason,) = train(num_server_rounds=1, tamper=tamper).records[-1]["failures"].values()
    assert reason == "its validation counts are impossible"
