"""Datasets with several inputs or a collate function, and their models, as people write them."""

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset, default_collate

import fedmoo_app


def points(count=120, seed=0):
    x = torch.randn(count, 5, generator=torch.Generator().manual_seed(seed))
    return x, (x[:, 0] + x[:, 4] > 0).long()


def whole():
    return TensorDataset(*points())


def loaded():
    return DataLoader(whole(), batch_size=7, shuffle=True)


def flat():
    x, y = points()
    return TensorDataset(x[:, :2], x[:, 2:], y)


def nested():
    return [((a, b), y) for a, b, y in flat()]


def named(path="0"):
    """In another order than `forward` has them, and with lists as Hugging Face gives them."""
    x, y = points(seed=int(path))
    return [{"b": r[2:].tolist(), "labels": int(c), "a": r[:2]} for r, c in zip(x, y, strict=True)]


def with_names():
    return [item | {"patient": "Jane"} for item in named()]


def wider():
    return [item | {"a": torch.zeros(3)} for item in named()]


def with_wards(path="0"):
    return [item | {"ward": n % 2} for n, item in enumerate(named(path))]


def label_first():
    return [(y, x) for x, y in whole()]


def tuples_of_numbers():
    return [(tuple(x.tolist()), y) for x, y in whole()]


def prices():
    x = points()[0]
    return TensorDataset(x, 500 + 40 * x[:, 0])


def split_by_samplers():
    samplers = SubsetRandomSampler(range(100)), SubsetRandomSampler(range(100, 120))
    return [DataLoader(whole(), sampler=sampler) for sampler in samplers]


def doubled_to_train():
    def collate(items):
        x, y = default_collate(items)
        return 2 * x, y

    return DataLoader(whole(), collate_fn=collate), DataLoader(whole())


class Whole(nn.Linear):
    def __init__(self, shape, classes):
        super().__init__(5, classes)

    def forward(self, x):
        return super().forward(x.clone())


class Two(Whole):
    def forward(self, a, b):
        return super().forward(torch.cat([a, b], dim=1))


class Unpacking(Two):
    def forward(self, batch):
        return super().forward(**batch) if isinstance(batch, dict) else super().forward(*batch)


def sequences(count=96, seed=0):
    """The class is whether the ids are high."""
    rng = torch.Generator().manual_seed(seed)
    labels, lengths = (torch.randint(*each, (count,), generator=rng) for each in ((0, 2), (2, 9)))
    pairs = zip(labels.tolist(), lengths.tolist(), strict=True)
    return [(2 + 4 * y + torch.randint(4, (n,), generator=rng), y) for y, n in pairs]


def by_length(items):
    """It sorts them, and puts time first."""
    ids, labels = zip(*sorted(items, key=lambda item: -len(item[0])), strict=True)
    return pad_sequence(ids), torch.tensor(list(map(len, ids))), torch.tensor(labels)


def sorting(path="0"):
    train, test = sequences(seed=int(path)), sequences(24, seed=9)
    return DataLoader(train, collate_fn=by_length), DataLoader(test, collate_fn=by_length)


def lengths_last():
    return DataLoader(sequences(), collate_fn=lambda b: [by_length(b)[n] for n in (0, 2, 1)])


def unpadded():
    return [{"ids": ids, "mask": ids > 0, "label": y} for ids, y in sequences()]


class Packing(nn.Module):
    def __init__(self, shapes, outputs):
        super().__init__()
        self.embedding, self.gru, self.head = (
            nn.Embedding(10, 6),
            nn.GRU(6, 6),
            nn.Linear(6, outputs),
        )

    def forward(self, ids, lengths):
        return self.head(self.gru(pack_padded_sequence(self.embedding(ids), lengths))[1][0])


def bags():
    def collate(items):
        ids, labels = zip(*items, strict=True)
        offsets = torch.tensor([0, *map(len, ids[:-1])]).cumsum(0)
        return torch.tensor(labels), torch.cat(ids), offsets

    return DataLoader(sequences(), collate_fn=collate)


