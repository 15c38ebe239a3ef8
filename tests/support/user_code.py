"""Models, objectives and criteria as users would write them."""

import math

import torch
from torch import nn


class Location(nn.Module):
    """Its "logits" are theta - x, so that `half_square` is a quadratic around the data's mean."""

    def __init__(self, size):
        super().__init__()
        self.theta = nn.Parameter(torch.linspace(1, 2, size))

    def forward(self, x):
        return self.theta - x


def location(input_shape, num_classes):
    return Location(num_classes)


def half_square(logits, labels):
    return 0.5 * logits.square().sum(dim=1).mean()


def near_threes(model):
    return (model.theta - 3).square().sum()


def _well(theta, centre):
    return 1 - torch.exp(-(theta - centre).square().sum(dim=-1))


def well_at_data(logits, labels):
    """With `well_at_one`, the Fonseca-Fleming problem, whose front is concave."""
    return _well(logits, 0).mean()


def well_at_one(model):
    return _well(model.theta, 1.2)


def normed(input_shape, num_classes):
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(math.prod(input_shape), 8),
        nn.BatchNorm1d(8),
        nn.Linear(8, num_classes),
    )


def dropping(input_shape, num_classes):
    return nn.Sequential(
        nn.Flatten(), nn.Dropout(0.3), nn.Linear(math.prod(input_shape), num_classes)
    )


class Viewing(nn.Module):
    def __init__(self, input_shape, num_classes):
        super().__init__()
        self.conv = nn.Conv2d(input_shape[0], 3, 3, padding=1)
        self.head = nn.Linear(3 * input_shape[1] * input_shape[2], num_classes)
        self.unused = nn.Parameter(torch.ones(2))
        self.conv.bias.requires_grad_(False)

    def forward(self, x):
        return self.head(torch.tanh(self.conv(x)).view(len(x), -1))


def wrong_width(input_shape, num_classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(input_shape), num_classes + 1))


def vector_valued(model):
    return next(model.parameters()).flatten()


def detached(model):
    return next(model.parameters()).detach().sum()


def plain_float(model):
    return 1.0


def infinite(model):
    return next(model.parameters()).sum() / 0


def kinked(model):
    first = next(model.parameters())
    return (first - first.detach()).square().sum().sqrt()


def per_sample(logits, labels):
    return logits.sum(dim=1)


class Constrained(nn.Linear):
    """Replaces its weight and its buffers, and changes its input, where others work in place."""

    def __init__(self, input_shape, num_classes):
        super().__init__(math.prod(input_shape), num_classes)
        self.register_buffer("centre", torch.zeros(self.in_features))
        self.register_buffer("steps", torch.tensor(0))

    def forward(self, x):
        x = x.flatten(1).mul_(0.5)
        self.weight.data = torch.renorm(self.weight.data, 2, 0, 0.3)
        if self.training:
            self.centre = 0.9 * self.centre + 0.1 * x.mean(dim=0)
            self.steps = self.steps + 1
        return super().forward((x - self.centre).squeeze())


def lazy(input_shape, num_classes):
    return nn.Sequential(nn.Flatten(), nn.LazyLinear(num_classes))


def masked(input_shape, num_classes):
    model = normed(input_shape, num_classes)
    model.register_buffer("mask", torch.tensor([0, -math.inf]))
    return model


class Annotated(Constrained):
    def get_extra_state(self):
        return {"version": 1}


class Growing(Constrained):
    def forward(self, x):
        self.steps = torch.zeros(len(x))
        return super().forward(x)
