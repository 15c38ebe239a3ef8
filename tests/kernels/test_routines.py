"""The compiled routines give the bits of NumPy and `constriction`."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from constriction import stream
from hypothesis import given, settings
from hypothesis import strategies as st

from fedmoo_app.codecs import entropy
from fedmoo_app.codecs.entropy import CHUNK, LIMIT, chunk_slices, encode_integers
from fedmoo_app.codecs.lattice import HostVector, Lattice, least_cap
from fedmoo_app.kernels import normal_quantiles, routines
from fedmoo_app.kernels.routines import CompiledRoutines, Standardiser

COMPILED = CompiledRoutines()
seeded = settings(max_examples=80, derandomize=True, deadline=None)
sizes = st.integers(1, 300) | st.integers(1, 9000) | st.sampled_from([CHUNK, 2 * CHUNK + 77])


def layered(size, scale, seed):
    rng = np.random.default_rng(seed)
    scales = np.repeat(rng.lognormal(size=size // 300 + 1), 300)[:size]
    return (rng.laplace(0, scale, size) * scales).astype(np.float32)


def assert_same_code(numbers):
    chunks = [numbers[place] for place in chunk_slices(len(numbers))]
    assert COMPILED.encode_integers(chunks).tobytes() == encode_integers(chunks).tobytes()


def test_they_compile_here():
    assert type(COMPILED.roundable(np.ones(3, np.float32))) is not HostVector
    assert Standardiser.takes(np.zeros((2, 2), np.uint8))


@seeded
@given(sizes, st.sampled_from([0, 0.02, 0.3, 1, 5, 1e3, 1e6, 1e9]), st.integers(0, 999))
def test_integers_get_the_same_code(size, scale, seed):
    assert_same_code(layered(size, scale, seed).clip(1 - LIMIT, LIMIT - 1).astype(np.int32))


@pytest.mark.parametrize("zeros", [2, 40])
def test_a_carry_runs_through_many_words(zeros):
    """Numbers whose code has a run of zeros are coded from just below it, with a run of ones."""
    rng, runs = np.random.default_rng(0), 0
    for _ in range(200):
        words = rng.integers(2**32, size=60, dtype=np.uint32)
        words[1 : 1 + zeros] = 0
        try:
            numbers = entropy._read_chunk(stream.queue.RangeDecoder(words), 120)
        except (AssertionError, ValueError):
            continue
        runs += encode_integers([numbers])[4:12].tobytes() == bytes(8)
        assert_same_code(numbers)
    assert runs


def test_no_numbers_have_no_code_and_none_may_pass_the_limit():
    assert_same_code(np.zeros(0, np.int32))
    with pytest.raises(AssertionError, match="past the limit"):
        COMPILED.encode_integers([np.array([0, -LIMIT], np.int32)])


@seeded
@given(
    sizes,
    st.sampled_from([0, 1e-9, 0.01]),
    st.sampled_from([0, 0.5, 32]),
    st.sampled_from([0.0, -0.0, 1e-42, -1e20, -np.inf, np.nan]),
)
def test_an_update_gets_the_same_bytes_within_any_cap(size, step, bits, last):
    vector, most = layered(size, 0.01, size), least_cap(size) + int(bits * size / 8)
    vector[-1] = last
    ours, plain = COMPILED.roundable(vector), HostVector(vector)
    np.testing.assert_equal(ours.largest, plain.largest)
    np.testing.assert_equal(ours.root_mean_square(), plain.root_mean_square())
    codec = Lattice(step, routines=COMPILED)
    payload, result = codec.encode_with_result(vector, np.random.default_rng(0), most)
    for each in (codec, Lattice(step)):
        sent = each.encode_within(vector, np.random.default_rng(0), most)
        assert sent.tobytes() == payload.tobytes()
    assert result.tobytes() == Lattice().decode(payload, size).tobytes()


def test_threads_do_not_share_a_coder():
    def encoded(seed, codec=Lattice(routines=COMPILED)):  # noqa: B008
        return codec.encode(layered(CHUNK + 9, 1, seed), np.random.default_rng(seed)).tobytes()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(encoded, range(8))) == [encoded(n, Lattice()) for n in range(8)]


def test_a_table_that_another_thread_replaced_in_the_cache_stays_alive(monkeypatch):
    tables, kernel = [], normal_quantiles._function()

    def uncached(make):
        def made():
            tables.append(weakref.ref(table := make().copy()))
            return table

        return made

    def checked(*arguments):
        assert tables[-1]() is not None
        return kernel(*arguments)

    monkeypatch.setattr(routines, "_tables", uncached(routines._tables))
    monkeypatch.setattr(routines, "_threads", routines._Threads())
    assert routines._threads.encoder and tables[-1]() is not None
    assert_same_code(np.arange(-500, 500, dtype=np.int32) // 100)
    monkeypatch.setattr(normal_quantiles, "_coefficients", uncached(normal_quantiles._coefficients))
    monkeypatch.setattr(normal_quantiles, "_function", lambda: checked)
    quartile = normal_quantiles.normal_quantiles(np.array([2**62], np.uint64))
    assert quartile == pytest.approx([-0.6744897502])


def test_numpy_stands_in_where_nothing_compiles(monkeypatch):
    monkeypatch.setattr(routines, "_compiled", dict)
    assert type(COMPILED.roundable(np.ones(3, np.float32))) is HostVector
    assert not Standardiser.takes(np.zeros((2, 2), np.uint8))
    assert_same_code(np.arange(-9, 9, dtype=np.int32))


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize("shape", [(5,), (7, 7, 1), (6, 5, 3)])
def test_samples_are_standardised_alike(dtype, shape):
    rng = np.random.default_rng(0)
    samples = rng.uniform(0, 256, (9, *shape)).astype(dtype)
    mean, std = rng.uniform(1, 99, (2, shape[-1])).astype(np.float32)
    standardised, rows = Standardiser(samples, mean, std), np.array([8, 1, 0, 1, 3, 5])
    for some in (rows, rows[::2], rows[:0]):
        np.testing.assert_array_equal(standardised(some), (samples[some] - mean) / std, strict=True)
    for beyond in (9, -1):
        with pytest.raises(IndexError, match="among the 9 samples"):
            standardised(np.array([0, beyond]))
