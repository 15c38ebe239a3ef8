"""Frozen tensors never go up, and come down at most once a client."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest
import torch
import user_code
from flwr.app import ArrayRecord, ConfigRecord
from harness import build_model
from safetensors.torch import load_file

import fedmoo_app
from fedmoo_app import FedmooError, FedMooStrategy, SettingError
from fedmoo_app.protocol.exchange import Reply
from fedmoo_app.records import checkpoint
from fedmoo_app.server.downloads import FrozenDownloads

HEAD, BASE = 4 * 170, 4 * 65 * 16
# Seven rounds of six downloads and two uploads, then six downloads for the final scores.
TRAINING, FINAL = 7 * 8 * HEAD, 6 * HEAD


@pytest.fixture(autouse=True)
def builds_count_from_zero(monkeypatch, tmp_path_factory):
    monkeypatch.setattr(user_code, "BUILDS", itertools.count())
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


def sent_frozen(requests):
    return [sorted(request.work) for request in requests if request.frozen is not None]


def test_only_what_trains_travels_when_clients_build_the_same(train):
    run = train(model="user_code:Adapted", hosts=2)
    assert (run.ledger.train_bytes, run.ledger.total_bytes) == (TRAINING, TRAINING + FINAL)
    assert not sent_frozen(request for request, _ in run.exchanges)
    assert {request.weights.nbytes for request, _ in run.exchanges} == {HEAD}
    built = build_model("user_code:Adapted", (1, 8, 8), 10).state_dict()
    saved = run.server.model.state_dict(run.weights)
    assert torch.equal(saved["base.weight"], built["base.weight"])
    assert not torch.equal(saved["head.weight"], built["head.weight"])


def test_the_cost_formula_is_the_ledger(settings_of):
    summary = fedmoo_app.run(settings_of(model="user_code:backbone_in_eval").as_config())
    assert (
        8 * summary["cost"]["train_bytes"] == summary["cost"]["modelled_bits"] == 2 * 8 * HEAD * 8
    )


@pytest.mark.parametrize(("hosts", "workers"), [(1, 1), (1, 3), (3, 2)])
def test_a_base_that_clients_cannot_build_comes_down_once_each(train, hosts, workers):
    # The server's first build has the bias that `Adapted` has.
    run = train(model="user_code:unrepeatable", hosts=hosts, workers=workers)
    assert (run.ledger.train_bytes, run.ledger.total_bytes) == (
        TRAINING,
        TRAINING + FINAL + 6 * BASE,
    )
    assert 1 <= len(sent_frozen(request for request, _ in run.exchanges)) <= hosts
    assert np.array_equal(run.weights, train(model="user_code:Adapted").weights)


def test_frozen_tensors_keep_their_dtypes_and_exact_values(train):
    run = train(model="user_code:Mixed", workers=2)
    assert run.ledger.total_bytes == TRAINING + FINAL + 6 * (BASE // 2 + 8 + 3)
    assert run.server.model.layout.frozen_nbytes == BASE // 2 + 8 + 3
    own = run.server.model.state_dict(run.weights)
    assert own["base.build"] == 2**40 and own["base.weight"].dtype == torch.bfloat16
    for name, tensor in run.hosts[0].backend.model.state_dict().items():
        assert name.startswith("head") or torch.equal(tensor, own[name])


def test_a_budget_covers_the_download_or_is_refused(train):
    first_round = 6 * BASE + 8 * HEAD + FINAL
    with pytest.raises(SettingError, match="budget-mb"):
        train(model="user_code:unrepeatable", budget_mb=(first_round - 1) / 1e6)
    run = train(model="user_code:unrepeatable", budget_mb=(first_round + 1) / 1e6)
    assert (run.server.rounds, run.ledger.total_bytes) == (1, first_round)


def test_a_resumed_run_keeps_its_base_and_does_not_pay_again(settings_of, tmp_path, monkeypatch):
    config = settings_of(model="user_code:unrepeatable", num_server_rounds=4).as_config()
    whole = fedmoo_app.run(config)
    monkeypatch.setattr(user_code, "BUILDS", itertools.count())
    fedmoo_app.run(config, num_server_rounds=2, output_dir=tmp_path)
    resumed = fedmoo_app.run(config, resume=True, output_dir=tmp_path)
    assert resumed["weights_sha256"] == whole["weights_sha256"]
    assert resumed["cost"]["total_bytes"] == whole["cost"]["total_bytes"]


def test_a_folder_holds_its_base_once_and_a_checkpoint_of_format_2_still_resumes(
    settings_of, tmp_path, monkeypatch
):
    config = settings_of(model="user_code:unrepeatable", num_server_rounds=4).as_config()
    whole = fedmoo_app.run(config)
    monkeypatch.setattr(user_code, "BUILDS", itertools.count())
    fedmoo_app.run(config, num_server_rounds=2, output_dir=tmp_path)
    (frozen,), latest = tmp_path.glob("frozen-*"), tmp_path / checkpoint.LATEST
    assert sum(each.nbytes for each in load_file(latest).values()) < BASE < frozen.stat().st_size
    state = checkpoint.read_state(latest)[0]
    state["server"]["frozen"] = {"values": load_file(frozen)["values"].numpy(), "paid": True}
    frozen.unlink()
    with pytest.raises(SettingError, match="other frozen values"):
        fedmoo_app.run(config, resume=True, output_dir=tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "FORMAT", 2)
        latest.write_bytes(checkpoint.encode(state))
    resumed = fedmoo_app.run(config, resume=True, output_dir=tmp_path)
    assert resumed["weights_sha256"] == whole["weights_sha256"]


def test_a_resume_with_other_frozen_tensors_is_refused(settings_of, tmp_path, monkeypatch):
    config = settings_of(model="user_code:Adapted", output_dir=tmp_path).as_config()
    fedmoo_app.run(config)
    monkeypatch.setattr(user_code, "Adapted", user_code.Mixed)
    with pytest.raises(SettingError, match=r"^model=.*other tensors"):
        fedmoo_app.run(config, resume=True)


@pytest.mark.parametrize("nodes", [1, 3])
def test_given_arrays_bring_their_own_base(make_grid, on_grid, small, nodes):
    config = {**small, "model": "user_code:Adapted", "partition": "iid", "num-partitions": 3}
    config |= {"n-ac": 3, "n-sc": 2}
    given = build_model("user_code:Adapted", (5,), 3, seed=9).state_dict()
    plain = on_grid(make_grid(nodes), config).summary
    summary = on_grid(make_grid(nodes), config, initial_arrays=ArrayRecord(given)).summary
    saved = load_file(Path(summary["folder"], "model.safetensors"))
    assert torch.equal(saved["base.weight"], given["base.weight"])
    assert summary["cost"]["total_bytes"] == plain["cost"]["total_bytes"] + 3 * 4 * 6 * 16
    losses = [client["test"]["loss"] for client in summary["clients"].values()]
    # The clients had the same base, or their losses would not add up to the server's.
    assert summary["test"]["loss"] == pytest.approx(np.mean(losses), 1e-5)


def test_the_hooks_supply_a_base_too(make_grid, on_grid, small):
    config = {**small, "model": "user_code:Adapted", "num-server-rounds": 1}
    given = ArrayRecord(build_model("user_code:Adapted", (5,), 3, seed=9).state_dict())
    strategy, grid = FedMooStrategy(config), make_grid(2)
    messages = strategy.configure_train(1, given, ConfigRecord(), grid)
    arrays, metrics = strategy.aggregate_train(1, grid.send_and_receive(messages))
    expected = on_grid(make_grid(2), config, initial_arrays=given).result.arrays
    assert metrics["failures"] == 0
    torch.testing.assert_close(arrays.to_torch_state_dict(), expected.to_torch_state_dict())


class TestASiteWithAnotherBase:
    @pytest.fixture
    def federate(self, make_grid, on_grid, tmp_path, monkeypatch):
        rng, y = np.random.default_rng(0), np.arange(40) % 2
        for name in ("east", "west"):
            np.savez(tmp_path / name, x_train=rng.normal(size=(40, 3)) + y[:, None], y_train=y)
        configs = [{"data-path": str(tmp_path / f"{name}.npz")} for name in ("east", "west")]

        def run(wests_model, odd_nodes=(101,), **changes):
            grid = make_grid(configs)

            def interfere(node, order, serve):
                with monkeypatch.context() as patch:
                    if node in odd_nodes:
                        patch.setattr(user_code, "own_model", wests_model)
                    return serve()

            grid.interfere = interfere
            monkeypatch.setattr(user_code, "own_model", user_code.Adapted, raising=False)
            config = {"model": "user_code:own_model", "n-ac": 2, "n-sc": 2, "device": "cpu"}
            config |= {"ledger": "payload"}
            summary = on_grid(grid, {**config, "num-server-rounds": 3, **changes}).summary
            lines = Path(summary["folder"], "rounds.jsonl").read_text().splitlines()
            failures = [json.loads(line)["failures"] for line in lines]
            return summary, sent_frozen(order.request for _, order in grid.orders), failures

        return run

    def test_gets_the_servers_once_and_pays_alone(self, federate):
        next(user_code.BUILDS)
        alike, sent, _ = federate(user_code.Adapted)
        assert sent == []
        summary, sent, failures = federate(user_code.unrepeatable)
        assert sent == [[1]] and failures == [{}] * 3
        assert summary["weights_sha256"] == alike["weights_sha256"]
        assert summary["cost"]["total_bytes"] == alike["cost"]["total_bytes"] + 4 * 4 * 16

    def test_pays_each_time_if_it_cannot_keep_them(self, federate, monkeypatch):
        next(user_code.BUILDS)
        alike, _, _ = federate(user_code.Adapted)
        monkeypatch.setattr("fedmoo_app.client.downloads.FrozenFile.read", lambda _: None)
        summary, sent, _ = federate(user_code.unrepeatable)
        assert len(sent) == 4
        assert summary["cost"]["total_bytes"] == alike["cost"]["total_bytes"] + 4 * 4 * 4 * 16

    def test_fails_where_the_budget_cannot_pay(self, federate):
        next(user_code.BUILDS)
        # One round and the final scores, for a head of 34 weights.
        budget = (4 + 2) * 4 * 34 + 10
        summary, sent, failures = federate(user_code.unrepeatable, **{"budget-mb": budget / 1e6})
        assert sent == [] and "budget-mb cannot pay" in failures[0]["west"]
        assert summary["cost"]["total_bytes"] <= budget

    def test_is_served_as_far_as_the_spare_bytes_reach(self, federate):
        next(user_code.BUILDS)
        budget = (4 + 2) * 4 * 34 + 1.2 * 4 * 4 * 16
        changes = {"budget-mb": budget / 1e6}
        summary, sent, failures = federate(user_code.unrepeatable, (100, 101), **changes)
        assert sent == [[0]] and list(failures[0]) == ["west"]
        assert summary["cost"]["total_bytes"] <= budget

    def test_fails_where_its_tensors_differ_in_kind(self, federate):
        _, _, failures = federate(user_code.Mixed)
        assert failures == [{"west": "its model has other tensors than the server's"}] * 3


def test_a_tensor_that_training_changes_is_no_frozen_one(train):
    run = train(model="user_code:Following")
    layout, state = run.server.model.layout, run.server.model.state_dict(run.weights)
    assert (layout.parameters, layout.buffers, layout.frozen) == (170, 10, 65 * 16)
    built = build_model("user_code:Following", (1, 8, 8), 10)
    assert not torch.equal(state["teacher"], built.teacher)


def test_a_change_that_the_trial_missed_is_named(train):
    with pytest.raises(FedmooError, match=r"base\.bias is frozen, but the model changed it"):
        train(model="user_code:Sly")


def test_everyone_owes_again_for_other_frozen_tensors(train):
    model = train(model="user_code:Adapted", num_server_rounds=1).server.model
    downloads = FrozenDownloads(model, np.arange(3))
    downloads.note_paid()
    assert downloads.payers_for(1) == []
    model.take_frozen(np.zeros_like(model.frozen))
    assert downloads.payers_for(1) == [0, 1, 2]


def lacking(request, reply):
    return reply if request.frozen is not None else Reply(reply.client, lacks_frozen=True)


def test_a_simulated_pool_pays_once_as_a_whole_when_any_host_asks(train):
    run = train(model="user_code:Adapted", tamper=lacking)
    assert run.ledger.total_bytes == TRAINING + FINAL + 6 * BASE


def test_a_budget_that_cannot_pay_for_the_pool_is_named(train):
    with pytest.raises(FedmooError, match="budget-mb cannot pay"):
        train(model="user_code:Adapted", budget_mb=(14 * HEAD + 5 * BASE) / 1e6, tamper=lacking)
