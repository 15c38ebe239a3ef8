"""The kernels on another processor against autograd on this one.

    python -m experiments.aarch64 qemu-aarch64-static -L ROOT ROOT/usr/bin/python3

The command after the module's name is a Python with the light installation, or at least its numpy,
llvmlite, pydantic and psutil. It compiles the kernels itself, and needs no torch.
"""

import pickle
import platform
import subprocess
import sys

import numpy as np

from fedmoo_app.kernels.architecture import Mode
from fedmoo_app.kernels.runtime import CompiledNetwork
from fedmoo_app.protocol.descent import Descent, Stretch

TOLERANCE = 1e-4


def cases():
    import torch

    from benchmarks.models import ordinary_cnn_without_dropout
    from fedmoo_app.kernels.matching import match_architecture
    from fedmoo_app.tasks.networks.models import cnn, lenet, mlp

    shapes = {
        mlp: (13,),
        cnn: (1, 28, 28),
        lenet: (3, 32, 32),
        ordinary_cnn_without_dropout: (3, 8, 8),
    }
    for factory, shape in shapes.items():
        torch.manual_seed(0)
        model, x, y = factory(shape, 10), torch.randn(7, *shape), torch.arange(7)
        tensors = [*model.parameters(), *model.buffers()]
        weights = torch.cat([each.detach().flatten().float() for each in tensors]).numpy()
        architecture = match_architecture(model, shape)
        loss = torch.nn.functional.cross_entropy(model.double().train()(x.double()), y)
        parts = torch.autograd.grad(loss, list(model.parameters()))
        gradient = torch.cat([part.flatten() for part in parts]).numpy()
        samples = x.movedim(1, -1).contiguous().numpy(), y.numpy()
        yield factory.__name__, architecture, weights, samples, loss.item(), gradient


def check(name, architecture, weights, samples, loss, gradient):
    network, found = CompiledNetwork(architecture), np.empty(architecture.parameters, np.float32)
    own_loss = network.cross_entropy_gradient(weights.copy(), *samples, found, Mode.TRAIN)
    change = np.empty_like(weights)
    network.descend(weights, [Stretch(*samples, [7])], Descent("sgd", 1.0), change, as_change=True)
    errors = [
        abs(own_loss - loss) / loss,
        np.linalg.norm(found - gradient) / np.linalg.norm(gradient),
        np.linalg.norm(change[: len(found)] + gradient) / np.linalg.norm(gradient),
    ]
    shown = "loss {:.1e}, gradient {:.1e}, step {:.1e}".format(*errors)
    print(f"{platform.machine()}, {name}: relative errors of {shown}", flush=True)
    assert all(error < TOLERANCE for error in errors)


if __name__ == "__main__":
    if other := sys.argv[1:]:
        command = [*other, "-m", "experiments.aarch64"]
        subprocess.run(command, input=pickle.dumps(list(cases())), check=True)
    else:
        for case in pickle.load(sys.stdin.buffer):
            check(*case)
