import numpy as np
import pytest
from harness import path_of

from fedmoo_app.codecs import CODECS, build_codec
from fedmoo_app.codecs.base import pack_codes, unpack_codes


def normal(size, seed=0):
    return np.random.default_rng(seed).normal(size=size).astype(np.float32)


def sent(codec, vector, seed=0):
    return codec.decode(codec.encode(vector, np.random.default_rng(seed)), len(vector))


@pytest.mark.parametrize("name", CODECS)
@pytest.mark.parametrize("size", [1, 7, 128, 1001])
def test_the_length_is_known_in_advance_and_zero_stays_zero(name, size):
    codec = build_codec(name)
    payload = codec.encode(normal(size), np.random.default_rng(0))
    assert payload.dtype == np.uint8 and payload.ndim == 1 and len(payload) <= codec.nbytes(size)
    assert (len(payload) == codec.nbytes(size)) == codec.fixed_length
    zeros = sent(codec, np.zeros(size, np.float32))
    assert zeros.dtype == np.float32 and zeros.shape == (size,) and not zeros.any()


@pytest.mark.parametrize("name", CODECS)
@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
def test_divergence_is_not_hidden(name, poison):
    vector = normal(300)
    vector[200] = poison
    with np.errstate(all="ignore"):
        assert not np.isfinite(sent(build_codec(name), vector)).all()


@pytest.mark.parametrize("bits", [1, 3, 8, 13, 24])
def test_codes_of_any_width_survive_packing(bits):
    codes = np.random.default_rng(0).integers(2**bits, size=80, dtype=np.uint32)
    assert pack_codes(codes, bits).nbytes == 10 * bits
    assert np.array_equal(unpack_codes(pack_codes(codes, bits), 80, bits), codes)


@pytest.mark.parametrize(
    ("spec", "bits"),
    [("fedpaq:2", 2.25), ("fedpaq:4", 4.25), ("dither:6", 6.5), ("topk:0.01", 0.49)],
)
def test_bits_a_weight(spec, bits):
    assert 8 * build_codec(spec).nbytes(128_000) / 128_000 == pytest.approx(bits, abs=0.001)


@pytest.mark.parametrize("bits", [2, 4, 16])
def test_fedpaq_is_unbiased_within_its_variance_bound(bits):
    vector, levels = normal(128), 2 ** (bits - 1) - 1
    errors = np.array(
        [sent(build_codec(f"fedpaq:{bits}"), vector, n) - vector for n in range(2000)]
    )
    step = np.abs(vector).max() / levels
    assert np.abs(errors).max() <= 1.01 * step
    assert np.abs(errors.mean(axis=0)).max() < 4.5 * step / 2 / np.sqrt(2000)
    fraction = np.abs(vector) / step % 1
    variance = np.square(errors).sum(axis=1).mean()
    assert variance == pytest.approx(step**2 * (fraction * (1 - fraction)).sum(), rel=0.02)
    # The bound of QSGD's lemma 3.1, which FedPAQ's analysis assumes.
    assert variance <= min(128 / levels**2, np.sqrt(128) / levels) * np.square(vector).sum()


def test_dither_is_unbiased_with_a_variance_of_a_twelfth_step():
    vector = normal(128) + 5
    errors = np.array([sent(build_codec("dither:3"), vector, n) - vector for n in range(2000)])
    step = np.ptp(vector) / 7
    assert np.abs(errors).max() <= 1.001 * step / 2
    assert np.abs(errors.mean(axis=0)).max() < 4.5 * step / np.sqrt(12 * 2000)
    assert errors.var() == pytest.approx(step**2 / 12, rel=0.01)


def test_topk_keeps_the_largest_and_breaks_ties_by_position():
    vector = np.array([1, -5, 2, -2, 2, 0], np.float32)
    assert sent(build_codec("topk:0.5"), vector).tolist() == [0, -5, 2, -2, 0, 0]


def test_topk_refuses_positions_out_of_range():
    codec = build_codec("topk:0.2")
    with pytest.raises(ValueError, match="positions"):
        codec.decode(np.full(codec.nbytes(5), 255, np.uint8), 5)


def test_error_feedback_loses_nothing_and_spares_buffers():
    path = path_of(50, 3, "topk:0.1")
    state, delivered, owed = {}, np.zeros(50), np.zeros(50)
    for seed in range(20):
        delta = normal(53, seed)
        update = path.uploaded(path.upload(delta.copy(), state, None))
        assert np.array_equal(update.buffers, delta[50:])
        delivered, owed = delivered + update.parameters, owed + delta[:50]
    np.testing.assert_allclose(delivered + state["residual"], owed, atol=1e-5)


def test_a_client_gets_back_the_residual_of_its_last_round(train):
    left, checked = {}, 0
    for request, replies in train(codec="topk:0.05").exchanges:
        for reply in (reply for reply in replies if reply.update is not None):
            given = request.client_state.get(reply.client, {}).get("residual")
            assert np.array_equal(given, left.get(reply.client))
            checked += reply.client in left
            left[reply.client] = reply.client_state["residual"]
    assert checked >= 8


def test_each_download_is_the_whole_current_model(train):
    run = train(downlink="selected", downlink_codec="dither:8")
    sizes = run.server.enrolment.update_path
    assert sizes.download_nbytes < 0.27 * sizes.exact_nbytes
    for (request, _), model in zip(run.exchanges[1:-1], run.models, strict=False):
        assert np.abs(sizes.downloaded(request.weights) - model).max() <= np.ptp(model) / 255 / 2
    exact = train(downlink="selected")
    assert run.records[-1]["test"]["loss"] == pytest.approx(exact.records[-1]["test"]["loss"], 0.01)


def test_an_overflow_is_not_carried_into_the_next_round():
    path, state = path_of(4, codec="topk:0.25"), {}
    with np.errstate(all="ignore"):
        path.upload(np.array([np.inf, 1, 2, 3], np.float32), state, None)
    assert state["residual"].tolist() == [0] * 4


def test_a_download_has_its_stated_length_and_new_noise_each_round(train):
    run = train(model="user_code:normed", downlink_codec="dither:4", num_server_rounds=1)
    path = run.server.enrolment.update_path
    first, second, again = (path.download(run.weights, 0, number) for number in (1, 2, 1))
    assert first.nbytes == path.download_nbytes
    assert np.array_equal(first, again) and not np.array_equal(first, second)
