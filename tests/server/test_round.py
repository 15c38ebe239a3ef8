import numpy as np
import pytest
import torch

from fedmoo_app.backends.samples import Samples
from fedmoo_app.client.host import ClientHost
from fedmoo_app.data.federation import simulate
from fedmoo_app.protocol.exchange import Request, Task
from fedmoo_app.server.model import Judge
from fedmoo_app.tasks.classification import Tally
from fedmoo_app.tasks.models import build_model

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def first_round(settings, **host_options):
    """The initial weights, each client's delta and loss in round 1, and the host."""
    federation = simulate(settings)
    weights = Judge(settings, federation).initial_weights
    host = ClientHost(settings, federation.holding, **host_options)
    tasks = dict.fromkeys(range(settings.num_partitions), Task.TRAIN)
    replies = list(host.answer(Request(1, weights, tasks)))
    host.close()
    assert [reply.failure for reply in replies] == [""] * len(tasks)
    deltas = np.stack([reply.update.view(np.float32) for reply in replies])
    return weights, deltas, [reply.metrics["train_loss"] for reply in replies], host


def test_lambda_zero_matches_flowers_fedavg(train, settings_of):
    from flwr.app import ArrayRecord, MetricRecord, RecordDict
    from flwr.serverapp.strategy import FedAvg
    from flwr.serverapp.strategy.strategy_utils import aggregate_arrayrecords

    config = {"lambda_": 0, "selector": "uniform", "partition": "dirichlet:0.5"}
    coordinator, _ = train(**config, num_server_rounds=1)
    sizes = coordinator.roster.sizes.tolist()
    assert len(set(sizes)) > 1
    weights, deltas, _, _ = first_round(settings_of(**config))
    key = FedAvg().weighted_by_key
    replies = [
        RecordDict({"arrays": ArrayRecord([weights + delta]), "metrics": MetricRecord({key: size})})
        for delta, size in zip(deltas, sizes, strict=True)
    ]
    (expected,) = aggregate_arrayrecords(replies, key).to_numpy_ndarrays()
    np.testing.assert_allclose(coordinator.weights, expected, atol=1e-6)


@pytest.mark.parametrize(("downlink", "receivers"), [("broadcast", 7), ("selected", 3)])
@pytest.mark.parametrize("selector", ["uniform", "cost-aware"])
def test_measured_bytes_equal_the_cost_formula(train, downlink, receivers, selector):
    coordinator, records = train(
        num_partitions=10,
        n_ac=7,
        n_sc=3,
        num_server_rounds=5,
        eval_every=2,
        downlink=downlink,
        selector=selector,
    )
    parameters = sum(each.numel() for each in build_model("cnn", (1, 8, 8), 10).parameters())
    assert 8 * coordinator.ledger.train_bytes == (receivers + 3) * parameters * 5 * 32
    # Rounds 2 and 4 are scored by those who would not have got the model; the end by all seven.
    extra_downloads = 2 * (7 - receivers) + 7
    overhead = coordinator.ledger.total_bytes - coordinator.ledger.train_bytes
    assert overhead == extra_downloads * 4 * parameters
    assert all(len(set(record["cohort"])) == 3 for record in records)
    assert len({name for record in records for name in record["clients"]}) == 7


def test_the_reference_set_is_paid_for_and_held_by_no_client(train, settings_of):
    config = {"criteria": "reference:1", "reference_samples": 30}
    holding = simulate(settings_of(**config)).holding
    held = [np.r_[each.shard.train, each.shard.validation] for each in holding.clients.values()]
    assert not np.isin(holding.reference, np.concatenate(held)).any()
    extra = train(**config)[0].ledger.total_bytes - train()[0].ledger.total_bytes
    assert extra == 4 * 30 * (holding.dataset.x_train[0].nbytes + 8)


def test_an_evaluated_round_records_every_objective_and_criterion_of_its_own_model(train):
    config = {"criteria": "l2:0.01,l1:0.001", "objectives": "cross-entropy/focal:2"}
    _, records = train(**config, num_server_rounds=3, eval_every=2)
    coordinator, (_, last) = train(**config, num_server_rounds=2)
    assert [record["test"] is not None for record in records] == [False, True, True]
    theta = coordinator.weights.astype(float)
    assert records[1]["criteria"] == pytest.approx(
        {"l2:0.01": 0.01 * (theta**2).sum(), "l1:0.001": 0.001 * np.abs(theta).sum()}, rel=1e-5
    )
    assert list(records[1]["clients"]) == ["0", "1", "2", "3"]
    for name, scores in records[1]["clients"].items():
        assert scores["objective"] == last["clients"][name]["objective"]
        assert scores["validation"] == last["clients"][name]["validation"]
    objectives = [scores["objective"] for scores in last["clients"].values()]
    assert max(objectives[1::2]) < min(objectives[::2]), "focal loss is below cross-entropy"


