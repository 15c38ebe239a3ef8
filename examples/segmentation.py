"""A task of your own: a class for every pixel, scored by Dice.

It takes any images whose targets are N x H x W masks of class numbers, with 0 for background.
"""

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import fedmoo_app


class Segmentation(fedmoo_app.Task):
    # The model then gets one output for each number that occurs in the masks.
    target_kind = "whole"
    main_metric = "dice"

    def loss(self, outputs, targets):
        return functional.cross_entropy(self._maps(outputs, targets), targets)

    def predictions(self, outputs):
        return outputs.argmax(dim=1)

    def sums(self, outputs, targets):
        said = self._maps(outputs, targets).argmax(dim=1)

        def by_class(pixels):
            return torch.bincount(pixels.flatten(), minlength=self.outputs)[1:]

        return {"both": by_class(said[said == targets]), "each": by_class(said) + by_class(targets)}

    def metrics(self, sums):
        occurs = sums["each"] > 0
        return {"dice": (2 * sums["both"] / sums["each"])[occurs].sum() / occurs.sum()}

    def _maps(self, outputs, targets):
        """N x K x H x W. A model that returns anything else fails here, before training."""
        return outputs.view(len(targets), self.outputs, *targets.shape[1:])


def network(shape, classes):
    """Dilated convolutions see a wide field without shrinking the image."""
    layers, channels = [], shape[0]
    for dilation in (1, 2, 4):
        layers += [nn.Conv2d(channels, 16, 3, padding=dilation, dilation=dilation), nn.ReLU()]
        channels = 16
    return nn.Sequential(*layers, nn.Conv2d(channels, classes, 1))


def discs(count, side=24):
    """Made-up scans: a disc in noise."""
    rng = np.random.default_rng(0)
    rows, columns = np.mgrid[:side, :side]
    top, left, radius = rng.uniform([6, 6, 3], [side - 6, side - 6, 6], (count, 3)).T[
        ..., None, None
    ]
    masks = np.hypot(rows - top, columns - left) < radius
    return (100 + 60 * masks + rng.normal(0, 25, masks.shape)).clip(0, 255).astype(np.uint8), masks


if __name__ == "__main__":
    images, masks = discs(300)
    summary = fedmoo_app.run(
        x=images,
        y=masks,
        task="segmentation:Segmentation",
        model="segmentation:network",
        augment="flip",
        optimizer="adam",
        learning_rate=0.01,
        batch_size=8,
        num_partitions=4,
        num_server_rounds=10,
    )
    print(summary["test"])
