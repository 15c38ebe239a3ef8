"""An app of Flower's legacy API, for `wire_grid`'s model."""

from flwr.app import Context, RecordDict
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.server import Server, ServerAppComponents, ServerConfig, SimpleClientManager
from flwr.server import strategy as legacy
from flwr.serverapp import ServerApp
from wire_grid import model, stepped


class LegacyClient(NumPyClient):
    def __init__(self, node, train):
        self._node, self._train = node, train

    def get_parameters(self, config):
        return list(model().values())

    def fit(self, parameters, config):
        arrays = dict(zip(model(), parameters, strict=True))
        return list(self._train(arrays, self._node).values()), 1, {"note": "trained"}

    def evaluate(self, parameters, config):
        return 0.0, 1, {}


def legacy_app(*mods, train=stepped):
    return ClientApp(lambda context: LegacyClient(context.node_id, train).to_client(), list(mods))


class OrderedFedAvg(legacy.FedAvg):
    """Flower adds the replies in any order, and the sum's last bits seed the later rounding."""

    def aggregate_fit(self, number, results, failures):
        return super().aggregate_fit(number, sorted(results, key=lambda r: r[0].cid), failures)


def legacy_strategy(models, **options):
    def keep(number, parameters, config):
        models.append(dict(zip(model(), parameters, strict=True)))

    return OrderedFedAvg(evaluate_fn=keep, min_available_clients=4, **options)


def run_legacy(grid, made, rounds, threads=1):
    """With several threads, a message's share of the budget depends on which comes first."""
    server = Server(client_manager=SimpleClientManager(), strategy=made)
    server.set_max_workers(threads)
    parts = ServerAppComponents(server=server, config=ServerConfig(rounds))
    ServerApp(server_fn=lambda context: parts)(grid, Context(1, 1, {}, RecordDict(), {}))