def test_buffers_are_averaged_keep_their_dtype_and_are_not_penalised(train, settings_of):
    config = {"model": "user_code:normed", "batch_size": 1000, "num_server_rounds": 1}
    states = []
    for mix in (0, 0.9):
        coordinator, _ = train(**config, lambda_=mix, criteria="l2:0.1")
        states.append(coordinator.judge.state_dict(coordinator.weights))
    free, penalised = states
    assert not torch.equal(free["2.weight"], penalised["2.weight"])
    assert torch.equal(free["2.running_var"], penalised["2.running_var"])
    assert free["2.num_batches_tracked"].dtype == torch.int64
    assert free["2.num_batches_tracked"] == 1
    # One step of momentum 0.1 at each client, then the mean by size, is 0.1 of the pooled mean.
    holding = simulate(settings_of(**config)).holding
    rows = np.concatenate([client.shard.train for client in holding.clients.values()])
    x, _ = Samples(holding.dataset, "train", torch.device("cpu")).fetch(rows)
    model = build_model("user_code:normed", (1, 8, 8), 10)
    torch.testing.assert_close(free["2.running_mean"], 0.1 * model[:2](x).mean(dim=0).detach())
    model.load_state_dict(free)


@pytest.mark.parametrize("model", ["cnn", "user_code:normed", "user_code:dropping"])
def test_weights_depend_on_the_seed_and_not_on_the_workers(train, model):
    alone = train(model=model)[0].weights
    torch.manual_seed(123)
    np.testing.assert_array_equal(train(cores=3, model=model)[0].weights, alone)
    assert not np.array_equal(train(model=model, seed=1)[0].weights, alone)


@pytest.mark.parametrize(
    ("model", "optimizer", "rate", "batched"),
    [
        ("cnn", "sgd", 0.05, True),
        ("mlp", "adam", 0.001, True),
        ("user_code:dropping", "sgd", 0.05, False),
        ("user_code:normed", "sgd", 0.05, False),
    ],
)
def test_a_batched_cohort_equals_the_sequential_one(settings_of, model, optimizer, rate, batched):
    settings = settings_of(
        model=model,
        optimizer=optimizer,
        learning_rate=rate,
        criteria="l2:0.01,proximal:0.1",
        objectives="cross-entropy/cross-entropy/cross-entropy/focal:2",
        samples_per_client=64,
    )
    _, expected, expected_losses, _ = first_round(settings)
    _, deltas, losses, host = first_round(settings, batched=True)
    assert host.batched == batched
    np.testing.assert_allclose(deltas, expected, atol=2e-5)
    assert losses == pytest.approx(expected_losses, rel=1e-5)
    assert np.array_equal(deltas, expected) != batched, "the batched path rounds differently"


def test_resident_samples_equal_streamed_ones(settings_of):
    samples = Samples(simulate(settings_of()).holding.dataset, "train", torch.device("cpu"))
    streamed = samples.fetch(np.array([5, 1, 9]))
    samples.make_resident()
    torch.testing.assert_close(samples.fetch(np.array([5, 1, 9])), streamed)


@needs_gpu
@pytest.mark.parametrize("model", ["cnn", "user_code:normed"])
def test_cuda_agrees_with_the_cpu(settings_of, model):
    _, expected, _, _ = first_round(settings_of(model=model, samples_per_client=64))
    settings = settings_of(model=model, samples_per_client=64, device="auto")
    _, deltas, _, host = first_round(settings)
    assert host.device.type == "cuda"
    np.testing.assert_allclose(deltas, expected, atol=2e-3)


@needs_gpu
def test_a_cuda_run_learns(train):
    assert train(device="cuda", num_server_rounds=30)[1][-1]["test"]["accuracy"] > 0.9


def test_f1_averages_over_the_classes_in_the_labels():
    from sklearn.metrics import f1_score, log_loss

    rng = np.random.default_rng(0)
    logits, labels = rng.normal(size=(60, 5)).astype(np.float32), rng.choice([1, 3], 60)
    scores = (Tally.of(logits[:20], labels[:20]) + Tally.of(logits[20:], labels[20:])).scores()
    guesses = logits.argmax(axis=1)
    probabilities = torch.tensor(logits).double().softmax(dim=1).numpy()
    assert scores == pytest.approx(
        {
            "loss": log_loss(labels, probabilities, labels=range(5)),
            "accuracy": (guesses == labels).mean(),
            "f1": f1_score(labels, guesses, labels=[1, 3], average="macro"),
        }
    )


def test_lenet_has_62006_parameters_on_cifar10():
    assert sum(each.numel() for each in build_model("lenet", (3, 32, 32), 10).parameters()) == 62006


@pytest.mark.parametrize("shape", [(1, 8, 8), (1, 28, 28), (3, 96, 96), (3, 17, 40), (7,)])
def test_the_default_model_adapts_to_the_input_and_stays_small(shape):
    model = build_model("cnn", shape, 3)
    assert model(torch.zeros(2, *shape)).shape == (2, 3)
    assert sum(each.numel() for each in model.parameters()) < 100_000
