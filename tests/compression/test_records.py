"""What the handlers and the strategy see, for every kind of array and record."""

import tracemalloc

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord, MetricRecord, RecordDict
from wire_grid import (
    WireGrid,
    arrays_of,
    averaged,
    client_app,
    distance,
    echo_app,
    exchange,
    gradient,
    messages,
    model,
    record,
    stepped,
)

from fedmoo_app import CompressedGrid
from fedmoo_app.codecs.arrays import endpoints
from fedmoo_app.codecs.entropy import CHUNK
from fedmoo_app.compression.records import packed, payload_in, unpacked

RNG = np.random.default_rng(0)
NOISE = RNG.normal(size=5000).astype(np.float32)
EXACT = {
    "counter": np.array(7),
    "averaged counter": np.array(7.5),
    "indices": RNG.integers(-9, 9, (50, 100)),
    "flags": NOISE > 0,
    "running_var": np.logspace(-9, 3, 5000, dtype=np.float32),
    "attention mask": np.where(NOISE > 0, -np.inf, NOISE),
    "with NaN": np.where(NOISE > 3, np.nan, NOISE),
    "signs": np.sign(NOISE),
    "zeros": np.zeros(5000, np.float32),
    "empty": np.empty((0, 3), np.float32),
    "a few": NOISE[:5],
    "huge": NOISE.astype(float) * 1e200,
    "minute": NOISE * np.float32(1e-40),
    "complex": NOISE * 1j,
    "big-endian": NOISE.astype(">f4"),
    "text": np.array(["a", "bc"]),
}


def relative_error(found, expected):
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def same(first, second):
    return (first.dtype, first.shape, first.tobytes()) == (
        second.dtype,
        second.shape,
        second.tobytes(),
    )


def test_whatever_is_not_weights_passes_exactly_both_ways_beside_a_model():
    def train(arrays, node):
        return stepped(arrays, node) | {k: np.flip(arrays[k]).copy() for k in EXACT}

    seen, start = [], model() | EXACT
    grid = CompressedGrid(WireGrid(client_app(train, seen=seen), 1))
    for _ in range(2):
        found = arrays_of(exchange(grid, start)[10].content["arrays"])
        assert list(found) == list(seen[-1]) == list(start)
        assert [k for k in EXACT if not same(seen[-1][k], start[k])] == []
        assert [k for k in EXACT if not same(found[k], np.flip(start[k]).copy())] == []
    assert 0 < distance(seen[0], start) < 0.02 * distance(start, model(1))


@pytest.mark.parametrize(
    ("arrays", "kind", "growth"),
    [
        ({"coef": RNG.normal(size=(3, 4)), "intercept": np.ones(3)}, "train", 0),
        ({"coef": RNG.normal(size=(10, 300))}, "train", 0),
        ({"masked": RNG.integers(0, 256, 9000, np.uint8)}, "train", 0),
        ({"trees": np.frombuffer(b"{'left': 1, 'right': 2}" * 400, np.uint8)}, "train", -8000),
        (model(), "query", 0),
        ({}, "train", 0),
    ],
)
def test_what_is_no_model_or_too_small_passes_exactly_and_does_not_grow(arrays, kind, growth):
    def answer(content, context):
        assert content["arrays"] == record(arrays)
        return RecordDict({"arrays": record({k: v[::-1] for k, v in arrays.items()})})

    grid = CompressedGrid(WireGrid(echo_app(answer), 1))
    found = exchange(grid, arrays, kind=kind)[10].content
    assert list(found) == ["arrays"]
    assert found["arrays"] == record({k: v[::-1] for k, v in arrays.items()})
    assert grid.traffic.total_bytes <= grid.traffic.plain_bytes + growth


