"""Whole runs on problems whose answers are known in closed form."""

import numpy as np
import pytest
from harness import simulated

pytestmark = pytest.mark.slow

QUADRATIC = {
    "model": "user_code:location",
    "objectives": "user_code:half_square",
    "validation_fraction": 0,
    "batch_size": 1000,
    "learning_rate": 0.2,
    "num_server_rounds": 70,
    "eval_every": 0,
}


@pytest.fixture
def clusters(tmp_path):
    """One class a client, each around a centre of its own."""

    def write(clients):
        rng = np.random.default_rng(clients)
        y = np.repeat(np.arange(clients), 6)
        x = rng.normal(size=(clients, clients))[y] + 0.1 * rng.normal(size=(len(y), clients))
        path = tmp_path / "clusters.npz"
        # A class that no client holds moves the scaling, so the clients' mean is not simply 0.
        x[-6:] += 5
        np.savez(path, x_train=x, y_train=y, x_test=x, y_test=y)
        return {
            "dataset": str(path),
            "partition": "labels:" + "/".join(map(str, range(clients - 1))),
            **dict.fromkeys(["num_partitions", "n_ac", "n_sc"], clients - 1),
        }

    return write


def clients_centres(settings):
    hosted = simulated(settings).data
    x = hosted.dataset.standardised(hosted.dataset.x_train)
    return np.array([x[client.shard.train].mean(axis=0) for client in hosted.clients.values()])


@pytest.mark.parametrize("clients", [2, 5])
@pytest.mark.parametrize("mix", [0.0, 0.3, 0.8])
@pytest.mark.parametrize(
    ("criteria", "to_zero", "to_three"),
    [
        ("l2:0.4", 0.4, 0.0),
        ("l2:0.4,user_code:near_threes:0.25", 0.4, 0.25),
        ("l2:0.4,l2:0.1,user_code:near_threes:0.25", 0.5, 0.25),
    ],
)
def test_converges_to_the_scalarized_minimiser(
    train_four, settings_of, clusters, clients, mix, criteria, to_zero, to_three
):
    config = QUADRATIC | clusters(clients + 1) | {"lambda_": mix, "criteria": criteria}
    server, _ = train_four(**config)
    centre = clients_centres(settings_of(**config)).mean(axis=0)
    # Zero gradient of (1 - lambda)/M sum |theta - c_i|^2 / 2 + lambda/N sum S_j.
    share = 2 * mix / len(criteria.split(","))
    expected = ((1 - mix) * centre + share * to_three * 3) / (
        1 - mix + share * (to_zero + to_three)
    )
    assert server.weights == pytest.approx(expected, abs=1e-4)


def test_the_criterion_falls_and_the_clients_loss_rises_with_lambda(train_four, clusters):
    config = QUADRATIC | clusters(4) | {"criteria": "l2:0.2"}
    lasts = [train_four(**config, lambda_=mix)[1][-1] for mix in (0, 0.25, 0.5, 0.75, 0.9)]
    assert (np.diff([last["criteria"]["l2:0.2"] for last in lasts]) < 0).all()
    assert (np.diff([last["objective"] for last in lasts]) > 0).all()


@pytest.mark.parametrize("selector", ["uniform", "cost-aware"])
def test_priorities_weight_the_objectives(train_four, settings_of, clusters, selector):
    config = QUADRATIC | clusters(4) | {"lambda_": 0, "priorities": "1/1/6", "selector": selector}
    expected = np.average(clients_centres(settings_of(**config)), axis=0, weights=[1, 1, 6])
    assert train_four(**config)[0].weights == pytest.approx(expected, abs=1e-4)


def test_chebyshev_reaches_the_concave_middle_that_weighted_sums_miss(train_four, tmp_path):
    x, y = np.zeros((8, 2)), np.arange(8) % 2
    np.savez(tmp_path / "origin.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    config = QUADRATIC | {
        "dataset": str(tmp_path / "origin.npz"),
        "objectives": "user_code:well_at_data",
        "criteria": "user_code:well_at_one",
        "num_server_rounds": 3,
        "local_epochs": 150,
        "learning_rate": 0.1,
        **dict.fromkeys(["num_partitions", "n_ac", "n_sc"], 1),
    }

    def place(**changes):
        last = train_four(**config, **changes)[1][-1]
        return last["objective"], last["criteria"]["user_code:well_at_one"]

    for mix in (0.1, 0.3, 0.5, 0.7):
        assert min(place(lambda_=mix)) < 0.1
    # Halfway between the wells, both are 1 - exp(-2 * 0.6^2).
    middle = 1 - np.exp(-0.72)
    assert place(lambda_=0.5, scalarization="chebyshev:0.02") == pytest.approx(
        (middle, middle), abs=0.01
    )


def test_nesterov_with_a_decaying_rate_worked_by_hand(train_four, settings_of, clusters):
    config = QUADRATIC | clusters(3) | {"lambda_": 0, "num_server_rounds": 2}
    server, _ = train_four(**config, aggregator="nesterov:0.5", learning_rate_decay=0.25)
    centre = clients_centres(settings_of(**config)).mean(axis=0)
    start = np.array([1, 1.5, 2])
    first = -0.2 * (start - centre)
    middle = start + 1.5 * first
    second = -0.05 * (middle - centre)
    assert server.weights == pytest.approx(middle + 0.25 * first + 1.5 * second, abs=1e-5)
