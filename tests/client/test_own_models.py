"""Users' models do as they would in plain torch, or are refused with the reason."""

import copy

import numpy as np
import pytest
import torch
from harness import OneClient, build_model
from torch.nn import functional

from fedmoo_app.base.errors import SettingError
from fedmoo_app.tasks.networks.calling import NamedTensors


def batch_of(size):
    x = torch.randn(size, 6, generator=torch.Generator().manual_seed(size))
    return x, torch.arange(size) % 3


def plain_sgd(model, batches, rate):
    optimizer = torch.optim.SGD(model.parameters(), rate)
    for x, y in batches:
        optimizer.zero_grad()
        functional.cross_entropy(model(x).view(len(y), -1), y).backward()
        optimizer.step()
    return dict(model.state_dict())


def test_tensors_that_forward_replaces_train_and_do_not_reach_the_next_client(settings_of):
    settings = settings_of(model="user_code:Constrained", lambda_=0)
    batches = [batch_of(size) for size in (4, 1, 3)]
    plain = build_model(settings.model, (6,), 3, settings.seed)
    expected = plain_sgd(plain, copy.deepcopy(batches), settings.learning_rate)
    client = OneClient(settings, (6,), 3)
    for _ in range(2):
        trained = client.train(copy.deepcopy(batches))
        flat = torch.cat([tensor.flatten().float() for tensor in expected.values()])
        np.testing.assert_allclose(trained, flat, atol=1e-6)
        assert client.backend.outputs(NamedTensors.of_dense(batch_of(1)[0])).shape == (1, 3)


def test_a_model_that_changes_its_input_leaves_the_reference_samples_alone(settings_of):
    settings = settings_of(model="user_code:Constrained", criteria="reference:1")
    reference = batch_of(5)
    client = OneClient(settings, (6,), 3, reference)
    client.train([batch_of(4)])
    client.local.scalarization.values(
        client.backend.point(client.model.parameters, client.reference)
    )
    assert torch.equal(reference[0], batch_of(5)[0])


def test_batch_norm_takes_its_running_statistics_for_a_lone_sample_only(settings_of):
    settings = settings_of(model="user_code:normed", lambda_=0)
    plain = build_model(settings.model, (6,), 3, settings.seed)
    plain_sgd(plain.eval(), [batch_of(1)], settings.learning_rate)
    expected = plain_sgd(plain.train(), [batch_of(4)], settings.learning_rate)
    client = OneClient(settings, (6,), 3)
    client.train([batch_of(1), batch_of(4)])
    torch.testing.assert_close(client.model.state_dict(), expected)


@pytest.mark.parametrize("model", ["user_code:normed", "user_code:Constrained"])
def test_clients_of_one_sample_train(train_four, model):
    _, records = train_four(model=model, samples_per_client=1)
    assert [(record["failures"], record["skipped"]) for record in records] == [({}, False)] * 2


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("masked", "mask is not finite.*persistent=False"),
        ("Annotated", "_extra_state is no tensor"),
        ("Growing", "steps changes shape"),
    ],
)
def test_state_that_cannot_be_averaged_is_named_before_training(train_four, name, reason):
    with pytest.raises(SettingError, match=reason):
        train_four(model=f"user_code:{name}")
