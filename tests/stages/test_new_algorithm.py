"""A new algorithm is one file, `tests/support/newton.py`, and one line in `STAGES`."""

import numpy as np
import pytest
from job_kinds import run_until_round_two
from newton import MODEL, Newton, NewtonClient
from sklearn.linear_model import LogisticRegression

import fedmoo_app
from fedmoo_app.backends.rows import Rows
from fedmoo_app.base.errors import SettingError
from fedmoo_app.launch.local_sites import split_into_sites
from fedmoo_app.settings import parse_settings
from fedmoo_app.stages import STAGES

# Three features and an intercept.
SIZE, SUMS, CLIENTS, ROUNDS = 4, 20, 4, 7


@pytest.fixture(autouse=True)
def one_line():
    STAGES.insert(0, Newton)
    yield
    STAGES.remove(Newton)


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    path, rng = tmp_path_factory.mktemp("data") / "rows.npz", np.random.default_rng(0)
    x = rng.normal(size=(600, 3)).astype(np.float32)
    np.savez(path, x=x, y=(x @ [1, -2, 0.5] + rng.logistic(size=600) > 0.5).astype(int))
    counts = dict.fromkeys(("num-partitions", "n-ac", "n-sc"), CLIENTS)
    data = {"dataset": str(path), "partition": "dirichlet:1", "samples-per-client": 0}
    return counts | data | {"model": MODEL, "num-server-rounds": ROUNDS, "device": "cpu"}


def error_against_the_pooled_fit(done):
    data = done.job.federation.data
    rows = np.concatenate([each.shard.train for each in data.clients.values()])
    x, y = Rows(data.dataset, "train").arrays(rows)
    fit = LogisticRegression(C=np.inf, solver="newton-cholesky", tol=1e-14).fit(x.astype(float), y)
    own = done.server.stages.get(Newton).coefficients
    return abs(own - np.append(fit.coef_, fit.intercept_)).max()


@pytest.mark.parametrize("is_masked", [False, True])
def test_it_equals_the_pooled_fit_beyond_float32(train, config, is_masked):
    done = train(**config, secure_aggregation=is_masked)
    assert error_against_the_pooled_fit(done) < 1e-9
    assert done.records[-1]["test"]["accuracy"] > 0.7
    sent = [r.update for _, replies in done.exchanges for r in replies if r.update is not None]
    assert {len(each) for each in sent} == {8 * SUMS + 40 * is_masked}


def test_its_bytes_are_charged_and_budgeted(train, config):
    each, final = 4 * SIZE + 8 * SIZE + 8 * SUMS, CLIENTS * 4 * SIZE
    assert train(**config).ledger.total_bytes == ROUNDS * CLIENTS * each + final
    for spare, rounds in ((0.5, 3), (-0.5, 2)):
        short = train(**config, budget_mb=(3 * CLIENTS * each + final + spare) / 1e6)
        assert (short.server.stop_reason, short.server.rounds) == ("budget", rounds)


def test_sums_that_need_no_full_precision_go_through_the_codec(train, config, monkeypatch):
    monkeypatch.setattr(NewtonClient, "is_exact", False)
    plain, coded = train(**config), train(**config, codec="dither:16")
    assert {len(reply.update) for reply in plain.exchanges[0][1]} == {4 * SUMS}
    assert coded.ledger.total_bytes < plain.ledger.total_bytes
    assert error_against_the_pooled_fit(plain) < 1e-5 and error_against_the_pooled_fit(coded) < 0.01
    assert error_against_the_pooled_fit(train(**config, secure_aggregation=True)) < 1e-9


def test_engines_and_a_resumed_run_agree(make_grid, on_grid, config, monkeypatch, tmp_path):
    config = config | {"num-server-rounds": 3}
    whole, own = on_grid(make_grid(2), config).summary, config | {"output-dir": str(tmp_path)}
    run_until_round_two(lambda: fedmoo_app.run(own), monkeypatch)
    resumed = fedmoo_app.run(own | {"resume": True})
    assert resumed["weights_sha256"] == whole["weights_sha256"]
    assert resumed["cost"]["total_bytes"] == whole["cost"]["total_bytes"]


def test_sites_send_its_sums_with_or_without_masks(make_grid, on_grid, config, tmp_path):
    config = config | {"num-server-rounds": 3}
    settings, sites = split_into_sites(parse_settings(config), CLIENTS, tmp_path / "sites")
    nodes = [site.model_dump(by_alias=True, exclude_unset=True) for site in sites]
    plain, masked = (
        on_grid(make_grid(nodes), settings.as_config() | {"secure-aggregation": each}).summary
        for each in (False, True)
    )
    assert masked["test"]["loss"] == pytest.approx(plain["test"]["loss"])
    assert plain["test"]["accuracy"] > 0.7


@pytest.mark.parametrize(
    "keys",
    [
        {"codec": "lattice"},
        {"aggregator": "median"},
        {"learning-rate": 0.1},
        {"correction": "scaffold"},
        {"privacy": "client", "epsilon": 4},
        {"privacy": "sample", "epsilon": 4},
    ],
)
def test_what_needs_gradient_training_is_refused(train, config, keys):
    with pytest.raises(SettingError, match=f"^{next(iter(keys))}=.*with the algorithm newton"):
        train(**config | keys)
