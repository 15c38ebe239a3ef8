"""Layers stay in the mode that the model's author chose, and scoring changes no weight."""

import numpy as np
import pytest
import torch
from harness import OneClient, build_model
from torch import nn
from torch.nn import functional

import fedmoo_app
from fedmoo_app.backends.modes import Modes
from fedmoo_app.tasks.networks.calling import NamedTensors

pytestmark = pytest.mark.slow

IN_EVAL = [
    "backbone_in_eval",
    "frozen_backbone_all_in_eval",
    "trainable_backbone_in_eval",
    "KeepsItsBackboneInEval",
    "convolution_in_eval",
]
IN_TRAINING = ["frozen_backbone_in_training", "all_in_eval"]


@pytest.mark.parametrize("name", [*IN_EVAL, *IN_TRAINING, "Restless"])
def test_how_often_a_run_is_scored_or_resumed_changes_nothing(settings_of, tmp_path, name):
    config = settings_of(
        model=f"user_code:{name}", num_server_rounds=3, samples_per_client=40
    ).as_config()
    hashes = {fedmoo_app.run(config, eval_every=every)["weights_sha256"] for every in (0, 1)}
    fedmoo_app.run(config, eval_every=1, num_server_rounds=2, output_dir=tmp_path)
    resumed = fedmoo_app.run(config, eval_every=1, resume=True, output_dir=tmp_path)
    assert hashes == {resumed["weights_sha256"]}


@pytest.mark.parametrize("name", [*IN_EVAL, *IN_TRAINING])
def test_running_statistics_move_and_travel_only_in_training_mode(train, name):
    run = train(model=f"user_code:{name}", criteria="reference:0.1", num_server_rounds=2)
    state = run.server.model.state_dict(run.weights)
    (count,) = (tensor for key, tensor in state.items() if key.endswith("num_batches_tracked"))
    expected = (4, 33) if name in IN_TRAINING else (0, 0)
    assert (count, run.server.model.layout.buffers) == expected


@pytest.mark.parametrize("name", ["backbone_in_eval", "trainable_backbone_in_eval"])
def test_training_after_scoring_equals_plain_torch(settings_of, name):
    settings = settings_of(model=f"user_code:{name}", lambda_=0)
    x, y = torch.randn(8, 6, generator=torch.Generator().manual_seed(0)), torch.arange(8) % 3
    client = OneClient(settings, (6,), 3)
    client.backend.outputs(NamedTensors.of_dense(x))
    trained = client.train([(x, y)])
    plain = build_model(settings.model, (6,), 3)
    functional.cross_entropy(plain(x), y).backward()
    trainable = [each for each in plain.parameters() if each.requires_grad]
    expected = torch.cat([(each - 0.05 * each.grad).flatten() for each in trainable])
    np.testing.assert_allclose(trained, expected.detach(), atol=1e-6)


def test_in_a_model_in_eval_a_layer_without_parameters_goes_with_its_part():
    head = nn.Sequential(nn.Dropout(), nn.Linear(2, 2))
    model = nn.Sequential(nn.Dropout(), nn.Linear(2, 2).requires_grad_(False), head)
    Modes(model.eval())
    assert [layer.training for layer in (model[0], model[1], *head)] == [False, False, True, True]
