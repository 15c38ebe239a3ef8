"""Training loops as users would write them, sound and faulty."""

import random

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

seen = []


def sgd(model, data, context):
    """The same steps as fedmoo's own."""
    optimizer, losses = torch.optim.SGD(model.parameters(), context.learning_rate), []
    model.train()
    for _ in range(context.local_epochs):
        for x, y in data:
            optimizer.zero_grad()
            losses.append(context.loss(model(x), y))
            (losses[-1] + context.criteria()).backward()
            optimizer.step()
    return torch.stack(losses).mean()


def noisy(model, data, context):
    """It draws from every generator, and leaves gradients, modes and flags behind."""
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for x, y in DataLoader(data.dataset, 8, shuffle=True):
        noise = torch.randn_like(x) + torch.randn(x.shape, generator=context.generator)
        scale = 0.1 * random.random() * np.random.rand()  # noqa: NPY002
        context.loss(model(x + scale * noise), y).backward()
        optimizer.step()
    for layer in model.children():
        layer.eval().requires_grad_(False)


def collated(model, data, context):
    """Plain SGD on a tuple or a dict of inputs."""
    optimizer = torch.optim.SGD(model.parameters(), context.learning_rate)
    for x, y in data:
        optimizer.zero_grad()
        outputs = model(**x) if isinstance(x, dict) else model(*x)
        (context.loss(outputs, y) + context.criteria()).backward()
        optimizer.step()


def reloading(model, data, context):
    collated(model, DataLoader(data.dataset, len(data.dataset)), context)


def squared(model, data, context):
    """With a loss of its own, which must agree with the context's."""
    optimizer = torch.optim.SGD(model.parameters(), context.learning_rate)
    for x, y in data:
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(x).view_as(y), y)
        torch.testing.assert_close(loss, context.loss(model(x), y))
        loss.backward()
        optimizer.step()


def watching(model, data, context):
    values = sum(float(each.detach().square().sum()) for each in model.parameters())
    seen.append((context, data, [y for _, y in data], context.criteria().item() / values))


def raising(model, data, context):
    return data[0]


def spoiling(model, data, context):
    next(model.parameters()).data[0] = torch.nan


def thawing(model, data, context):
    next(model.parameters()).data += 1


def replacing(model, data, context):
    model[-1] = nn.Linear(8, 3)


def returning(model, data, context):
    return model.state_dict()


def short(model, data):
    pass


def normalised(input_shape, num_classes):
    body = nn.Linear(input_shape[0], 8), nn.BatchNorm1d(8), nn.ReLU()
    return nn.Sequential(*body, nn.Linear(8, num_classes))


def dropping(input_shape, num_classes):
    return normalised(input_shape, num_classes).insert(3, nn.Dropout(0.2))


def doubles(input_shape, num_classes):
    return normalised(input_shape, num_classes).double()
