"""Users' models whose layers take other paths on a GPU than on the CPU."""

import torch
from torch import nn


class Recurrent(nn.Module):
    kind = nn.LSTM

    def __init__(self, shape, outputs):
        super().__init__()
        self.inlet = nn.Linear(shape[0], 5)
        self.layers = self.kind(5, 7, 2, batch_first=True, bidirectional=True)
        self.head = nn.Linear(14, outputs)

    def forward(self, x):
        return self.head(self.layers(self.inlet(x.transpose(1, 2)))[0][:, -1])


class Flattening(Recurrent):
    kind = nn.GRU

    def forward(self, x):
        self.layers.flatten_parameters()
        return super().forward(x)


class Attending(nn.Module):
    def __init__(self, shape, outputs):
        super().__init__()
        self.embedding, self.head = nn.Embedding(30, 16, padding_idx=0), nn.Linear(16, outputs)
        self.layer = nn.TransformerEncoderLayer(16, 2, 16, dropout=0.0, batch_first=True)

    def forward(self, ids):
        return self.head(self.layer(self.embedding(ids)).mean(dim=1))


class PaddingUnseen(nn.Module):
    """It looks up its vectors by a function that no mode of fedmoo's mends."""

    def __init__(self, shape, outputs):
        super().__init__()
        self.table = nn.Parameter(torch.randn(30, outputs))

    def forward(self, ids):
        return torch.embedding(self.table, ids, 0).mean(dim=1)
