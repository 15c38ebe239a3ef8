import numpy as np
import pytest
from sklearn import metrics

import fedmoo_app
from fedmoo_app import FedmooError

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
