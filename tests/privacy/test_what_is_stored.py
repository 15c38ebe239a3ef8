"""A private run's scores and folder, and the classes that any site keeps to itself."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from harness import train
from patients import patients, save_patients
from sklearn.metrics import roc_auc_score

import fedmoo_app
from fedmoo_app.flower import wire
from fedmoo_app.flower.messages import Introduction, ReplyMessage
from fedmoo_app.protocol.exchange import WITHIN, Work
from fedmoo_app.records.checkpoint import read_state
from fedmoo_app.stages.privacy import sampling
from fedmoo_app.stages.privacy.stage import Privacy

pytestmark = pytest.mark.slow

SECRET = {"privacy": "client", "epsilon": 4, "privacy_seed": "1", "model": "mlp"}
SECRET |= {"num_partitions": 60, "n_ac": 60, "n_sc": 6, "client_costs": "lognormal:1"}
SITES = {"privacy": "sample", "epsilon": 4, "sites": "2", "n-ac": 2, "n-sc": 2, "batch-size": 100}
SITES |= {"num-server-rounds": 1, "learning-rate": 0.5}


def without_models(value):
    if isinstance(value, dict):
        of_the_model = {"weights", "previous_weights", "test", "criteria", "intervals", "step"}
        of_the_run = {"run", "folder", "output-dir", "weights_sha256", "warnings", "counts"}
        return {
            k: without_models(v) for k, v in value.items() if k not in of_the_model | of_the_run
        }
    return value.tolist() if isinstance(value, np.ndarray) else value


@pytest.mark.parametrize(
    "keys", [{}, {"downlink": "selected", "codec": "dither:4", "budget_mb": 14}]
)
def test_the_folder_is_the_same_whoever_was_drawn_or_failed(fit, monkeypatch, keys):
    def stored(cohort_seed):
        stream = sampling.secret_stream
        with monkeypatch.context() as patch:
            patch.setattr(sampling, "secret_stream", lambda _, *key: stream(cohort_seed, *key))
            if cohort_seed == "b":
                patch.setattr("fedmoo_app.server.replies.all_finite", lambda *_: next(fails, True))
            summary = fit(**SECRET, **keys, clip=0.01, num_server_rounds=6)
        folder = Path(summary["folder"])
        lines = map(json.loads, (folder / "rounds.jsonl").read_text().splitlines())
        files = [json.loads((folder / "summary.json").read_text()), *lines]
        files.append(read_state(folder / "checkpoint.safetensors")[0])
        return summary["weights_sha256"], [
            *map(without_models, files),
            (folder / "privacy.log").read_text(),
        ]

    fails = iter([False])
    (weights, one), (other_weights, other) = stored("a"), stored("b")
    assert one == other and weights != other_weights and not next(fails, False)


@pytest.mark.parametrize("downlink_codec", ["float32", "lattice"])
def test_the_charge_for_secret_cohorts_bounds_their_true_traffic(downlink_codec):
    keys = {"downlink": "selected", "eval_clients": 0, "downlink_codec": downlink_codec}
    done = train(**SECRET, **keys, num_server_rounds=40, samples_per_client=4)
    prices, nbytes, spend = done.server.enrolment.costs.price, 0, 0.0
    for request, replies in done.exchanges:
        for reply in replies:
            own = request.weights.nbytes + reply.update.nbytes
            nbytes, spend = nbytes + own, spend + own * prices[reply.client] / 1e6
    assert nbytes <= done.ledger.total_bytes < 1.7 * nbytes and spend <= done.ledger.spend
    if downlink_codec == "lattice":
        assert len(set(done.server._downlink.encoder.references.versions(np.arange(60)))) == 1


@pytest.mark.parametrize("keys", [{"codec": "topk:0.5"}, {"personalise": "ditto"}])
def test_a_cohort_whose_state_is_stored_is_not_counted_as_secret(keys):
    privacy = train(**SECRET, **keys, num_server_rounds=1).server.stages.get(Privacy)
    assert not privacy.hides_cohort and privacy.accountant.sampling_rate == 1


def test_a_simulation_stores_no_scores_that_give_class_counts(fit, tmp_path):
    data = save_patients(tmp_path / "a.npz", patients(400), patients(200, 1))
    config = {
        "dataset": data,
        "privacy": "sample",
        "epsilon": 4,
        "num_server_rounds": 2,
        "eval_every": 1,
    }
    summary = fit(**config)
    text = " ".join(
        Path(summary["folder"], name).read_text() for name in ("summary.json", "rounds.jsonl")
    )
    assert not any(word in text for word in ("confusion", "sensitivity", '"validation": {'))
    assert 0 < summary["test"]["auc"] <= 1 and list(summary["intervals"]) == ["accuracy"]
    exact = fit(**config, exact_scores=True)
    assert np.sum(exact["confusion"]) == 200 and "Exact scores" in exact["privacy"]["statement"]


@pytest.fixture
def hospitals(make_grid, tmp_path):
    def grid(test_samples):
        nodes = []
        for number, name in enumerate("ab"):
            splits = patients(4 * test_samples, number), patients(test_samples, 7 + number)
            own = {"max-epsilon": 9, "privacy-file": str(tmp_path / f"{name}.json")}
            nodes.append(own | {"data-path": save_patients(tmp_path / f"{name}.npz", *splits)})
        return make_grid(nodes)

    return grid


def test_sites_send_noised_counts_whose_scores_are_near_the_true_ones(hospitals, on_grid):
    summary = on_grid(grid := hospitals(1000), SITES | {"local-steps": 10, "epsilon": 8}).summary
    replies = [wire.unpack(ReplyMessage, each.content).replies[0] for each in grid.received[-2:]]
    assert not any(each.tallies for each in replies)
    assert all(np.mean(np.mod(each.noised_counts, 1) > 0) > 0.5 for each in replies)
    model = fedmoo_app.load_model(summary["folder"])
    x, y = map(np.concatenate, zip(patients(1000, 7), patients(1000, 8), strict=True))
    low, high = summary["intervals"]["accuracy"]
    assert (
        1.5 * low - 0.5 * high < np.mean(np.array(model.predict(x)) == y) < 1.5 * high - 0.5 * low
    )
    auc = roc_auc_score(y == "ill", np.asarray(model.probabilities(x))[:, 0])
    assert summary["test"]["auc"] == pytest.approx(auc, abs=0.08) and auc > 0.7
    assert summary["privacy"]["noised_scores"] and "confusion" not in summary


def test_each_model_is_scored_once_and_paid_for(hospitals, on_grid, tmp_path):
    config = SITES | {"output-dir": str(tmp_path / "run"), "resume": True}

    def released(**changes):
        summary = on_grid(hospitals(50), config | changes).summary
        return summary, len(json.loads((tmp_path / "a.json").read_text())["releases"])

    (first, count), (again, same_count) = released(), released()
    assert (again["test"], again["privacy"], same_count) == (first["test"], first["privacy"], count)
    longer, more = released(**{"epsilon": 8, "num-server-rounds": 2})
    assert (longer["rounds"], more) == (2, count + 1) and longer["test"] != first["test"]
    key = "statistics_noise_multiplier"
    assert longer["privacy"][key] < first["privacy"][key] and longer["privacy"]["epsilon"] <= 8


@pytest.mark.parametrize("claim", [-1e6, 1e6])
def test_one_client_cannot_steer_an_adaptive_clip(claim):
    def clip(tamper):
        keys = {"privacy": "sample", "epsilon": 100, "clip": "adaptive", "privacy_seed": "1"}
        done = train(
            **keys,
            model="mlp",
            n_ac=5,
            n_sc=5,
            priorities="1000/1/1/1/1/1/1/1",
            num_server_rounds=12,
            samples_per_client=20,
            tamper=tamper,
        )
        return done.server.stages.get(Privacy).clip

    def lying(request, reply):
        liar = (
            min(c for c in request.work if Work.TRAIN in request.work[c])
            if reply.update is not None
            else -1
        )
        return replace(reply, metrics={WITHIN: claim}) if reply.client == liar else reply

    assert 0.7 < clip(lying) / clip(None) < 1.4


@pytest.mark.parametrize(
    ("elsewhere", "classes"), [(0, ["flu", "well"]), (9, ["flu", "hiv", "well"])]
)
def test_a_site_names_no_rare_class_but_trains_on_one_that_another_names(
    make_grid, on_grid, tmp_path, elsewhere, classes
):
    labels = {
        "a": ["flu", "well"] * 20 + ["hiv"] * 2,
        "b": ["flu", "well"] * 20 + ["hiv"] * elsewhere,
    }
    labels["c"] = ["flu", "well"] * 2
    for name, y in labels.items():
        x = np.random.default_rng(0).normal(size=(len(y), 2))
        np.savez(tmp_path / f"{name}.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    grid = make_grid([{"data-path": str(tmp_path / f"{name}.npz")} for name in labels])
    config = {"sites": "3", "num-server-rounds": 2, "validation-fraction": 0}
    summary = on_grid(grid, config).summary
    cards = [wire.unpack(Introduction, each.content).card for each in grid.received[:3]]
    assert [(c.class_names, c.unnamed) for c in cards[::2]] == [(("flu", "well"), 2), ((), 4)]
    assert list(fedmoo_app.load_model(summary["folder"]).class_names) == classes
    summary = on_grid(grid, config | {"n-ac": 3, "n-sc": 3}).summary
    assert summary["clients"]["a"]["test_samples"] == 40 + 2 * bool(elsewhere)
    assert not summary["skipped_rounds"] and summary["clients"]["c"]["test_samples"] == 4


def test_min_category_rows_hides_a_simulations_rare_classes_too(fit, tmp_path):
    y = ["flu", "well"] * 50 + ["hiv"] * 3
    np.savez(tmp_path / "a.npz", x=np.zeros((len(y), 2)), y=y)
    for least, classes in ((0, 3), (5, 2)):
        summary = fit(dataset=tmp_path / "a.npz", min_category_rows=least, num_server_rounds=1)
        assert len(fedmoo_app.load_model(summary["folder"]).class_names) == classes


def test_a_site_that_withholds_its_scores_trains_unless_the_run_needs_them(hospitals, on_grid):
    config = {"sites": "2", "n-ac": 2, "n-sc": 2, "num-server-rounds": 2}
    for node in (grid := hospitals(20)).contexts.values():
        del node.node_config["max-epsilon"]
    node.node_config["scores"] = "none"
    summary = on_grid(grid, config).summary
    assert not summary["skipped_rounds"] and set(summary["clients"]["b"]) == {
        "down_bytes",
        "up_bytes",
    }
    with pytest.raises(fedmoo_app.SettingError, match=r"aggregator=.*site 'b' withholds"):
        on_grid(grid, config | {"aggregator": "qffl"})
