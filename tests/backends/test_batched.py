"""Who trains together, and what happens when that fails. The CPU stands in for a GPU."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gpu_models import Attending, PaddingUnseen
from harness import OneClient, classification
from job_kinds import job
from torch import nn

from fedmoo_app.backends import build
from fedmoo_app.backends.autograd import Autograd
from fedmoo_app.backends.base import Assignment, Start
from fedmoo_app.backends.batched import Batched
from fedmoo_app.backends.flat import FlatModel
from fedmoo_app.backends.team_layers import TeamLayers
from fedmoo_app.protocol.exchange import Work
from fedmoo_app.protocol.settings import LocalSettings
from fedmoo_app.strategies.local_training import LocalTraining
from fedmoo_app.tasks.classification import Classification
from fedmoo_app.tasks.networks.calling import NamedTensors

X, Y = NamedTensors.of_dense(torch.linspace(-1, 1, 12).view(4, 3)), torch.arange(4) % 2


class Moody(nn.Linear):
    error = None

    def forward(self, x):
        if self.error:
            raise self.error
        return super().forward(x) * (2 if self.training else 1)


@pytest.fixture
def cohort(settings_of):
    def build(sizes=(4, 4), work=Work.TRAIN, kind=Moody, **changes):
        model = FlatModel(lambda: kind(3, 2), X)
        local = LocalTraining(settings_of(**changes).pick(LocalSettings))
        weights, steps = model.weights().copy(), local.steps_for(work)
        model.modes.set_training(False)
        task = classification(2, (3,)).suited_to(model.call(X), len(Y))
        team = [
            Assignment(client, size, lambda: iter([(X, Y)]), task.loss, steps, {}, {})
            for client, size in enumerate(sizes)
        ]
        start = Start(weights, model.anchor(weights), None, local, 0.1)
        return Batched.tried(model, task, (3,)), start, team

    return build


def teams(backend, assignments):
    return [[each.client for each in team] for team in backend.teams(assignments)]


def test_where_it_suits_it_comes_before_plain_autograd(settings_of, monkeypatch):
    monkeypatch.setattr(Batched, "suited_to", Batched.tried)
    assert type(OneClient(settings_of(model="user_code:Viewing"), (1, 4, 4), 2).backend) is Batched


class Centring(nn.Linear):
    def forward(self, x):
        return super().forward(x - x.mean(dim=0))


class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


@pytest.mark.parametrize(
    ("kind", "expected"), [(Moody, [[3, 1, 4, 0, 2]]), (Centring, [[3], [1, 4], [0, 2]])]
)
def test_unequal_clients_train_together_unless_padding_would_show(cohort, kind, expected):
    for seed in range(40):
        torch.manual_seed(seed)
        backend, _, assignments = cohort([4, 5, 4, 6, 5], kind=kind)
        assert teams(backend, assignments) == expected, seed


@pytest.mark.parametrize("squashes_in_training", [False, True])
def test_a_model_may_return_probabilities_in_one_mode_alone(cohort, squashes_in_training):
    class Squashing(nn.Linear):
        def forward(self, x):
            logits = super().forward(x)
            return logits.softmax(dim=1) if self.training == squashes_in_training else logits

    backend, start, team = cohort(kind=Squashing)
    expected = backend.train(start, team[:1])[0].copy()
    np.testing.assert_allclose(backend.train(start, team), [expected] * 2, atol=1e-6)


def test_a_model_that_torch_cannot_batch_is_named(cohort):
    assert "data-dependent control flow" in cohort(kind=Branching)[0]


@pytest.mark.parametrize(
    "changes",
    [{"criteria": "reference:1"}, {"scalarization": "chebyshev"}, {"work": Work.GRADIENT_NORM}],
    ids=str,
)
def test_a_step_that_needs_one_clients_numbers_keeps_clients_apart(cohort, changes):
    backend, _, assignments = cohort(**changes)
    assert teams(backend, assignments) == [[0], [1]]


def test_a_team_trains_in_training_mode_after_scoring(cohort):
    backend, start, team = cohort()
    backend.outputs(X)
    together = backend.train(start, team)
    np.testing.assert_allclose(together[0], backend.train(start, team[:1])[0], atol=1e-6)


@pytest.mark.parametrize(("error", "sizes"), [("CUDA out of memory", [2, 2, 1]), ("no", [1] * 5)])
def test_a_lack_of_memory_halves_the_teams_and_any_other_error_ends_them(cohort, error, sizes):
    backend, start, team = cohort([4] * 5)
    backend.model.module.error = RuntimeError(error)
    with pytest.raises(RuntimeError, match=error):
        backend.train(start, team)
    assert list(map(len, teams(backend, team))) == sizes


@pytest.fixture
def batched(monkeypatch):
    """The sizes of the teams that have trained; those above `batched.most` run out of memory."""
    together, seen = Batched._train_together, SimpleNamespace(sizes=[], most=64)

    def noting(backend, start, team):
        if len(team) > seen.most:
            raise torch.OutOfMemoryError("CUDA out of memory")
        trained = together(backend, start, team)
        seen.sizes.append(len(team))
        return trained

    monkeypatch.setattr(Batched, "_train_together", noting)
    monkeypatch.setattr(Batched, "suited_to", Batched.tried)
    monkeypatch.setattr(build, "BACKENDS", [Batched])
    return seen


UNEQUAL = {"partition": "dirichlet:1", "samples_per_client": 0, "n_sc": 4, "num_server_rounds": 1}


def alone(train, monkeypatch, **changes):
    with monkeypatch.context() as patch:
        patch.setattr(build, "BACKENDS", [Autograd])
        return train(**UNEQUAL | changes)


@pytest.mark.parametrize(
    "changes",
    [
        {"model": "user_code:normed", "momentum": 0.9, "criteria": "l2:0.1,proximal:0.1"},
        {"model": "user_code:normed", "samples_per_client": 5, "batch_size": 2, "local_steps": 5},
        {"model": "user_code:normed", "samples_per_client": 40, "batch_size": 18},
        {"model": "mlp", "trainable": "lora:2", "optimizer": "adam", "learning_rate": 0.001},
        {"model": "cnn", "local_epochs": 2, "clip_gradient": 0.5, "codec": "lattice:1e-6"},
    ],
    ids=str,
)
def test_a_team_ends_where_its_clients_would_alone(train, batched, monkeypatch, changes):
    expected, found = alone(train, monkeypatch, **changes), train(**UNEQUAL | changes)
    assert batched.sizes == [4]
    np.testing.assert_allclose(found.weights, expected.weights, atol=5e-5)
    assert found.records[0]["train_loss"] == pytest.approx(expected.records[0]["train_loss"], 1e-4)


def test_no_client_of_a_team_trains_the_padding_vector(train, batched, monkeypatch, tmp_path):
    changes = {"dataset": job("text", tmp_path)["dataset"], "num_partitions": 4, "n_ac": 4}
    expected, found = alone(train, monkeypatch, **changes), train(**UNEQUAL | changes)
    assert batched.sizes == [4]
    np.testing.assert_allclose(found.weights, expected.weights, atol=1e-6)


def tried_on_tokens(kind):
    update = {"input_kind": "tokens", "vocabulary": 30}
    task = Classification(classification(2, (6,)).schema.model_copy(update=update))
    return Batched.tried(
        FlatModel(lambda: kind((6,), 2), NamedTensors.of_dense(torch.ones(2, 6).long())), task, (6,)
    )


def test_the_trial_compares_a_later_client_with_autograd():
    assert type(tried_on_tokens(Attending)) is Batched
    assert "other gradients" in tried_on_tokens(PaddingUnseen)


@pytest.mark.parametrize("ids", [[[3], [0]], [[0], [-1]]])
def test_an_id_out_of_range_does_not_reach_another_clients_table(ids):
    def look_up(own, table):
        with TeamLayers(None, {}):
            return nn.functional.embedding(own, table)

    with pytest.raises(IndexError):
        torch.vmap(look_up)(torch.tensor(ids), torch.ones(2, 3, 4))


@pytest.mark.parametrize("training", [False, True])
def test_a_teams_batch_norm_computes_in_float32(monkeypatch, training):
    seen, norm = [], torch.batch_norm
    monkeypatch.setattr(torch, "batch_norm", lambda *a: seen.append(a[0].dtype) or norm(*a))
    with TeamLayers(None, {}):
        assert nn.BatchNorm1d(3).train(training)(X.dense.bfloat16()).dtype == torch.bfloat16
    assert seen == [torch.float32]


def test_a_round_goes_on_in_halves_after_a_lack_of_memory(train, batched, monkeypatch):
    batched.most = 2
    found = train(**UNEQUAL, model="mlp")
    assert batched.sizes == [2, 2] and not found.records[0]["failures"]
    expected = alone(train, monkeypatch, model="mlp")
    np.testing.assert_allclose(found.weights, expected.weights, atol=1e-5)


def test_each_client_of_a_team_drops_other_values(cohort):
    backend, start, team = cohort(
        kind=lambda *sides: nn.Sequential(nn.Dropout(), nn.Linear(*sides))
    )
    torch.manual_seed(0)
    assert not np.array_equal(*backend.train(start, team))


def test_mixed_precision_rounds_more_but_keeps_float32_weights(train, batched, monkeypatch):
    exact = alone(train, monkeypatch, model="mlp")
    step = np.linalg.norm(exact.weights - exact.server.model.initial_weights)
    changes = {"model": "mlp", "precision": "bfloat16"}
    for mixed in (train(**UNEQUAL | changes), alone(train, monkeypatch, **changes)):
        assert 1e-4 * step < np.linalg.norm(mixed.weights - exact.weights) < 0.1 * step
