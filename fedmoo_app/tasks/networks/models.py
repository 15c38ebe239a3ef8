"""The built-in models. Samples arrive channels first: N x F, N x C x T, N x C x H x W and so on."""

import itertools
from collections.abc import Callable
from functools import partial

from torch import nn

from fedmoo_app.base.errors import SettingError
from fedmoo_app.records.schema import Schema
from fedmoo_app.tasks.networks.resnet import Norm, ResNet18
from fedmoo_app.tasks.networks.sequences import (
    BagOfWords,
    Embedded,
    signal_features,
    volume_features,
)
from fedmoo_app.tasks.networks.stacks import (
    KERNEL,
    Shape,
    Stack,
    cnn_stack,
    image_shape,
    lenet_stack,
    mlp_stack,
)


def _dense(*widths: int) -> list[nn.Module]:
    layers: list[nn.Module] = [nn.Flatten()]
    for width_in, width_out in itertools.pairwise(widths):
        layers += [nn.Linear(width_in, width_out), nn.ReLU()]
    return layers[:-1]


def _he_initialised(layers: list[nn.Module]) -> nn.Module:
    """Torch's default scale wastes the first hundred SGD steps, which is all a small client has."""
    for layer in layers[:-1]:
        if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d | nn.Linear):
            nn.init.kaiming_uniform_(layer.weight, nonlinearity="relu")
    return nn.Sequential(*layers)


def _built(stack: Stack) -> nn.Module:
    layers: list[nn.Module] = []
    for given, filters in itertools.pairwise(stack.channels):
        conv = nn.Conv2d(given, filters, KERNEL, padding=stack.padding)
        layers += [conv, nn.ReLU(), nn.MaxPool2d(2)]
    return _he_initialised(layers + _dense(*stack.widths))


def cnn(input_shape: Shape, num_classes: int) -> nn.Module:
    """Convolutions, then 64 hidden units. Images get 5x5 ones of 8 and 16 channels, or more."""
    if features := {2: signal_features, 4: volume_features}.get(len(input_shape)):
        convolutions, width = features(input_shape)
        return _he_initialised(convolutions + _dense(width, 64, num_classes))
    return _built(cnn_stack(input_shape, num_classes))


def lenet(input_shape: Shape, num_classes: int) -> nn.Module:
    """LeNet-5 with ReLU and max pooling."""
    return _built(lenet_stack(input_shape, num_classes))


def mlp(input_shape: Shape, num_classes: int) -> nn.Module:
    """Two hidden layers of 128 and 64 units."""
    return _built(mlp_stack(input_shape, num_classes))


def resnet18(input_shape: Shape, num_classes: int, groups: int = 0) -> nn.Module:
    """With `groups` it has GroupNorm, which keeps no statistics for clients to disagree on."""
    norm: Norm = partial(nn.GroupNorm, groups) if groups else nn.BatchNorm2d
    return ResNet18(image_shape("resnet18", input_shape, 1)[0], num_classes, norm)


MODELS: dict[str, Callable[..., nn.Module]] = {
    "cnn": cnn,
    "lenet": lenet,
    "mlp": mlp,
    "resnet18": resnet18,
    # Two groups, as in Hsieh et al. (2020).
    "resnet18-gn": partial(resnet18, groups=2),
}


def for_ids(name: str, schema: Schema, outputs: int) -> nn.Module:
    """Tokens are embedded, and go on as a signal. Text is a bag of its words."""
    if name not in ("cnn", "mlp"):
        raise SettingError("model", name, f"needs images, not {schema.input_kind}", "cnn")
    if schema.input_kind == "text":
        return BagOfWords(schema.vocabulary, outputs)
    embedded = Embedded(schema.input_shape, schema.vocabulary)
    return nn.Sequential(embedded, MODELS[name](embedded.output_shape, outputs))
