import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parameters_to_vector

from fedmoo_app.kernels import compile_network
from fedmoo_app.kernels.architecture import Dropout
from fedmoo_app.kernels.matching import match_architecture

SHAPE = (2, 8, 8)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 4, 3)
        self.pool = nn.MaxPool2d(2, 2)
        self.hidden = nn.Linear(36, 7)
        self.head = nn.Linear(7, 5)
        self.calls = 0

    def features(self, x):
        return self.pool(functional.relu(self.conv(x))).view(-1, 36)

    def forward(self, x):
        return self.head(functional.relu(self.hidden(self.features(x))))


def net_with(features):
    return type("Variant", (Net,), {"features": features})()


def by_size(net, x):
    x = functional.max_pool2d(net.conv(x), 2).relu()
    return x.reshape(x.size(0), -1)


def by_shape(net, x):
    return torch.relu(net.pool(net.conv(x))).view(x.shape[0], -1)


def by_flatten(net, x):
    return torch.flatten(net.pool(functional.relu(net.conv(x), inplace=True)), 1)


def by_sum(net, x):
    x = net.conv(x)
    return functional.max_pool2d(x + functional.leaky_relu(x, 0.2) + x, 4, 1).flatten(1)


@pytest.mark.parametrize("features", [Net.features, by_size, by_shape, by_flatten, by_sum])
def test_own_classes_get_kernels_with_their_gradient(features):
    torch.manual_seed(0)
    net, x, y = net_with(features), torch.randn(4, *SHAPE), torch.arange(4)
    weights = parameters_to_vector(net.parameters()).detach().numpy()
    gradient = np.empty_like(weights)
    samples = x.permute(0, 2, 3, 1).contiguous().numpy()
    compile_network(net, SHAPE).cross_entropy_gradient(weights, samples, y.numpy(), gradient)
    expected = torch.autograd.grad(functional.cross_entropy(net(x), y), list(net.parameters()))
    assert gradient == pytest.approx(parameters_to_vector(expected).numpy(), abs=1e-6)


def counting(net, x):
    net.calls += 1
    return Net.features(net, x if net.calls < 100 else -x)


@pytest.mark.parametrize(
    "features",
    [
        counting,
        torch.no_grad()(Net.features),
        lambda net, x: Net.features(net, x / 2),
        lambda net, x: Net.features(net, x if net.training else x.flip(3)),
        lambda net, x: Net.features(net, x if random.random() < 1 else -x),
        lambda net, x: Net.features(net, x if torch.rand(1).item() < 1 else -x),
        lambda net, x: Net.features(net, x if x.shape[0] < 100 else -x),
        lambda net, x: functional.dropout(Net.features(net, x), 0.1, training=True),
        lambda net, x: functional.dropout(Net.features(net, x), 0.1, not net.training),
        lambda net, x: net.pool(net.conv(x).relu()).permute(0, 2, 3, 1).flatten(1),
        lambda net, x: net.pool((z := net.conv(x)) + functional.relu(z, True)).flatten(1),
    ],
)
def test_a_forward_that_does_more_falls_back(features):
    net = net_with(features)
    assert isinstance(match_architecture(net, SHAPE), str)
    assert net.calls == 0


def test_dropout_that_follows_the_mode_is_recognised():
    net = net_with(lambda net, x: functional.dropout(Net.features(net, x), 0.1, net.training))
    assert Dropout(0.1) in [node.operation for node in match_architecture(net, SHAPE).nodes]
