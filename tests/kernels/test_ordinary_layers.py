"""Every kind of layer, against torch in float64, on several threads, and under clipping."""

import copy
import itertools
import os

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from fedmoo_app.base.machine import with_spare_cores
from fedmoo_app.kernels import library, team
from fedmoo_app.kernels.architecture import Mode
from fedmoo_app.kernels.builder import Module
from fedmoo_app.kernels.jit import Processor, this_processor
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


class Fused(nn.Module):
    """It has only layers whose samples' gradients stay apart within one pass."""

    def __init__(self, dropout=0.0):
        super().__init__()
        first = [nn.Conv2d(3, 6, 3, padding=2), nn.ReLU(), nn.MaxPool2d(2)]
        second = [nn.Conv2d(6, 19, 2, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout2d(dropout)]
        rest = [nn.MaxPool2d(2, 1), nn.AvgPool2d((2, 1), 1), nn.Flatten(), nn.Linear(76, 61)]
        self.features = nn.Sequential(*first, *second, *rest)
        self.inner = nn.Sequential(nn.LeakyReLU(0.1), nn.Linear(61, 61, bias=False))
        self.head = nn.Sequential(nn.Dropout(dropout), nn.Linear(61, 4), nn.LogSoftmax(1))

    def forward(self, x):
        x = self.features(x)
        return self.head(x + self.inner(x))


def fused_dropping():
    return Fused(0.3)


SHAPES = {residual: (3, 15, 11), blocks: (3, 15, 11), table: (6,), Fused: (3, 15, 11)}


def flat(model):
    tensors = [*model.parameters(), *model.buffers()]
    return torch.cat([each.detach().flatten().float() for each in tensors]).numpy()


class Case:
    def __init__(self, factory, count=7):
        torch.manual_seed(0)
        self.model, shape = factory(), (SHAPES | {dropping: (3, 6, 6)}).get(factory, (3, 15, 11))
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

    def clipped(self, clip, rows=slice(None), y=None):
        out, self.net.key = np.full(self.net.architecture.parameters, np.nan, np.float32), 5
        return self.net.clipped_sum(self.weights, self.x[rows], y or self.y[rows], clip, out), out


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


def test_the_number_of_registers_changes_no_bit(monkeypatch):
    """With AVX-512 it compiles for a processor without, and otherwise takes AVX-512's tiles."""
    expected, other = Case(blocks, 13).gradient(), this_processor()
    if other.has_wide_vectors:
        other = other._replace(name="haswell", features="")
    else:
        other = other._replace(features=f"{other.features},-avx512f")
        monkeypatch.setattr(Processor, "new_module", lambda own: Module(own.triple, 24))
    monkeypatch.setattr(library, "this_processor", lambda: other)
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

    def gradients():
        out = np.empty(case.net.architecture.parameters, np.float32)
        for rows in (slice(7), slice(7, 14), slice(14, 20)):
            case.net.cross_entropy_gradient(followed, case.x[rows], case.y[rows], out)
            yield out

    followed = case.weights.copy()
    case.net.follow(case.weights, gradients(), descent, followed)
    np.testing.assert_array_equal(followed, trained)


@pytest.mark.parametrize("factory", [*SHAPES, dropping, fused_dropping])
def test_spare_cores_change_no_bit(factory, monkeypatch):
    monkeypatch.setattr(team._Account, "pays", True)
    monkeypatch.setattr(team, "_LEAST_WORK", 1)
    case = Case(factory, 45)
    stretches = [Stretch(case.x, case.y, [37, 1, 7]), Stretch(case.x, case.y, [2, 32])]

    def results(spare):
        counts, found = itertools.cycle(spare), []
        with with_spare_cores(lambda: next(counts)):
            for descent in (Descent("adam", 0.003, l2=0.01), Descent("sgd", 0.05, longest=0.3)):
                case.net.key, change = 5, np.empty_like(case.weights)
                found += [case.net.descend(case.weights, stretches, descent, change, True), change]
            found += [case.net.logits(case.weights, case.x), *case.gradient(Mode.REHEARSE)]
            return [np.asarray(each).tobytes() for each in (*found, *case.clipped(0.5))]

    assert results([0]) == results([1]) == results([2, 0, 40, 1, 6])


@pytest.mark.parametrize("count", [1, 35])
@pytest.mark.parametrize("factory", SHAPES)
def test_a_clipped_sum_is_that_of_each_samples_gradient(factory, count):
    case = Case(factory, count)
    before, twin = case.weights.copy(), case.model.double().train(factory is not table)

    def gradient(x, y):
        loss = functional.cross_entropy(twin(x[None].double()), y[None])
        return torch.cat(
            [part.flatten() for part in torch.autograd.grad(loss, [*twin.parameters()])]
        )

    def logit_gradients(logits):
        return (torch.tensor(logits).softmax(1) - functional.one_hot(case.labels, 4)).numpy()

    gradients = torch.stack(list(map(gradient, case.inputs, case.labels)))
    lengths = gradients.norm(dim=1)
    clip = 0.999 * lengths.median().item()
    expected = ((clip / lengths).clamp(max=1) @ gradients).numpy()
    for norms, total in (case.clipped(clip), case.clipped(clip, y=logit_gradients)):
        np.testing.assert_allclose(norms, lengths, rtol=1e-4)
        np.testing.assert_allclose(total, expected, atol=1e-4 * abs(expected).max())
    np.testing.assert_array_equal(case.weights, before)


@pytest.mark.parametrize("scale", [1e-25, 1, 1e22])
@pytest.mark.parametrize("factory", [table, Fused])
def test_no_sample_adds_more_than_the_clip(factory, scale):
    """The squares of such inputs vanish or overflow in float32."""
    case = Case(factory, 20)
    case.x *= np.float32(scale)
    case.y[:] = case.net.logits(case.weights, case.x).argmin(axis=1)
    for row in range(len(case.x)):
        (norm,), _ = case.clipped(1.0, [row])
        for clip in (norm * 1e-4, norm * 0.7, norm, np.nextafter(norm, np.inf)):
            length = np.linalg.norm(case.clipped(clip, [row])[1].astype(float))
            assert 0.99999 * clip <= length <= clip


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("factory", [blocks, table, Fused])
def test_a_sample_without_a_finite_gradient_adds_nothing(factory, value):
    case = Case(factory)
    case.x[2] = value
    (norms, total), others = case.clipped(0.5), [0, 1, 3, 4, 5, 6]
    assert not np.isfinite(norms[2])
    np.testing.assert_array_equal(norms[others], case.clipped(0.5, others)[0])
    np.testing.assert_array_equal(total, case.clipped(0.5, others)[1])
    case.weights[0] = -value
    norms, total = case.clipped(0.5)
    assert np.isnan(norms).all() and not total.any()


@pytest.mark.parametrize("factory", [dropping, fused_dropping])
def test_each_clipped_sample_has_its_own_dropout_in_both_passes(factory):
    case = Case(factory, 40)
    case.x[:], case.y[:] = case.x[0], 0
    norms, total = case.clipped(0.5)
    assert len(set(norms)) == 40

    def logit_gradients(logits):
        return torch.tensor(logits).softmax(1).numpy() - np.float32([1, 0, 0, 0])

    np.testing.assert_allclose(case.clipped(0.5, y=logit_gradients)[1], total, atol=1e-5)
    case.x[7] *= 100
    assert np.flatnonzero(case.clipped(0.5)[0] != norms).tolist() == [7]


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
