import numpy as np
import pytest
import torch
from harness import OneClient, build_model
from torch.nn.functional import cross_entropy

from fedmoo_app import SettingError
from fedmoo_app.protocol.settings import LocalSettings
from fedmoo_app.strategies.augmentation import Augmentation
from fedmoo_app.strategies.local_training import LocalTraining
from fedmoo_app.tasks.networks.calling import NamedTensors

GENERATOR = torch.Generator().manual_seed(0)
BATCHES = [(torch.randn(8, 5, generator=GENERATOR), torch.arange(8) % 3) for _ in range(5)]


@pytest.mark.parametrize("clip", [0, 0.5])
@pytest.mark.parametrize(
    ("name", "oracle", "options"),
    [
        ("sgd", torch.optim.SGD, {"momentum": 0.9, "weight_decay": 0.1}),
        ("adam", torch.optim.Adam, {"weight_decay": 0.1}),
        ("adamw", torch.optim.AdamW, {"weight_decay": 0.5}),
    ],
)
def test_optimisers_follow_torchs(settings_of, name, oracle, options, clip):
    settings = settings_of(optimizer=name, lambda_=0, clip_gradient=clip, **options)
    model = build_model("cnn", (5,), 3)
    optimizer = oracle(model.parameters(), lr=settings.learning_rate, **options)
    for x, y in BATCHES:
        optimizer.zero_grad()
        cross_entropy(model(x), y).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), clip or np.inf)
        optimizer.step()
    expected = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    np.testing.assert_allclose(OneClient(settings, (5,), 3).train(BATCHES), expected, atol=1e-4)


def test_the_rate_warms_up_and_then_follows_a_cosine(settings_of):
    settings = settings_of(schedule="cosine", warmup_rounds=2, num_server_rounds=6, learning_rate=1)
    rates = map(LocalTraining(settings.pick(LocalSettings)).rate, range(1, 7))
    assert list(rates) == pytest.approx([0.5, 1, 1, 0.853553, 0.5, 0.146447], abs=1e-6)


def test_local_steps_run_on_over_epochs(train):
    by_epochs = train(batch_size=20, local_epochs=3)
    by_steps = train(batch_size=20, local_steps=6)
    assert np.array_equal(by_steps.weights, by_epochs.weights)
    assert by_steps.ledger.modelled_seconds == by_epochs.ledger.modelled_seconds
    assert not np.array_equal(train(batch_size=20, local_steps=5).weights, by_epochs.weights)


def augmented(spec, x, y):
    x, y = Augmentation(spec)((NamedTensors.of_dense(x), y), np.random.default_rng(0))
    return x.dense, y


@pytest.mark.parametrize("mask_of", [lambda x: x[..., 0], lambda x: x.movedim(-1, 1), lambda x: x])
@pytest.mark.parametrize("sides", [(6, 7), (4, 5, 6)])
def test_a_mask_moves_with_its_image(sides, mask_of):
    x = torch.randn(20, *sides, 2, generator=GENERATOR)
    moved, mask = augmented("flip, crop:2", x, mask_of(x))
    assert moved.shape == x.shape and not moved.equal(x) and mask.equal(mask_of(moved))


def test_flips_and_crops_are_what_they_say():
    x, y = torch.arange(5.0).expand(200, 5, 5)[..., None], torch.zeros(200)
    rows = {
        spec: {tuple(row) for row in augmented(spec, x, y)[0][:, 0, :, 0].tolist()}
        for spec in ("flip", "crop:1")
    }
    assert rows["flip"] == {(0, 1, 2, 3, 4), (4, 3, 2, 1, 0)}
    assert rows["crop:1"] == {(1, 0, 1, 2, 3), (0, 1, 2, 3, 4), (1, 2, 3, 4, 3)}


@pytest.mark.parametrize(
    "augment", ["flip,crop", "own_code:noisy", "crop,own_code:mixed", "own_code:mixup"]
)
def test_augmentation_follows_the_seed(train, augment):
    one, other = train(augment=augment), train(augment=augment, hosts=3, workers=2)
    assert np.array_equal(one.weights, other.weights)
    assert not np.array_equal(one.weights, train().weights)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"optimizer": "adamw", "momentum": 0.9}, "momentum=0.9: is for optimizer=sgd"),
        ({"local_steps": 3, "local_epochs": 2}, "local-steps=3: and local-epochs=2"),
        ({"weight_decay": 50}, "wipe out"),
        ({"augment": "flip", "input_kind": "table"}, "not for table"),
        ({"augment": "rotate"}, "is not one of flip, crop"),
        ({"augment": "own_code:shrinking", "input_kind": "table"}, "must keep the shape"),
    ],
)
def test_a_clash_is_named(train, changes, message):
    with pytest.raises(SettingError, match=message):
        train(**changes)


def test_a_cosine_cannot_be_stretched_on_resuming(fit):
    folder = fit(schedule="cosine", num_server_rounds=2)["folder"]
    with pytest.raises(SettingError, match=r"num-server-rounds=3.*schedule=cosine"):
        fit(schedule="cosine", num_server_rounds=3, output_dir=folder, resume=True)
