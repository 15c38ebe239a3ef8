"""Any draw of the settings trains and resumes exactly, or is refused before training.

FEDMOO_DRAWS=400 tries more of them.
"""

import os
import random

import numpy as np
import pytest
from job_kinds import run_until_round_two

import fedmoo_app
from fedmoo_app.launch.local_sites import split_into_sites
from fedmoo_app.settings import parse_settings

pytestmark = pytest.mark.slow

BASE = {
    **{"model": "mlp", "num-partitions": 6, "n-ac": 6, "n-sc": 3, "num-server-rounds": 4},
    **{"eval-every": 2, "learning-rate": 0.02, "reference-samples": 6, "device": "cpu"},
}
OPTIONS = {
    "model": ["cnn", "own_code:ordinary"],
    "task": ["regression"],
    "trainable": ["head"],
    "partition": ["dirichlet:2"],
    "criteria": ["proximal:0.1,l1", "reference:0.5", "rate,l2", "worst-loss"],
    "constraints": ["worst-loss<=0.5", "l2<=10"],
    "scalarization": ["chebyshev"],
    "objectives": ["focal:2", "class-weighted"],
    "trainer": ["own_loops:sgd", "own_loops:noisy"],
    "optimizer": ["adam", "adamw"],
    "momentum": [0.9],
    "clip-gradient": [0.5],
    "schedule": ["cosine"],
    "local-steps": [3],
    "augment": ["flip,crop"],
    "selector": ["uniform", "cyclic", "divfl", "filfl", "criticalfl", "power-of-choice", "oort"],
    "client-costs": ["lognormal:1"],
    "aggregator": [
        "nesterov:0.5",
        "yogi:0.001",
        "fednova",
        "median",
        "trimmed:0.34",
        "mgda",
        "qffl",
    ],
    "correction": ["scaffold", "feddyn"],
    "personalise": ["finetune", "ditto", "head", "batchnorm"],
    "weight-average": [0.6],
    "downlink": ["selected"],
    "codec": ["topk:0.3", "dither:4", "lattice"],
    "downlink-codec": ["dither:8", "lattice"],
    "budget-mb": [20.0],
    "budget-seconds": [500.0],
    "eval-clients": [2],
    "privacy": ["client", "sample"],
    "secure-aggregation": [True],
    "norm-bound": [0.5, "median"],
    "attack": ["sign-flip:0.2"],
    "baselines": [True],
    "precision": ["bfloat16"],
    "quorum": [0.2],
    "keep-best": [True],
    "pilot": [True],
    "patience": [1],
    "weight-decay": [0.01],
    "warmup-rounds": [2],
    "learning-rate-decay": [0.9],
    "batch-size": [1, 7, 200],
    "local-epochs": [2],
    "lambda": [0.0, 0.6],
    "budget-spend": [5.0],
    "ledger": ["wire"],
    "validation-fraction": [0.0, 0.3],
    "pace-mb": [0.3],
}
TIMING = [
    {},
    {"over-select": 1.5},
    {"round-deadline": 0.15},
    {"over-select": 2, "round-deadline": 1},
]


# Each seed draws until a run trains.
MOST_REFUSALS = 20


def draw(rng):
    drawn = {key: rng.choice(OPTIONS[key]) for key in rng.sample(sorted(OPTIONS), 5)}
    drawn |= rng.choice(TIMING)
    return drawn | ({"epsilon": 50, "privacy-seed": "1"} if "privacy" in drawn else {})


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    path, y = tmp_path_factory.mktemp("data") / "images.npz", np.arange(300) % 3
    x = np.random.default_rng(0).normal(size=(300, 1, 8, 8)) + y[:, None, None, None]
    np.savez(path, x=x.astype(np.float32), y=y)
    return str(path)


@pytest.mark.parametrize("seed", range(int(os.environ.get("FEDMOO_DRAWS", "16"))))
def test_draws_are_refused_until_one_trains_and_resumes(
    make_grid, on_grid, monkeypatch, tmp_path, images, seed
):
    rng = random.Random(seed)
    for attempt in range(MOST_REFUSALS):
        drawn, folder = draw(rng), tmp_path / f"run-{attempt}"
        config, nodes = BASE | {"dataset": images} | drawn, 2
        print(drawn)
        try:
            if seed % 4 == 3:
                place = tmp_path / f"sites-{attempt}"
                settings, sites = split_into_sites(parse_settings(config), 6, place)
                config = settings.as_config()
                nodes = [site.model_dump(by_alias=True, exclude_unset=True) for site in sites]
            whole = on_grid(make_grid(nodes), config | {"output-dir": str(folder)}).summary
            break
        except fedmoo_app.FedmooError as refusal:
            assert not list(folder.glob("*")) and any(key in str(refusal) for key in drawn)
            print("refused:", refusal)
    else:
        pytest.fail(f"{MOST_REFUSALS} draws in a row were refused")
    config |= {"output-dir": str(tmp_path / "broken"), "resume": True}

    def go_on():
        return fedmoo_app.run(config) if nodes == 2 else on_grid(make_grid(nodes), config).summary

    run_until_round_two(go_on, monkeypatch)
    resumed = go_on()
    for key in ("weights_sha256", "rounds", "test"):
        assert resumed[key] == whole[key], key
    # A resume exchanges keys anew.
    own, other = resumed["cost"], whole["cost"]
    keys = own["total_bytes"] - other["total_bytes"]
    if nodes != 2:
        # It also greets real sites again. A run with a secret cohort does not count that apart.
        assert keys > 0
        parts = ("models", "keys") if "parts" in own else ()
        keys = sum(own["parts"][part] - other["parts"][part] for part in parts)
    assert keys in (range(0, 1024, 32) if "secure-aggregation" in drawn else [0])
