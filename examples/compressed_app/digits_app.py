"""A plain Flower app in NumPy, with two lines for compression: `flwr run . --stream`."""

import numpy as np
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from sklearn.datasets import load_digits

from fedmoo_app import CompressedGrid, compression_mod

client = ClientApp(mods=[compression_mod])  # The first line.
server = ServerApp()


def samples(context: Context) -> tuple[np.ndarray, np.ndarray]:
    x, y = load_digits(return_X_y=True)
    own = slice(context.node_config["partition-id"], None, context.node_config["num-partitions"])
    return (x[own] / 16).astype(np.float32), y[own]


@client.train()
def train(message: Message, context: Context) -> Message:
    (x, y), (first, second) = samples(context), message.content["arrays"].to_numpy_ndarrays()
    x, y = x[100:], y[100:]
    for batch in np.array_split(np.arange(len(y)), 20):
        hidden = np.maximum(x[batch] @ first, 0)
        errors = hidden @ second - np.eye(10, dtype=np.float32)[y[batch]]
        first -= 0.05 * x[batch].T @ (errors @ second.T * (hidden > 0)) / len(batch)
        second -= 0.05 * hidden.T @ errors / len(batch)
    metrics = MetricRecord({"num-examples": len(y)})
    content = RecordDict({"arrays": ArrayRecord([first, second]), "metrics": metrics})
    return Message(content, reply_to=message)


@client.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    (x, y), (first, second) = samples(context), message.content["arrays"].to_numpy_ndarrays()
    right = (np.maximum(x[:100] @ first, 0) @ second).argmax(axis=1) == y[:100]
    metrics = MetricRecord({"num-examples": len(right), "accuracy": float(right.mean())})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)


@server.main()
def main(grid: Grid, context: Context) -> None:
    rounds, budget_mb = context.run_config["num-server-rounds"], context.run_config["budget-mb"]
    grid = CompressedGrid(grid, budget_mb=budget_mb or None, num_rounds=rounds)  # The second line.
    rng = np.random.default_rng(0)
    layers = [rng.normal(0, 0.05, shape).astype(np.float32) for shape in ((64, 512), (512, 10))]
    result = FedAvg().start(grid, ArrayRecord(layers), rounds)
    print(f"The accuracy is {result.evaluate_metrics_clientapp[rounds]['accuracy']:.3f}.")
