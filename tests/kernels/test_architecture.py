import pytest
from torch import nn

from fedmoo_app.kernels import compile_network
from fedmoo_app.kernels.matching import match_architecture

SHAPE = (2, 8, 8)


class CustomReLU(nn.ReLU):
    def forward(self, x):
        return x.abs()


def model():
    features = [nn.Conv2d(2, 4, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()]
    return nn.Sequential(*features, nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64))


def test_the_unchanged_model_is_recognised_and_its_block_fused():
    architecture = match_architecture(model(), SHAPE)
    assert architecture.parameters == 76 + 2 * 64 * 65
    assert architecture.multiplications == 64 * 4 * 18 + 2 * 64 * 64
    kinds = [type(node.operation).__name__ for node in architecture.nodes]
    assert kinds == ["PooledConv", "Flatten", "Dense", "Relu", "Dense"]


@pytest.mark.parametrize(
    ("index", "layer", "reason"),
    [
        (0, nn.Conv2d(2, 4, 3, padding=1, groups=2), "Conv2d has settings"),
        (0, nn.Conv2d(2, 4, 3, padding=1, stride=2), "does not fit"),
        (0, nn.Conv2d(2, 4, 3, padding=1, dilation=2), "Conv2d has settings"),
        (0, nn.Conv2d(2, 4, 3, padding=1, padding_mode="reflect"), "Conv2d has settings"),
        (0, nn.Conv2d(2, 4, 2, padding="same"), "Conv2d has settings"),
        (0, nn.Conv2d(3, 4, 3, padding=1), "does not fit"),
        (0, nn.BatchNorm2d(2), "reads the images"),
        (1, nn.Tanh(), "kind Tanh"),
        (1, CustomReLU(), "uses abs"),
        (1, nn.BatchNorm2d(4, momentum=None), "BatchNorm2d has settings"),
        (1, nn.BatchNorm2d(4, affine=False), "lacks a tensor"),
        (1, nn.BatchNorm2d(4).eval(), "BatchNorm2d has settings"),
        (2, nn.AvgPool2d(2, padding=1), "AvgPool2d has settings"),
        (2, nn.AdaptiveAvgPool2d(3), "AdaptiveAvgPool2d has settings"),
        (2, nn.MaxPool2d(2, ceil_mode=True), "MaxPool2d has settings"),
        (3, nn.Flatten(2), "Flatten has settings"),
        (4, nn.Linear(63, 64), "does not fit"),
        (5, nn.Dropout(1), "Dropout has settings"),
        (6, nn.Linear(64, 500_000, device="meta"), "too many parameters"),
    ],
)
def test_other_layers_fall_back_with_the_reason(index, layer, reason):
    changed = model()
    changed[index] = layer
    assert reason in match_architecture(changed, SHAPE)


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m.double(),
        lambda m: m[0].bias.requires_grad_(False),
        lambda m: m[0].weight.register_hook(lambda gradient: gradient),
        lambda m: m[1].register_forward_hook(lambda *_: None),
        lambda m: m.register_forward_pre_hook(lambda *_: None),
        lambda m: m.register_buffer("mean", m[0].bias.detach()),
        lambda m: m.register_parameter("extra", nn.Parameter(m[0].bias.detach())),
        lambda m: setattr(m[6], "weight", m[4].weight),
        lambda m: setattr(m[1], "forward", abs),
    ],
)
def test_modified_models_fall_back(change):
    changed = model()
    change(changed)
    assert isinstance(match_architecture(changed, SHAPE), str)


@pytest.mark.parametrize("shape", [(2, 1, 1), (2, 16, 16), (8, 8), (128,)])
def test_samples_that_do_not_fit_fall_back(shape):
    assert compile_network(model(), shape) is None
