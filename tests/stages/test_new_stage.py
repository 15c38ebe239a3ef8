"""A new stage is one file, `tests/support/look_ahead.py`, and one line in `STAGES`."""

import numpy as np
import pytest
from job_kinds import run_until_round_two
from look_ahead import Lead, LookAhead
from three_sites import CONFIG, EAST, rounds, three_sites  # noqa: F401

import fedmoo_app
from fedmoo_app.base.errors import SettingError
from fedmoo_app.flower.wire import MalformedError, WireModel, pack, unpack
from fedmoo_app.protocol import message
from fedmoo_app.protocol.exchange import Request
from fedmoo_app.stages import STAGES

RUN = {"model": "mlp", "num-partitions": 4, "n-ac": 4, "n-sc": 2, "num-server-rounds": 4}
RUN |= {"look-ahead": 0.5, "device": "cpu"}


@pytest.fixture(autouse=True)
def one_line():
    STAGES.insert(0, LookAhead)
    yield
    STAGES.remove(LookAhead)


def test_its_key_message_and_state_take_effect(train):
    plain, ahead = train(model="mlp"), train(model="mlp", look_ahead=0.5)
    assert np.array_equal(plain.models[0], ahead.models[0])
    assert not np.array_equal(plain.models[1], ahead.models[1])
    request, replies = ahead.exchanges[2]
    lead = 0.5 * (ahead.models[1] - ahead.models[0])
    assert np.array_equal(request.get(Lead).step, lead)
    assert all(np.array_equal(each.client_state["last_lead"], lead) for each in replies)
    assert set(np.flatnonzero(ahead.server.stages.get(LookAhead).lengths)) == {
        *ahead.server.states.held
    }


def test_its_message_is_charged_and_budgeted(train):
    plain, ahead = train(model="mlp"), train(model="mlp", look_ahead=0.5)
    assert ahead.ledger.total_bytes - plain.ledger.total_bytes == 7 * 2 * plain.weights.nbytes
    budget = plain.ledger.total_bytes
    short = train(model="mlp", look_ahead=0.5, budget_mb=budget / 1e6)
    assert short.server.stop_reason == "budget" and short.ledger.total_bytes <= budget


def test_engines_and_a_resumed_run_agree(make_grid, on_grid, monkeypatch, tmp_path):
    whole, config = on_grid(make_grid(2), RUN).summary, RUN | {"output-dir": str(tmp_path)}
    run_until_round_two(lambda: fedmoo_app.run(config), monkeypatch)
    resumed = fedmoo_app.run(config | {"resume": True})
    assert resumed["weights_sha256"] == whole["weights_sha256"]
    assert resumed["cost"]["total_bytes"] == whole["cost"]["total_bytes"]


def test_a_late_site_joins_through_it(make_grid, on_grid, sites):
    grid = make_grid(sites[:2])

    def interfere(node, order, serve):
        if (node, order.request.server_round) == (EAST, 2):
            grid.join(sites[2])
        return serve()

    grid.interfere = interfere
    run = on_grid(grid, CONFIG | {"sites": 2, "n-ac": 2, "n-sc": 2, "look-ahead": 0.5})
    assert [len(line["clients"]) for line in rounds(run.summary)] == [2, 2, 3, 3]
    assert not any(line["failures"] for line in rounds(run.summary))


def test_its_clashes_follow_from_its_needs(train):
    with pytest.raises(SettingError, match=r"^look-ahead=0\.5: does not go with privacy=sample"):
        train(look_ahead=0.5, privacy="sample", epsilon=4)
    with pytest.raises(SettingError, match=r"^look-ahead=2: must be less than 1"):
        train(look_ahead=2)


class Carrier(WireModel):
    request: Request


def test_a_message_of_an_unknown_kind_or_type_is_malformed(monkeypatch):
    def packed(step):
        return pack(Carrier(request=Request(1, np.ones(2, np.float32), {}).including(Lead(step))))

    sound = packed(np.arange(3, dtype=np.float32))
    assert unpack(Carrier, sound).request.get(Lead).step.tolist() == [0, 1, 2]
    with pytest.raises(MalformedError):
        unpack(Carrier, packed(np.zeros(3, np.uint8)))
    monkeypatch.delitem(message._KINDS, "Lead")
    with pytest.raises(MalformedError, match="no stage sends Lead"):
        unpack(Carrier, sound)
