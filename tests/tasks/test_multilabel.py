import numpy as np
import pytest
import torch
from sklearn import metrics

import fedmoo_app
from fedmoo_app import FedmooError
from fedmoo_app.tasks.multilabel import Multilabel

X = np.random.default_rng(0).normal(size=(400, 4))
Y = X[:, :3] > [0, 0.5, -1]


@pytest.mark.parametrize("model", ["cnn", "own_code:sigmoid"])
def test_scores_are_scikit_learns(fit, tmp_path, model):
    data = tmp_path / "a.npz"
    np.savez(data, x_train=X[:300], y_train=Y[:300], x_test=X[300:], y_test=Y[300:])
    summary = fit(dataset=data, task="multilabel", model=model, learning_rate=0.5)
    saved = fedmoo_app.load_model(summary["folder"], model=model)
    said, chances, was = saved.predict(X[300:]), saved.probabilities(X[300:]), Y[300:]
    assert np.array_equal(said, chances > 0.5) and summary["test"]["f1"] > 0.8
    assert summary["test"] == pytest.approx(
        {
            "f1": metrics.f1_score(was, said, average="macro"),
            "micro_f1": metrics.f1_score(was, said, average="micro"),
            "accuracy": 1 - metrics.hamming_loss(was, said),
            "loss": metrics.log_loss(was.ravel(), chances.ravel()),
            "auc": metrics.roc_auc_score(was, chances),
            "average_precision": metrics.average_precision_score(was, chances),
        },
        rel=1e-4,
    )


def test_columns_may_spell_their_flags_in_words(fit, tmp_path):
    def trained(yes, no):
        rows = [
            ",".join([*map(str, x), *(yes if f else no for f in y)])
            for x, y in zip(X, Y, strict=True)
        ]
        (tmp_path / f"{yes}.csv").write_text("\n".join(["a,b,c,d,Fever,cough,rash", *rows]))
        return fit(
            dataset=tmp_path / f"{yes}.csv", task="multilabel", label_column="fever,Cough,rash"
        )

    assert (
        len(
            {
                trained(*each)["weights_sha256"]
                for each in (("1", "0"), ("Yes", "NO"), ("TRUE", "false"))
            }
        )
        == 1
    )
    with pytest.raises(FedmooError, match=r'"2" in column "fever".* is not 0 or 1'):
        trained("2", "0")


def test_a_mask_is_one_label_at_many_places(fit):
    x = np.random.default_rng(0).normal(size=(60, 6, 6))
    summary = fit(x=x, y=x > 0, task="multilabel", model="own_code:one_map", learning_rate=2)
    saved = fedmoo_app.load_model(summary["folder"], model="own_code:one_map")
    assert summary["test"]["f1"] > 0.95 and (saved.predict(x[0]) == (x[:1] > 0)).mean() > 0.9


def test_several_labels_under_classification_suggest_it(fit):
    with pytest.raises(FedmooError, match="set task=multilabel"):
        fit(x=X, y=Y)


def blanked(path, is_blank):
    flags = np.where(is_blank, "", Y.astype(int).astype(str))
    rows = [",".join([*map(str, x), *y]) for x, y in zip(X, flags, strict=True)]
    path.write_text("\n".join(["a,b,c,d,fever,cough,rash", *rows]))
    return {"dataset": path, "task": "multilabel", "label_column": "fever,cough,rash"}


def test_a_blank_masks_that_label_only(fit, tmp_path):
    is_blank = np.random.default_rng(1).random(Y.shape) < 0.4
    summary = fit(
        **blanked(tmp_path / "a.csv", is_blank), learning_rate=0.5, partition="dirichlet:1"
    )
    saved = fedmoo_app.load_model(summary["folder"])
    scores, chances, known = saved.evaluate(tmp_path / "a.csv"), saved.probabilities(X), ~is_blank
    assert scores["samples"] == known.any(axis=1).sum() and summary["test"]["auc"] > 0.95
    assert ((chances > 0.5) == Y)[is_blank].mean() > 0.85
    by_label = [(Y[rows, n], chances[rows, n]) for n, rows in enumerate(known.T)]
    expected = {
        "f1": np.mean([metrics.f1_score(was, chance > 0.5) for was, chance in by_label]),
        "auc": np.mean([metrics.roc_auc_score(*each) for each in by_label]),
        "accuracy": ((chances > 0.5) == Y)[known].mean(),
        "loss": metrics.log_loss(Y[known], chances[known]),
    }
    assert {name: scores[name] for name in expected} == pytest.approx(expected, rel=1e-4)


def test_a_masked_label_has_no_gradient():
    schema = {"input_kind": "table", "input_shape": (1,), "mean": (0,), "std": (1,)}
    targets = {"target_shape": (2,), "target_mean": (0, 0), "target_std": (1, 1)}
    task = Multilabel(fedmoo_app.Schema(**schema, target_kind="flag", **targets))
    own = task.own_objective(lambda outputs, flags: (outputs - flags).square().mean())
    for loss in (task.loss, own, lambda *both: task.sample_losses(*both).sum()):
        outputs = torch.full((1, 2), 0.3, requires_grad=True)
        loss(outputs, torch.tensor([[torch.nan, 1]])).backward()
        assert outputs.grad.sign().tolist() == [[0, -1]]


def test_blanks_that_mean_no_must_be_declared(fit, tmp_path):
    keys = blanked(tmp_path / "a.csv", ~Y)
    with pytest.raises(FedmooError, match=r"only 1 and blanks.*label-map"):
        fit(**keys)
    filled = fit(**blanked(tmp_path / "b.csv", False))
    assert fit(**keys, label_map="(missing):0")["weights_sha256"] == filled["weights_sha256"]


def test_a_private_run_masks_too(fit, tmp_path):
    keys = blanked(tmp_path / "a.csv", np.arange(400)[:, None] % 3 == np.arange(3))
    summary = fit(**keys, privacy="sample", epsilon=50, learning_rate=1, privacy_seed="1")
    assert fedmoo_app.load_model(summary["folder"]).evaluate(keys["dataset"])["auc"] > 0.8
