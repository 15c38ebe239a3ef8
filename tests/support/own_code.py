"""Users' tasks, datasets, augmentations, and models as people write them."""

import math
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import Dataset, TensorDataset, random_split

import fedmoo_app


def dense(shape, outputs):
    return nn.Sequential(
        nn.Flatten(), nn.Linear(math.prod(shape), 16), nn.ReLU(), nn.Linear(16, outputs)
    )


class Wrapping(nn.Module):
    """`dense`, with the same initial weights, behind each of the `RETURNS`."""

    def __init__(self, shape, outputs):
        super().__init__()
        self.net = dense(shape, outputs)

    def forward(self, x):
        return self.returns(self.net(x), x)


RETURNS = {
    "plain": lambda self, z, x: z,
    "pair": lambda self, z, x: (z, x),
    "features_first": lambda self, z, x: [x, z],
    "auxiliary": lambda self, z, x: (z, 2 * z) if self.training else z,
    "named": lambda self, z, x: {"aux": 2 * z, "logits": z},
    "one_fits": lambda self, z, x: {"embedding": x, "scores": z},
    "attribute": lambda self, z, x: SimpleNamespace(logits=z),
    "map": lambda self, z, x: z[..., None, None],
    "squeezed": lambda self, z, x: z.squeeze(),
    "softmax": lambda self, z, x: z.softmax(dim=1),
    "log_softmax": lambda self, z, x: z.log_softmax(dim=1),
    "sigmoid": lambda self, z, x: z.sigmoid(),
    "softmax_to_score": lambda self, z, x: z if self.training else z.softmax(dim=1),
    "exponentiated": lambda self, z, x: z.log_softmax(dim=1).exp(),
    "normalised": lambda self, z, x: z.exp() / z.exp().sum(dim=1, keepdim=True),
    "clamped": lambda self, z, x: z.clamp(-50, 50),
    "positive": lambda self, z, x: functional.softplus(z),
    "unclear": lambda self, z, x: {"a": z, "b": z},
    "nothing": lambda self, z, x: None,
    "guesses": lambda self, z, x: z.argmax(dim=1),
}
globals().update({k: type(k, (Wrapping,), {"returns": each}) for k, each in RETURNS.items()})


def one_logit(shape, outputs):
    return dense(shape, 1)


def one_probability(shape, outputs):
    return nn.Sequential(dense(shape, 1), nn.Sigmoid(), nn.Flatten(0))


class OneColumn(Wrapping):
    def __init__(self, shape, outputs):
        super().__init__(shape, 1)

    def forward(self, x):
        return self.net(x).sigmoid()[:, 0]


class SideHead(Wrapping):
    def __init__(self, shape, outputs):
        super().__init__(shape, outputs)
        self.side = nn.Linear(shape[0], outputs)

    def forward(self, x):
        return self.net(x), self.side(x)


def binary_loss(logits, labels):
    return functional.binary_cross_entropy_with_logits(logits.squeeze(1), labels.float())


def bfloat16(shape, outputs):
    return dense(shape, outputs).bfloat16()


def float16(shape, outputs):
    return dense(shape, outputs).half()


def float64(shape, outputs):
    return dense(shape, outputs).double()


class Autocasting(Wrapping):
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            return self.net(x)


class Casting(Wrapping):
    def __init__(self, shape, outputs):
        super().__init__(shape, outputs)
        self.net[3].half()

    def forward(self, x):
        return self.net[3](self.net[:3](x).half())


def lazy(shape, outputs):
    return nn.Sequential(nn.LazyLinear(16), nn.LazyBatchNorm1d(), nn.ReLU(), nn.LazyLinear(outputs))


class Reader(nn.Module):
    def __init__(self, shape, outputs, schema):
        super().__init__()
        self.embedding = nn.Embedding(schema.vocabulary or 20, 8)
        self.head = nn.Linear(8 * shape[0], outputs)

    def forward(self, ids):
        return self.head(self.embedding(ids).flatten(1))


class Attending(nn.Module):
    def __init__(self, shape, outputs):
        super().__init__()
        self.head, self.inlet = nn.Linear(8, outputs), nn.Linear(1, 8)
        self.layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)

    def forward(self, x):
        return self.head(self.layer(self.inlet(x[..., None]))[:, 0])


def huber(outputs, targets):
    assert outputs.shape == targets.shape
    return functional.huber_loss(outputs, targets)


