import numpy as np
import pytest
import torch
from harness import build_model, host_of, simulated

from fedmoo_app.backends.samples import Samples
from fedmoo_app.base.machine import spare_cores
from fedmoo_app.protocol.exchange import Request, Work
from fedmoo_app.runs.local import local_transport
from fedmoo_app.runs.setup import set_up

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def first_round(settings):
    """The initial weights, each client's delta and loss in round 1, and the host."""
    setup = set_up(settings)
    weights = setup.model.initial_weights
    host = host_of(settings, setup.federation.data)
    tasks = dict.fromkeys(range(settings.num_partitions), Work.TRAIN)
    replies = list(host.answer(Request(1, weights, tasks)))
    host.close()
    assert [reply.failure for reply in replies] == [""] * len(tasks)
    deltas = np.stack([reply.update.view(np.float32) for reply in replies])
    return weights, deltas, [reply.metrics["train_loss"] for reply in replies], host


def test_lambda_zero_matches_flowers_fedavg(train_four, settings_of):
    from flwr.app import ArrayRecord, MetricRecord, RecordDict
    from flwr.serverapp.strategy import FedAvg
    from flwr.serverapp.strategy.strategy_utils import aggregate_arrayrecords

    config = {"lambda_": 0, "selector": "uniform", "partition": "dirichlet:0.5"}
    server, _ = train_four(**config, num_server_rounds=1)
    sizes = server.enrolment.roster.sizes.tolist()
    assert len(set(sizes)) > 1
    weights, deltas, _, _ = first_round(settings_of(**config))
    key = FedAvg().weighted_by_key
    replies = [
        RecordDict({"arrays": ArrayRecord([weights + delta]), "metrics": MetricRecord({key: size})})
        for delta, size in zip(deltas, sizes, strict=True)
    ]
    (expected,) = aggregate_arrayrecords(replies, key).to_numpy_ndarrays()
    np.testing.assert_allclose(server.weights, expected, atol=1e-6)


@pytest.mark.parametrize(("downlink", "receivers"), [("broadcast", 7), ("selected", 3)])
@pytest.mark.parametrize("selector", ["uniform", "cost-aware"])
def test_measured_bytes_equal_the_cost_formula(train_four, downlink, receivers, selector):
    server, records = train_four(
        num_partitions=10,
        n_ac=7,
        n_sc=3,
        num_server_rounds=5,
        eval_every=2,
        downlink=downlink,
        selector=selector,
    )
    parameters = sum(each.numel() for each in build_model("cnn", (1, 8, 8), 10).parameters())
    assert 8 * server.ledger.train_bytes == (receivers + 3) * parameters * 5 * 32
    # Rounds 2 and 4 are scored by those who would not have got the model; the end by all seven.
    extra_downloads = 2 * (7 - receivers) + 7
    overhead = server.ledger.total_bytes - server.ledger.train_bytes
    assert overhead == extra_downloads * 4 * parameters
    assert all(len(set(record["cohort"])) == 3 for record in records)
    assert len({name for record in records for name in record["clients"]}) == 7


def test_the_reference_set_is_paid_for_and_held_by_no_client(train_four, settings_of):
    config = {"criteria": "reference:1", "reference_samples": 30}
    hosted = simulated(settings_of(**config)).data
    held = [np.r_[each.shard.train, each.shard.validation] for each in hosted.clients.values()]
    assert not np.isin(hosted.held_out, np.concatenate(held)).any()
    extra = train_four(**config)[0].ledger.total_bytes - train_four()[0].ledger.total_bytes
    assert extra == 4 * 30 * (hosted.dataset.x_train[0].nbytes + 8)


def test_an_evaluated_round_records_every_objective_and_criterion_of_its_own_model(train_four):
    config = {"criteria": "l2:0.01,l1:0.001", "objectives": "cross-entropy/focal:2"}
    _, records = train_four(**config, num_server_rounds=3, eval_every=2)
    server, (_, last) = train_four(**config, num_server_rounds=2)
    assert [record["test"] is not None for record in records] == [False, True, True]
    theta = server.weights.astype(float)
    assert records[1]["criteria"] == pytest.approx(
        {"l2:0.01": 0.01 * (theta**2).sum(), "l1:0.001": 0.001 * np.abs(theta).sum()}, rel=1e-5
    )
    assert list(records[1]["clients"]) == ["0", "1", "2", "3"]
    for name, scores in records[1]["clients"].items():
        assert scores["objective"] == last["clients"][name]["objective"]
        assert scores["validation"] == last["clients"][name]["validation"]
    objectives = [scores["objective"] for scores in last["clients"].values()]
    assert max(objectives[1::2]) < min(objectives[::2]), "focal loss is below cross-entropy"


def test_buffers_are_averaged_keep_their_dtype_and_are_not_penalised(train_four, settings_of):
    config = {"model": "user_code:normed", "batch_size": 1000, "num_server_rounds": 1}
    states = []
    for mix in (0, 0.9):
        server, _ = train_four(**config, lambda_=mix, criteria="l2:0.1")
        states.append(server.model.state_dict(server.weights))
    free, penalised = states
    assert not torch.equal(free["2.weight"], penalised["2.weight"])
    assert torch.equal(free["2.running_var"], penalised["2.running_var"])
    assert free["2.num_batches_tracked"].dtype == torch.int64
    assert free["2.num_batches_tracked"] == 1
    # One step of momentum 0.1 at each client, then the mean by size, is 0.1 of the pooled mean.
    hosted = simulated(settings_of(**config)).data
    rows = np.concatenate([client.shard.train for client in hosted.clients.values()])
    x, _ = Samples(hosted.dataset, "train", torch.device("cpu")).fetch(rows)
    model = build_model("user_code:normed", (1, 8, 8), 10)
    torch.testing.assert_close(
        free["2.running_mean"], 0.1 * model[:2](x.dense).mean(dim=0).detach()
    )
    model.load_state_dict(free)


@pytest.mark.parametrize("model", ["cnn", "user_code:normed", "user_code:dropping"])
def test_weights_depend_on_the_seed_and_not_on_the_workers(train_four, model):
    alone = train_four(model=model)[0].weights
    torch.manual_seed(123)
    np.testing.assert_array_equal(train_four(cores=3, model=model)[0].weights, alone)
    assert not np.array_equal(train_four(model=model, seed=1)[0].weights, alone)


def test_a_local_server_may_use_its_clients_cores(settings_of):
    with local_transport(settings_of(), simulated(settings_of()), cores=3):
        assert spare_cores() == 2
    assert spare_cores() == 0


def test_a_device_standardises_as_the_host_does(settings_of):
    samples = Samples(simulated(settings_of()).data.dataset, "train", torch.device("cpu"))
    streamed = samples.fetch(np.array([5, 1, 9]))
    samples.standardise_on_device()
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
def test_a_cuda_run_learns(train_four):
    assert train_four(device="cuda", num_server_rounds=30)[1][-1]["test"]["accuracy"] > 0.9
