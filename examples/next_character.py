"""A task, a model and a dataset of your own: predict each next character of a play.

The data are a CSV file with the columns role and text, and each role is a client:

    fedmoo run dataset=next_character:roles data-dir=. partition=site input-kind=tokens \\
        task=next_character:NextCharacter model=next_character:Reader
"""

import csv
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import fedmoo_app

WINDOW, CHARACTERS = 80, 128


class NextCharacter(fedmoo_app.Task):
    target_kind = "whole"
    main_metric = "perplexity"
    higher_is_better = False
    outputs = CHARACTERS

    def loss(self, outputs, targets):
        return functional.cross_entropy(outputs.flatten(0, 1), targets.flatten())

    def predictions(self, outputs):
        return outputs.argmax(dim=2)

    def sums(self, outputs, targets):
        return {
            "characters": targets.numel(),
            "surprise": self.loss(outputs, targets) * targets.numel(),
            "hits": (self.predictions(outputs) == targets).sum(),
        }

    def metrics(self, sums):
        return {
            "perplexity": np.exp(sums["surprise"] / sums["characters"]),
            "accuracy": sums["hits"] / sums["characters"],
        }


class Reader(nn.Module):
    def __init__(self, shape, characters):
        super().__init__()
        self.embedding, self.lstm = nn.Embedding(characters, 16), nn.LSTM(16, 128, batch_first=True)
        self.head = nn.Linear(128, characters)

    def forward(self, ids):
        return self.head(self.lstm(self.embedding(ids))[0])


def roles(path="."):
    """By role, its first four fifths to train on and the rest to test on."""
    lines = defaultdict(list)
    with Path(path, "shakespeare.csv").open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            lines[row["role"]].append(row["text"])
    clients = {}
    for role, spoken in lines.items():
        ids = torch.tensor(list("\n".join(spoken).encode("ascii", "replace")))
        if len(ids) > 5 * WINDOW:
            windows = ids.unfold(0, WINDOW + 1, WINDOW)
            parts = windows.tensor_split([4 * len(windows) // 5])
            clients[role] = tuple(TensorDataset(part[:, :-1], part[:, 1:]) for part in parts)
    return clients
