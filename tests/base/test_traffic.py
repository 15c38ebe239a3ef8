"""The traffic model, against the ledger of real runs."""

import random

import numpy as np
import pytest

import fedmoo_app
from fedmoo_app.base.log import silent
from fedmoo_app.base.traffic import Participation, Traffic, evaluations_in, total_bytes
from fedmoo_app.runs.job import prepare
from fedmoo_app.runs.local import local_transport
from fedmoo_app.runs.planning.question import traffic_of
from fedmoo_app.settings import parse_settings

pytestmark = pytest.mark.slow

CHOICES = {
    "downlink": ["broadcast", "selected", "selected"],
    "codec": ["float32", "dither:4", "fedpaq:4"],
    "downlink-codec": ["float32", "dither:8"],
    "correction": ["", "scaffold", "feddyn:0.1"],
    "eval-every": [0, 1, 2, 3],
    "eval-clients": ["all", "all", 0, 2, 5],
    "validation-fraction": [0.1, 0.1, 0],
    "model": ["mlp", "user_code:normed", "user_code:unrepeatable", "user_code:Adapted"],
    "criteria": ["l2:0.001", "reference:0.1"],
    "n-ac": [4, 6, 8],
    "n-sc": [1, 2, 4],
    "num-server-rounds": [1, 4, 7],
}


@pytest.fixture(scope="module")
def blobs(tmp_path_factory):
    path, y = tmp_path_factory.mktemp("data") / "blobs.npz", np.arange(400) % 4
    x = np.random.default_rng(0).normal(size=(400, 4)) + 3 * np.eye(4)[y]
    np.savez(path, x=x.astype(np.float32), y=y)
    return {"dataset": str(path), "num-partitions": 8, "reference-samples": 20, "device": "cpu"}


def drawn(seed):
    rng = random.Random(seed)
    return {key: rng.choice(values) for key, values in CHOICES.items()} | {"seed": seed}


def trained(config):
    """Return the job, and how often a client that evaluated a model also trained on it."""
    job, both = prepare(parse_settings(config), silent), 0
    server = job.server
    with local_transport(job.settings, job.federation, 1) as transport:
        while current := server.open_round(transport):
            both += len(current.cohort.keys() & set(current.scorers.tolist()))
            server.close_round(current, current.exchanged())
        final = server.open_final(transport)
        server.close_final(final, final.exchanged())
    return job, both


@pytest.mark.parametrize("seed", range(40))
def test_it_equals_the_ledger_under_fixed_length_codecs(blobs, seed):
    config = drawn(seed)
    job, both = trained(blobs | config)
    n_ac, n_sc, rounds = config["n-ac"], config["n-sc"], config["num-server-rounds"]
    scorers = n_ac if config["eval-clients"] == "all" else min(n_ac, config["eval-clients"])
    run = Participation(
        n_ac=n_ac,
        n_sc=n_sc,
        rounds=rounds,
        broadcasts=config["downlink"] == "broadcast",
        scorers=scorers,
        evaluations=evaluations_in(rounds, config["eval-every"])
        * (config["validation-fraction"] > 0),
    )
    traffic = traffic_of(job.setup, n_sc)
    # The model assumes that as few scorers as possible are in the cohort.
    lucky = 0 if run.broadcasts else both - run.evaluations * max(0, scorers + n_sc - n_ac)
    assert lucky >= 0 and (lucky == 0 or 0 < scorers < n_ac)
    assert total_bytes(traffic, run) - lucky * traffic.download == job.server.ledger.total_bytes


def test_the_draws_cover_every_kind_of_transfer(blobs):
    jobs = [prepare(parse_settings(blobs | drawn(seed)), silent) for seed in range(40)]
    assert any(job.setup.model.frozen_download_bytes for job in jobs)
    assert any(job.setup.model.reference_bytes for job in jobs)
    assert any(job.setup.path.buffers for job in jobs)
    assert any(traffic_of(job.setup, 1).extra for job in jobs)


@pytest.mark.parametrize("seed", range(8))
def test_a_budget_of_its_total_pays_for_every_round_and_one_byte_less_does_not(blobs, seed):
    config = blobs | drawn(seed) | {"eval-clients": "all", "num-server-rounds": 5}
    nbytes = round(1e6 * fedmoo_app.plan(config)["chosen"]["megabytes"])
    enough, short = (
        trained(config | {"budget-mb": (nbytes + more) / 1e6})[0] for more in (0.5, -1)
    )
    assert (enough.server.rounds, enough.server.ledger.total_bytes) == (5, nbytes)
    assert (short.server.rounds, short.server.stop_reason) == (4, "budget")


def test_it_works_on_arrays():
    traffic = Traffic(download=np.array([100, 10]), upload=7, extra=3, final=1000, enrolment=50)
    run = Participation(
        n_ac=np.array([10, 4]), n_sc=2, rounds=9, scorers=5, evaluations=evaluations_in(9, 4)
    )
    assert total_bytes(traffic, run).tolist() == [
        10 * 50 + (18 + 2 * 5) * 100 + 18 * 10 + 5 * 1000,
        4 * 50 + (18 + 2 * 2) * 10 + 18 * 10 + 4 * 1000,
    ]


def test_a_plan_charges_the_final_model_only_to_the_scorers(blobs):
    config = blobs | {"model": "mlp", "n-ac": 8, "n-sc": 8, "num-server-rounds": 5}
    config |= {"downlink": "selected", "eval-every": 1, "eval-clients": 5}
    planned = fedmoo_app.plan(config)["chosen"]["megabytes"]
    assert round(1e6 * planned) == trained(config)[0].server.ledger.total_bytes


def test_a_private_plan_counts_a_corrections_mean(blobs):
    config = blobs | {"model": "mlp", "privacy": "sample", "epsilon": 2, "correction": "scaffold"}
    config |= {"budget-mb": 1.5}
    chosen, server = fedmoo_app.plan(config)["chosen"], trained(config)[0].server
    assert server.rounds == chosen["rounds"]
    assert server.ledger.total_bytes == round(1e6 * chosen["megabytes"]) > 0.5e6


def test_a_rule_says_after_which_round_the_budget_ends_the_run(blobs):
    config = blobs | {"model": "mlp", "trainable": "head", "regressor": "linear", "n-ac": 8}
    config |= {"downlink": "selected", "eval-every": 3, "budget-mb": 0.1}
    note, server = fedmoo_app.plan(config)["notes"][0], trained(config)[0].server
    assert server.stop_reason == "budget" and f"after about {server.rounds} of its" in note
