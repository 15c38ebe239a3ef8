"""ResNet-18 (He et al., 2016), with the tensors' names and first values of torchvision's.

Importing torchvision itself would add seconds to the start of each of a run's processes.
"""

from collections.abc import Callable

from torch import Tensor, nn
from torch.nn import functional

Norm = Callable[[int], nn.Module]


def _conv(given: int, filters: int, kernel: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(given, filters, kernel, stride, kernel // 2, bias=False)


class Residual(nn.Module):
    def __init__(self, given: int, filters: int, norm: Norm) -> None:
        super().__init__()
        stride = filters // given
        shortcut = [_conv(given, filters, 1, stride), norm(filters)] if stride > 1 else []
        self.conv1, self.bn1 = _conv(given, filters, 3, stride), norm(filters)
        self.conv2, self.bn2 = _conv(filters, filters, 3), norm(filters)
        self.downsample = nn.Sequential(*shortcut)

    def forward(self, x: Tensor) -> Tensor:
        inner = self.bn2(self.conv2(functional.relu(self.bn1(self.conv1(x)), inplace=True)))
        return functional.relu(inner + self.downsample(x), inplace=True)


class ResNet18(nn.Module):
    def __init__(self, channels: int, outputs: int, norm: Norm) -> None:
        super().__init__()
        self.conv1, self.bn1 = _conv(3, 64, 7, 2), norm(64)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(Residual(given, filters, norm), Residual(filters, filters, norm))
            for given, filters in ((64, 64), (64, 128), (128, 256), (256, 512))
        )
        self.avgpool, self.fc = nn.AdaptiveAvgPool2d(1), nn.Linear(512, outputs)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
        if channels != 3:
            self.conv1 = _conv(channels, 64, 7, 2)

    def forward(self, x: Tensor) -> Tensor:
        x = functional.max_pool2d(functional.relu(self.bn1(self.conv1(x))), 3, 2, 1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        outputs: Tensor = self.fc(self.avgpool(x).flatten(1))
        return outputs
