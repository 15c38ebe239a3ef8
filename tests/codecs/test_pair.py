"""`ServerCodec` and `ClientCodec`, with nothing but bytes between them."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from wire_grid import distance, model, stepped

from fedmoo_app import ClientCodec, FedmooError, PayloadError, ServerCodec
from fedmoo_app.codecs.arrays import pair

WAY = distance(model(), model(1))


def test_a_federation_learns_on_a_twentieth_of_the_bytes():
    server, clients = ServerCodec(), {name: ClientCodec() for name in (11, 12, 13)}
    weights, expected, sent = model(), model(), 0
    for _ in range(15):
        replies = []
        for name, client in clients.items():
            down = server.encode(weights, name)
            up = client.encode(stepped(client.decode(down), name))
            replies.append(server.decode(up, name))
            sent += len(down) + len(up)
        weights = {key: np.mean([each[key] for each in replies], axis=0) for key in weights}
        plain = [stepped(expected, name) for name in clients]
        expected = {key: np.mean([each[key] for each in plain], axis=0) for key in weights}
    assert distance(weights, expected) < 0.06 * WAY
    assert sent < 90 * sum(each.nbytes for each in weights.values()) / 20


def test_arrays_of_any_type_keep_their_order_and_may_be_changed_afterwards():
    others = {"n": np.array(3), "on": np.array([True]), "few": [1.5, -2.0], "s": np.float32(2)}
    server, client, weights = ServerCodec(), ClientCodec(), model() | others
    payload = server.encode(weights)
    weights["w1"] *= 0
    received = client.decode(payload)
    received["w2"] += 0.01
    found = server.decode(client.encode(received))
    assert list(found) == list(weights) and np.array_equal(found["w1"], model()["w1"])
    assert (found["w2"] - model()["w2"]).mean() == pytest.approx(0.01, rel=0.03)
    for name, each in others.items():
        assert np.array_equal(found[name], each) and found[name].dtype == np.asarray(each).dtype


def test_a_transport_may_reuse_its_buffer():
    server, client = ServerCodec(), ClientCodec()
    # Values without a negative one travel exactly, and the reply is a change from them.
    weights = model() | {"gate": np.abs(model(2)["w1"])}
    buffer = bytearray(server.encode(weights))
    received = client.decode(buffer)
    buffer[:] = bytes(len(buffer))
    received["gate"] -= 0.01
    found = server.decode(client.encode(received))
    assert (found["gate"] - weights["gate"]).mean() == pytest.approx(-0.01, rel=0.03)


def test_a_client_that_missed_a_payload_says_so_and_recovers():
    server, client = ServerCodec(), ClientCodec()
    client.decode(server.encode(weights := model()))
    server.encode(weights := stepped(weights, 5))
    with pytest.raises(PayloadError, match="a model that this client lacks"):
        client.decode(server.encode(weights := stepped(weights, 5)))
    server.reset()
    assert distance(client.decode(server.encode(weights)), weights) < 0.04 * WAY


def test_a_reply_to_another_model_and_a_payload_of_the_other_direction_are_refused():
    server, client = ServerCodec(), ClientCodec()
    reply = client.encode(client.decode(server.encode(model())))
    payload = server.encode(model(1))
    with pytest.raises(PayloadError, match="answers another model"):
        server.decode(reply)
    with pytest.raises(PayloadError, match="other direction"):
        server.decode(payload)


def test_a_reply_to_an_earlier_model_is_refused_even_if_both_are_rounded_alike():
    server, client, weights = ServerCodec(), ClientCodec(), model()
    for number in range(14):
        weights["w1"][0, 0] += 1e-8 * (1 + number)
        earlier = client.decode(server.encode(weights))
    reply = client.encode(earlier)
    weights["w1"][0, 0] += 1e-7
    assert distance(client.decode(server.encode(weights)), earlier) == 0
    with pytest.raises(PayloadError, match="answers another model"):
        server.decode(reply)


def test_clients_that_never_reply_keep_only_a_few_models_alive(monkeypatch):
    monkeypatch.setattr(pair, "ALWAYS_ALLOWED_BYTES", 0)
    server, weights, replies = ServerCodec(pending_models=3), model(), []
    for number in range(5):
        weights, client = stepped(weights, 5), ClientCodec()
        replies.append(client.encode(client.decode(server.encode(weights, number))))
    assert len(server._pending) == 3 and distance(server.decode(replies[4], 4), weights) == 0
    with pytest.raises(PayloadError, match="Raise pending_models=3"):
        server.decode(replies[1], 1)


def test_every_damaged_payload_is_refused():
    server, client, rng = ServerCodec(), ClientCodec(), np.random.default_rng(0)
    down = server.encode(model())
    up = client.encode(stepped(client.decode(down), 5))
    for decode, payload in ((client.decode, down), (server.decode, up)):
        for place in [*range(12), *rng.integers(len(payload), size=20)]:
            flipped = payload[:place] + bytes([payload[place] ^ 1]) + payload[place + 1 :]
            for damaged in (flipped, payload[:place], payload + bytes(place + 1)):
                with pytest.raises(PayloadError):
                    decode(damaged)
    assert distance(server.decode(up), stepped(model(), 5)) < 0.01 * WAY


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ServerCodec().encode([np.ones(3)]), "mapping"),
        (lambda: ServerCodec().encode({"a": np.array([None])}), "'a' is not an array"),
        (lambda: ServerCodec().decode(b"", "north"), "'north'"),
        (lambda: ClientCodec().encode(model()), "first decode"),
    ],
)
def test_a_mistaken_call_is_explained(call, message):
    with pytest.raises(FedmooError, match=message):
        call()


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_no_sequence_of_scales_moves_and_sparsities_gives_wrong_weights(dtype):
    server, client, rng = ServerCodec(), ClientCodec(), np.random.default_rng(0)
    pattern, scale = rng.standard_t(2, 9000), 0
    for _ in range(60):
        scale = rng.choice([scale, scale, scale, 0, rng.integers(-18, 18)])
        move, density = rng.integers(-9, 1), rng.random()
        change = 10.0**move * rng.standard_t(2, 9000) * (rng.random(9000) < density**4)
        with np.errstate(over="ignore"):
            sent, trained = (
                (10.0**scale * each).astype(dtype) for each in (pattern, pattern + change)
            )
        pattern = pattern + change
        received = client.decode(server.encode({"w": sent}))["w"]
        found = server.decode(client.encode({"w": trained}))["w"]
        for got, expected in ((received, sent), (found, trained)):
            if np.isfinite(expected).all() and np.isfinite(sent).all():
                size = max(np.linalg.norm(each.astype(float)) for each in (sent, trained))
                assert np.linalg.norm(got.astype(float) - expected) <= 0.2 * size
            elif not np.isfinite(expected).all():
                assert got.tobytes() == expected.tobytes()


def test_the_example_fits_its_model_on_a_fraction_of_the_bytes():
    names = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "own_transport.py"))
    assert names["error"] < 0.1 and names["sent"] < names["plain"] / 12
