import copy
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from harness import OneClient, as_batch
from torch import nn

from fedmoo_app.backends.base import Backend
from fedmoo_app.backends.compiled import Compiled
from fedmoo_app.base.errors import FedmooError
from fedmoo_app.kernels import compile_network
from fedmoo_app.tasks.networks.models import cnn, lenet, mlp


def unusual(shape, classes):
    """Nested, pooled before the ReLU, with even kernels, wide padding and ragged channel counts."""
    features = nn.Sequential(
        nn.Sequential(nn.Conv2d(shape[0], 35, 2, padding=3), nn.MaxPool2d(2), nn.ReLU()),
        nn.Sequential(nn.Conv2d(35, 9, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        nn.Sequential(nn.Conv2d(9, 1, 1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
    )
    nn.init.constant_(features[2][0].bias, 0.5)
    return nn.Sequential(features, nn.Linear(features(torch.zeros(1, *shape)).shape[1], classes))


class Case:
    def __init__(self, factory=lenet, shape=(3, 13, 19), classes=10, count=7):
        torch.manual_seed(0)
        self.model = factory(shape, classes)
        self.net = compile_network(self.model, shape)
        self.weights = nn.utils.parameters_to_vector(self.model.parameters()).detach().numpy()
        rng = np.random.default_rng(count)
        self.x = rng.standard_normal((count, *shape[1:], shape[0]), np.float32)
        self.y = rng.integers(classes, size=count)

    def run(self, **changes):
        arrays = {"weights": self.weights, "x": self.x, "y": self.y}
        arrays |= {"out": np.full_like(self.weights, np.nan)} | changes
        return self.net.cross_entropy_gradient(**arrays), arrays["out"]

    def bits(self, **changes):
        loss, gradient = self.run(**changes)
        return loss, gradient.tobytes()

    def reference_logits(self):
        return self.model.double()(torch.tensor(self.x).double().movedim(-1, 1))

    def assert_gradient_of(self, loss, gradient):
        for part in torch.autograd.grad(loss, list(self.model.parameters()), retain_graph=True):
            assert_close(gradient[: part.numel()], part.flatten())
            gradient = gradient[part.numel() :]


def assert_close(actual, expected):
    expected = expected.detach().numpy()
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-5 * np.abs(expected).max())


@pytest.mark.parametrize(
    ("factory", "shape", "classes", "count"),
    [
        (cnn, (1, 8, 8), 10, 300),
        (cnn, (1, 16, 16), 2, 33),
        (cnn, (1, 28, 28), 46, 1),
        (cnn, (1, 28, 28), 46, 33),
        (cnn, (3, 61, 57), 10, 7),
        (cnn, (13,), 2, 300),
        (lenet, (3, 32, 32), 10, 10),
        (lenet, (3, 13, 19), 10, 1),
        (lenet, (3, 13, 19), 10, 300),
        (mlp, (3, 7, 5), 46, 33),
        (mlp, (1,), 2, 7),
        (unusual, (2, 11, 21), 3, 7),
    ],
)
def test_agrees_with_autograd(factory, shape, classes, count):
    case = Case(factory, shape, classes, count)
    case.x.flags.writeable = False
    logits = case.reference_logits()
    assert_close(case.net.logits(case.weights, case.x), logits)

    expected = nn.functional.cross_entropy(logits, torch.tensor(case.y))
    loss, gradient = case.run()
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    case.assert_gradient_of(expected, gradient)

    direction = np.random.default_rng(1).standard_normal((count, classes), np.float32)
    case.net.gradient(case.weights, case.x, direction, gradient)
    case.assert_gradient_of((logits * torch.tensor(direction)).sum(), gradient)


def test_flat_regions_send_the_gradient_to_one_pixel():
    case = Case()
    case.x[:, :9] = 0
    loss = nn.functional.cross_entropy(case.reference_logits(), torch.tensor(case.y))
    case.assert_gradient_of(loss, case.run()[1])


def test_results_do_not_depend_on_earlier_calls():
    case, larger = Case(), Case(count=40)
    expected = case.bits()
    assert math.isnan(case.run(x=larger.x * np.nan, y=larger.y)[0])
    assert case.bits() == expected
    case.run(weights=case.weights * np.nan, x=larger.x, y=larger.y)
    assert case.bits() == expected


@pytest.mark.parametrize("offset", [1, 3, 8])
def test_alignment_and_neighbouring_memory_do_not_matter(offset):
    def between_nans(array):
        buffer = np.full(array.size + 32, np.nan, np.float32)
        buffer[offset : offset + array.size] = array.ravel()
        return buffer[offset : offset + array.size].reshape(array.shape)

    case = Case()
    out = between_nans(case.weights)
    assert case.bits(weights=between_nans(case.weights), x=between_nans(case.x), out=out) == (
        case.bits()
    )
    assert np.isnan(out.base).sum() == 32


def test_threads_and_copies_agree():
    case = Case(count=33)
    expected = case.bits()
    copies = [copy.deepcopy(case) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda own: {own.bits() for _ in range(20)}, copies)
    assert list(results) == [{expected}] * 4


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("index", [0, 452, 1000, 5000, -1])
def test_a_broken_weight_shows_in_loss_and_gradient(value, index):
    case = Case()
    case.weights[index] = value
    loss, gradient = case.run()
    assert not math.isfinite(loss)
    assert not np.isfinite(gradient).all()
    case.net.gradient(case.weights, case.x, np.ones((7, 10), np.float32), gradient)
    assert not np.isfinite(gradient).all()


def test_tiny_weights_give_a_uniform_guess_and_leave_numpy_its_denormals():
    case = Case()
    loss, gradient = case.run(weights=case.weights * np.float32(1e-38))
    assert loss == pytest.approx(math.log(10))
    assert gradient[-10:] == pytest.approx(0.1 - np.bincount(case.y, minlength=10) / 7, abs=1e-6)
    assert float(np.float32(1e-38) / np.float32(100)) > 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: {"y": np.full(7, 10)}, "classes 0 to 9"),
        (lambda c: {"y": np.full(7, -1)}, "from -1"),
        (lambda c: {"y": c.y.astype(np.int32)}, "y must be int64"),
        (lambda c: {"y": c.y[:3]}, "y must be"),
        (lambda c: {"x": c.x[:0]}, "no samples"),
        (lambda c: {"x": c.x.transpose(0, 3, 1, 2).copy()}, "x must be float32 of shape"),
        (lambda c: {"x": c.x[::-1]}, "contiguous"),
        (lambda c: {"x": torch.tensor(c.x)}, "numpy array"),
        (lambda c: {"weights": c.weights.astype(float)}, "weights must be float32"),
        (lambda c: {"out": c.weights[1:].copy()}, "out must be float32"),
        (lambda c: {"out": c.weights}, "overlap"),
        (lambda c: {"out": np.frombuffer(c.weights.tobytes(), np.float32)}, "writable"),
    ],
)
def test_bad_arrays_are_refused(change, message):
    case = Case()
    with pytest.raises(FedmooError, match=message):
        case.run(**change(case))


