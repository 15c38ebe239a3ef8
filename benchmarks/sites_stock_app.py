"""Flower's FedAvg with federated evaluation, in the manner of its PyTorch quickstart."""

import itertools
import time

import numpy as np
import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from torch import Tensor, nn
from torch.nn import functional

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.flower.handover import Handover
from fedmoo_app.tasks.networks.models import cnn

SITES = 2

client = ClientApp()
server = ServerApp()


def _digits_model() -> nn.Module:
    return cnn((1, 8, 8), 10)


def _opened(message: Message, context: Context, split: str) -> tuple[nn.Module, Tensor, Tensor]:
    torch.set_num_threads(1)
    model = _digits_model()
    model.load_state_dict(message.content.array_records["arrays"].to_torch_state_dict())
    with np.load(str(context.node_config["data-path"])) as data:
        x, y = torch.tensor(data[f"x_{split}"]).float(), torch.tensor(data[f"y_{split}"])
    return model, ((x - x.mean()) / x.std()).reshape(-1, 1, 8, 8), y


@client.train()
def train(message: Message, context: Context) -> Message:
    model, x, y = _opened(message, context, "train")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for batch in torch.split(torch.randperm(len(y)), 32):
        optimizer.zero_grad()
        torch.autograd.backward(functional.cross_entropy(model(x[batch]), y[batch]))
        optimizer.step()
    metrics = MetricRecord({"num-examples": len(y)})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


@client.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    model, x, y = _opened(message, context, "test")
    with torch.no_grad():
        accuracy = (model.eval()(x).argmax(dim=1) == y).float().mean().item()
    metrics = MetricRecord({"num-examples": len(y), "accuracy": accuracy})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)


@server.main()
def main(grid: Grid, context: Context) -> None:
    def count(replies: list[RecordDict], weight: str) -> MetricRecord:
        return MetricRecord({"replies": len(replies)})

    rounds, ticks = int(context.run_config["rounds"]), []
    result = FedAvg(train_metrics_aggr_fn=count, evaluate_metrics_aggr_fn=count).start(
        grid,
        ArrayRecord(_digits_model().state_dict()),
        rounds,
        # Flower calls this before the first round and after each.
        evaluate_fn=lambda *_: ticks.append(time.perf_counter()),
    )
    launcher = Handover.inherited()
    assert launcher is not None
    # FedAvg goes on without failed nodes, which would flatter its time.
    exchanges = [*result.train_metrics_clientapp.values()]
    exchanges += result.evaluate_metrics_clientapp.values()
    if [each["replies"] for each in exchanges] == [SITES] * 2 * rounds:
        launcher.report_summary(
            {"seconds": [end - start for start, end in itertools.pairwise(ticks)]}
        )
    else:
        launcher.report_error(FedmooError("A site failed under stock FedAvg."))
