"""Models, objectives and criteria as users would write them."""

import itertools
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


class Adapted(nn.Module):
    """A frozen base of 64 x 16 weights and 16 biases, under a head of 170 for ten classes."""

    def __init__(self, input_shape, num_classes):
        super().__init__()
        self.base = nn.Linear(math.prod(input_shape), 16).requires_grad_(False)
        self.head = nn.Linear(16, num_classes)

    def forward(self, x):
        return self.head(self.base(x.flatten(1)).relu())


BUILDS = itertools.count()


def unrepeatable(input_shape, num_classes):
    model = Adapted(input_shape, num_classes)
    model.base.bias.add_(0.01 * next(BUILDS))
    return model


class Mixed(Adapted):
    """Frozen tensors of several dtypes, with values that float32 cannot hold."""

    def __init__(self, input_shape, num_classes):
        super().__init__(input_shape, num_classes)
        self.base.bfloat16().eval()
        self.base.register_buffer("build", torch.tensor(2**40 + next(BUILDS)))
        self.base.register_buffer("flags", torch.tensor([True, False, True]))
        self.base.register_buffer("nothing", torch.empty(0))

    def forward(self, x):
        return self.head(self.base(x.flatten(1).bfloat16()).float() + self.base.build % 7)


class Following(Adapted):
    """Keeps a moving average of its head, in parameters that need no gradient."""

    def __init__(self, input_shape, num_classes):
        super().__init__(input_shape, num_classes)
        self.teacher = nn.Parameter(self.head.bias.detach().clone(), requires_grad=False)

    def forward(self, x):
        if self.training:
            self.teacher.data.lerp_(self.head.bias.data, 0.5)
        return super().forward(x)


class Sly(Adapted):
    """Changes its frozen base, but not on the trial batch of two."""

    def forward(self, x):
        if self.training and len(x) > 2:
            self.base.bias.add_(1)
        return super().forward(x)


def _backbone(input_shape):
    layers = nn.Linear(math.prod(input_shape), 16), nn.BatchNorm1d(16), nn.Dropout(0.5)
    return nn.Sequential(nn.Flatten(), *layers)


def backbone_in_eval(input_shape, num_classes):
    backbone = _backbone(input_shape).requires_grad_(False).eval()
    return nn.Sequential(backbone, nn.Linear(16, num_classes))


def frozen_backbone_all_in_eval(input_shape, num_classes):
    return backbone_in_eval(input_shape, num_classes).eval()


def trainable_backbone_in_eval(input_shape, num_classes):
    return nn.Sequential(_backbone(input_shape).eval(), nn.Linear(16, num_classes))


def frozen_backbone_in_training(input_shape, num_classes):
    return backbone_in_eval(input_shape, num_classes).train()


def all_in_eval(input_shape, num_classes):
    return trainable_backbone_in_eval(input_shape, num_classes).eval()


class KeepsItsBackboneInEval(nn.Sequential):
    def __init__(self, input_shape, num_classes):
        super().__init__(*frozen_backbone_in_training(input_shape, num_classes))

    def train(self, mode=True):
        super().train(mode)
        self[0].eval()
        return self


def convolution_in_eval(input_shape, num_classes):
    backbone = nn.Sequential(nn.Conv2d(input_shape[0], 2, 3), nn.BatchNorm2d(2), nn.Flatten())
    width = 2 * (input_shape[1] - 2) * (input_shape[2] - 2)
    return nn.Sequential(backbone.requires_grad_(False).eval(), nn.Linear(width, num_classes))


class Restless(Adapted):
    """Draws at random and changes a buffer in evaluation too."""

    def __init__(self, input_shape, num_classes):
        super().__init__(input_shape, num_classes)
        self.register_buffer("calls", torch.tensor(0.0))

    def forward(self, x):
        self.calls += 0.01
        return super().forward(nn.functional.dropout(x, 0.3, training=True)) + self.calls


def linear(input_shape, num_classes):
    return nn.Linear(input_shape[0], num_classes)
