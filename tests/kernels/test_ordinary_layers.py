"""BatchNorm, dropout, strides and residual connections, against torch in float64."""

import copy
import os

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from fedmoo_app.kernels import library
from fedmoo_app.kernels.architecture import Mode
from fedmoo_app.kernels.jit import this_processor
from fedmoo_app.kernels.matching import match_architecture
from fedmoo_app.kernels.runtime import CompiledNetwork
from fedmoo_app.kernels.wide_product import multiply
from fedmoo_app.protocol.descent import Descent, Stretch
from fedmoo_app.tasks.networks.resnet import Residual


def residual():
    stem = [nn.Conv2d(3, 9, (5, 3), (2, 1), (2, 0), bias=False), nn.BatchNorm2d(9), nn.ReLU()]
    blocks = [Residual(9, 9, nn.BatchNorm2d), Residual(9, 18, nn.BatchNorm2d)]
    wide = [nn.Conv2d(18, 70, 5, 3, 3), nn.LeakyReLU(0.1), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    last = [nn.Linear(70, 4, bias=False), nn.LogSoftmax(1)]
    return nn.Sequential(*stem, nn.MaxPool2d(3, 2, 1), *blocks, *wide, *last)


def blocks():
    first = [nn.Conv2d(3, 5, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(5, 20, 3, padding="same")]
    second = [nn.BatchNorm2d(20), nn.ReLU(), nn.MaxPool2d(2), nn.AvgPool2d((2, 1), 1), nn.Flatten()]
    return nn.Sequential(*first, *second, nn.Linear(80, 4))


def table():
    return nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 17), nn.BatchNorm1d(17), nn.Linear(17, 4))


SHAPES = {residual: (3, 15, 11), blocks: (3, 15, 11), table: (6,)}


def flat(model):
    tensors = [*model.parameters(), *model.buffers()]
    return torch.cat([each.detach().flatten().float() for each in tensors]).numpy()


class Case:
    def __init__(self, factory, count=7):
        torch.manual_seed(0)
        self.model, shape = factory(), SHAPES.get(factory, (3, 6, 6))
        with torch.no_grad():
            for tensor in (*self.model.parameters(), *self.model.buffers()):
                tensor += 0.1 * torch.rand(tensor.shape) if tensor.is_floating_point() else 3
        self.net = CompiledNetwork(match_architecture(self.model, shape))
        self.inputs, self.labels = torch.randn(count, *shape) + 0.5, torch.arange(count) % 4
        self.x, self.y = self.inputs.movedim(1, -1).contiguous().numpy(), self.labels.numpy()
        self.weights = flat(self.model)

    def gradient(self, mode=Mode.TRAIN, weights=None):
        out = np.full(self.net.architecture.parameters, np.nan, np.float32)
        weights = self.weights if weights is None else weights
        return self.net.cross_entropy_gradient(weights, self.x, self.y, out, mode), out


@pytest.mark.parametrize("count", [5, 37])
@pytest.mark.parametrize("mode", Mode)
@pytest.mark.parametrize("factory", SHAPES)
def test_gradients_and_running_statistics_are_torchs(factory, mode, count):
    case = Case(factory, count)
    before, twin = flat(case.model), case.model.double().train(mode > Mode.EVALUATE)
    expected = functional.cross_entropy(twin(case.inputs.double()), case.labels)
    parts = torch.autograd.grad(expected, list(twin.parameters()))
    gradient = torch.cat([part.flatten() for part in parts]).numpy()
    loss, found = case.gradient(mode)
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    np.testing.assert_allclose(found, gradient, atol=2e-5 * abs(gradient).max())
    np.testing.assert_allclose(
        case.weights, flat(twin) if mode is Mode.TRAIN else before, 1e-5, 1e-6
    )


def test_one_value_a_channel_takes_the_running_statistics():
    case = Case(table, count=1)
    assert case.gradient()[1].tobytes() == case.gradient(Mode.EVALUATE)[1].tobytes()
    np.testing.assert_array_equal(case.weights, flat(case.model))


@pytest.mark.parametrize("factory", SHAPES)
def test_nothing_stays_of_an_earlier_batch(factory):
    case, other = Case(factory), Case(factory, 12)
    expected = case.gradient(Mode.REHEARSE)[1]
    other.net, other.x = case.net, other.x * np.nan
    other.gradient(weights=other.weights * np.nan)
    np.testing.assert_array_equal(case.gradient(Mode.REHEARSE)[1], expected)


@pytest.mark.skipif(not this_processor().has_wide_vectors, reason="needs AVX-512")
def test_a_processor_without_avx512_computes_the_same_bits(monkeypatch):
    expected = Case(blocks, 13).gradient()
    narrow = this_processor()._replace(name="haswell", features="")
    monkeypatch.setattr(library, "this_processor", lambda: narrow)
    loss, gradient = Case(blocks, 13).gradient()
    assert (loss, gradient.tobytes()) == (expected[0], expected[1].tobytes())


