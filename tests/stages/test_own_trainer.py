"""`trainer=module:function`: the user's own loop in place of local training."""

import numpy as np
import own_loops
import pytest
import torch
from flwr.app import Message, RecordDict
from flwr.clientapp import ClientApp
from job_kinds import run_until_round_two

import fedmoo_app
from fedmoo_app import DivergenceError, FedmooError, SettingError
from fedmoo_app.launch.local_sites import split_into_sites
from fedmoo_app.settings import parse_settings

SGD, NOISY = "own_loops:sgd", "own_loops:noisy"
PRIVATE = {"epsilon": 200, "privacy-seed": "1"}


@pytest.fixture
def config(small):
    return small | {"model": "own_loops:normalised", "batch-size": 16}


@pytest.mark.parametrize(
    "keys",
    [
        {"lambda": 0.5, "criteria": "l2:0.1,l1:0.01,proximal", "local-epochs": 2},
        {"lambda": 0.5, "criteria": "reference", "reference-samples": 6, "objectives": "focal:2"},
        {"criteria": "worst-loss", "schedule": "cosine", "aggregator": "qffl"},
        {"trainable": "head"},
        {"model": "own_loops:doubles", "selector": "power-of-choice"},
        {"model": "mlp", "privacy": "client", **PRIVATE},
    ],
)
def test_a_loop_of_plain_sgd_gives_fedmoos_own_weights(train, config, keys):
    built_in, own = train(**config | keys), train(**config | keys, trainer=SGD)
    assert not np.allclose(own.weights, own.server.model.initial_weights, atol=1e-3)
    assert own.weights == pytest.approx(built_in.weights, abs=2e-5)
    assert own.ledger.total_bytes == built_in.ledger.total_bytes
    # A private run has none.
    loss, expected = (each.records[0]["train_loss"] for each in (own, built_in))
    assert loss == (expected and pytest.approx(expected, 1e-4))


@pytest.mark.parametrize(
    ("dataset", "model", "loop", "keys"),
    [
        ("named", "Two", "collated", {}),
        ("flat", "Two", "collated", {}),
        ("sorting", "Packing", "collated", {}),
        ("tagged", "Tagger", "collated", {"task": "own_batches:Tagging"}),
        ("named", "Two", "reloading", {"batch-size": 64}),
        ("nested", "Two", "reloading", {"batch-size": 64}),
    ],
)
def test_it_takes_several_inputs_and_varying_lengths(train, config, dataset, model, loop, keys):
    config |= {"dataset": f"own_batches:{dataset}", "model": f"own_batches:{model}", **keys}
    built_in, own = train(**config), train(**config, trainer=f"own_loops:{loop}")
    assert not np.allclose(own.weights, own.server.model.initial_weights, atol=1e-3)
    assert own.weights == pytest.approx(built_in.weights, abs=2e-5)


def test_a_loss_of_its_own_learns_a_regression_in_the_right_units(fit):
    keys = {"dataset": "own_batches:prices", "model": "own_batches:Whole", "task": "regression"}
    summary = fit(**keys, trainer="own_loops:squared", learning_rate=0.2, batch_size=8)
    assert summary["test"]["r2"] > 0.99 and summary["test"]["rmse"] < 2


def test_a_function_that_ignores_the_rate_is_not_raced(fit, config):
    keys = config | {"trainer": NOISY, "num-server-rounds": 4, "n-ac": 2, "n-sc": 1}
    raced, plain = (fit(**keys, pilot=pilot) for pilot in (True, False))
    assert raced["weights_sha256"] == plain["weights_sha256"] and not raced.get("pilot")


