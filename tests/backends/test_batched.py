"""Who trains together, and what happens when that fails. The CPU stands in for a GPU."""

import numpy as np
import pytest
import torch
from harness import OneClient, classification
from torch import nn

from fedmoo_app.backends.base import Assignment, Start
from fedmoo_app.backends.batched import Batched
from fedmoo_app.backends.flat import FlatModel
from fedmoo_app.protocol.exchange import Work
from fedmoo_app.strategies.local_training import LocalSettings, LocalTraining

X, Y = torch.linspace(-1, 1, 12).view(4, 3), torch.arange(4) % 2


class Moody(nn.Linear):
    error = None

    def forward(self, x):
        if self.error:
            raise self.error
        return super().forward(x) * (2 if self.training else 1)


@pytest.fixture
def cohort(settings_of):
    def build(sizes=(4, 4), work=Work.TRAIN, **changes):
        model = FlatModel(lambda: Moody(3, 2), X)
        local = LocalTraining(settings_of(**changes).pick(LocalSettings))
        weights, steps = model.weights().copy(), local.steps_for(work)
        task = classification(2)
        team = [
            Assignment(client, size, lambda: iter([(X, Y)]), task.loss, steps, {}, {})
            for client, size in enumerate(sizes)
        ]
        start = Start(weights, model.anchor(weights), None, local, 0.1)
        return Batched(model, task, (3,)), start, team

    return build


def teams(backend, assignments):
    return [[each.client for each in team] for team in backend.teams(assignments)]


def test_where_it_suits_it_comes_before_plain_autograd(settings_of, monkeypatch):
    monkeypatch.setattr(Batched, "suited_to", Batched)
    assert type(OneClient(settings_of(model="user_code:Viewing"), (1, 4, 4), 2).backend) is Batched


def test_only_clients_of_one_size_train_together(cohort):
    backend, _, assignments = cohort([4, 5, 4, 6, 5])
    assert teams(backend, assignments) == [[0, 2], [1, 4], [3]]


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


@pytest.mark.parametrize(
    ("error", "afterwards"), [("CUDA out of memory", [[0, 1]]), ("vmap refuses", [[0], [1]])]
)
def test_it_gives_up_on_teams_after_any_error_but_a_lack_of_memory(cohort, error, afterwards):
    backend, start, team = cohort()
    backend.model.module.error = RuntimeError(error)
    with pytest.raises(RuntimeError, match=error):
        backend.train(start, team)
    assert teams(backend, team) == afterwards