def dropping():
    images = [nn.Conv2d(3, 20, 3), nn.Dropout2d(0.3), nn.Flatten(), nn.Dropout(0.5)]
    return nn.Sequential(*images, nn.Linear(320, 4))


def test_dropout_follows_its_key_and_both_passes_drop_the_same():
    case = Case(dropping)

    def with_key(key, weights):
        case.net.key = key
        return case.gradient(weights=weights)

    loss, gradient = with_key(5, case.weights)
    assert (
        with_key(5, case.weights)[0] == loss != case.gradient()[0] != with_key(6, case.weights)[0]
    )
    step = 0.01 * gradient / np.linalg.norm(gradient)
    rise = with_key(5, case.weights + step)[0] - with_key(5, case.weights - step)[0]
    assert rise == pytest.approx(2 * gradient @ step, rel=2e-3)
    expected = case.model.eval()(case.inputs).detach()
    np.testing.assert_allclose(case.net.logits(case.weights, case.x), expected, atol=1e-5)


@pytest.mark.parametrize("kind", [nn.Dropout, nn.Dropout2d])
def test_dropout_keeps_its_share_of_values_or_of_whole_channels(kind):
    model = nn.Sequential(nn.Conv2d(1, 20, 1), kind(0.3), nn.Flatten())
    net = CompiledNetwork(match_architecture(model, (1, 2, 2)))
    weights, x = np.repeat(np.float32([0, 1]), 20), np.zeros((2000, 2, 2, 1), np.float32)
    factors = net.logits(weights, x, Mode.TRAIN).reshape(2000, 20, 4)
    assert np.unique(factors) == pytest.approx([0, 1 / 0.7])
    assert factors.mean(axis=0) == pytest.approx(1, abs=0.06)
    draws = factors[..., 0] if kind is nn.Dropout2d else factors.reshape(2000, -1)
    assert abs(np.corrcoef(draws.T) - np.eye(draws.shape[1])).max() < 0.11
    assert len(np.unique(draws, axis=0)) > 1900
    assert (np.ptp(factors, axis=2) == 0).all() == (kind is nn.Dropout2d)


@pytest.mark.parametrize(
    "descent",
    [
        Descent("sgd", 0.05),
        Descent("sgd", 0.05, 0.9, 0.01, l2=0.02, l1=0.01, proximal=0.5),
        Descent("sgd", 0.05, longest=0.3, l2=0.1),
        Descent("adam", 0.003, weight_decay=0.1),
        Descent("adamw", 0.003, weight_decay=0.5, l2=0.01),
    ],
    ids=str,
)
def test_a_descent_is_torchs(descent):
    case = Case(blocks, 20)
    twin = copy.deepcopy(case.model).double()
    parameters, anchors = list(twin.parameters()), [p.detach().clone() for p in twin.parameters()]
    kind = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}
    extra = {"momentum": descent.momentum} if descent.momentum else {}
    optimizer = kind[descent.optimizer](
        parameters, descent.rate, weight_decay=descent.weight_decay, **extra
    )
    losses = []
    for x, y in zip(case.inputs.double().split(7), case.labels.split(7), strict=True):
        losses.append(functional.cross_entropy(twin(x), y))
        penalty = sum(
            descent.l2 * p.square().sum()
            + descent.l1 * p.abs().sum()
            + descent.proximal * (p - anchor).square().sum()
            for p, anchor in zip(parameters, anchors, strict=True)
        )
        optimizer.zero_grad()
        (losses[-1] + penalty).backward()
        nn.utils.clip_grad_norm_(parameters, descent.longest or 1e9)
        optimizer.step()
    stretches = [Stretch(case.x[:14], case.y[:14], [7, 7]), Stretch(case.x[14:], case.y[14:], [6])]
    trained, change = np.empty_like(case.weights), np.empty_like(case.weights)
    loss = case.net.descend(case.weights, stretches, descent, trained)
    assert loss == pytest.approx(sum(losses).item() / 3, rel=1e-5)
    np.testing.assert_allclose(trained, flat(twin), atol=2e-5)
    case.net.descend(case.weights, stretches, descent, change, as_change=True)
    np.testing.assert_array_equal(change, trained - case.weights)


@pytest.mark.parametrize("order", "CF")
def test_a_wide_product_is_numpys(order):
    rng = np.random.default_rng(0)
    left, out = rng.standard_normal((29, 37), np.float32), np.empty((29, 83), np.float32)
    right = np.asarray(rng.standard_normal((37, 83), np.float32), order=order)
    multiply(left, right, out)
    np.testing.assert_allclose(out, left @ right, atol=2e-5)


def test_code_is_kept_for_the_next_process_unless_it_is_damaged(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def in_a_new_process():
        monkeypatch.setattr(library, "_loaded", {})
        return Case(table).gradient()[0]

    expected, (file,) = in_a_new_process(), tmp_path.rglob("*.o")
    code = file.read_bytes()
    os.utime(file, (1, 1))
    assert in_a_new_process() == expected and file.stat().st_mtime == 1
    file.write_bytes(code[:-99])
    assert in_a_new_process() == expected and file.read_bytes() == code
