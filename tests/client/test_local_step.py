"""A client's update against the formulas, worked without the code under test."""

import numpy as np
import pytest
import torch
from harness import OneClient, build_model, classification, simulated
from torch.nn import functional
from torch.nn.utils import parameters_to_vector

from fedmoo_app.backends.rows import batch_sizes
from fedmoo_app.backends.samples import Samples
from fedmoo_app.tasks.classification import cross_entropy
from fedmoo_app.tasks.objectives import build_objective

CPU = torch.device("cpu")


def test_two_steps_worked_by_hand(settings_of):
    # alpha = 0.5 / (0.5 * 2) = 0.5. From theta = (1, 2) with data at (0, 4):
    # step 1: g = (1, -2) + 0.5 * (0.2 * (1, 2) + 0)                = (1.1, -1.8)
    # step 2: g = (0.89, -1.82) + 0.5 * ((0.178, 0.436) + (-0.11, 0.18)) = (0.924, -1.512)
    settings = settings_of(
        model="user_code:location", lambda_=0.5, criteria="l2:0.1,proximal:0.5", learning_rate=0.1
    )
    client = OneClient(settings, (2,), 2)
    batch = torch.tensor([[0.0, 4.0]]), torch.tensor([0])
    objective = build_objective("user_code:half_square", client.backend.task, np.ones(2))
    assert client.train([batch, batch], objective) == pytest.approx([0.7976, 2.3312], abs=1e-6)


@pytest.mark.parametrize("model", ["cnn", "user_code:Viewing"])
@pytest.mark.parametrize(("optimizer", "rate"), [("sgd", 0.05), ("adam", 0.001)])
@pytest.mark.parametrize("objective", ["cross-entropy", "focal:2"])
def test_training_equals_autograd_on_the_stated_objective(
    settings_of, model, optimizer, rate, objective
):
    criteria = "l2:0.01,l1:0.001,proximal:0.5,reference:0.3"
    settings = settings_of(
        model=model, optimizer=optimizer, learning_rate=rate, lambda_=0.6, criteria=criteria
    )
    samples = Samples(simulated(settings).data.dataset, "train", CPU)
    batches = list(samples.batches(np.arange(48), [16, 16, 16]))
    reference = samples.fetch(np.arange(100, 120))
    client = OneClient(settings, (1, 8, 8), 10, reference)
    anchor = client.model.parameters.clone()
    client.train(batches, build_objective(objective, client.backend.task, np.ones(10)))

    plain = build_model(model, (1, 8, 8), 10)
    trainable = [parameter for parameter in plain.parameters() if parameter.requires_grad]
    stepper = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam}[optimizer](trainable, lr=rate)
    for x, y in batches:
        theta = parameters_to_vector(trainable)
        losses = functional.cross_entropy(plain(x.dense.view(-1, 1, 8, 8)), y, reduction="none")
        if objective == "focal:2":
            losses = (1 - torch.exp(-losses)) ** 2 * losses
        shared = functional.cross_entropy(plain(reference[0].dense.view(-1, 1, 8, 8)), reference[1])
        total = (
            0.01 * theta.square().sum()
            + 0.001 * theta.abs().sum()
            + 0.5 * (theta - anchor).square().sum()
            + 0.3 * shared
        )
        stepper.zero_grad()
        (losses.mean() + 0.6 / (0.4 * 4) * total).backward()
        stepper.step()
    expected = parameters_to_vector(trainable).detach()
    assert (expected - anchor).abs().max() > 1e-3
    torch.testing.assert_close(client.model.parameters, expected, atol=2e-5, rtol=0)


def test_class_weighted_counts_each_held_class_equally():
    logits = torch.tensor([[2.0, 0, 0], [1.0, 0, 0], [0.5, 0, 0], [0.0, 3, 0]])
    labels = torch.tensor([0, 0, 0, 1])
    by_class = [cross_entropy(logits[:3], labels[:3]), cross_entropy(logits[3:], labels[3:])]
    weighted = build_objective("class-weighted", classification(3), np.array([3, 1, 0]))(
        logits, labels
    )
    assert weighted.item() == pytest.approx(sum(by_class).item() / 2)


@pytest.mark.parametrize(
    ("samples", "size", "expected"),
    [(50, 10, [10] * 5), (100, 32, [25] * 4), (33, 32, [17, 16]), (5, 32, [5]), (1, 1, [1])],
)
def test_an_epoch_is_cut_into_equal_batches(samples, size, expected):
    assert batch_sizes(samples, size) == expected
