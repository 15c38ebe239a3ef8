"""Models that use their layers in unusual ways. All take rows of three values."""

import torch
from torch import nn
from torch.nn import functional


class Plain(nn.Module):
    def __init__(self, shape, outputs):
        super().__init__()
        self.first, self.second, self.last = nn.Linear(3, 8), nn.Linear(8, 8), nn.Linear(8, outputs)

    def features(self, x):
        return self.second(self.first(x).tanh()).tanh()

    def forward(self, x):
        return self.last(self.features(x))


class Reading(Plain):
    """Computes what `Plain` does, but calls only its first layer."""

    def forward(self, x):
        x = (self.first(x).tanh() @ self.second.weight.T + self.second.bias).tanh()
        return functional.linear(x, weight=self.last.weight, bias=self.last.bias)


class Aliased(Plain):
    def __init__(self, shape, outputs):
        super().__init__(shape, outputs)
        self.body = nn.Sequential(self.first, nn.Tanh(), self.second, nn.Tanh())

    def features(self, x):
        return self.body(x)


class ReadingKernel(Plain):
    def __init__(self, shape, outputs):
        super().__init__(shape, outputs)
        self.smooth = nn.Conv1d(2, 2, 3)

    def features(self, x):
        x = super().features(x).view(-1, 2, 4)
        return functional.conv1d(x, self.smooth.weight, padding=1).flatten(1)


class Detached(Plain):
    def features(self, x):
        return super().features(x).detach()


class Rounding(Plain):
    def features(self, x):
        return self.second(self.first(x).round())


class Spare(Plain):
    def __init__(self, shape, outputs):
        super().__init__(shape, outputs)
        self.spare = nn.Linear(2, 2, bias=False)


class Gated(Plain):
    def __init__(self, shape, outputs):
        super().__init__(shape, outputs)
        nn.init.zeros_(self.second.weight)
        nn.init.zeros_(self.last.weight)


class Projecting(Plain):
    def __init__(self, shape, outputs):
        super().__init__(shape, outputs)
        self.projection = torch.randn(3, 3)

    def features(self, x):
        return super().features(x @ self.projection)


class Tied(Plain):
    def __init__(self, shape, outputs):
        super().__init__(shape, outputs)
        self.third = nn.Linear(8, 8)
        self.third.weight = self.second.weight

    def features(self, x):
        return self.third(super().features(x))


class Decorated(Plain):
    @torch.compile(backend="eager")
    def forward(self, x):
        return self.last(self.features(x))


def wrapped(shape, outputs):
    return torch.compile(Plain(shape, outputs), backend="eager")


def partly_wrapped(shape, outputs):
    model = Plain(shape, outputs)
    model.second = torch.compile(model.second, backend="eager")
    return model


def in_place(shape, outputs):
    model = Plain(shape, outputs)
    model.compile(backend="eager")
    return model


class Table(nn.Module):
    is_sparse = False

    def __init__(self, shape, outputs):
        super().__init__()
        self.words = nn.Embedding(20, 4, sparse=self.is_sparse)
        self.bag = nn.EmbeddingBag(20, 12, sparse=self.is_sparse)
        self.last = nn.Linear(12, outputs)

    def forward(self, x):
        return self.last(self.words(x).flatten(1) + self.bag(x))


class SparseTable(Table):
    is_sparse = True


class SparseState(Plain):
    def __init__(self, shape, outputs):
        super().__init__(shape, outputs)
        self.register_buffer("graph", torch.eye(3).to_sparse())


class Penalised(Plain):
    def forward(self, x):
        return super().forward(x), self.first.weight.norm()


def self_adapted(shape, outputs):
    import peft

    config = peft.LoraConfig(r=2, target_modules=["second"])
    return peft.inject_adapter_in_model(config, Plain(shape, outputs))
