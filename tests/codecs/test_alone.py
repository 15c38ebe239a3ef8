"""The codecs without a run: a sender, its receivers, and nothing but bytes between them."""

import subprocess
import sys

import numpy as np
import pytest

from fedmoo_app.codecs import CODECS, build_codec, downlink
from fedmoo_app.codecs.downlink import (
    CACHED_POINTS,
    ORIGIN,
    DeltaDecoder,
    DeltaEncoder,
    MissingReferenceError,
)
from fedmoo_app.codecs.step_size import RateControlledStep, StepSize
from fedmoo_app.codecs.uplink import UpdateCodec

SIZE, BUFFERS, STEP = 5000, 3, 2**-7

IN_A_FRESH_PROCESS = """
import importlib, pkgutil, sys
import constriction, numpy as np, numpy.random

before = set(sys.modules)
from fedmoo_app import Codec, codecs

for module in pkgutil.iter_modules(codecs.__path__, "fedmoo_app.codecs."):
    importlib.import_module(module.name)
vector, rng = np.linspace(-1, 1, 50, dtype=np.float32), np.random.default_rng(0)
for name in codecs.CODECS:
    codec = codecs.uplink.UpdateCodec(codecs.build_codec(name), 50)
    codec.decode(codec.encode(vector.copy(), {}, rng))
model = codecs.downlink.DeltaEncoder(0 * vector, 1, codecs.step_size.StepSize(0.1)).encode(vector)
codecs.downlink.DeltaDecoder(0 * vector, None).decode(model.payloads([0])[0])
print(*set(sys.modules) - before)
"""


class MemoryCache:
    """A `ModelCache` that evicts the least recently used point."""

    def __init__(self):
        self._origin, self._points = None, {}

    def origin(self, digest):
        return self._origin if self._origin and self._origin.digest == digest else None

    def point(self, origin, digest):
        if point := self._points.get(digest):
            self.keep_point(point)
        return point

    def keep_origin(self, origin):
        self._origin = origin

    def keep_point(self, point):
        self._points.pop(point.digest, None)
        self._points[point.digest] = point
        if len(self._points) > CACHED_POINTS:
            del self._points[next(iter(self._points))]


def normal(seed, scale=1.0):
    return np.random.default_rng(seed).normal(0, scale, SIZE + BUFFERS).astype(np.float32)


def carried(payload):
    return np.frombuffer(payload.tobytes(), np.uint8)


def random_walk(rounds):
    return np.cumsum([normal(0), *(normal(n, 0.01) for n in range(1, rounds + 1))], axis=0)


def send(model, receiver, decoder):
    payload = model.payloads([receiver])[receiver]
    assert np.array_equal(decoder.decode(carried(payload), BUFFERS), model.weights)
    model.acknowledge(np.array([receiver]))
    return len(payload)


def test_they_load_only_numpy_the_entropy_coder_and_light_parts_of_base():
    command = [sys.executable, "-c", IN_A_FRESH_PROCESS]
    loaded = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    libraries = {name.partition(".")[0] for name in loaded} - sys.stdlib_module_names
    assert libraries - {"numpy", "constriction"} == {"fedmoo_app"}
    assert {name.split(".")[1] for name in loaded if "fedmoo_app." in name} == {"base", "codecs"}


@pytest.mark.parametrize("spec", CODECS)
def test_a_federation_converges_although_one_client_misses_most_rounds(spec):
    weights, optimum, rng = normal(0), normal(1), np.random.default_rng(2)
    encoder = DeltaEncoder(weights[:SIZE].copy(), 3, StepSize())
    decoders = [DeltaDecoder(weights[:SIZE].copy(), MemoryCache()) for _ in range(3)]
    uplink, states = UpdateCodec(build_codec(spec), SIZE, BUFFERS), [{}, {}, {}]
    for number in range(80):
        model, updates = encoder.encode(weights), []
        for client in range(2 if number % 9 else 3):
            received = decoders[client].decode(carried(model.payloads([client])[client]), BUFFERS)
            assert np.array_equal(received, model.weights)
            model.acknowledge(np.array([client]))
            payload = uplink.encode(0.04 * (optimum - received), states[client], rng)
            updates.append(np.concatenate(uplink.decode(carried(payload))))
        before, weights = weights, weights + np.mean(updates, axis=0)
        encoder.observe(before, weights)
    assert (weights - optimum).std() < 0.1 * (normal(0) - optimum).std()
    assert ("residual" in states[0]) == (spec == "topk")


