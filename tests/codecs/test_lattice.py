import struct
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import entropy

from fedmoo_app.codecs import build_codec
from fedmoo_app.codecs.deltas import Delta, LatticePoint, Origin
from fedmoo_app.codecs.entropy import (
    CHUNK,
    LIMIT,
    chunk_slices,
    decode_integers,
    encode_integers,
)
from fedmoo_app.codecs.lattice import least_cap
from fedmoo_app.protocol.layout import Entry, Layout, Role
from fedmoo_app.protocol.settings import CodecSettings
from fedmoo_app.strategies.update_path import UpdatePath

seeded = settings(max_examples=60, derandomize=True, deadline=None)


def laplace(size, scale=1.0, seed=0):
    return np.random.default_rng(seed).laplace(0, scale, size).astype(np.float32)


def coded(numbers):
    return encode_integers(numbers[place] for place in chunk_slices(len(numbers)))


def decoded(payload, size):
    return np.concatenate([chunk for _, chunk in decode_integers(payload, size)])


def encoded(spec, vector, seed=0):
    return build_codec(spec).encode(vector, np.random.default_rng(seed))


def resealed(payload):
    """With a right checksum, as one who means harm would send it."""
    body = payload[4:].tobytes()
    return np.frombuffer(struct.pack("<I", zlib.crc32(body)) + body, np.uint8)


@seeded
@given(
    size=st.one_of(st.integers(1, 400), st.sampled_from([3072, 3073, CHUNK, CHUNK + 9])),
    scale=st.sampled_from([0, 0.1, 0.5, 3, 1e3, 1e7]),
    seed=st.integers(0, 99),
)
def test_whole_numbers_come_back_exactly(size, scale, seed):
    numbers = np.rint(laplace(size, 1, seed) * scale).clip(1 - LIMIT, LIMIT - 1).astype(np.int32)
    assert np.array_equal(decoded(coded(numbers), size), numbers)


@pytest.mark.parametrize("scale", [0.15, 0.4, 1, 5, 300])
def test_the_code_is_near_the_entropy_of_each_layer(scale):
    layers = [np.rint(laplace(50_000, each * scale)).astype(np.int32) for each in (1, 0.1, 3)]
    bits = sum(len(x) * entropy(np.unique(x, return_counts=True)[1], base=2) for x in layers)
    assert 0.99 * bits < 8 * len(coded(np.concatenate(layers))) < 1.03 * bits + 0.02 * 150_000


def test_the_code_is_the_same_on_every_machine():
    numbers = (np.arange(5000) ** 2 % 61 - 30) // 7 * (np.arange(5000) % 900 < 500)
    assert zlib.crc32(coded(numbers.astype(np.int32))) == 4217103972


def test_rounding_is_unbiased_and_lands_on_the_lattice():
    vector, codec = laplace(200, 0.1), build_codec("lattice:0.25")
    sent = np.array([codec.decode(encoded("lattice:0.25", vector, n), 200) for n in range(1500)])
    assert not (sent % 0.25).any() and np.abs(sent - vector).max() < 0.25
    assert np.abs(sent.mean(axis=0) - vector).max() < 4.5 * 0.125 / np.sqrt(1500)


@pytest.mark.parametrize("scale", [1e-25, 1e-6, 1, 1e5])
def test_the_automatic_step_follows_the_scale(scale):
    vector = laplace(20_000, scale)
    payload = encoded("lattice", vector)
    error = build_codec("lattice").decode(payload, 20_000).astype(float) - vector
    assert 1.3 < 8 * len(payload) / 20_000 < 1.5 and error.std() < vector.astype(float).std()


def test_a_tiny_model_gets_a_finer_automatic_step():
    vector = laplace(14)
    error = build_codec("lattice").decode(encoded("lattice", vector), 14) - vector
    assert error.std() < 0.1 * vector.std()


def test_a_step_too_fine_for_the_values_gives_way():
    vector = laplace(500, 1e4)
    sent = build_codec("lattice").decode(encoded("lattice:1e-12", vector), 500)
    assert np.abs(sent - vector).max() < 1e-5 * np.abs(vector).max()