class Bag(nn.EmbeddingBag):
    def __init__(self, shapes, classes):
        super().__init__(10, classes)


def tagged(path="0"):
    """Each token's tag is its id modulo 3."""

    def collate(items):
        ids = [each for each, _ in items]
        tags = pad_sequence([each % 3 for each in ids], batch_first=True, padding_value=-100)
        lengths = torch.tensor(list(map(len, ids)))
        return {"ids": pad_sequence(ids, batch_first=True), "lengths": lengths, "labels": tags}

    return DataLoader(sequences(seed=int(path)), collate_fn=collate)


class Tagger(Packing):
    def forward(self, ids, lengths):
        packed = pack_padded_sequence(self.embedding(ids), lengths, True, enforce_sorted=False)
        return self.head(pad_packed_sequence(packed, batch_first=True)[0])


class Tagging(fedmoo_app.Task):
    target_kind, main_metric = "whole", "accuracy"

    def loss(self, outputs, targets):
        return functional.cross_entropy(outputs.flatten(0, 1), targets.flatten())

    def predictions(self, outputs):
        return outputs.argmax(dim=2)

    def sums(self, outputs, targets):
        return {"tokens": (targets >= 0).sum(), "hits": (outputs.argmax(dim=2) == targets).sum()}

    def metrics(self, sums):
        return {"accuracy": sums["hits"] / sums["tokens"]}


def padded_with_ones(items):
    ids, labels = zip(*items, strict=True)
    return pad_sequence(ids, batch_first=True, padding_value=1), torch.tensor(labels)


def ended():
    """Each text ends in the id 2."""
    items = [(torch.cat([ids + 1, torch.tensor([2])]), y) for ids, y in sequences()]
    return DataLoader(items, collate_fn=padded_with_ones)


def ended_and_padded():
    return DataLoader(
        TensorDataset(*padded_with_ones(ended().dataset)), collate_fn=padded_with_ones
    )


class AtTheEnd(Packing):
    """It reads each text's state at its one end token, as BART does."""

    def forward(self, ids):
        states = self.gru(self.embedding(ids.clamp(max=9)).transpose(0, 1))[0].transpose(0, 1)
        return self.head(states[ids == 2].view(len(ids), 6))


def equally_long(length):
    return [(torch.arange(2, 2 + length), torch.ones(3), n % 2) for n in range(40)]


def with_a_padded_and_a_stacked_input(path):
    def collate(items):
        ids, measures, labels = zip(*items, strict=True)
        lengths = torch.tensor(list(map(len, ids)))
        padded = pad_sequence(ids, batch_first=True)
        return padded, lengths, torch.stack(measures), torch.tensor(labels)

    return DataLoader(equally_long(int(path)), collate_fn=collate)


def dated():
    x, y = points()
    return TensorDataset(x, 2000 + torch.arange(len(y)) % 20, y)


def dated_in_floats():
    x, years, y = dated().tensors
    return TensorDataset(x, years.float(), y)


def with_a_trial_item():
    data = dated_in_floats()
    data.trial_item = torch.tensor([0.5, -1, 0, 2, 1]), torch.tensor(2003.0), 0
    return data


class ByYear(Whole):
    def __init__(self, shapes, classes):
        super().__init__(shapes, classes)
        self.years = nn.Embedding(20, classes)

    def forward(self, x, year):
        return super().forward(x) + self.years(year.long() - 2000)


def tokenized():
    import transformers
    from tokenizers import Tokenizer, models

    words = Tokenizer(models.WordLevel({"[PAD]": 0}, "[PAD]"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]")
    items = [{"text": "a", "input_ids": ids.tolist(), "label": y} for ids, y in sequences()]
    return DataLoader(items, collate_fn=transformers.DataCollatorWithPadding(tokenizer))


def bert(shapes, classes):
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.BertConfig(vocab_size=10, num_hidden_layers=1, **sizes)
    return transformers.BertForSequenceClassification(config)
