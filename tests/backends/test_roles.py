"""Which tensors are trained, averaged or left alone."""

import threading

import pytest
import torch
import torchvision
from torch import nn

from fedmoo_app.backends.flat import FlatModel
from fedmoo_app.base.errors import FedmooError
from fedmoo_app.protocol.layout import Role
from fedmoo_app.tasks.networks.calling import NamedTensors


def flat(module):
    return FlatModel(lambda: module, NamedTensors.of_dense(torch.ones(2, 3)))


def test_tied_tensors_count_once_under_their_first_name():
    trained, frozen = nn.Linear(3, 3), nn.Linear(3, 3).requires_grad_(False)
    layout = flat(nn.Sequential(trained, frozen, trained, frozen)).layout
    assert [(entry.name, entry.role) for entry in layout.entries] == [
        ("0.weight", Role.SHARED),
        ("0.bias", Role.SHARED),
        ("1.weight", Role.FROZEN),
        ("1.bias", Role.FROZEN),
    ]


def test_trainable_parameters_must_be_real():
    with pytest.raises(FedmooError, match=r"weight is torch\.complex64, not real"):
        flat(nn.Linear(3, 3, dtype=torch.complex64))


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


class Averaging(nn.Linear):
    """Follows its bias through `.data`, every `period` steps."""

    def __init__(self, period, can_be_copied):
        super().__init__(3, 3)
        self.period, self.steps = period, 0
        self.lock = None if can_be_copied else threading.Lock()
        self.average = nn.Parameter(self.bias.detach().clone(), requires_grad=False)

    def forward(self, x):
        self.steps += 1
        if self.steps % self.period == 0:
            self.average.data.lerp_(self.bias.data, 0.5)
        return super().forward(x)


@pytest.mark.parametrize(("period", "can_be_copied"), [(1, True), (100, True), (1, False)])
def test_a_moving_average_is_a_buffer(period, can_be_copied):
    model = FlatModel(
        lambda: Averaging(period, can_be_copied), NamedTensors.of_dense(torch.ones(2, 3))
    )
    assert [entry.name for entry in model.layout.having(Role.BUFFER)] == ["average"]
    assert model.module.steps == 0


def test_a_later_write_through_data_is_noticed():
    model = FlatModel(
        lambda: nn.Sequential(Averaging(1000, True)), NamedTensors.of_dense(torch.ones(2, 3))
    )
    model.check_frozen()
    model.module[0].average.data[1] += 1e-6
    with pytest.raises(FedmooError, match=r"^0\.average is frozen, but the model changed it"):
        model.check_frozen()


class EvalInForward(nn.Sequential):
    def forward(self, x):
        return self[1](self[0].eval()(x))


@pytest.mark.parametrize(
    "module",
    [
        nn.Sequential(torchvision.ops.FrozenBatchNorm2d(3), nn.Flatten(), nn.Linear(3, 2)),
        EvalInForward(
            nn.Sequential(nn.BatchNorm2d(3), nn.Flatten()).requires_grad_(False), nn.Linear(3, 2)
        ),
        nn.Sequential(
            nn.Conv2d(3, 3, 1).requires_grad_(False),
            nn.BatchNorm2d(3, affine=False),
            nn.Flatten(),
            nn.Linear(3, 2),
        ).eval(),
    ],
)
def test_statistics_that_stay_fixed_are_frozen(module):
    layout = FlatModel(lambda: module, NamedTensors.of_dense(torch.ones(2, 1, 1, 3))).layout
    assert (layout.parameters, layout.buffers) == (8, 0)


class Gambling(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.wins = nn.Parameter(torch.zeros(()), requires_grad=False)

    def forward(self, x):
        if torch.rand(()) < 0.005:
            self.wins.add_(1)
        return super().forward(x)


def test_the_layout_does_not_depend_on_torchs_generator_and_leaves_it_alone():
    layouts = set()
    for seed in range(12):
        module = Gambling()
        before = torch.manual_seed(seed).get_state()
        layouts.add(flat(module).layout)
        assert torch.equal(before, torch.get_rng_state())
    assert len(layouts) == 1
