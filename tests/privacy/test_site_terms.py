"""A site's own terms, and Flower's wrappers and mods."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from flwr.app import ArrayRecord
from flwr.clientapp import ClientApp
from flwr.clientapp.mod import LocalDpMod, adaptiveclipping_mod, fixedclipping_mod
from flwr.serverapp import strategy as flower
from job_kinds import run_until_round_two

from fedmoo_app import FedmooError, FedMooStrategy
from fedmoo_app.base import locations
from fedmoo_app.flower import node, wire
from fedmoo_app.flower.messages import ReplyMessage
from fedmoo_app.stages.masks.stage import SecureAggregation
from fedmoo_app.stages.privacy.stage import Privacy

pytestmark = pytest.mark.slow

RUN = {"model": "mlp", "num-server-rounds": 3, "n-ac": 4, "n-sc": 4, "sites": "4", "quorum": 1.0}
PRIVATE = RUN | {"privacy": "sample", "epsilon": 2}


@pytest.fixture
def sites(make_grid, tmp_path):
    """Four, of which the first has the given keys."""
    rng, nodes = np.random.default_rng(0), []
    for name in "abcd":
        y = np.arange(40) % 2
        np.savez(tmp_path / f"{name}.npz", x=rng.normal(size=(40, 3)) + y[:, None], y=y)
        nodes.append({"data-path": str(tmp_path / f"{name}.npz")})
    file = {"privacy-file": str(tmp_path / "granted.json")}
    return lambda own={}: make_grid([nodes[0] | file | own, *nodes[1:]])


@pytest.mark.parametrize(
    ("own", "config", "message"),
    [
        ({"secure-aggregation": True}, PRIVATE, "demands secure-aggregation=true"),
        ({"max-epsilon": 8}, RUN, "demands privacy="),
        ({"max-epsilon": 1}, PRIVATE, "asks for epsilon=2, and 1 is left"),
        ({"max-epsilon": 8}, PRIVATE | {"delta": 0.01}, "above its max-delta"),
        ({"max-epsilon": 8}, PRIVATE | {"privacy-seed": "1"}, "privacy-seed"),
        ({"privacy": "sample"}, PRIVATE | {"privacy": "client"}, "demands privacy=sample"),
        ({"objective": "class-weighted"}, PRIVATE, "the others' weights"),
    ],
)
def test_a_site_refuses_a_run_before_it_discloses_anything(sites, on_grid, own, config, message):
    with pytest.raises(FedmooError, match=f"Site 'a' cannot take part: .*{message}"):
        on_grid(sites(own), config)


def test_epsilon_is_counted_across_runs_but_once_for_a_resumed_one(
    sites, on_grid, monkeypatch, tmp_path
):
    own, config = {"max-epsilon": 3}, PRIVATE | {"output-dir": str(tmp_path / "r"), "resume": True}
    run_until_round_two(lambda: on_grid(sites(own), config), monkeypatch)
    assert on_grid(sites(own), config).summary["rounds"] == 3
    # Two Gaussian mechanisms of epsilon 2 make 2.95, and not 4.
    with pytest.raises(FedmooError, match=r"asks for epsilon=2.5, and 2 is left"):
        on_grid(sites(own), PRIVATE | {"epsilon": 2.5})
    assert not on_grid(sites(own), PRIVATE | {"privacy": "client"}).summary["skipped_rounds"]
    with pytest.raises(FedmooError, match=r"asks for epsilon=1, and 0\.\d is left"):
        on_grid(sites(own), PRIVATE | {"epsilon": 1})
    runs = json.loads((tmp_path / "granted.json").read_text())["runs"].values()
    assert [(each["epsilon"], each["taken"]) for each in runs] == [(2, 3), (2, 3)]
    (tmp_path / "granted.json").write_text("{")
    with pytest.raises(FedmooError, match=r"granted\.json"):
        on_grid(sites({"max-epsilon": 100}), PRIVATE)


def test_a_site_checks_the_noise_and_counts_its_own_participations(sites, on_grid, monkeypatch):
    honest = Privacy.noising.fget
    with monkeypatch.context() as patch, pytest.raises(FedmooError, match="noise is too weak"):
        patch.setattr(
            Privacy, "noising", property(lambda p: replace(honest(p), noise_multiplier=1))
        )
        on_grid(sites({"max-epsilon": 9}), PRIVATE)
    monkeypatch.setattr(
        Privacy, "noising", property(lambda p: replace(honest(p), max_participations=2))
    )
    summary = on_grid(sites({"max-epsilon": 9}), PRIVATE).summary
    assert summary["skipped_rounds"] == 1


def test_a_site_sends_no_update_without_the_promised_mask(sites, on_grid, monkeypatch):
    monkeypatch.setattr(SecureAggregation, "send", lambda self, current: None)
    with pytest.raises(FedmooError, match="asked for an update without a mask"):
        on_grid(sites(), RUN | {"secure-aggregation": True})


def test_a_site_that_restarts_is_recovered_from_and_its_secrets_stay(sites, on_grid):
    grid = sites({"secure-aggregation": True})

    def restart(number, order, serve):
        if order.request.server_round == 2 and number == 101 and not order.request.is_keying:
            del grid.contexts[number].state["fedmoo-secrets"]
        return serve()

    grid.interfere = restart
    done = on_grid(grid, RUN | {"secure-aggregation": True, "quorum": 0.5})
    clients = [each["failures"] for each in done.result.train_metrics_clientapp.values()]
    assert clients == [0, 1, 0] and not done.summary["skipped_rounds"]
    replies = [wire.unpack(ReplyMessage, each.content).replies[0] for each in grid.received[4:]]
    assert not any(r.secrets for r in replies) and not any(
        o.request.secrets for _, o in grid.orders
    )


@pytest.mark.parametrize(
    "wrap",
    [
        lambda own: flower.DifferentialPrivacyServerSideFixedClipping(own, 1, 1, 4),
        lambda own: flower.DifferentialPrivacyClientSideFixedClipping(own, 1, 1, 4),
        lambda own: flower.DifferentialPrivacyServerSideAdaptiveClipping(own, 0.1, 40),
        lambda own: flower.DifferentialPrivacyClientSideAdaptiveClipping(own, 0.1, 40),
    ],
)
def test_flowers_wrappers_fail_and_name_the_keys(make_grid, small, wrap):
    with pytest.raises(FedmooError, match=r"Flower's DifferentialPrivacy.* privacy, epsilon"):
        wrap(FedMooStrategy(small)).start(make_grid(2), ArrayRecord(), 1)


@pytest.mark.parametrize("only_training", [False, True])
@pytest.mark.parametrize(
    "mod", [LocalDpMod(1, 1, 1, 1e-5), fixedclipping_mod, adaptiveclipping_mod]
)
def test_flowers_mods_fail_and_name_the_keys(
    make_grid, on_grid, small, monkeypatch, mod, only_training
):
    app = ClientApp(mods=[] if only_training else [mod])
    app.query()(node.introduce)
    app.train(mods=[mod] * only_training)(node.work)
    app.evaluate()(node.work)
    monkeypatch.setattr("fake_grid.app", app)
    with pytest.raises(FedmooError, match="privacy, epsilon"):
        on_grid(make_grid(2), small)


@pytest.mark.parametrize(
    ("own", "is_asked", "splits"),
    [
        ({}, False, set()),
        ({}, True, {"validation", "test"}),
        ({"max-epsilon": 8}, True, set()),
        ({"max-epsilon": 8, "scores": "test"}, False, {"test"}),
        ({"max-epsilon": 8, "scores": "all"}, False, {"validation", "test"}),
        ({"scores": "none"}, True, set()),
    ],
)
def test_a_site_decides_which_scores_leave_it(sites, on_grid, own, is_asked, splits):
    config = PRIVATE | {"validation-fraction": 0.9, "exact-scores": is_asked}
    summary = on_grid(sites(own), config).summary
    assert {
        split for split in ("validation", "test") if summary["clients"]["a"].get(split)
    } == splits
    assert ("Exact scores" in summary["privacy"]["statement"]) == bool(is_asked or splits)


def test_a_run_that_is_refused_late_does_not_use_up_the_sites_budget(sites, on_grid, tmp_path):
    everyone = sites()
    for each in everyone.contexts.values():
        each.node_config |= {"max-epsilon": 2, "privacy-file": f"{tmp_path}/{each.node_id}.json"}
    with pytest.raises(FedmooError, match="model="):
        on_grid(everyone, PRIVATE | {"model": "resnet18"})
    summary = on_grid(everyone, PRIVATE).summary
    assert not summary["skipped_rounds"] and summary["privacy"]["noised_scores"] and summary["test"]


def test_being_sent_the_model_again_takes_no_turn(sites, on_grid):
    grid = sites({"max-epsilon": 8})

    def forget(number, order, serve):
        if order.request.server_round == 3 and number == 100 and not forgotten:
            forgotten.append(shutil.rmtree(locations.cache() / "held"))
        return serve()

    grid.interfere, forgotten = forget, []
    summary = on_grid(grid, PRIVATE | {"downlink-codec": "lattice"}).summary
    asked = [order for number, order in grid.orders if number == 100]
    assert len(asked) == 5 and not summary["skipped_rounds"]


def test_a_class_beyond_the_public_schema_is_not_named(sites, on_grid, tmp_path):
    grid = sites()
    np.savez(tmp_path / "a.npz", x=np.eye(3)[np.arange(30) % 3], y=np.arange(30) % 3)
    with pytest.raises(FedmooError, match=r"do not fit the schema of schema-from; the [^0-9]*$"):
        on_grid(grid, PRIVATE | {"schema-from": str(tmp_path / "b.npz")})