def test_frozen_tensors_and_untouched_rows_come_back_bit_for_bit():
    def train(arrays, node):
        arrays["embedding"][:3] += 0.01
        return stepped(arrays, node)

    frozen = {"frozen": model(5)["w1"], "embedding": model(6)["w1"], "0": -np.zeros(20, np.float32)}
    seen, weights = [], model() | frozen
    grid = CompressedGrid(WireGrid(client_app(train, seen=seen), 1))
    for _ in range(12):
        weights = arrays_of(exchange(grid, weights)[10].content["arrays"])
    assert same(weights["frozen"], frozen["frozen"]) and same(weights["0"], frozen["0"])
    assert same(weights["embedding"][3:], frozen["embedding"][3:])
    assert (weights["embedding"][:3] - frozen["embedding"][:3]).mean() == pytest.approx(0.12, 0.05)
    # The starting model was rounded, and later deltas made up for that.
    errors = [relative_error(each["frozen"], frozen["frozen"]) for each in seen]
    assert 0.002 < errors[0] < 0.02 and errors[-1] < errors[0] / 20


def test_the_starting_model_takes_a_quarter_of_its_bytes_in_one_array():
    inner, arrays = WireGrid(client_app(), 1), []
    inner.on_request = inner.on_reply = lambda m: arrays.append(len(m.content["arrays"])) or m
    exchange(CompressedGrid(inner), model())
    assert inner.requests[0] < record(model()).count_bytes() / 4 and arrays == [1, 1]


def test_a_batchnorm_network_keeps_its_variances_and_counters():
    import torch

    def network():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(128, 64), torch.nn.BatchNorm1d(64))

    def answer(content, context):
        net, state = network(), content["arrays"].to_torch_state_dict()
        assert same(state["1.running_var"].numpy(), weights["1.running_var"])
        net.load_state_dict(state)
        with torch.no_grad():
            net[0].weight *= torch.logspace(-1, 0, 64)[:, None]
            net(torch.randn(32, 128))
        sent.append(ArrayRecord(net.state_dict()))
        return RecordDict({"arrays": sent[-1]})

    sent, weights = [], arrays_of(ArrayRecord(network().state_dict()))
    grid = CompressedGrid(WireGrid(echo_app(answer), 1))
    for number in range(1, 5):
        replies = exchange(grid, weights)
        for name in ("1.running_var", "1.num_batches_tracked"):
            assert replies[10].content["arrays"][name] == sent[-1][name]
        # FedAvg makes the counter a float64.
        weights = averaged(replies)
        assert weights["1.num_batches_tracked"] == number