def test_what_the_function_is_given(train, config):
    own_loops.seen.clear()
    keys = {"lambda": 0.2, "criteria": "l2:0.1", "learning-rate-decay": 0.5}
    done = train(**config | keys, trainer="own_loops:watching")
    context, data, targets, per_square = own_loops.seen[-1]
    assert (context.round, context.learning_rate) == (3, 0.05 / 4)
    assert per_square == pytest.approx(0.2 / 0.8 * 0.1)
    clients, last = done.job.federation.data.clients, done.exchanges[-2][1]
    rows = clients[[each.client for each in last if each.update is not None][-1]].shard.train
    assert len(data) == len(targets) == -(-len(rows) // 16) and len(data.dataset) == len(rows)
    labels = done.job.federation.data.dataset.y_train[rows]
    assert [int(y) for _, y in data.dataset] == labels.tolist()
    assert sorted(torch.cat(targets).tolist()) == sorted(labels)
    seeds = {context.generator.initial_seed() for context, *_ in own_loops.seen}
    assert len(seeds) == len(own_loops.seen) == 3 * 4


@pytest.mark.slow
def test_its_draws_and_leavings_depend_on_no_engine_thread_or_resume(
    train, make_grid, on_grid, config, monkeypatch, tmp_path
):
    config |= {"trainer": NOISY, "model": "own_loops:dropping", "codec": "lattice"}
    before = torch.get_rng_state()
    alone, spread = train(**config), train(hosts=2, workers=3, **config)
    assert np.array_equal(alone.weights, spread.weights) and alone.records == spread.records
    assert alone.records[-1]["train_loss"] < alone.records[0]["train_loss"]
    assert torch.equal(before, torch.get_rng_state())
    whole, own = on_grid(make_grid(2), config).summary, config | {"output-dir": str(tmp_path)}
    run_until_round_two(lambda: fedmoo_app.run(own), monkeypatch)
    assert fedmoo_app.run(own | {"resume": True})["weights_sha256"] == whole["weights_sha256"]


@pytest.fixture
def on_sites(make_grid, on_grid, small, tmp_path):
    settings, sites = split_into_sites(
        parse_settings(small | {"n-ac": 3, "n-sc": 3}), 3, tmp_path / "sites"
    )
    nodes = [site.model_dump(by_alias=True, exclude_unset=True) for site in sites]
    return lambda keys, own={}: on_grid(
        make_grid([node | own for node in nodes]), settings.as_config() | keys
    )


def test_sites_run_it_under_masks(on_sites):
    built_in, own = (on_sites({"secure-aggregation": True, "trainer": each}) for each in ("", SGD))
    assert own.summary["test"]["loss"] == pytest.approx(built_in.summary["test"]["loss"], 1e-3)
    assert f"torch, for trainer={SGD}" in own.log


def test_a_site_refuses_it_without_torch_or_trust(on_sites, monkeypatch):
    with pytest.raises(FedmooError, match=f"light site, and trainer={SGD} needs torch"):
        on_sites({"trainer": SGD}, {"light": True})
    monkeypatch.setattr("fedmoo_app.runs.data_settings.refuse_banned", lambda _: None)
    monkeypatch.setenv("FEDMOO_TRUSTED_MODULES", "my_models")
    with pytest.raises(FedmooError, match=r"^Site .* not among this machine's FEDMOO_TRUSTED"):
        on_sites({"trainer": SGD})


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("optimizer", "adam"),
        ("momentum", 0.9),
        ("weight-decay", 0.01),
        ("clip-gradient", 1.0),
        ("local-steps", 3),
        ("augment", "flip"),
        ("precision", "bfloat16"),
        ("scalarization", "chebyshev"),
        ("criteria", "rate"),
        ("constraints", "l2<=10"),
        ("correction", "scaffold"),
        ("personalise", "finetune"),
        ("aggregator", "fednova"),
        ("selector", "criticalfl"),
        ("attack", "label-flip"),
        ("baselines", True),
        ("privacy", "sample"),
    ],
)
def test_what_needs_fedmoos_own_steps_is_refused_by_name(train, config, key, value):
    keys = {key: value} | (PRIVATE if key == "privacy" else {})
    with pytest.raises(SettingError, match=f"^{key}=.* does not go with trainer={SGD}"):
        train(**config | keys, trainer=SGD)


@pytest.mark.parametrize(
    ("name", "kind", "message"),
    [
        ("short", SettingError, "must take three arguments"),
        ("absent", SettingError, "has no function 'absent'"),
        ("raising", FedmooError, r"raised TypeError\(.*data\.dataset.* at line \d+ of own_loops"),
        ("spoiling", DivergenceError, "what makes NaN in trainer=own_loops:spoiling"),
        ("replacing", FedmooError, r"replacing replaced 3\.weight"),
        ("returning", FedmooError, "returning returned OrderedDict"),
        ("thawing", FedmooError, r"thawing changed 0\.weight, which is frozen"),
    ],
)
def test_a_faulty_function_is_named(train, config, name, kind, message):
    keys = {"trainer": f"own_loops:{name}", "trainable": "head" if name == "thawing" else "all"}
    with pytest.raises(kind, match=message):
        train(**config | keys | {"num-server-rounds": 12})


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{"plan-scope": "all"}, {"privacy": "client", **PRIVATE}])
def test_a_plan_sets_no_key_that_the_loop_would_ignore(small, keys):
    given = {key: small[key] for key in ("dataset", "model", "num-partitions", "device")}
    summary = fedmoo_app.run(given | keys | {"trainer": SGD, "num-server-rounds": 3})
    ignored = [summary["config"][key] for key in ("local-steps", "clip-gradient", "weight-decay")]
    assert summary["rounds"] == 3 and ignored == [0, 0, 0]


@pytest.mark.parametrize("answers_queries", [False, True])
def test_another_client_app_is_told_the_two_routes(make_grid, on_grid, small, answers_queries):
    app, grid = ClientApp(), make_grid(2)
    if answers_queries:
        app.query()(lambda message, _: Message(RecordDict(), reply_to=message))

    def serve(message):
        try:
            return app(message, grid.contexts[message.metadata.dst_node_id])
        except ValueError as error:
            return f"{'Traceback ' * 200}{error}"

    grid._serve = serve
    with pytest.raises(FedmooError, match=r"another ClientApp.* trainer=.*`CompressedGrid`"):
        on_grid(grid, small)