def focal(logits, labels):
    losses = nn.functional.cross_entropy(logits, labels, reduction="none")
    return ((1 - (-losses).exp()) ** 2 * losses).mean()


def relative(logits, labels):
    """On a whole batch, each sample's gradient would depend on the others."""
    return nn.functional.cross_entropy(logits, labels) ** 2 + logits.mean(dim=0).square().sum()


@pytest.mark.parametrize("objective", [None, focal, relative])
@pytest.mark.parametrize("is_mixed", [False, True])
def test_the_backend_clips_the_gradients_of_batches_of_one(settings_of, objective, is_mixed):
    backend = OneClient(settings_of(model="mlp"), (6,), 3).backend
    x, y = torch.linspace(-2, 2, 30).view(5, 6), torch.arange(5) % 3
    y = 0.1 + 0.7 * nn.functional.one_hot(y) if is_mixed else y
    objective = objective or backend.task.loss
    rows = torch.empty(5, len(backend.model.parameters))
    for row, *sample in zip(rows, x[:, None], y[:, None], strict=True):
        backend.gradient(*as_batch(*sample), objective, row)
    lengths, out = rows.norm(dim=1), torch.empty_like(rows[0])
    clip = lengths.median().item()
    norms = backend.clipped_sum(*as_batch(x, y), objective, clip, out)
    torch.testing.assert_close(norms.float(), lengths)
    torch.testing.assert_close(out, (clip / lengths).clamp(max=1) @ rows)

    def branching(logits, labels):
        return objective(logits, labels) * (2 if logits.sum() > 0 else 1)

    assert backend.clipped_sum(*as_batch(x, y), branching, clip, out) is None
    assert not len(backend.clipped_sum(*as_batch(x[:0], y[:0]), objective, clip, out))
    assert not out.any()


def test_dp_sgd_takes_the_steps_of_torchs_optimiser(train, monkeypatch):
    config = {"privacy": "sample", "epsilon": 8.0, "privacy_seed": 1, "clip": 1.0}
    config |= {"optimizer": "adam", "criteria": "proximal:0.1", "lambda_": 0.5}
    config |= {"model": "mlp", "learning_rate": 0.003, "num_server_rounds": 2}
    own = train(**config).weights
    monkeypatch.setattr(Compiled, "train_on_device", Backend.train_on_device)
    torch.testing.assert_close(own, train(**config).weights)