def test_variances_stay_exact_in_a_model_that_is_one_vector():
    def train(arrays, node):
        seen.append(arrays["0"])
        return {"0": arrays["0"] + np.where(is_variance, arrays["0"] / 64, 0.002 * NOISE)}

    is_variance = np.isin(np.arange(5000) // 16, (0, 100, 311, 312))
    weights = np.where(is_variance, np.logspace(-8, 0, 5000), 0.1 * NOISE[::-1]).astype(np.float32)
    seen, grid = [], CompressedGrid(WireGrid(client_app(train), 1))
    for _ in range(6):
        before, (weights,) = weights, averaged(exchange(grid, {"0": weights})).values()
        assert same(seen[-1][is_variance], before[is_variance])
        assert same(weights[is_variance], (before + before / 64)[is_variance])
        assert relative_error(weights, train({"0": before}, 10)["0"]) < 0.03
    assert grid.traffic.factor > 8


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
@pytest.mark.parametrize("reply_dtype", [None, np.float32])
def test_other_precisions_and_memory_orders_are_kept(dtype, reply_dtype):
    def train(arrays, node):
        assert all(each.dtype == dtype for each in arrays.values())
        own = {k: v.astype(reply_dtype or dtype) for k, v in stepped(arrays, node).items()}
        return own | {
            "w1": np.asfortranarray(own["w1"]),
            "w2": arrays["w2"].astype(own["w2"].dtype),
        }

    start = {name: each.astype(dtype) for name, each in model().items()}
    grid = CompressedGrid(WireGrid(client_app(train), 1))
    found = arrays_of(exchange(grid, start)[10].content["arrays"])
    assert all(each.dtype == (reply_dtype or dtype) for each in found.values())
    assert relative_error(found["w1"] - start["w1"], stepped(start, 10)["w1"] - start["w1"]) < 0.35
    assert same(found["w2"], start["w2"].astype(reply_dtype or dtype))


@pytest.mark.parametrize("as_npy", [False, True])
def test_bfloat16_is_coded_as_numbers(as_npy):
    import torch

    def array(tensor):
        bits = tensor.bfloat16().view(torch.int16).numpy()
        if as_npy:
            # Flower writes this for an array of ml_dtypes.
            return Array("bfloat16", bits.shape, "numpy.ndarray", Array(bits.view("V2")).data)
        return Array("torch.bfloat16", bits.shape, "raw", bits.tobytes())

    def tensor(array):
        bits = np.frombuffer(array.data[-2 * 96 * 128 :], np.int16).reshape(array.shape)
        return torch.tensor(bits).view(torch.bfloat16).float()

    def answer(content, context):
        arrays = content["arrays"]
        return RecordDict(
            {"arrays": ArrayRecord({**arrays, "w": array(tensor(arrays["w"]) + move)})}
        )

    move = torch.tensor(gradient(1)["w1"]) / 20
    start = ArrayRecord({k: array(torch.tensor(model(n)["w1"])) for k, n in (("w", 0), ("f", 2))})
    grid = CompressedGrid(WireGrid(echo_app(answer), 1))
    found = exchange(grid, RecordDict({"arrays": start}))[10].content["arrays"]
    assert found["f"] == start["f"] and found["w"].dtype == start["w"].dtype
    assert relative_error((tensor(found["w"]) - tensor(start["w"])).numpy(), move.numpy()) < 0.35
    assert grid.traffic.factor > 3


@pytest.mark.parametrize("rate", [1e-4, 0.02, 1.0])
def test_a_reply_that_is_a_delta_or_a_gradient_is_coded_by_its_own_size(rate):
    def train(arrays, node):
        return {name: rate * each for name, each in gradient(node).items()}

    grid = CompressedGrid(WireGrid(client_app(train), 1))
    found = arrays_of(exchange(grid, model())[10].content["arrays"])
    assert all(relative_error(found[k], v) < 0.32 for k, v in train({}, 10).items())
    assert grid.traffic.up_bytes < grid.traffic.plain_up_bytes / 4


@pytest.mark.parametrize("weight", [0.05, 0.5, 600])
def test_a_model_times_its_clients_weight_is_exact(weight):
    def train(arrays, node):
        sent.append({name: weight * each for name, each in stepped(arrays, node).items()})
        return sent[-1]

    sent, grid = [], CompressedGrid(WireGrid(client_app(train), 1))
    assert exchange(grid, model())[10].content["arrays"] == record(sent[0])


@pytest.mark.parametrize("is_joined", [False, True])
def test_a_change_in_a_control_variate_is_exact_beside_a_rounded_model(is_joined):
    def content_of(weights, control):
        if is_joined:
            return RecordDict({"arrays": record(weights | {f"c{k}": control[k] for k in control})})
        return RecordDict({"arrays": record(weights), "control": record(control)})

    control, change = ({k: 0.05 * v for k, v in model(seed).items()} for seed in (2, 3))
    reply = content_of(stepped(model(), 10), change)
    grid = CompressedGrid(WireGrid(echo_app(lambda *_: reply), 1))
    found = exchange(grid, content_of(model(), control))[10].content
    for name, each in change.items():
        array = found["arrays"][f"c{name}"] if is_joined else found["control"][name]
        assert same(array.numpy(), each)
    assert grid.traffic.up_bytes < 0.6 * grid.traffic.plain_up_bytes


@pytest.mark.parametrize("start", [model(), {k: 0 * v for k, v in model().items()}])
def test_a_model_that_is_fitted_afresh_arrives_accurately(start):
    grid = CompressedGrid(WireGrid(client_app(lambda arrays, node: model(node)), 1))
    found = arrays_of(exchange(grid, start)[10].content["arrays"])
    assert all(relative_error(found[k], v) < 0.03 for k, v in model(10).items())


def test_clients_that_solve_their_problem_exactly_do_not_drift():
    grid, weights = CompressedGrid(WireGrid(client_app(lambda *_: model(3)), 1)), model()
    for _ in range(12):
        weights = averaged(exchange(grid, weights))
    assert distance(weights, model(3)) < 0.005 * distance(model(), model(3))


def test_a_reply_that_cannot_be_rebuilt_on_the_exact_model_loses_no_progress():
    def train(arrays, node):
        return {f"local.{name}": each for name, each in stepped(arrays, node, 0.003).items()}

    grid, weights, expected = CompressedGrid(WireGrid(client_app(train), 1)), model(), model()
    for _ in range(8):
        weights = dict(zip(weights, averaged(exchange(grid, weights)).values(), strict=True))
        expected = stepped(expected, 10, 0.003)
    moves = [each["w1"] - model()["w1"] for each in (weights, expected)]
    assert (moves[0] * moves[1]).sum() / np.square(moves[1]).sum() == pytest.approx(1, abs=0.03)


def test_several_records_keep_their_places_and_other_data_stay_exact():
    def answer(content, context):
        assert list(content) == ["config", "global", "control", "batch"]
        assert content["batch"] == batch and content["config"] == config
        assert list(context.state) == []
        assert relative_error(content["control"]["w1"].numpy(), control["w1"]) < 0.1
        arrays = record(stepped(arrays_of(content["global"]), 10))
        own = record({k: v.numpy() + 1e-5 * model(7)[k] for k, v in content["control"].items()})
        statistics = record({"prototypes": NOISE})
        return RecordDict({"c": own, "metrics": metrics, "local": arrays, "more": statistics})

    batch, config = record({"x": NOISE.reshape(50, 100)}), ConfigRecord({"a": "", "b": []})
    metrics, weights = MetricRecord({"n": 1}), model()
    control = {name: 1e-4 * each for name, each in model(2).items()}
    inner = WireGrid(echo_app(answer), 1)
    grid = CompressedGrid(inner)
    for _ in range(3):
        records = {"config": config, "global": record(weights), "control": record(control)}
        found = exchange(grid, RecordDict(records | {"batch": batch}))[10].content
        assert list(found) == ["c", "metrics", "local", "more"] and found["metrics"] == metrics
        assert found["more"] == record({"prototypes": NOISE})
        assert (
            relative_error(found["c"]["w1"].numpy(), control["w1"] + 1e-5 * model(7)["w1"]) < 0.12
        )
        assert relative_error(found["local"]["w1"].numpy(), stepped(weights, 10)["w1"]) < 0.06
        weights, control = arrays_of(found["local"]), arrays_of(found["c"])
    assert inner.requests[-1] < 2 * record(weights).count_bytes() / 12 + batch.count_bytes()


@pytest.mark.parametrize("exact", [["w*"], "arrays"])
def test_arrays_that_are_named_exact_are(exact):
    seen = []
    grid = CompressedGrid(WireGrid(client_app(seen=seen), 1), exact=exact)
    found = arrays_of(exchange(grid, model())[10].content["arrays"])
    assert same(seen[0]["w1"], model()["w1"]) and same(found["w1"], stepped(model(), 10)["w1"])


def test_pruned_weights_stay_zero_in_both_directions():
    def train(arrays, node):
        arrays = stepped(arrays, node)
        return arrays | {"w1": arrays["w1"] * (np.abs(arrays["w1"]) > 0.01)}

    seen, weights = [], model()
    grid = CompressedGrid(WireGrid(client_app(train, seen=seen), 1))
    weights = arrays_of(exchange(grid, weights)[10].content["arrays"])
    assert np.array_equal(weights["w1"] == 0, train(seen[0], 10)["w1"] == 0)
    exchange(grid, weights)
    assert not seen[1]["w1"][weights["w1"] == 0].any()


@pytest.mark.parametrize(("dtype", "is_delta"), [(np.float32, True), (np.float16, False)])
def test_a_clipped_delta_or_16_bit_update_is_not_lengthened(dtype, is_delta):
    def norm(arrays, origin):
        moves = (each.astype(float) - origin[k] * (not is_delta) for k, each in arrays.items())
        return np.sqrt(sum(np.square(each).sum() for each in moves))

    def train(arrays, node):
        size = np.sqrt(sum(np.square(each).sum() for each in model(3).values()))
        reply = {k: arrays[k] * (not is_delta) + 0.03 / size * v for k, v in model(3).items()}
        reply = {name: each.astype(dtype) for name, each in reply.items()}
        clipped.append(norm(reply, arrays))
        return reply

    clipped, start = [], {name: each.astype(dtype) for name, each in model().items()}
    content = RecordDict({"arrays": record(start), "config": ConfigRecord({"clipping_norm": 0.03})})
    grid = CompressedGrid(WireGrid(client_app(train), 1), 0.03, 20)
    found = arrays_of(exchange(grid, content)[10].content["arrays"])
    assert 0.2 * clipped[0] < norm(found, start) <= clipped[0] * (1 if is_delta else 1.01)


def test_a_small_tensor_in_mixed_units_keeps_its_small_values():
    seen, means = [], np.tile([5e4, -0.1, 3.0, 40.0], 8).astype(np.float32)
    exchange(CompressedGrid(WireGrid(client_app(seen=seen), 1)), model() | {"means": means})
    assert seen[0]["means"] == pytest.approx(means, rel=1e-6)


def test_a_client_that_diverges_is_seen_to():
    diverged = model() | {"w1": np.where(model()["w1"] > 0.2, np.nan, np.inf).astype(np.float32)}
    grid = CompressedGrid(WireGrid(client_app(lambda *_: diverged), 1))
    for weights in (model(), diverged, model()):
        assert same(exchange(grid, weights)[10].content["arrays"]["w1"].numpy(), diverged["w1"])


def test_each_node_may_have_a_model_of_its_own():
    seen, models = [], {node: model(node + 50, 64 + 32 * (node % 2)) for node in range(10, 16)}
    inner = WireGrid(client_app(seen=seen), 6)
    grid = CompressedGrid(inner)
    for _ in range(4):
        batch = [messages(grid, own, [node])[0] for node, own in models.items()]
        replies = {each.metadata.src_node_id: each for each in grid.send_and_receive(batch)}
        for arrays, (node, own) in zip(seen[-6:], models.items(), strict=True):
            models[node] = arrays_of(replies[node].content["arrays"])
            assert relative_error(arrays["w1"], own["w1"]) < 0.06
            assert relative_error(models[node]["w1"], stepped(own, node)["w1"]) < 0.06
    assert sum(inner.requests[-6:]) < sum(inner.requests[:6]) / 4


def test_the_callers_messages_are_left_as_they_were_and_get_their_ids():
    grid = CompressedGrid(WireGrid(client_app(), 2))
    batch = messages(grid, model())
    replies = grid.send_and_receive(iter(batch))
    assert all(each.content["arrays"] == record(model()) for each in batch)
    assert [each.metadata.reply_to_message_id for each in replies] == [
        each.metadata.message_id for each in batch
    ]


def test_the_servers_memory_does_not_grow_with_the_nodes(monkeypatch):
    monkeypatch.setattr(endpoints, "ALWAYS_ALLOWED_BYTES", 0)
    monkeypatch.setattr(endpoints, "MODELS_ON_SERVER", 2)
    inner, weights = WireGrid(client_app(), 12), model()
    grid = CompressedGrid(inner)
    for node in inner.apps:
        weights = averaged(exchange(grid, weights, [node]))
    assert 0 < grid._exchanges._end.nbytes <= 2 * record(weights).count_bytes()
    # The first node's reference was evicted, so it gets a whole model.
    found = averaged(exchange(grid, weights, [10]))
    assert inner.requests[-1] > 0.9 * inner.requests[0] and len(inner.requests) == 13
    assert relative_error(found["w1"], stepped(weights, 10)["w1"]) < 0.06


def test_a_large_tensor_is_coded_in_pieces():
    weights = RNG.standard_normal(16 * CHUNK + 5, np.float32)
    inner, content = WireGrid(None, 8), RecordDict({"arrays": record({"w": weights})})
    inner.push_messages = lambda batch: []
    tracemalloc.start()
    CompressedGrid(inner).push_messages(messages(inner, content))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.7 * weights.nbytes


def test_a_payload_that_replaces_no_record_spares_one_named_like_its_own():
    content = RecordDict({"fedmoo": ConfigRecord({"mine": 1})})
    sent = packed(content, [], b"payload")
    assert payload_in(sent) == b"payload"
    assert {name: dict(each) for name, each in unpacked(sent, {}).items()} == {
        "fedmoo": {"mine": 1}
    }