class Absolute(fedmoo_app.Task):
    main_metric = "error"
    higher_is_better = False

    def loss(self, outputs, targets):
        return (outputs.view_as(targets) - targets).abs().mean()

    def sums(self, outputs, targets):
        return {"count": len(targets), "error": (outputs.view_as(targets) - targets).abs().sum()}

    def metrics(self, sums):
        return {"error": sums["error"] / sums["count"]}


class TwoHeads(fedmoo_app.Task):
    target_kind = "class"

    def read(self, returned):
        return returned

    def loss(self, outputs, targets):
        return sum(functional.cross_entropy(each, targets) for each in outputs.values())

    def probabilities(self, outputs):
        return outputs["logits"].softmax(dim=1)


class Averaging(Absolute):
    def sums(self, outputs, targets):
        return {"count": 1, "error": self.loss(outputs, targets)}


class Misnamed(Absolute):
    main_metric = "dice"


class Unreduced(Absolute):
    def loss(self, outputs, targets):
        return outputs.flatten() - targets


class Lossless(fedmoo_app.Task):
    pass


class Generated(Dataset):
    """Its items exist only while they are read."""

    reads = 0

    def __init__(self, count, start=0, noise=0.0):
        self.count, self.start, self.noise = count, start, noise

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        Generated.reads += 1
        label = (self.start + index) % 3
        x = torch.randn(5, generator=torch.Generator().manual_seed(self.start + index))
        jitter = self.noise * (torch.randn(5) + np.random.rand())  # noqa: NPY002
        return (x + 3 * torch.eye(5)[label] + jitter).float(), label


def generated():
    return Generated(120), Generated(30, 1000)


def jittered():
    return tuple(random_split(Generated(150, noise=0.3), [120, 30]))


def by_client():
    return {
        "north": Generated(40),
        "south": {"train": Generated(50, 99), "test": Generated(9, 200)},
    }


def at(path="0"):
    return Generated(60, int(path))


def listed():
    dataset = Generated(3000)
    dataset.targets, dataset.classes = [i % 3 for i in range(3000)], ["cat", "dog", "emu"]
    return dataset


class Masks(Dataset):
    """40 GB in all, and flipped at random, each mask with its image."""

    reads = 0

    def __len__(self):
        return 5_000_000

    def __getitem__(self, index):
        Masks.reads += 1
        x = torch.randn(1, 32, 32, generator=torch.Generator().manual_seed(index))
        x = x.flip(2) if torch.rand(()) < 0.5 else x
        return x, (x[0] > 0).long()


def pixelwise(shape, outputs):
    return nn.Conv2d(shape[0], outputs, 1)


def one_map(shape, outputs):
    return pixelwise(shape, 1)


def ragged():
    return [(torch.zeros(3 + index % 2), index % 2) for index in range(40)]


def unlabelled():
    return TensorDataset(torch.zeros(40, 3))


def many():
    return [Generated(10)] * 3


def broken():
    raise OSError("no such bucket")


def noisy(x):
    return x + 0.1 * torch.randn_like(x)


def mixed(x, y):
    order = torch.randperm(len(x))
    return x[order], y[order]


def shrinking(x):
    return x[:, :1]


def _named(classes, labels, **attributes):
    """Each sample's first feature is the rank of its class's name among ant, bee and cat."""
    x = torch.tensor([[float("abc".index(classes[label][0]))] for label in labels])
    dataset = TensorDataset(x, torch.tensor(labels))
    vars(dataset).update({"classes": classes, "targets": labels} | attributes)
    return dataset


def folders():
    north, south = _named(["ant", "bee"], [0, 1] * 9), _named(["bee", "cat"], [0, 1] * 9)
    return {"north": north, "south": tuple(random_split(south, [12, 6]))}


def joined():
    return _named(["ant", "bee"], [0, 1] * 9) + _named(["bee", "cat"], [0, 1] * 9)


def merged():
    labels = [0, 1] * 99
    return _named(["ant", "bee", "cat"], labels, targets=[*labels[:7], 2, *labels[8:]])


class Flaky(Generated):
    def __init__(self):
        super().__init__(2000)
        self.targets = [index % 3 for index in range(2000)]

    def __getitem__(self, index):
        return super().__getitem__(index if index != 1001 else int("Jane Doe"))


def mixup(x, y):
    return (x + x.flip(0)) / 2, (torch.eye(10)[y] + torch.eye(10)[y.flip(0)]) / 2


def ordinary(input_shape, num_classes):
    features = [nn.Conv2d(input_shape[0], 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.Flatten()]
    return nn.Sequential(*features, nn.Dropout(0.2), nn.Linear(108, num_classes))
