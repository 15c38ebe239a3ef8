"""A Flower app in the manner of its PyTorch quickstart: FedAvg, and one SuperNode a client.

Unlike the quickstart, a process keeps its model and its data from one message to the next.
"""

import functools
from pathlib import Path

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from safetensors.torch import save_file
from torch.nn import functional

from benchmarks import task
from fedmoo_app.backends.rows import batch_sizes

client = ClientApp()
server = ServerApp()
_model = functools.cache(task.initial_model)


@client.train()
def train(message: Message, context: Context) -> Message:
    settings = task.settings_in(Path(str(context.run_config["folder"])))
    x, y = task.client_tensors(settings)[int(context.node_config["partition-id"])]
    model = _model(settings)
    model.load_state_dict(message.content.array_records["arrays"].to_torch_state_dict())
    optimizer = task.optimizer(settings, model.parameters(), settings.learning_rate)
    for batch in torch.randperm(len(y)).split(batch_sizes(len(y), settings.batch_size)):
        optimizer.zero_grad()
        functional.cross_entropy(model(x[batch]), y[batch]).backward()
        optimizer.step()
    metrics = MetricRecord({"num-examples": len(y)})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


@server.main()
def main(grid: Grid, context: Context) -> None:
    folder = Path(str(context.run_config["folder"]))
    settings = task.settings_in(folder)
    cohort, pool = int(settings.n_sc), settings.num_partitions
    strategy = FedAvg(
        fraction_train=cohort / pool,
        fraction_evaluate=0.0,
        min_train_nodes=cohort,
        min_available_nodes=pool,
    )
    initial = ArrayRecord(task.initial_model(settings).state_dict())
    clock = task.RoundClock(folder / "run")
    result = strategy.start(
        grid,
        initial,
        settings.num_server_rounds,
        # Flower also calls this before the first round.
        evaluate_fn=lambda server_round, _: clock.tick() if server_round else None,
    )
    save_file(result.arrays.to_torch_state_dict(), folder / "run" / task.MODEL_FILE)
