"""Which tensors are trained, averaged or left alone."""

import pytest
import torch
from torch import nn

from fedmoo_app.backends.flat import FlatModel
from fedmoo_app.base.errors import FedmooError
from fedmoo_app.protocol.layout import Role


def flat(module):
    return FlatModel(module, torch.ones(2, 3))


def test_tied_tensors_count_once_under_their_first_name():
    trained, frozen = nn.Linear(3, 3), nn.Linear(3, 3).requires_grad_(False)
    layout = flat(nn.Sequential(trained, frozen, trained, frozen)).layout
    assert [(entry.name, entry.role) for entry in layout.entries] == [
        ("0.weight", Role.SHARED),
        ("0.bias", Role.SHARED),
        ("1.weight", Role.FROZEN),
        ("1.bias", Role.FROZEN),
    ]


def test_trainable_parameters_must_be_float32():
    with pytest.raises(FedmooError, match=r"weight is torch\.float64, not float32"):
        flat(nn.Linear(3, 3).double())


class Watching(nn.Linear):
    """Writes to a parameter that needs no gradient, in one of the two modes."""

    def __init__(self, in_training, seen):
        super().__init__(3, 3)
        self.in_training = in_training
        self.peak = nn.Parameter(torch.tensor(seen), requires_grad=False)

    def forward(self, x):
        if self.training == self.in_training:
            self.peak.copy_(torch.maximum(self.peak, x.max()))
        return super().forward(x)


@pytest.mark.parametrize("in_training", [True, False])
@pytest.mark.parametrize("seen", [0.0, 9.0], ids=["another value", "the same value"])
def test_a_tensor_that_forward_writes_to_is_a_buffer(in_training, seen):
    layout = flat(Watching(in_training, seen)).layout
    assert [entry.name for entry in layout.having(Role.BUFFER)] == ["peak"]
