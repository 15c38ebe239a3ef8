"""A user's selector can break neither the ledger nor a checkpoint."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from harness import build_model

from fedmoo_app import FedmooError, Selector
from fedmoo_app.records.checkpoint import LATEST, encode, read_state
from fedmoo_app.tasks.classification import cross_entropy


@pytest.fixture
def probing(monkeypatch, train):
    def run(ask, held_out=False, **changes):
        class Probing(Selector):
            needs_held_out = held_out

            def select(self, server_round, present, probe):
                ask(probe, present)
                return self.averaged(present[:1])

        monkeypatch.setitem(sys.modules, "own", SimpleNamespace(Probing=Probing))
        return train(selector="own:Probing", downlink="selected", num_server_rounds=1, **changes)

    return run


@pytest.mark.parametrize(("kind", "uploads"), [("updates", 6), ("objectives", 0)])
def test_probes_beyond_the_demand_cannot_pass_a_budget(probing, kind, uploads):
    with pytest.raises(FedmooError, match=rf"needs Demand\(downloads=6, uploads={uploads}\)"):
        probing(lambda probe, present: getattr(probe, kind)(present), budget_mb=100)


def test_an_update_that_is_probed_twice_travels_once(probing):
    def ask(probe, present):
        probe.updates(present[:2].tolist())
        assert list(probe.updates(present[1:3])) == present[1:3].tolist()

    run = probing(ask)
    sent = [reply for _, replies in run.exchanges for reply in replies if reply.update is not None]
    assert len(sent) == 3
    assert run.ledger.total_bytes == (3 + 3 + 6) * run.weights.nbytes


def test_a_client_outside_the_pool_cannot_be_probed(probing):
    with pytest.raises(FedmooError, match="which is not present"):
        probing(lambda probe, present: probe.objectives(np.arange(8)))


def test_the_loss_after_a_step_needs_a_declaration_that_the_error_names(probing):
    with pytest.raises(FedmooError, match="Set `needs_held_out = True`"):
        probing(lambda probe, present: probe.loss_after(np.zeros(8234, np.float32)))


@pytest.mark.parametrize("way", [{"held_out": True}, {"criteria": "reference:0.1"}])
def test_the_loss_after_a_step_is_that_of_the_held_out_samples(probing, way):
    seen = {}

    def ask(probe, present):
        (update,) = probe.updates(present[:1]).values()
        seen["parameters"] = probe.loss_after(update.parameters)
        seen["whole"] = probe.loss_after(np.concatenate(update))
        assert probe.loss_after(update) == seen["whole"]
        assert probe.loss_after(0) == probe.loss_after(0 * update.parameters)
        with pytest.raises(FedmooError, match=r"shape \(3,\)"):
            probe.loss_after(np.zeros(3))

    run = probing(ask, model="user_code:normed", **way)
    data, model = run.job.federation.data, build_model("user_code:normed", (1, 8, 8), 10)
    model.load_state_dict(run.server.model.state_dict(run.weights))
    x = torch.tensor(data.dataset.standardised(data.dataset.x_train[data.held_out]))
    loss = cross_entropy(model.eval()(x), torch.tensor(data.dataset.y_train[data.held_out]))
    assert len(x) == 100
    assert seen["whole"] == pytest.approx(loss.item(), rel=1e-5) != seen["parameters"]


@pytest.mark.parametrize("demand", [None, 3, (1, 2, 3), (-1, 2), ("a", "b")])
def test_a_demand_that_is_no_pair_of_counts_is_named(train, monkeypatch, demand):
    methods = {"select": lambda *_: {}, "demand": lambda *_: demand}
    monkeypatch.setitem(sys.modules, "own", SimpleNamespace(Odd=type("Odd", (Selector,), methods)))
    with pytest.raises(FedmooError, match="demand returned"):
        train(selector="own:Odd")


def test_numpy_numbers_in_a_state_come_back_as_numbers(tmp_path):
    (tmp_path / LATEST).write_bytes(encode({"last": np.int64(3), "losses": [np.float32(0.5)]}))
    assert read_state(tmp_path / LATEST)[0] == {"last": 3, "losses": [0.5]}


@pytest.mark.parametrize(
    ("state", "reason"),
    [
        ({3: 0.5}, "key 3 in selector/"),
        ({"a/b": np.ones(1)}, "key 'a/b'"),
        ({"seen": {1}}, "set"),
        ({"names": np.array(["a"])}, "names, an array of"),
    ],
)
def test_a_state_that_would_not_come_back_is_refused(state, reason):
    with pytest.raises(FedmooError, match=reason):
        encode({"selector": state})
