"""A second implementation of each seam works from end to end, with no change around it."""

import zlib
from dataclasses import replace

import numpy as np
import pytest
import torch

import fedmoo_app
from fedmoo_app.backends import build
from fedmoo_app.backends.autograd import Autograd
from fedmoo_app.backends.compiled import Compiled
from fedmoo_app.base.registry import Method
from fedmoo_app.codecs import CODECS, Codec, uplink
from fedmoo_app.codecs.uplink import UpdateStep
from fedmoo_app.protocol.layout import Role
from fedmoo_app.strategies import local_training
from fedmoo_app.strategies.client_steps import ClientStep
from fedmoo_app.tasks import build as tasks
from fedmoo_app.tasks.classification import Classification
from fedmoo_app.tasks.metrics.tally import Tally


def test_the_layout_gives_each_tensor_its_role_in_the_order_of_the_vector(train):
    run = train(model="user_code:frozen_backbone_in_training", num_server_rounds=1)
    layout = run.server.model.layout
    assert {role: [entry.name for entry in layout.having(role)] for role in Role} == {
        Role.SHARED: ["1.weight", "1.bias"],
        Role.BUFFER: ["0.2.running_mean", "0.2.running_var", "0.2.num_batches_tracked"],
        Role.FROZEN: ["0.1.weight", "0.1.bias", "0.2.weight", "0.2.bias"],
        Role.LOCAL: [],
    }
    assert layout.non_negative.tolist() == [False] * 16 + [True] * 17
    state = run.server.model.state_dict(run.weights)
    travelling = [*layout.having(Role.SHARED), *layout.having(Role.BUFFER)]
    joined = torch.cat([state[entry.name].flatten().float() for entry in travelling])
    assert np.array_equal(joined, run.weights)


class TopTwo(Classification):
    """Other sums and another main metric."""

    main_metric = "top_two"

    def tally(self, outputs, targets):
        own = super().tally(outputs, targets)
        hits = (outputs.topk(2).indices == targets[:, None]).sum()
        return replace(own, sums=own.sums | {"top_two": [int(hits)]})

    def scores(self, tally):
        return super().scores(tally) | {"top_two": tally.sums["top_two"][0] / tally.samples}

    def is_possible(self, tally):
        counts = {name: sums for name, sums in tally.sums.items() if name != "top_two"}
        return super().is_possible(Tally(tally.samples, tally.loss_sum, counts))


def test_a_tasks_own_metric_merges_stops_the_run_and_is_stored(
    make_grid, on_grid, small, monkeypatch
):
    monkeypatch.setitem(tasks.TASKS, "classification", TopTwo)
    config = {**small, "n-ac": 8, "eval-every": 1, "learning-rate": 0.002, "num-server-rounds": 40}
    run = on_grid(make_grid(2), {**config, "target-accuracy": 0.8})
    summary = run.summary
    assert f"test top_two {summary['test']['top_two']:.4f}" in run.log
    assert f"  test     The top_two is {summary['test']['top_two']:.4f}" in run.log
    assert summary["stop_reason"] == "target"
    assert summary["validation"]["accuracy"] < 0.8 <= summary["validation"]["top_two"]
    own = [client["test"]["top_two"] for client in summary["clients"].values()]
    assert summary["worst_client_accuracy"] == min(own) <= summary["test"]["top_two"] <= max(own)


@pytest.mark.parametrize(
    ("model", "kind"),
    [("cnn", Compiled), ("user_code:normed", Compiled), ("user_code:Constrained", Autograd)],
)
def test_the_first_backend_that_suits_is_used(train, model, kind):
    assert type(train(model=model, num_server_rounds=1).hosts[0].backend) is kind


def test_backends_agree(train, monkeypatch):
    config = {"criteria": "l2:0.01,reference:0.3", "objectives": "cross-entropy/focal:2"}
    compiled = train(**config)
    monkeypatch.setattr(build, "BACKENDS", [Autograd])
    plain = train(**config)
    assert type(plain.hosts[0].backend) is Autograd
    np.testing.assert_allclose(plain.weights, compiled.weights, atol=1e-4)


