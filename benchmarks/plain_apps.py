"""Three plain Flower apps with FedAvg, for `benchmarks.any_app`. The run config picks one.

Two lines, marked below, are all that they have of fedmoo. The float16 and 8-bit baselines round
every model in both directions, and count the bytes that this would take.
"""

import functools
import itertools
import json
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from torch import Tensor, nn
from torch.nn import functional

from fedmoo_app import CompressedGrid, compression_mod

BERT = "google/bert_uncased_L-2_H-128_A-2"
# The batch size, the batches that a node trains on in a round, and the first learning rate.
WORK = {"cnn": (32, 8, 0.03), "resnet18": (16, 4, 0.06), "bert": (16, 4, 5e-4)}


def build(name: str) -> nn.Module:
    if name == "resnet18":
        from torchvision.models import resnet18

        # With its pooling layer, small images would leave most of the weights without a gradient.
        model = resnet18(num_classes=10)
        model.conv1, model.maxpool = nn.Conv2d(1, 64, 7, 2, 3, bias=False), nn.Identity()
        return model
    if name == "bert":
        from transformers import BertForSequenceClassification

        return BertForSequenceClassification.from_pretrained(BERT, num_labels=2)
    return nn.Sequential(
        *(nn.Conv2d(1, 8, 5, 2, 2), nn.ReLU(), nn.Conv2d(8, 16, 3, 2, 1), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 10)),
    )


built = functools.cache(build)


def logits(model: nn.Module, x: Tensor) -> Tensor:
    if x.dtype == torch.uint8:
        return model((x.float() - 64) / 80)
    x = x[:, : int((x > 0).sum(dim=1).max())]
    return model(x, attention_mask=x > 0).logits


def load(config: Any, part: str) -> tuple[Tensor, Tensor]:
    with np.load(config["data"]) as data:
        return torch.tensor(data[f"x_{part}"]), torch.tensor(data[f"y_{part}"]).long()


@torch.no_grad()
def score(model: nn.Module, x: Tensor, y: Tensor) -> dict[str, float]:
    outputs = torch.cat([logits(model.eval(), batch) for batch in x.split(100)])
    return {
        "accuracy": round((outputs.argmax(dim=1) == y).float().mean().item(), 4),
        "loss": round(functional.cross_entropy(outputs, y).item(), 5),
    }


def rounded(record: ArrayRecord, method: str) -> tuple[ArrayRecord, int]:
    """Return the model after float16, or after 256 even levels for each tensor, and its bytes."""
    arrays, nbytes = {}, 0
    for name, array in record.items():
        values = array.numpy()
        nbytes += len(name) + len(array.data)
        if values.dtype == np.float32 and method == "float16":
            values, nbytes = torch.tensor(values).half().float().numpy(), nbytes - 2 * values.size
        elif values.dtype == np.float32:
            low, step = values.min(), np.ptp(values) / 255 or np.float32(1)
            values, nbytes = (
                low + step * np.rint((values - low) / step),
                nbytes - 3 * values.size + 8,
            )
        arrays[name] = Array(np.asarray(values))
    return ArrayRecord(arrays), nbytes


def baseline_mod(message: Message, context: Context, call_next: Callable[..., Message]) -> Message:
    if (method := context.run_config["method"]) not in ("float16", "8-bit"):
        return call_next(message, context)
    model, down = rounded(message.content["arrays"], method)
    message.content = RecordDict({**message.content, "arrays": model})
    reply = call_next(message, context)
    reply.content["arrays"], up = rounded(reply.content["arrays"], method)
    reply.content["metrics"]["bytes"] = down + up
    return reply


client = ClientApp(mods=[compression_mod, baseline_mod])  # The first line.
server = ServerApp()


@client.train()
def train(message: Message, context: Context) -> Message:
    torch.set_num_threads(1)
    config, number = context.run_config, message.content["config"]["server-round"]
    node = int(context.node_config.get("partition-id", context.node_config.get("name")))
    model, (x, y) = built(config["app"]).train(), load(config, str(node))
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    torch.manual_seed(config["seed"] * 10**6 + number * 1000 + node)
    size, batches, rate = WORK[config["app"]]
    rate *= 1 - (number - 1) / config["rounds"]
    if config["app"] == "bert":
        optimizer = torch.optim.AdamW(model.parameters(), rate, fused=True)
    else:
        optimizer = torch.optim.SGD(model.parameters(), rate, momentum=0.9, fused=True)
    for batch in torch.randperm(len(y)).split(size)[: config["batches"] or batches]:
        optimizer.zero_grad()
        functional.cross_entropy(logits(model, x[batch]), y[batch]).backward()
        optimizer.step()
    metrics = MetricRecord({"num-examples": len(y), "node": node})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


class CountingFedAvg(FedAvg):
    """It averages in the order of the nodes, so that every engine gives the same weights."""

    nbytes = 0

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> Any:
        replies = list(replies)
        # FedAvg would go on without a failed node, which would flatter its bytes and its time.
        if errors := [each.error.reason for each in replies if each.has_error()]:
            raise RuntimeError(errors[0])
        replies.sort(key=lambda each: each.content["metrics"]["node"])
        for content in (each.content for each in replies):
            self.nbytes += content["metrics"].get("bytes", 2 * content["arrays"].count_bytes())
        return super().aggregate_train(server_round, replies)


@server.main()
def main(grid: Grid, context: Context) -> None:
    config, ticks = context.run_config, []
    torch.set_num_threads(1)
    torch.manual_seed(config["seed"])
    model, rounds, nodes = build(config["app"]), config["rounds"], config["nodes"]
    initial = ArrayRecord(model.state_dict())
    if config["method"] in ("default", "budget"):
        hundredth = 2 * nodes * rounds * initial.count_bytes() / 100 / 1e6
        budget_mb = hundredth if config["method"] == "budget" else None
        grid = CompressedGrid(grid, budget_mb, rounds)  # The second line.
    strategy = CountingFedAvg(1.0, 0.0, min_train_nodes=nodes, min_available_nodes=nodes)
    # Flower calls evaluate_fn before the first round and after each.
    result = strategy.start(
        grid, initial, rounds, evaluate_fn=lambda *_: ticks.append(time.perf_counter())
    )
    model.load_state_dict(result.arrays.to_torch_state_dict())
    traffic = getattr(grid, "traffic", None)
    figures = {
        "validation": score(model, *load(config, "validation")),
        "test": score(model, *load(config, "test")),
        "bytes": traffic.total_bytes if traffic else strategy.nbytes,
        "down_bytes": traffic.down_bytes if traffic else strategy.nbytes // 2,
        "float32_bytes": 2 * nodes * rounds * initial.count_bytes(),
        "seconds": [round(end - start, 3) for start, end in itertools.pairwise(ticks)],
    }
    Path(config["output"]).write_text(json.dumps(figures))
