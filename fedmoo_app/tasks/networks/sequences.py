"""The built-in models for signals, volumes, tokens and text."""

import math

import torch
from torch import Tensor, nn

from fedmoo_app.base import limits
from fedmoo_app.base.errors import FedmooError

Shape = tuple[int, ...]

_EMBEDDING = 16


def signal_features(input_shape: Shape) -> tuple[list[nn.Module], int]:
    """The layers, and how many values they leave: 64 for each quarter of the signal."""
    channels, steps = input_shape
    layers: list[nn.Module] = []
    for width, taps in ((32, 7), (32, 5), (64, 5)):
        layers += [nn.Conv1d(channels, width, taps, padding=taps // 2), nn.ReLU()]
        layers += [nn.MaxPool1d(2)] if steps >= 8 else []
        channels, steps = width, steps // 2 if steps >= 8 else steps
    return [*layers, nn.AdaptiveAvgPool1d(min(4, steps))], channels * min(4, steps)


def volume_features(input_shape: Shape) -> tuple[list[nn.Module], int]:
    """The layers, and how many values they leave: 32 for each eighth of the volume."""
    channels, *sides = input_shape
    layers: list[nn.Module] = []
    for width in (8, 16, 32):
        depth, rows, columns = pool = [2 if side >= 4 else 1 for side in sides]
        layers += [nn.Conv3d(channels, width, 3, padding=1), nn.ReLU()]
        layers += [nn.MaxPool3d((depth, rows, columns))]
        channels, sides = width, [side // step for side, step in zip(sides, pool, strict=True)]
    depth, rows, columns = (min(2, side) for side in sides)
    return [*layers, nn.AdaptiveAvgPool3d((depth, rows, columns))], 32 * depth * rows * columns


class Embedded(nn.Module):
    """Token ids as a signal of 16 channels. Ids below 0, which pad, and unknown ones count as 0."""

    def __init__(self, input_shape: Shape, vocabulary: int) -> None:
        super().__init__()
        if vocabulary > limits.VOCABULARY:
            raise FedmooError(
                f"the highest token id is {vocabulary - 1:,}; a built-in model's limit is "
                f"{limits.VOCABULARY:,}"
            )
        self.embedding = nn.Embedding(vocabulary, _EMBEDDING)
        self.output_shape = (_EMBEDDING, math.prod(input_shape))

    def forward(self, ids: Tensor) -> Tensor:
        ids = ids.flatten(1)
        known = ids.clamp(min=0) * (ids < self.embedding.num_embeddings)
        vectors: Tensor = self.embedding(known)
        return vectors.transpose(1, 2)


class BagOfWords(nn.Module):
    """Each word adds a vector of its own to the outputs. Id 0 pads."""

    # A word is in few of a batch's texts, so its vector needs larger steps than the rate gives.
    _GAIN = 8.0

    def __init__(self, vocabulary: int, outputs: int) -> None:
        super().__init__()
        width = min(outputs, _EMBEDDING)
        self.words = nn.Embedding(vocabulary, width, 0, _weight=torch.zeros(vocabulary, width))
        self.head = nn.Linear(width, outputs)
        nn.init.orthogonal_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def forward(self, ids: Tensor) -> Tensor:
        count = (ids > 0).sum(dim=1, keepdim=True).clamp(min=1)
        outputs: Tensor = self.head(self._GAIN * self.words(ids).sum(dim=1) / count.sqrt())
        return outputs
