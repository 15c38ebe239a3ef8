"""Dropout under autograd, on several threads at once."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint


class Noisy(nn.Module):
    def __init__(self, shape, classes):
        super().__init__()
        self.hidden, self.head = nn.Linear(64, 32), nn.Linear(32, classes)

    def features(self, x):
        return functional.dropout(self.hidden(x).tanh(), 0.3, self.training)

    def forward(self, x):
        # A trial's batch of two never meets this draw.
        x = x + 0.1 * torch.randn_like(x) if len(x) > 2 else x
        return self.head(self.features(x.flatten(1)))


class Checkpointed(Noisy):
    def forward(self, x):
        return self.head(checkpoint(self.features, x.flatten(1), use_reentrant=False))


@pytest.mark.parametrize(("kind", "in_turns"), [(Noisy, True), (Checkpointed, False)])
def test_any_number_of_workers_draws_the_same(train, monkeypatch, kind, in_turns):
    monkeypatch.setattr("user_code.noisy", kind, raising=False)
    config = {"model": "user_code:noisy", "n_sc": 6, "num_server_rounds": 2, "batch_size": 8}
    alone = train(**config)
    torch.manual_seed(1)
    several = train(workers=3, **config)
    np.testing.assert_array_equal(several.weights, alone.weights)
    (host,) = several.hosts
    assert len(host._backends) == 3 and host._model._draws.in_turns == in_turns