def test_one_clients_error_in_a_team_fails_it_alone(train, monkeypatch):
    class Teams(Autograd):
        most_together = 4

        def teams(self, assignments):
            return [list(assignments)] if assignments else []

        def train(self, start, team):
            if len(team) > 1 or team[0].client == 1:
                raise RuntimeError("out of memory")
            return super().train(start, team)

    monkeypatch.setattr(build, "BACKENDS", [Teams])
    run = train(num_partitions=3, n_ac=3, n_sc=3, num_server_rounds=1)
    assert run.records[0]["failures"] == {"1": "RuntimeError: out of memory"}
    assert [name for name, own in run.records[0]["clients"].items() if "train_loss" in own] == [
        "0",
        "2",
    ]


class Repeat(ClientStep):
    """In a client's first round it notes the drift; later it repeats that, and nothing else."""

    keeps = ("drift",)

    def correct(self, training, loss, gradient):
        if "drift" in training.state:
            gradient.copy_(torch.tensor(-training.state["drift"] / training.rate))

    def finish(self, training):
        if "drift" not in training.state:
            training.state["drift"] = (training.point.theta - training.point.anchor).numpy()


@pytest.fixture
def repeating(monkeypatch):
    monkeypatch.setattr(local_training, "standing_steps", lambda _, mix: (mix, Repeat()))
    return {"batch-size": 1000, "num-server-rounds": 4}


def test_a_client_step_corrects_the_gradient_from_state_that_lasts(train, repeating):
    firsts, repeats = {}, 0
    for _, replies in train(**repeating, n_ac=3).exchanges:
        for reply in (reply for reply in replies if reply.update is not None):
            repeats += reply.client in firsts
            first = firsts.setdefault(reply.client, reply.update.view(np.float32))
            np.testing.assert_allclose(reply.update.view(np.float32), first, atol=1e-6)
    assert repeats >= 5 and abs(first).max() > 1e-3


def test_a_steps_state_lasts_beside_a_residual_on_nodes_and_across_a_resume(
    make_grid, on_grid, small, repeating, tmp_path
):
    config = {
        **small,
        **repeating,
        "codec": "topk:0.5",
        "output-dir": str(tmp_path),
        "resume": True,
    }
    whole = fedmoo_app.run(config, output_dir="", resume=False)
    on_grid(make_grid(3), {**config, "num-server-rounds": 2})
    assert on_grid(make_grid(2), config).summary["weights_sha256"] == whole["weights_sha256"]


class Clip(UpdateStep):
    def prepare(self, update, state):
        update *= np.float32(0.01 / np.linalg.norm(update))


def test_update_steps_act_in_order_on_parameters_alone(train, monkeypatch):
    class Double(UpdateStep):
        def prepare(self, update, state):
            update *= 2

    monkeypatch.setattr(uplink, "update_steps", lambda codec: (Clip(), Double()))
    run = train(model="user_code:normed", num_server_rounds=1)
    for reply in run.exchanges[0][1]:
        parameters, buffers = run.server.enrolment.update_path.uploaded(reply.update)
        assert np.linalg.norm(parameters) == pytest.approx(0.02)
        assert buffers[-1] == 2


class Deflate(Codec):
    fixed_length = False

    def nbytes(self, size):
        return size + 100

    def encode(self, vector, rng):
        steps = np.rint(200 * vector).clip(-127, 127).astype(np.int8)
        return np.frombuffer(zlib.compress(steps.tobytes()), np.uint8)

    def decode(self, payload, size):
        return np.frombuffer(zlib.decompress(payload.tobytes()), np.int8).astype(np.float32) / 200


def test_the_ledger_counts_a_codec_of_varying_length_as_sent(train, monkeypatch):
    monkeypatch.setitem(CODECS, "deflate", Method(Deflate))
    run = train(model="user_code:normed", codec="deflate", downlink_codec="deflate", eval_every=0)
    *rounds, _ = run.exchanges
    downloads = [request.weights.nbytes for request, _ in rounds]
    uploads = [reply.update.nbytes for _, replies in rounds for reply in replies]
    assert len(set(uploads)) > 1 and not any(record["failures"] for record in run.records)
    assert run.ledger.train_bytes == 6 * sum(downloads) + sum(uploads)
    path = run.server.enrolment.update_path
    for length in (path.nbytes + 1, 4 * path.buffers - 1):
        with pytest.raises(ValueError, match=f"has {length} bytes, not up to {path.nbytes}"):
            path.uploaded(np.zeros(length, np.uint8))
