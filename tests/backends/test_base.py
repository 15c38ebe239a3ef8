"""What every backend owes its callers."""

import pytest
import torch
from harness import OneClient
from torch.nn import functional

from fedmoo_app.backends import build
from fedmoo_app.backends.autograd import Autograd
from fedmoo_app.backends.compiled import Compiled
from fedmoo_app.tasks.classification import cross_entropy

X, Y = torch.linspace(-2, 2, 30).view(5, 6), torch.arange(5) % 3


@pytest.fixture(params=[Compiled, Autograd])
def backend(request, settings_of, monkeypatch):
    monkeypatch.setattr(build, "BACKENDS", [request.param])
    return OneClient(settings_of(model="mlp"), (6,), 3).backend


def smoothed(logits, labels):
    return functional.cross_entropy(logits, labels, label_smoothing=0.5)


@pytest.mark.parametrize("objective", [cross_entropy, smoothed])
def test_a_gradient_comes_with_its_objectives_value(backend, objective):
    value = backend.gradient(X, Y, objective, torch.empty_like(backend.model.parameters))
    assert float(value) == pytest.approx(objective(backend.model.module(X), Y).item(), 1e-5)


def test_a_tally_covers_every_chunk(backend):
    tally = backend.tally(iter([(X[:2], Y[:2]), (X[2:], Y[2:])]))
    assert (tally.samples, tally.sums["actual"]) == (5, [2, 2, 1])
    assert tally.loss_sum == pytest.approx(5 * cross_entropy(backend.outputs(X), Y).item(), 1e-5)
