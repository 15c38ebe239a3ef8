"""The built-in models. Images arrive as N x C x H x W, tables as N x F."""

import itertools
import math
from collections.abc import Callable

import torch
from torch import nn

from fedmoo_app.base.errors import SettingError
from fedmoo_app.base.plugins import load_callable
from fedmoo_app.base.seeds import integer_seed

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
        if isinstance(layer, nn.Conv2d | nn.Linear):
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
    """5x5 convolutions of 8 and 16 channels, more for large images, and 64 hidden units."""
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


def resnet18(input_shape: Shape, num_classes: int) -> nn.Module:
    """Torchvision's ResNet-18, its first convolution fitted to the channel count."""
    from torchvision import models

    channels = _image_shape("resnet18", input_shape, 1)[0]
    model: nn.Module = models.resnet18(num_classes=num_classes)
    if channels != 3:
        model.conv1 = nn.Conv2d(channels, 64, 7, stride=2, padding=3, bias=False)
    return model


MODELS: dict[str, Callable[[Shape, int], nn.Module]] = {
    "cnn": cnn,
    "lenet": lenet,
    "mlp": mlp,
    "resnet18": resnet18,
}


def build_model(name: str, input_shape: Shape, num_classes: int, seed: int = 0) -> nn.Module:
    """Build a named model or call `module:factory`, without disturbing torch's generator."""
    if name in MODELS:
        factory = MODELS[name]
    elif ":" in name:
        factory = load_callable("model", name, "my_models:build")
    else:
        problem = f"is not one of {', '.join(MODELS)} or module:factory"
        raise SettingError("model", name, problem, "cnn")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(integer_seed(seed, "model"))
        try:
            model = factory(input_shape, num_classes)
        except SettingError:
            raise
        except Exception as error:
            problem = f"factory({input_shape}, {num_classes}) raised {error!r}"
            raise SettingError("model", name, problem, "cnn") from error
    if not isinstance(model, nn.Module):
        problem = f"returned a {type(model).__name__}, not a torch.nn.Module"
        raise SettingError("model", name, problem, "cnn")
    return model
