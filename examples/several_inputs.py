"""Data as a PyTorch user holds them: dicts with two inputs, one of which varies in length.

fedmoo run dataset=several_inputs:loaders model=several_inputs:Readmission optimizer=adam
"""

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, default_collate

CODES, PADDING = 20, 0


def patients(count):
    """Made-up histories of diagnosis codes. Risk rises with the share of high codes, and age."""
    for _ in range(count):
        codes, age = torch.randint(1, CODES, (int(torch.randint(2, 12, ())),)), torch.randn(1)
        risk = 4 * ((codes >= CODES // 2).float().mean() - 0.5) + age
        yield {"codes": codes, "age": age, "label": int(risk > 0)}


def collate(items):
    batch = default_collate([{"age": item["age"], "label": item["label"]} for item in items])
    codes = [item["codes"] for item in items]
    return batch | {"codes": pad_sequence(codes, batch_first=True, padding_value=PADDING)}


def loaders():
    return [DataLoader(list(patients(count)), collate_fn=collate) for count in (1200, 300)]


class Readmission(nn.Module):
    def __init__(self, shapes, classes):
        super().__init__()
        self.embedding = nn.EmbeddingBag(CODES, 8, padding_idx=PADDING)
        self.head = nn.Linear(8 + shapes["age"][0], classes)

    def forward(self, codes, age):
        return self.head(torch.cat([self.embedding(codes), age], dim=1))