def test_a_delta_grows_with_the_rounds_that_its_receiver_missed():
    models = random_walk(30)
    encoder = DeltaEncoder(models[0, :SIZE], 3, StepSize(STEP))
    decoders = [DeltaDecoder(models[0, :SIZE], MemoryCache()) for _ in range(3)]
    for number, weights in enumerate(models[1:], 1):
        model = encoder.encode(weights)
        assert np.abs(model.weights - weights).max() <= 0.5001 * STEP
        assert np.array_equal(model.weights[SIZE:], weights[SIZE:])
        expected = model.nbytes(np.arange(3))
        present = [each for each, every in enumerate((1, 6, 30)) if number % every == 0]
        lengths = [send(model, each, decoders[each]) for each in present]
        assert lengths == expected[present].tolist()
    assert lengths[0] < 0.8 * lengths[1] < 0.8**1.5 * lengths[2] < 0.2 * weights.nbytes


def test_a_receiver_whose_acknowledgements_are_lost_keeps_its_reference():
    models = random_walk(12)
    encoder = DeltaEncoder(models[0, :SIZE], 1, StepSize(STEP))
    decoder = DeltaDecoder(models[0, :SIZE], MemoryCache())
    send(encoder.encode(models[3]), 0, decoder)
    for model in map(encoder.encode, models[4:]):
        (payload,) = model.payloads([0]).values()
        assert len(payload) < len(model.whole(False))
        assert np.array_equal(decoder.decode(payload, BUFFERS), model.weights)


def test_a_receiver_in_the_same_process_need_not_decode(monkeypatch):
    models = random_walk(3)
    start = models[0, :SIZE]
    model = DeltaEncoder(start, 1, StepSize(STEP)).encode(models[3])
    payload, near = model.whole_with_point(), DeltaDecoder(start, None, same_process=True)
    assert np.array_equal(near.decode(payload.copy(), BUFFERS), model.weights)
    monkeypatch.setattr(downlink.Delta, "added_to", None)
    assert np.array_equal(near.decode(payload, BUFFERS), model.weights)
    with pytest.raises(MissingReferenceError, match="start"):
        DeltaDecoder(start + 1, None, same_process=True).decode(payload, BUFFERS)


@pytest.mark.parametrize("missing", ["base", "start"])
def test_a_restarted_receiver_says_what_it_lacks_and_recovers(missing):
    models = random_walk(9)
    encoder = DeltaEncoder(models[0, :SIZE], 1, StepSize(STEP), have_initial=missing == "base")
    own = models[0, :SIZE] * (missing == "base")
    first = send(encoder.encode(models[7]), 0, DeltaDecoder(own, MemoryCache()))
    assert (first > 4 * SIZE) == (missing == "start")
    restarted, model = DeltaDecoder(own, MemoryCache()), encoder.encode(models[8])
    with pytest.raises(MissingReferenceError) as caught:
        restarted.decode(model.payloads([0])[0], BUFFERS)
    assert caught.value.missing == missing
    assert np.array_equal(restarted.decode(model.whole(missing == "start"), BUFFERS), model.weights)
    model.acknowledge(np.array([0]))
    assert send(encoder.encode(models[9]), 0, restarted) < 0.1 * models[9].nbytes


def test_a_restored_encoder_sends_the_same_bytes():
    models = random_walk(6)
    first, second = (DeltaEncoder(models[0, :SIZE], 2, StepSize()) for _ in range(2))
    for number in range(1, 6):
        first.observe(models[number - 1], models[number])
        first.encode(models[number]).acknowledge(np.array([number % 2]))
    second.restore(first.state())
    sent = [each.encode(models[6]).payloads([0, 1]) for each in (first, second)]
    assert all(np.array_equal(sent[0][each], sent[1][each]) for each in (0, 1))


def test_rate_control_aims_at_a_rate_and_coarsening_keeps_to_a_limit():
    (initial, weights), both = random_walk(1), np.arange(2)
    encoder = DeltaEncoder(initial[:SIZE], 2, RateControlledStep())
    encoder.observe(initial, weights)
    encoder.target_rate(weights, both, 3.0)
    model = encoder.encode(weights)
    assert 8 * model.nbytes(both)[0] / SIZE == pytest.approx(3.0, rel=0.15)
    assert 1000 < encoder.coarsened(model, weights, both, 2000).nbytes(both).sum() <= 2000
    assert 300 < encoder.coarsened(model, weights, both, 2000, each=600).nbytes(both).max() <= 600


def test_the_senders_memory_does_not_grow_with_the_receivers(monkeypatch):
    monkeypatch.setattr(downlink, "_ALWAYS_ALLOWED_BYTES", 0)
    encoder = DeltaEncoder(np.zeros(1000, np.float32), 500, StepSize(1))
    for receiver in range(500):
        encoder.encode(np.full(1000, receiver % 100, np.float32)).acknowledge(np.array([receiver]))
    references = encoder.references
    versions, points = references.versions(np.arange(500)), references.state()["points"]
    assert sum(each["numbers"].nbytes for each in points.values()) == 8 * 4000
    assert (versions[:-32] == ORIGIN).all()
    kept = [references.point(version).coordinates[0] for version in versions[-32:]]
    assert kept == list(range(68, 100))
