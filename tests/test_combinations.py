"""Each kind of job, under a seeded draw of the other settings, on every engine and resumed."""

import random

import pytest
from job_kinds import JOBS, job, run_until_round_two

import fedmoo_app
from fedmoo_app.launch.local_sites import split_into_sites
from fedmoo_app.settings import parse_settings

pytestmark = pytest.mark.slow

CHOICES = {
    "criteria": ["l2:0.01", "proximal:0.1,l1", "reference:0.5", "rate,l2"],
    "scalarization": ["weighted-sum", "chebyshev"],
    "selector": ["cost-aware", "divfl", "filfl", "criticalfl", "power-of-choice", "oort", "cyclic"],
    "codec": ["float32", "topk:0.3", "dither:4", "lattice", "lattice:0.001"],
    "downlink-codec": ["float32", "dither:8", "lattice", "lattice:0.002"],
    "downlink": ["broadcast", "selected"],
    "weight-average": [0.0, 0.6],
    "eval-clients": ["all", 2],
    "aggregator": ["mean", "nesterov:0.5", "mgda", "qffl", "yogi:0.001", "fednova"],
    "optimizer": ["sgd", "adamw"],
    "weight-decay": [0.0, 0.01],
    "clip-gradient": [0.0, 1.0],
    "schedule": ["constant", "cosine"],
    "warmup-rounds": [0, 2],
    "local-steps": [0, 3],
    "budget-mb": [0.0, 50.0],
    "partition": ["iid", "dirichlet:5"],
}


# Each with what it needs of the others.
EXTRAS = [
    {},
    {"correction": "scaffold", "optimizer": "sgd"},
    {"correction": "feddyn", "personalise": "ditto", "eval-clients": "all"},
    {"personalise": "finetune", "eval-clients": "all"},
    {"constraints": "worst-loss<=0.1,l2<=1", "eval-clients": "all"},
    {"constraints": "worst-loss<=0.1,rate<=1e-3", "correction": "scaffold"}
    | {"optimizer": "sgd", "eval-clients": "all"},
]
HAS_A_BODY = [name for name in JOBS if not name.endswith("head")]


def drawn(name, seed):
    rng = random.Random(f"{name}{seed}")
    extras = EXTRAS + [{"personalise": "head", "eval-clients": "all"}] * 2 * (name in HAS_A_BODY)
    return {key: rng.choice(values) for key, values in CHOICES.items()} | rng.choice(extras)


def loaded(summary, client=None):
    own = {key: str(summary["config"][key]) for key in ("model", "task")}
    own |= {"client": client} if client else {}
    return fedmoo_app.load_model(summary["folder"], **own)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", JOBS)
def test_a_run_begun_on_nodes_and_resumed_locally_ends_as_an_unbroken_one(
    make_grid, on_grid, monkeypatch, tmp_path, name, seed
):
    config = job(name, tmp_path) | drawn(name, seed) | {"baselines": bool(seed)}
    whole = fedmoo_app.run(config)
    config |= {"output-dir": str(tmp_path / "run"), "resume": True}
    run_until_round_two(lambda: on_grid(make_grid(2), config), monkeypatch)
    resumed = fedmoo_app.run(config)
    for key in ("weights_sha256", "test", "validation", "clients", *["baselines"] * seed):
        assert resumed[key] == whole[key], key
    for key in ("best", "constraints", "personal"):
        assert resumed.get(key) == whole.get(key), key
    assert not seed or (whole["baselines"]["alone"] and whole["baselines"]["pooled"])
    assert resumed["cost"]["total_bytes"] == whole["cost"]["total_bytes"]
    client = next(iter(resumed["personal"]["clients"])) if "personal" in resumed else None
    assert not resumed["skipped_rounds"]
    assert loaded(resumed, client).evaluate(config["dataset"])["samples"]


@pytest.mark.parametrize("name", JOBS)
def test_sites_resume_and_their_scores_are_those_of_their_pooled_samples(
    make_grid, on_grid, monkeypatch, tmp_path, name
):
    config = job(name, tmp_path) | drawn(name, 2) | {"criteria": "l2", "selector": "oort"}
    config |= {"baselines": True, "eval-clients": "all"}
    settings, sites = split_into_sites(parse_settings(config), 3, tmp_path / "sites")
    nodes = [site.model_dump(by_alias=True, exclude_unset=True) for site in sites]
    config = settings.as_config()
    whole = on_grid(make_grid(nodes), config).summary
    config |= {"output-dir": str(tmp_path / "run"), "resume": True}
    # The same nodes, since a site's residual lives on its node.
    grid = make_grid(nodes)
    run_until_round_two(lambda: on_grid(grid, config), monkeypatch)
    resumed = on_grid(grid, config).summary
    assert resumed["weights_sha256"] == whole["weights_sha256"]
    # A resume greets the sites again.
    assert resumed["cost"]["parts"]["greetings"] > whole["cost"]["parts"]["greetings"]
    assert resumed["cost"]["parts"]["models"] == whole["cost"]["parts"]["models"]
    for name, own in whole["clients"].items():
        assert (
            resumed["clients"][name] | {key: own[key] for key in ("down_bytes", "up_bytes")} == own
        )
    assert resumed["baselines"] == whole["baselines"] and whole["baselines"]["alone"]
    if config["personalise"] == "head":
        for name, own in whole["clients"].items():
            (data,) = (node["data-path"] for node in nodes if node["name"] == name)
            found = loaded(whole, name).evaluate(data)
            assert own["test"] == pytest.approx({key: found[key] for key in own["test"]}, rel=1e-4)
        return
    pooled = loaded(whole).evaluate(tmp_path / "sites", site_folders=True)
    assert whole["test"] == pytest.approx({key: pooled[key] for key in whole["test"]}, rel=1e-4)
