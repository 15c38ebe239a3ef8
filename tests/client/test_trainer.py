"""What a client draws at random, and the numbers that it reports."""

import contextlib

import numpy as np
import pytest
import torch
from harness import build_model, host_of

from fedmoo_app.backends.samples import Samples
from fedmoo_app.protocol.exchange import Request, Work
from fedmoo_app.runs.setup import set_up
from fedmoo_app.strategies.update_path import UpdatePath
from fedmoo_app.tasks.classification import cross_entropy


def answers(settings, rounds, work):
    """Each round's replies, all to the initial model."""
    setup = set_up(settings)
    with contextlib.closing(host_of(settings, setup.federation.data)) as host:
        return [list(host.answer(Request(n, setup.model.initial_weights, work))) for n in rounds]


@pytest.mark.parametrize(
    ("model", "batch_size", "varies"),
    [("mlp", 1000, False), ("mlp", 8, True), ("user_code:dropping", 1000, True)],
    ids=["nothing random", "batches", "dropout"],
)
def test_each_round_draws_afresh(settings_of, monkeypatch, model, batch_size, varies):
    if batch_size == 1000:
        # One batch in one order, so that only the model can draw.
        monkeypatch.setattr(Samples, "_fetches", lambda _, rows, sizes: [(np.sort(rows), sizes, 0)])
    settings = settings_of(model=model, batch_size=batch_size, learning_rate_decay=1)
    (first,), (second,), (again,) = answers(settings, [1, 2, 1], {0: Work.TRAIN})
    assert np.array_equal(first.update, again.update)
    assert np.array_equal(first.update, second.update) != varies


def test_no_two_uploads_share_their_rounding_noise(settings_of, monkeypatch):
    draws = []
    monkeypatch.setattr(UpdatePath, "upload", lambda *given: draws.append(given[3].random()))
    answers(
        settings_of(samples_per_client=10, codec="dither"),
        [1, 2],
        dict.fromkeys([0, 1], Work.TRAIN),
    )
    assert len(set(draws)) == 4


def test_the_loss_and_the_gradient_norm_are_means_over_the_epochs_before_any_criterion(settings_of):
    settings = settings_of(
        model="mlp",
        local_epochs=3,
        batch_size=1000,
        learning_rate=0.1,
        lambda_=0.5,
        criteria="l2:0.2",
    )
    ((reply,),) = answers(settings, [1], {0: Work.TRAIN | Work.GRADIENT_NORM})

    data = set_up(settings).federation.data
    x, y = Samples(data.dataset, "train", torch.device("cpu")).fetch(data.clients[0].shard.train)
    plain, losses, squares = build_model("mlp", (1, 8, 8), 10), [], []
    # With alpha = 1, the criterion adds 2 * 0.2 * theta to the gradient.
    optimizer = torch.optim.SGD(plain.parameters(), 0.1, weight_decay=0.4)
    for _ in range(3):
        optimizer.zero_grad()
        loss = cross_entropy(plain(x.dense.view(-1, 1, 8, 8)), y)
        loss.backward()
        losses.append(loss.item())
        squares.append(sum(each.grad.square().sum().item() for each in plain.parameters()))
        optimizer.step()
    assert reply.metrics == pytest.approx(
        {"train_loss": np.mean(losses), "gradient_norm": 0.1 * np.mean(squares)}, 1e-4
    )


def test_frozen_tensors_that_come_later_reach_every_worker(settings_of):
    settings = settings_of(model="user_code:Adapted", samples_per_client=10)
    setup, work = set_up(settings), dict.fromkeys(range(4), Work.OBJECTIVE)
    model, objectives = setup.model, []
    other = (2 * model.frozen.view(np.float32)).view(np.uint8)
    for workers in (1, 2):
        host = host_of(settings, setup.federation.data, workers)
        with contextlib.closing(host):
            for values in (model.frozen, other):
                digest = model.layout.frozen_digest(values)
                replies = host.answer(Request(1, model.initial_weights, work, {}, digest, values))
                objectives.append([reply.metrics["objective"] for reply in replies])
    assert objectives[0] != objectives[1] and objectives[2:] == objectives[:2]
