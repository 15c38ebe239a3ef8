"""The faster paths for models that train by autograd give plain torch's results."""

import copy

import pytest
import torch
from harness import classification
from tiny_models import text_model
from torch import nn
from torch.nn import functional
from torch.nn.utils import parameters_to_vector

from fedmoo_app.backends.autograd import Autograd
from fedmoo_app.backends.flat import FlatModel
from fedmoo_app.backends.frozen_linear import FrozenLinear
from fedmoo_app.backends.small_maps import SmallMapConv2d, speed_up_small_maps
from fedmoo_app.records.schema import Schema
from fedmoo_app.tasks.classification import cross_entropy
from fedmoo_app.tasks.networks.blueprint import Blueprint
from fedmoo_app.tasks.networks.calling import NamedTensors
from fedmoo_app.tasks.pretrained import from_transformers


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    ("size", "kernel", "stride", "padding"),
    [
        ((1, 1), 3, 1, 1),
        ((2, 2), 3, 1, 1),
        ((2, 2), 3, 2, 1),
        ((4, 4), 3, 2, 1),
        ((2, 2), 1, 2, 0),
        ((3, 4), (3, 2), (1, 2), 0),
        ((1, 3), 5, 1, 2),
        ((1, 1), 1, 3, 1),
        ((2, 2), 3, 1, "same"),
        ((5, 5), 3, 1, 1),
    ],
)
def test_small_map_convolution_equals_torchs(size, kernel, stride, padding, layout):
    torch.manual_seed(0)
    plain = nn.Conv2d(128, 128, kernel, stride, padding)
    fast = copy.deepcopy(plain)
    speed_up_small_maps(fast)
    assert type(fast) is SmallMapConv2d
    x = torch.randn(3, 128, *size).contiguous(memory_format=layout).requires_grad_()
    results = []
    for layer in (plain, fast):
        y = layer(x)
        results.append([y, *torch.autograd.grad(y.square().mean(), [x, *layer.parameters()])])
    torch.testing.assert_close(results[1], results[0])
    assert results[1][0].is_contiguous(memory_format=layout)


class Normed(nn.Module):
    def __init__(self, flatten):
        super().__init__()
        self.flatten = flatten
        self.features = nn.Sequential(
            nn.Conv2d(3, 48, 3, padding=1), nn.BatchNorm2d(48), nn.Conv2d(48, 48, 3, 2, 1)
        )
        self.head = nn.Linear(48 * 4, 5)

    def forward(self, x):
        return self.head(getattr(self.features(x), self.flatten)(len(x), -1))


@pytest.mark.parametrize("flatten", ["view", "reshape"])
def test_either_layout_gives_the_plain_gradient_and_buffers(flatten):
    torch.manual_seed(0)
    plain = Normed(flatten)
    x, y = torch.randn(6, 4, 4, 3), torch.arange(6) % 5
    model = FlatModel(lambda: copy.deepcopy(plain), NamedTensors.of_dense(x))
    gradient = torch.empty_like(model.parameters)
    Autograd(model, classification(5), (3, 4, 4)).gradient(
        NamedTensors.of_dense(x), y, cross_entropy, gradient
    )
    functional.cross_entropy(plain(x.permute(0, 3, 1, 2).contiguous()), y).backward()
    expected = parameters_to_vector([parameter.grad for parameter in plain.parameters()])
    torch.testing.assert_close(gradient, expected)
    torch.testing.assert_close(model.state_dict(), dict(plain.state_dict()))


def test_a_model_that_reads_its_inputs_memory_gets_it_channels_first():
    class Strided(nn.Conv2d):
        def forward(self, x):
            return super().forward(x.as_strided(x.shape, (48, 16, 4, 1))).flatten(1)

    plain, x = Strided(3, 5, 4), torch.linspace(-1, 1, 96).view(2, 4, 4, 3)
    backend = Autograd(
        FlatModel(lambda: copy.deepcopy(plain), NamedTensors.of_dense(x)),
        classification(5),
        (3, 4, 4),
    )
    torch.testing.assert_close(
        backend.outputs(NamedTensors.of_dense(x)), plain(x.permute(0, 3, 1, 2).contiguous())
    )


def test_a_frozen_linear_layer_equals_torchs_to_the_second_derivative():
    plain = nn.Linear(37, 83).requires_grad_(False)
    fast = copy.deepcopy(plain)
    fast.__class__ = FrozenLinear
    x, results = torch.randn(5, 9, 37, requires_grad=True), []
    for layer in (plain, fast):
        y = layer(x).tanh()
        (first,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        results.append([y, first, *torch.autograd.grad(first.square().sum(), x)])
    torch.testing.assert_close(results[1], results[0])


def test_texts_of_unlike_length_pass_apart_and_come_out_the_same(tmp_path, monkeypatch):
    schema = Schema(
        input_kind="tokens",
        input_shape=(12,),
        vocabulary=9,
        mean=[0] * 12,
        std=[1] * 12,
        class_names=["a", "b"],
    )
    x = torch.randint(5, 9, (6, 12)).where(
        torch.arange(12) < torch.tensor([[9, 2, 12, 3, 2, 11]]).T, -1
    )
    model = FlatModel(
        Blueprint(text_model(tmp_path / "m"), "all", 0, schema, 2).build, NamedTensors.of_dense(x)
    )
    backend = Autograd(model, classification(2), (12,))
    whole = backend.outputs(NamedTensors.of_dense(x))
    monkeypatch.setattr(
        from_transformers, "_PASS_COST", 10 * model.module.net.config.hidden_size**2
    )
    assert [rows.tolist() for rows in model.module.cheaper_apart(x)] == [[1, 4, 3], [0, 5, 2]]
    torch.testing.assert_close(backend.outputs(NamedTensors.of_dense(x)), whole)
