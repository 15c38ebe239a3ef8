"""Checks that a refactoring leaves every method's weights, bytes and scores as they were.

    FEDMOO_MATRIX=FOLDER scripts/test -q tests/matrix.py

Run it before the change, which fills the folder, and again after it. The results depend on the
processor, so they are not committed and pytest does not collect this file by itself.
"""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from applicants import save_applicants

import fedmoo_app
from fedmoo_app.launch.local_sites import split_into_sites
from fedmoo_app.settings import parse_settings

BASE = {
    **{"model": "mlp", "num-partitions": 6, "n-ac": 6, "n-sc": 3, "num-server-rounds": 5},
    **{"eval-every": 2, "learning-rate": 0.02, "reference-samples": 6, "device": "cpu"},
}
PRIVATE = "epsilon=50 privacy-seed=1"
LATTICE = "codec=lattice downlink-codec=lattice"
# Each of these also runs on sites.
EVERYWHERE = [
    *("", "model=user_code:normed", "trainable=head", "task=regression", "baselines=true"),
    *("codec=topk:0.3", LATTICE, f"{LATTICE} pace-mb=0.2", f"{LATTICE} budget-mb=0.12"),
    *("correction=scaffold", f"correction=feddyn {LATTICE}", "selector=oort", "aggregator=qffl"),
    *("personalise=ditto", "personalise=head", "constraints=worst-loss<=0.5", "patience=1"),
    *("secure-aggregation=true", "secure-aggregation=true codec=lattice n-sc=6"),
    *(f"privacy=sample {PRIVATE}", f"privacy=client {PRIVATE}"),
    *(f"privacy=client {PRIVATE} secure-aggregation=true", "table constraints=parity:sex<=0.01"),
]
SIMULATED = [
    *("model=cnn augment=flip,crop", "partition=dirichlet:2 client-costs=lognormal:1"),
    *(f"criteria={each}" for each in ("proximal:0.1,l1", "reference:0.5", "rate,l2", "worst-loss")),
    *("constraints=l2<=10", "scalarization=chebyshev", "objectives=focal:2/class-weighted"),
    *("optimizer=adam", "momentum=0.9 clip-gradient=0.5 schedule=cosine", "local-steps=3"),
    *(f"selector={each}" for each in ("uniform", "cyclic", "divfl", "filfl", "criticalfl")),
    *("selector=power-of-choice", "selector=divfl budget-mb=20", "downlink=selected"),
    *(f"aggregator={each}" for each in ("nesterov:0.5", "yogi:0.001", "fednova", "mgda", "muon")),
    *("aggregator=median attack=sign-flip:0.2", "aggregator=trimmed:0.34 attack=label-flip:0.2"),
    *("norm-bound=0.05", "norm-bound=median model=user_code:normed", "personalise=finetune"),
    *("personalise=batchnorm model=user_code:normed", "correction=scaffold criteria=worst-loss"),
    *("weight-average=0.6", f"weight-average=0.6 {LATTICE} downlink=selected eval-clients=2"),
    *("codec=dither:4 downlink-codec=dither:8", "codec=lattice:0.01 downlink-codec=lattice:0.01"),
    *("budget-mb=2", "budget-seconds=0.5", "budget-spend=2 client-costs=lognormal:1"),
    *("target-accuracy=0.4", f"target-accuracy=0.4 {LATTICE}", "over-select=1.5"),
    *("round-deadline=0.15", "over-select=2 round-deadline=1 client-costs=lognormal:1"),
    *("over-select=1.5 correction=scaffold constraints=l2<=10", "precision=bfloat16"),
    *(f"privacy=client {PRIVATE} codec=topk:0.3", f"privacy=client {PRIVATE} clip=0.1 {LATTICE}"),
    f"privacy=client {PRIVATE} downlink=selected budget-mb=2 aggregator=nesterov:0.5",
    f"privacy=sample {PRIVATE} clip=adaptive exact-scores=true patience=2",
    f"privacy=sample {PRIVATE} secure-aggregation=true personalise=finetune",
    f"privacy=sample {PRIVATE} correction=scaffold",
    "secure-aggregation=true model=user_code:normed constraints=worst-loss<=0.5 budget-mb=50",
    "table threshold=balanced",
]
CASES = [(keys, engine) for keys in EVERYWHERE + SIMULATED for engine in ("local", "flower")]
CASES += [(keys, "sites") for keys in EVERYWHERE]


def config_of(keys, folder):
    config = BASE | dict(each.split("=", 1) for each in keys.split() if each != "table")
    if keys.startswith("table"):
        return config | {"dataset": save_applicants(folder / "table")[0]["dataset"]}
    y = np.arange(300) % 3
    x = np.random.default_rng(0).normal(size=(300, 1, 8, 8)) + y[:, None, None, None]
    np.savez(folder / "images.npz", x=x.astype(np.float32), y=y)
    return config | {"dataset": str(folder / "images.npz")}


@pytest.mark.parametrize(("keys", "engine"), CASES)
def test_it_gives_what_it_gave(make_grid, on_grid, tmp_path, keys, engine):
    config, nodes = config_of(keys, tmp_path) | {"output-dir": str(tmp_path / "run")}, 2
    if engine == "sites":
        settings, sites = split_into_sites(parse_settings(config), 6, tmp_path / "sites")
        config = settings.as_config() | {"ledger": "payload"}
        nodes = [site.model_dump(by_alias=True, exclude_unset=True) for site in sites]
    if engine == "local":
        summary = fedmoo_app.run(config, log=lambda line: None)
    else:
        summary = on_grid(make_grid(nodes), config).summary
    lines = (tmp_path / "run" / "rounds.jsonl").read_text().splitlines()
    found = {key: summary.get(key) for key in ("weights_sha256", "rounds", "test", "stop_reason")}
    found["bytes"] = [summary["cost"][key] for key in ("train_bytes", "total_bytes")]
    found["lines"] = [json.loads(line) | {"seconds": 0} for line in lines]
    for line in found["lines"]:
        line.pop("site_seconds", None)
    path = Path(os.environ["FEDMOO_MATRIX"], f"{engine} {keys.replace('/', '-')}.json")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(found))
        pytest.skip("recorded")
    assert json.loads(json.dumps(found)) == json.loads(path.read_text())
