"""The built-in models. Samples arrive channels first: N x F, N x C x T, N x C x H x W and so on."""

import itertools
import math
from collections.abc import Callable
from functools import partial

from torch import nn

from fedmoo_app.base.errors import SettingError
from fedmoo_app.records.schema import Schema
from fedmoo_app.tasks.resnet import Norm, ResNet18
from fedmoo_app.tasks.sequences import BagOfWords, Embedded, signal_features, volume_features

Shape = tuple[int, ...]


def _block(channels_in: int, channels_out: int, padding: int) -> list[nn.Module]:
    return [nn.Conv2d(channels_in, channels_out, 5, padding=padding), nn.ReLU(), nn.MaxPool2d(2)]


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


def _image_shape(name: str, input_shape: Shape, smallest_side: int) -> Shape:
    if len(input_shape) != 3 or min(input_shape[1:]) < smallest_side:
        problem = (
            f"needs images of at least {smallest_side}x{smallest_side}, "
            f"but the samples have shape {input_shape}"
        )
        raise SettingError("model", name, problem, "cnn")
    return input_shape


def cnn(input_shape: Shape, num_classes: int) -> nn.Module:
    """Convolutions, then 64 hidden units. Images get 5x5 ones of 8 and 16 channels, or more."""
    if features := {2: signal_features, 4: volume_features}.get(len(input_shape)):
        convolutions, width = features(input_shape)
        return _he_initialised(convolutions + _dense(width, 64, num_classes))
    if len(input_shape) != 3 or min(input_shape[1:]) < 4:
        return _he_initialised(_dense(math.prod(input_shape), 64, num_classes))
    channels, height, width = input_shape
    padding = 0 if min(height, width) >= 24 else 2
    layers: list[nn.Module] = []
    for depth, channels_out in enumerate([8, 16, 16, 16, 16, 16]):
        if depth >= 2 and min(height, width) <= 12:
            break
        layers += _block(channels, channels_out, padding)
        channels = channels_out
        height, width = ((side + 2 * padding - 4) // 2 for side in (height, width))
    return _he_initialised(layers + _dense(channels * height * width, 64, num_classes))


def lenet(input_shape: Shape, num_classes: int) -> nn.Module:
    """LeNet-5 with ReLU and max pooling."""
    channels, height, width = _image_shape("lenet", input_shape, 4)
    padding = 0 if min(height, width) >= 24 else 2
    for _ in range(2):
        height, width = ((side + 2 * padding - 4) // 2 for side in (height, width))
    features = _block(channels, 6, padding) + _block(6, 16, padding)
    return _he_initialised(features + _dense(16 * height * width, 120, 84, num_classes))


def mlp(input_shape: Shape, num_classes: int) -> nn.Module:
    """Two hidden layers of 128 and 64 units."""
    return _he_initialised(_dense(math.prod(input_shape), 128, 64, num_classes))


def resnet18(input_shape: Shape, num_classes: int, groups: int = 0) -> nn.Module:
    """With `groups` it has GroupNorm, which keeps no statistics for clients to disagree on."""
    norm: Norm = partial(nn.GroupNorm, groups) if groups else nn.BatchNorm2d
    return ResNet18(_image_shape("resnet18", input_shape, 1)[0], num_classes, norm)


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
