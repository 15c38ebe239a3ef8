"""FedAvg without Flower. Only the bytes `down` and `up` pass between the server and a client."""

import numpy as np

from fedmoo_app import ClientCodec, ServerCodec

rng = np.random.default_rng(0)
truth = rng.normal(size=(200, 50)).astype(np.float32)
inputs = {name: rng.normal(size=(500, 200)).astype(np.float32) for name in ("north", "south")}


def train(model: dict[str, np.ndarray], x: np.ndarray) -> dict[str, np.ndarray]:
    """One step of least squares."""
    return {"weights": model["weights"] - 0.1 * x.T @ (x @ (model["weights"] - truth)) / len(x)}


model = {"weights": np.zeros_like(truth)}
server, clients = ServerCodec(), {name: ClientCodec() for name in inputs}
sent = plain = 0
for _ in range(50):
    replies = []
    for name, client in clients.items():
        down = server.encode(model, name)
        up = client.encode(train(client.decode(down), inputs[name]))
        replies.append(server.decode(up, name))
        sent, plain = sent + len(down) + len(up), plain + 2 * truth.nbytes
    model = {"weights": np.mean([reply["weights"] for reply in replies], axis=0)}

error = np.linalg.norm(model["weights"] - truth) / np.linalg.norm(truth)
print(f"The relative error is {error:.3f}, after {sent:,} bytes in place of {plain:,}.")
