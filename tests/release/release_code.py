"""A user's own code. The stored checkpoints name this module, and need its model as it is."""

from torch import nn
from torch.nn import functional


def frozen(input_shape, num_classes):
    """Frozen parameters lie before, between and among the buffers and the trainable ones."""
    model = nn.Sequential(
        nn.Linear(input_shape[0], 10),
        nn.BatchNorm1d(10),
        nn.Tanh(),
        nn.Linear(10, 8),
        nn.BatchNorm1d(8),
        nn.Tanh(),
        nn.Linear(8, num_classes),
    )
    for parameter in (*model[0].parameters(), model[3].bias, model[4].weight):
        parameter.requires_grad_(False)
    return model


def squares(model):
    return sum(parameter.square().sum() for parameter in model.parameters())


def smoothed(logits, labels):
    return functional.cross_entropy(logits, labels, label_smoothing=0.1)