@seeded
@given(
    size=st.sampled_from([1, 50, 5000, 300_000]),
    step=st.sampled_from(["", ":1e-9", ":0.01"]),
    bits=st.sampled_from([0, 0.05, 0.5, 3]),
)
def test_a_sender_coarsens_until_it_fits(size, step, bits):
    codec, cap = build_codec(f"lattice{step}"), least_cap(size) + int(bits * size / 8)
    vector = laplace(size)
    payload = codec.encode_within(vector, np.random.default_rng(0), cap)
    sent = codec.decode(payload, size)
    assert len(payload) <= cap and np.isfinite(sent).all()
    if size >= 5000 and bits == 0.5:
        assert len(payload) > 0.7 * cap
        assert sent @ vector / (vector @ vector) == pytest.approx(1, abs=0.15)


def test_every_cut_flip_and_tail_is_noticed():
    codec, payload = build_codec("lattice"), encoded("lattice", laplace(700))
    flips = payload ^ np.eye(len(payload), dtype=np.uint8) << np.uint8(3)
    cuts = [payload[:length] for length in range(len(payload))]
    for bad in (*flips, *cuts, np.append(payload, np.zeros(4, np.uint8))):
        with pytest.raises(ValueError, match=r"checksum|cut short"):
            codec.decode(bad, 700)


@pytest.mark.parametrize("size", [3, 700, 4000])
def test_any_bytes_with_a_right_checksum_decode_or_raise_a_value_error(size):
    codec, rng, refused = build_codec("lattice"), np.random.default_rng(size), 0
    sound = encoded("lattice:0.3", laplace(size))
    for trial in range(600):
        bad = np.resize(sound, rng.integers(2, 2 + len(sound) // 2) * 4)
        if trial % 3:
            bad[rng.integers(len(bad), size=trial % 7)] = rng.integers(256)
        else:
            bad[8:] = (0, 255, rng.integers(256, size=len(bad) - 8))[trial // 3 % 3]
        try:
            with np.errstate(all="ignore"):
                assert codec.decode(resealed(bad), size).shape == (size,)
        except ValueError:
            refused += 1
    assert refused > 200


@seeded
@given(
    size=st.sampled_from([1, 300, CHUNK + 5]),
    steps=st.lists(st.sampled_from([1e-12, 1e-3, 0.3, 1e6]), min_size=2, max_size=2),
)
def test_a_difference_leads_to_the_very_point_from_any_lattice(size, steps):
    origin = Origin(laplace(size))
    base, point = (
        LatticePoint.nearest(origin, laplace(size, 2, seed), step)
        for seed, step in enumerate(steps, 1)
    )
    for held in (base, None):
        rebuilt = Delta.read(point.packed(held), size).added_to(origin, held)
        assert np.array_equal(rebuilt.parameters(), point.parameters())
    assert np.abs(point.parameters() - laplace(size, 2, 2)).max() <= 0.5 * point.step + 1e-5


def test_a_wrong_base_or_a_damaged_difference_never_gives_a_wrong_model():
    origin = Origin(laplace(300))
    base, other, point = (LatticePoint.nearest(origin, laplace(300, 1, n), 0.5) for n in (1, 2, 3))
    payload = point.packed(base)
    with pytest.raises(ValueError, match="hash"):
        Delta.read(payload, 300).added_to(origin, other)
    flips = payload ^ np.eye(len(payload), dtype=np.uint8)
    for bad in (*flips, *(payload[:length] for length in range(len(payload)))):
        try:
            rebuilt = Delta.read(bad, 300).added_to(origin, base)
        except ValueError:
            continue
        assert np.array_equal(rebuilt.parameters(), point.parameters())


@seeded
@given(
    size=st.sampled_from([1, 50, 5000, 300_000]),
    step=st.sampled_from(["", ":1e-9", ":0.01"]),
    bits=st.sampled_from([0, 0.5, 32]),
    first=st.sampled_from([0.0, -0.0, 1e20, np.inf, np.nan]),
)
def test_a_sender_beside_the_server_knows_what_its_bytes_decode_to(size, step, bits, first):
    layout = Layout((Entry("weight", (size,), Role.SHARED), Entry("mean", (3,), Role.BUFFER)))
    far, near = (UpdatePath(CodecSettings(codec=f"lattice{step}"), layout, b) for b in (0, 1))
    delta, cap = laplace(size + 3), far.least_cap + int(bits * size / 8)
    delta[0] = first
    sent, known = (path.upload(delta, {}, np.random.default_rng(0), cap) for path in (far, near))
    assert known.tobytes() == sent.tobytes() and far.uploaded(known) is known.update
    assert [part.tobytes() for part in known.update] == [p.tobytes() for p in far.uploaded(sent)]
    spoilt = known.copy()
    spoilt[0] ^= 1
    with pytest.raises(ValueError, match="checksum"):
        far.uploaded(spoilt)
