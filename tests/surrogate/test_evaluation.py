import json

import numpy as np
import pytest
from sklearn.metrics import mean_squared_error, r2_score

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.records.surrogate_file import TARGETS
from fedmoo_app.surrogate.paper import evaluation, fitting
from fedmoo_app.surrogate.paper.evaluation import Evaluator, regret
from fedmoo_app.surrogate.paper.features import examples_of, inputs_of
from fedmoo_app.surrogate.paper.fitting import fit, fitted, read_surrogate_file
from fedmoo_app.surrogate.paper.regressors import fit_model
from fedmoo_app.surrogate.predictor import from_badness

LINEAR = {"regressors": ["linear"], "measures": ["csg"]}


def test_regret_by_hand():
    cost = np.array([10.0, 20, 100])
    losses = np.array([0.5, 0.3, 0.2])
    assert regret("loss", cost, losses, losses) == 0
    # A flat prediction always picks the first pair.
    excess = [
        (100 * w + 2500) / min(100 * w + 2500, 400 * w + 900, 10_000 * w + 400) - 1
        for w in (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100)
    ]
    assert regret("loss", cost, losses, np.full(3, 0.3)) == pytest.approx(np.mean(excess))
    # The second pair is wrongly passed over at three of the six budgets, and at the highest of
    # the four prices, where it is worth 0.7 - 0.06 against 0.8 - 0.3.
    measured, predicted = np.array([0.5, 0.7, 0.8]), np.array([0.6, 0.6, 0.9])
    assert regret("accuracy", cost, measured, predicted) == pytest.approx((0.2 * 3 + 0.14) / 10)


def test_scores_come_from_fits_without_the_dataset(points):
    predicted = []
    for name in dict.fromkeys(point.dataset for point in points):
        others = examples_of([p for p in points if p.dataset != name])
        own = inputs_of([p for p in points if p.dataset == name])
        predicted += [
            *from_badness("loss", fit_model(others, "loss", "linear", "csg").predict(own))
        ]
    measured = [point.loss for point in points]
    score = Evaluator(points).evaluate(**LINEAR).best("loss")
    assert score.r2 == pytest.approx(r2_score(measured, predicted))
    assert score.mse == pytest.approx(mean_squared_error(measured, predicted))


def test_seeds_are_averaged_and_shard_sizes_kept_apart(points):
    twin = points[0].model_copy(update={"id": "twin", "loss": 1.0, "samples_per_client": 100.4})
    small, large = evaluation._grids([*points[:20], twin])
    assert (len(small.runs), len(large.runs)) == (10, 10)
    assert large.means(np.arange(21.0))[0] == 10
    assert large.cost_percent[[0, -1]].tolist() == [2.5, 100]


def test_the_lowest_regret_is_chosen(surrogate_file):
    for target in TARGETS:
        scores = [s for s in surrogate_file.evaluation.scores if s.target == target]
        loaded = fitted(surrogate_file).scores[target]
        assert loaded.regret == min(score.regret for score in scores)
        assert loaded.measure == surrogate_file.chosen[target].measure


def test_nesting_hides_a_dataset_and_shares_fits(points, monkeypatch):
    fits = []
    monkeypatch.setattr(evaluation, "fit_model", lambda *a: fits.append(a) or fit_model(*a))
    evaluator = Evaluator(points)
    nested = {name: fit(evaluator, name, **LINEAR) for name in {p.dataset for p in points}}
    assert len(fits) == 6 * len(TARGETS)
    assert nested["set-1.0"] == fit([p for p in points if p.dataset != "set-1.0"], **LINEAR)


def test_one_dataset_holds_out_points_and_says_so(points, ask, planned):
    file = fit(points[:20], regressors=["scaling-law"], measures=["csg"])
    assert file.evaluation.held_out == "points"
    assert file.evaluation.best("accuracy").r2 > 0.9
    assert "held-out points" in planned(ask(), fitted(file)).warnings[0]


def test_too_few_points(points):
    for few in ([], points[:3]):
        with pytest.raises(FedmooError, match="at least 6"):
            fit(few)


def load_surrogate(path=None, regressor=None):
    return fitted(read_surrogate_file(path), regressor)


def test_a_file_round_trips(surrogate_file, stepwise, tmp_path, ask, planned):
    surrogate_file.save(tmp_path / "s.json")
    assert planned(ask(), load_surrogate(tmp_path / "s.json", "tree")) == planned(ask(), stepwise)
    with pytest.raises(FedmooError, match="adaboost"):
        load_surrogate(tmp_path / "s.json", "forest")


def test_the_default_refers_to_the_corpus(points, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(fitting, "CORPUS", tmp_path)
    monkeypatch.setattr(fitting, "DEFAULT_SURROGATE", tmp_path / "default.json")
    lines = [point.model_dump_json() for point in points]
    (tmp_path / "all.jsonl").write_text("\n".join(lines))
    fit(**LINEAR).save(tmp_path / "default.json")
    assert json.loads((tmp_path / "default.json").read_text())["points"] is None
    assert load_surrogate().points == points
    assert not caplog.text
    (tmp_path / "all.jsonl").write_text("\n".join(lines[1:]))
    load_surrogate()
    assert "changed" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [('{"format": 2}', "has format 2.*upgrade"), ("{", "not a surrogate"), ("{}", "chosen")],
)
def test_a_bad_file(tmp_path, text, message):
    (tmp_path / "s.json").write_text(text)
    with pytest.raises(FedmooError, match=message):
        load_surrogate(tmp_path / "s.json")
