"""What every backend owes its callers."""

import pytest
import torch
from harness import OneClient
from torch.nn import functional

from fedmoo_app.backends import build
from fedmoo_app.backends.autograd import Autograd
from fedmoo_app.backends.compiled import Compiled
from fedmoo_app.tasks.classification import cross_entropy
from fedmoo_app.tasks.networks.calling import NamedTensors

X, Y = torch.linspace(-2, 2, 30).view(5, 6), torch.arange(5) % 3


@pytest.fixture(params=[Compiled, Autograd])
def backend(request, settings_of, monkeypatch):
    monkeypatch.setattr(build, "BACKENDS", [request.param])
    return OneClient(settings_of(model="mlp"), (6,), 3).backend


def smoothed(logits, labels):
    return functional.cross_entropy(logits, labels, label_smoothing=0.5)


@pytest.mark.parametrize("objective", [cross_entropy, smoothed])
def test_a_gradient_comes_with_its_objectives_value(backend, objective):
    value = backend.gradient(
        NamedTensors.of_dense(X), Y, objective, torch.empty_like(backend.model.parameters)
    )
    assert float(value) == pytest.approx(objective(backend.model.module(X), Y).item(), 1e-5)


def test_a_tally_covers_every_chunk(backend):
    tally = backend.tally(
        iter([(NamedTensors.of_dense(X[:2]), Y[:2]), (NamedTensors.of_dense(X[2:]), Y[2:])])
    )
    assert (tally.samples, tally.sums["actual"]) == (5, [2, 2, 1])
    assert tally.loss_sum == pytest.approx(
        5 * cross_entropy(backend.outputs(NamedTensors.of_dense(X)), Y).item(), 1e-5
    )


def test_the_log_names_the_backend_and_why_no_faster_one(fit):
    assert "Backend: compiled kernels, on the CPU." in fit(num_server_rounds=1)["log"]
    log = fit(num_server_rounds=1, model="mlp", trainable="lora:2")["log"]
    assert "autograd, on the CPU; not compiled kernels, as the model has frozen parameters" in log


def test_kernels_that_do_not_compile_give_way_to_autograd(fit, monkeypatch, caplog):
    def refusing(*_):
        raise PermissionError("no executable memory")

    monkeypatch.setattr("fedmoo_app.kernels.library.machine_code", refusing)
    assert "they cannot be compiled here" in fit(num_server_rounds=1)["log"]
    assert "no executable memory" in caplog.text


@pytest.mark.parametrize(
    "changes",
    [
        {"local_epochs": 2, "criteria": "l2:0.1,l1,proximal", "momentum": 0.5},
        {"local_steps": 7, "batch_size": 9, "personalise": "batchnorm"},
        {"objectives": "focal:2", "criteria": "reference:1", "augment": "flip"},
    ],
    ids=str,
)
def test_kernels_and_autograd_train_batch_norm_alike(train, monkeypatch, changes):
    config = {"model": "user_code:normed", "num_server_rounds": 2} | changes
    compiled = train(**config)
    assert type(compiled.hosts[0].backend) is Compiled
    monkeypatch.setattr(build, "BACKENDS", [Autograd])
    torch.testing.assert_close(compiled.weights, train(**config).weights, rtol=1e-4, atol=2e-5)
