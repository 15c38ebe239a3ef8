"""Users' models."""

from torch import nn

from fedmoo_app.tasks.networks.models import lenet


def lenet_without_kernels(input_shape: tuple[int, ...], num_classes: int) -> nn.Module:
    """The built-in LeNet with the same weights, and a layer that the kernels do not know."""
    return nn.Sequential(*lenet(input_shape, num_classes).children(), nn.Unflatten(1, (-1,)))


def ordinary_cnn(input_shape: tuple[int, ...], num_classes: int) -> nn.Module:
    """As a tutorial would write it, with BatchNorm and dropout."""
    channels, height, width = input_shape
    layers: list[nn.Module] = []
    for given, filters in ((channels, 16), (16, 32)):
        layers += [nn.Conv2d(given, filters, 3, padding=1), nn.BatchNorm2d(filters)]
        layers += [nn.ReLU(), nn.MaxPool2d(2)]
    layers += [nn.Flatten(), nn.Dropout(0.25), nn.Linear(32 * (height // 4) * (width // 4), 64)]
    return nn.Sequential(*layers, nn.ReLU(), nn.Dropout(0.25), nn.Linear(64, num_classes))


def ordinary_cnn_without_dropout(input_shape: tuple[int, ...], num_classes: int) -> nn.Module:
    layers = ordinary_cnn(input_shape, num_classes).children()
    return nn.Sequential(*(layer for layer in layers if not isinstance(layer, nn.Dropout)))
