"""Against the papers' own equations, written out with every message that they send."""

import numpy as np
import pytest
import torch
from torch import nn

from fedmoo_app import SettingError
from fedmoo_app.protocol.exchange import Work

RATE, STEPS = 0.1, 4
SETTINGS = {
    **{"model": "own_methods:softmax", "partition": "dirichlet:0.3", "samples_per_client": 0},
    **{"num_partitions": 4, "n_ac": 4, "selector": "uniform", "lambda_": 0, "batch_size": 10**4},
    **{"local_epochs": STEPS, "learning_rate": RATE},
}


def gradients_of(run):
    """Each client's full-batch gradient, as a function of the flat weights."""
    data = run.job.federation.data

    def of(rows):
        x, y = data.dataset.raw("train", rows)
        x = torch.from_numpy(data.dataset.standardised(x)).flatten(1).double()

        def gradient(weights):
            theta = torch.tensor(weights, requires_grad=True)
            logits = x @ theta[:-10].view(10, -1).T + theta[-10:]
            return torch.autograd.grad(nn.functional.cross_entropy(logits, torch.tensor(y)), theta)[
                0
            ].numpy()

        return gradient

    sizes = run.job.federation.roster.sizes
    return [of(each.shard.train) for each in data.clients.values()], sizes / sizes.sum()


def cohorts(run):
    return [list(map(int, record["cohort"])) for record in run.records]


@pytest.mark.parametrize("n_sc", [4, 2])
def test_scaffold_is_algorithm_1_with_option_ii(train, n_sc):
    run = train(**SETTINGS, n_sc=n_sc, correction="scaffold")
    gradients, shares = gradients_of(run)
    x = run.server.model.initial_weights.astype(float)
    c, controls = np.zeros_like(x), np.zeros((4, len(x)))
    for cohort in cohorts(run):
        moves, changes = [], []
        for i in cohort:
            y = x.copy()
            for _ in range(STEPS):
                y -= RATE * (gradients[i](y) - controls[i] + c)
            new = controls[i] - c + (x - y) / (STEPS * RATE)
            moves.append(y - x)
            changes.append(new - controls[i])
            controls[i] = new
        x = x + np.average(moves, axis=0, weights=shares[cohort])
        c = c + shares[cohort] @ changes
    np.testing.assert_allclose(run.weights, x, atol=1e-5)


@pytest.mark.parametrize("n_sc", [4, 2])
def test_feddyn_is_algorithm_1(train, n_sc):
    run, alpha = train(**SETTINGS, n_sc=n_sc, correction="feddyn:0.3"), 0.3
    gradients, shares = gradients_of(run)
    theta = run.server.model.initial_weights.astype(float)
    h, last_gradients = np.zeros_like(theta), np.zeros((4, len(theta)))
    for cohort in cohorts(run):
        ends = []
        for k in cohort:
            own = theta.copy()
            for _ in range(STEPS):
                own -= RATE * (gradients[k](own) - last_gradients[k] + alpha * (own - theta))
            last_gradients[k] -= alpha * (own - theta)
            ends.append(own)
        h = h - alpha * shares[cohort] @ (np.array(ends) - theta)
        theta = np.average(ends, axis=0, weights=shares[cohort]) - h / alpha
    np.testing.assert_allclose(run.weights, theta, atol=1e-5)


@pytest.mark.parametrize("codec", ["float32", "dither:4", "lattice", "lattice:0.01"])
def test_the_control_variate_goes_through_the_codec_and_stays_the_clients_mean(train, codec):
    run = train(correction="scaffold", codec=codec, downlink_codec=codec, downlink="selected")
    state, pool = run.server.state(), run.server.selector.pool
    memories = [each["memory"] for each in state["client_state"].values()]
    np.testing.assert_allclose(
        np.sum(memories, 0) / len(pool), state["memories"]["mean"], atol=1e-6
    )
    sent = run.exchanges[-2][0].message_bytes
    assert sent == run.weights.nbytes if codec == "float32" else sent < run.weights.nbytes / 6


@pytest.mark.parametrize("downlink", ["selected", "broadcast"])
def test_only_the_clients_that_train_pay_for_it(train, downlink):
    plain, corrected = (train(correction=each, downlink=downlink) for each in ("", "scaffold"))
    assert corrected.ledger.total_bytes - plain.ledger.total_bytes == 7 * 2 * plain.weights.nbytes
    assert (
        train(correction="feddyn", downlink=downlink).ledger.total_bytes == plain.ledger.total_bytes
    )
    request = corrected.exchanges[3][0]
    idle = [client for client, work in request.work.items() if Work.TRAIN not in work]
    assert request.message_bytes and not request.only(idle).message_bytes


def test_a_paced_run_counts_it(train):
    run = train(correction="scaffold", codec="lattice", downlink_codec="lattice", pace_mb=0.25)
    assert run.server.rounds == 7 and 0.85 * 250_000 < run.ledger.total_bytes <= 250_000


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"correction": "scaffold", "optimizer": "adam"}, "reads updates as steps of SGD"),
        ({"correction": "feddyn", "personalise": "head"}, "keeps parameters local, and correction"),
        ({"correction": "feddyn:0"}, "an alpha above 0"),
    ],
)
def test_a_clash_is_named(train, changes, message):
    with pytest.raises(SettingError, match=message):
        train(**changes)
