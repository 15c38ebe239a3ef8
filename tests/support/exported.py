"""Runs an export's README as its reader would, and has models that are hard to convert."""

import os
import pickle
import re
import subprocess
import sys

import torch
from own_batches import sequences
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import fedmoo_app

_WITHOUT_FEDMOO = """
import pickle, sys, warnings
sys.modules.update(fedmoo_app=None, torch=None, onnx=None, sklearn=None)
code, calls, given = pickle.load(sys.stdin.buffer)
results, sys.stdout = sys.stdout.buffer, sys.stderr
exec(code, given)
answers = []
for call in calls:
    with warnings.catch_warnings(record=True) as told:
        try:
            answers.append(eval(call, given) | {"warnings": [str(each.message) for each in told]})
        except Exception as error:
            answers.append(str(error))
pickle.dump(answers, results)
"""


def by_readme(folder, *calls, blocks=1, **given):
    """What each call returns after the README's code has run, or else its error's message."""
    readme = (folder / "README.md").read_text(encoding="utf-8")
    code = "".join(re.findall(r"```python\n(.*?)```", readme, re.DOTALL)[:blocks])
    done = subprocess.run(
        [sys.executable, "-I", "-c", _WITHOUT_FEDMOO],
        input=pickle.dumps((code, calls, given)),
        capture_output=True,
        cwd=folder,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
    )
    assert done.returncode == 0, done.stderr.decode()
    return pickle.loads(done.stdout)


class Squashing(nn.Linear):
    """It returns one probability, and takes the batch's size from `len`."""

    def __init__(self, shape, outputs):
        super().__init__(shape[0], 1)

    def forward(self, x):
        return super().forward(x.view(len(x), -1)).sigmoid()


class Branching(Squashing):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


class Drifting(nn.Linear):
    """What torch traces is not what it computes otherwise."""

    def __init__(self, shape, outputs):
        super().__init__(shape[0], outputs)

    def forward(self, x):
        return super().forward(x + torch.compiler.is_compiling())


def padded():
    def collate(items):
        ids, labels = zip(*items, strict=True)
        ids = pad_sequence(ids, batch_first=True)
        return {"ids": ids, "mask": ids > 0, "labels": torch.tensor(labels)}

    return DataLoader(sequences(), collate_fn=collate)


class Masked(nn.Module):
    """It reads long sequences in another way than those of the training data."""

    def __init__(self, shapes, outputs):
        super().__init__()
        self.words = nn.Embedding(10, outputs)

    def forward(self, ids, mask):
        vectors = self.words(ids) * mask[..., None]
        return vectors.sum(dim=1) if ids.shape[1] <= 50 else vectors.mean(dim=1)


class Cautious(fedmoo_app.Task):
    target_kind = "class"

    def loss(self, outputs, targets):
        return nn.functional.cross_entropy(outputs, targets)

    def probabilities(self, outputs):
        return (outputs / 3).softmax(dim=1)
