"""A small job of each kind, and a way to interrupt one."""

import numpy as np
import pytest
from tiny_models import (
    image_model,
    language_model,
    pictures,
    questions,
    reviews,
    tagged,
    text_model,
    write_records,
)

from fedmoo_app.server.server import Server

FIXED = {
    **{"num-partitions": 3, "n-ac": 3, "n-sc": 2, "num-server-rounds": 3, "eval-every": 2},
    **{"learning-rate": 0.01, "reference-samples": 6, "lambda": 0.3, "device": "cpu"},
}
JOBS = ["regression", "multilabel", "own task", "signal", "tokens", "text", "lazy", "half"]
JOBS += ["timm head", "hf head", "hf lora"]


def token_job(task, folder):
    is_tagged = task == "token-classification"
    data = write_records(folder / "data.jsonl", (tagged if is_tagged else questions)(90))
    model = (text_model if is_tagged else language_model)(folder / "m")
    return FIXED | {"dataset": data, "task": task, "model": model, "local-steps": 2}


def job(name, folder):
    rng = np.random.default_rng(0)
    x, (texts, moods), (images, colours) = rng.normal(size=(90, 2, 8)), reviews(90), pictures(90)
    table, classes = x[:, 0], x[:, 0, 0] > 0
    arrays, config = {
        "regression": lambda: ((table, 50 + 9 * table[:, :2]), {"task": "regression"}),
        "multilabel": lambda: ((table, table[:, :3] > 0), {"task": "multilabel"}),
        "own task": lambda: ((table, table[:, 0]), {"task": "own_code:Absolute"}),
        "signal": lambda: ((x, classes), {"input-kind": "signal", "augment": "crop"}),
        "tokens": lambda: ((rng.integers(30, size=(90, 4)), classes), {"input-kind": "tokens"}),
        "text": lambda: ((texts, moods), {}),
        "lazy": lambda: ((x, classes), {"dataset": "own_code:jittered"}),
        "half": lambda: ((table, classes), {"model": "own_code:bfloat16"}),
        "timm head": lambda: (
            (images, colours),
            {"model": image_model(folder / "m"), "trainable": "head"},
        ),
        "hf head": lambda: (
            (texts, moods),
            {"model": text_model(folder / "m"), "trainable": "head"},
        ),
        "hf lora": lambda: (
            (texts, moods),
            {"model": text_model(folder / "m"), "trainable": "lora:2"},
        ),
    }[name]()
    np.savez(folder / "data.npz", x=arrays[0], y=arrays[1])
    return FIXED | {"dataset": str(folder / "data.npz")} | config


def run_until_round_two(start, monkeypatch):
    open_round = Server.open_round

    def interrupting(server, transport):
        if server.rounds == 2:
            raise KeyboardInterrupt
        return open_round(server, transport)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Server, "open_round", interrupting)
        start()
