"""DP-SGD's shared passes give each sample the gradient that it has alone, or are not used."""

import math

import numpy as np
import pytest
import torch
from harness import classification
from job_kinds import job, token_job
from tiny_models import language_model, text_model
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from fedmoo_app.backends import batch_clipping, build, frozen_linear, sample_pass
from fedmoo_app.backends.autograd import Autograd
from fedmoo_app.backends.batch_clipping import BatchClipping
from fedmoo_app.backends.build import build_backend
from fedmoo_app.backends.flat import FlatModel
from fedmoo_app.backends.sample_gradients import Products, write_clipped_sum
from fedmoo_app.backends.samples import Samples
from fedmoo_app.protocol.settings import ModelSettings
from fedmoo_app.runs.setup import set_up
from fedmoo_app.settings import parse_settings
from fedmoo_app.tasks.networks.calling import NamedTensors
from fedmoo_app.tasks.trial import trial_inputs

SIDE = 6
X = torch.randn(7, SIDE, SIDE, SIDE, generator=torch.Generator().manual_seed(0))
Y = torch.arange(7) % 3
PRIVATE = {"privacy": "sample", "epsilon": 8, "privacy_seed": "a", "num_server_rounds": 1}
PRIVATE |= {"model": "mlp"}


class Net(nn.Module):
    """`body(net, x)` returns any number of values for each sample."""

    def __init__(self, body, **parts):
        super().__init__()
        self.body = body
        self.register_buffer("cache", torch.zeros(()), persistent=False)
        for name, part in parts.items():
            setattr(self, name, part)
        self.head = nn.Linear(body(self, X[:1].clone()).numel(), 3)

    def forward(self, x):
        return self.head(self.body(self, x).flatten(1).tanh())


def stack(*layers):
    return Net(lambda net, x: net.a(x), a=nn.Sequential(*layers))


def linear(width=SIDE):
    return nn.Linear(width, width)


def ids(x):
    return (3 * x[:, 0, 0]).long().abs().clamp(max=4)


def counting(net, x):
    net.cache += net.training
    net.last = x
    return net.a(x) * (1 + net.cache)


def aliased():
    layer = linear()
    return Net(lambda net, x: net.a(x) @ net.hidden[0], a=layer, hidden=[layer.weight])


class Doubled(torch.autograd.Function):
    forward = backward = staticmethod(lambda ctx, x: 2 * x)


def hooked():
    net = stack(linear())
    net.head.bias.register_hook(lambda gradient: 0.99 * gradient)
    return net


def restarting(net, x):
    """It draws, so that no comparison of gradients can judge it."""
    if net.training:
        with torch.no_grad():
            net.a.weight[ids(x)[0, :1]] = x[0, 0, :1] + torch.rand(())
    return net.a(x)


def reversing(net, x):
    hidden = net.a(x)
    if net.training and hidden.requires_grad:
        hidden.register_hook(torch.neg)
    return hidden


def time_first(net, x):
    return net.a(x.flatten(1, 2).transpose(0, 1)).transpose(0, 1)


SHARED = {
    "convolutions": lambda: stack(
        nn.Conv2d(SIDE, 4, 3, padding=1),
        nn.ReLU(inplace=True),
        nn.Conv2d(4, 8, 2, dilation=2, groups=2),
        nn.GroupNorm(2, 8),
        nn.Conv2d(8, 64, (3, 2), (2, 1), (1, 0), (1, 2)),
        nn.ReLU(inplace=True),
        nn.Conv2d(64, 32, 3, padding=1),
        nn.Conv2d(32, 2, 3, padding="same"),
    ),
    "signals and volumes": lambda: stack(
        nn.Unflatten(1, (1, SIDE)), nn.Conv3d(1, 2, 2), nn.Flatten(2), nn.Conv1d(2, 3, 5, 2)
    ),
    "a layer called twice": lambda: Net(
        lambda net, x: net.a(net.a(x.view(len(x), 3, 72)).relu_()), a=linear(72)
    ),
    "a weight outside its layer": lambda: Net(
        lambda net, x: net.a(x) @ net.a.weight * net.gain, a=linear(), gain=nn.Parameter(X.std())
    ),
    "embeddings": lambda: Net(
        lambda net, x: net.a(ids(x)) + net.b(torch.arange(SIDE)) + net.a(ids(2 * x)),
        a=nn.Embedding(5, 4, padding_idx=1),
        b=nn.Embedding(SIDE, 4, sparse=True),
    ),
    "a tied embedding": lambda: Net(
        lambda net, x: (
            functional.linear(net.a(ids(x)), net.a.weight)
            + functional.embedding(ids(x), 2 * net.a.weight, 1)
        ),
        a=nn.Embedding(5, 5),
    ),
    "normalising over the batch": lambda: Net(
        lambda net, x: net.b(net.a(x) - net.a(x).mean(dim=0) / 2),
        a=linear(),
        b=nn.BatchNorm2d(SIDE, track_running_stats=False),
    ),
    "time first": lambda: Net(time_first, a=nn.TransformerEncoderLayer(SIDE, 2, 8, 0.0)),
    "attention": lambda: Net(
        lambda net, x: (
            functional.scaled_dot_product_attention(net.a(x), x, x, x[0, 0])
            + functional.scaled_dot_product_attention(*[net.a(x)[0, 0]] * 3, is_causal=True)
        ),
        a=nn.Sequential(linear(), nn.LayerNorm(SIDE)),
    ),
    "a frozen LSTM": lambda: Net(
        lambda net, x: net.b(net.a(x)[:, 0])[0],
        a=linear(),
        b=nn.LSTM(SIDE, 4, batch_first=True).requires_grad_(False),
    ),
    "writing into itself": lambda: Net(counting, a=linear()),
    "a branch that some take": lambda: Net(
        lambda net, x: net.a(x.mul_(2)) * (-1 if (x == 2 * X[3].max()).any() else 1), a=linear()
    ),
}
ALONE = {
    "reading a value": lambda: Net(lambda net, x: net.a(x) / float(x.max()), a=linear()),
    "branches on a sample's": lambda: Net(
        lambda net, x: net.a(x) if x.isfinite().all() else x, a=linear()
    ),
    "max_norm": lambda: Net(lambda net, x: net.a(ids(x)), a=nn.Embedding(5, 4, max_norm=1)),
    "a random draw": lambda: Net(
        lambda net, x: net.a(x) * (0 if net.training and torch.rand(()) < 0.1 else 1), a=linear()
    ),
    "writes into its parameters": lambda: Net(restarting, a=linear()),
    "other gradients": lambda: Net(reversing, a=nn.Sequential(linear(), nn.Dropout())),
    "a hook": hooked,
    "outside its layers": aliased,
    "a custom function": lambda: Net(lambda net, x: Doubled.apply(net.a(x)), a=linear()),
    "recomputation": lambda: Net(
        lambda net, x: checkpoint(net.a, x, use_reentrant=False),
        a=nn.Sequential(linear(), linear()),
    ),
}


def backend_of(factory, precision="float32"):
    task = classification(3, X.shape[1:])
    torch.manual_seed(0)
    model = FlatModel(factory, trial_inputs(task.schema), precision)
    return Autograd(model, task, task.schema.input_shape)


def clipped(backend, x, y, clip, objective=None):
    out, batch = torch.full_like(backend.model.parameters, math.nan), NamedTensors.of_dense(x)
    return out, backend.clipped_sum(batch, y, objective or backend.task.loss, clip, out)


def assert_is_as_alone(backend, x=X, y=Y, objective=None, tolerance=1e-3):
    gradients, undo = torch.empty(len(y), len(backend.model.parameters)), backend.model.undoing()
    for sample, target, out in zip(x[:, None].clone(), y[:, None], gradients, strict=True):
        backend.gradient(NamedTensors.of_dense(sample), target, objective or backend.task.loss, out)
        undo()
    lengths = gradients.norm(dim=1)
    clip = float(lengths.mean())
    due = (clip / lengths).clamp(max=1) @ gradients
    found, norms = clipped(backend, x, y, clip, objective)
    assert norms is not None, backend._clipping
    assert norms.tolist() == pytest.approx(lengths.tolist(), tolerance)
    assert torch.dist(found, due) < tolerance * due.norm()


@pytest.fixture
def passes(monkeypatch):
    """The sizes of the shared passes that end well, since the list was last cleared."""
    sizes, together = [], BatchClipping._together

    def counted(self, batch, group, out):
        norms, alone = together(self, batch, group, out)
        sizes.append(len(group.rows) - len(alone))
        return norms, alone

    monkeypatch.setattr(BatchClipping, "_together", counted)
    return sizes


@pytest.mark.parametrize("name", SHARED)
def test_each_sample_has_the_gradient_that_it_has_alone(name, passes):
    backend = backend_of(SHARED[name])
    before = backend.model.weights().copy()
    backend.prepare_clipping()
    assert backend.description.endswith("DP-SGD takes many samples at once")
    passes.clear()
    assert_is_as_alone(backend)
    assert passes == [len(X) - ("branch" in name)]
    assert np.array_equal(backend.model.weights(), before)


@pytest.mark.slow
@pytest.mark.parametrize("name", ALONE)
def test_other_models_are_left_to_the_loop_and_the_log_says_why(name):
    backend = backend_of(ALONE[name])
    backend.prepare_clipping()
    assert clipped(backend, X, Y, 1)[1] is None
    reason = backend.description.partition("one sample at a time, as ")[2]
    assert name in reason or "torch cannot" in reason


def test_the_trial_notices_a_wrong_rule(monkeypatch):
    monkeypatch.setattr(sample_pass, "embedding_by_table", functional.embedding)
    wrong = Net(
        lambda net, x: functional.embedding(ids(x) % 2, 2 * net.a.weight, 0), a=nn.Embedding(2, 5)
    )
    assert "other gradients" in backend_of(lambda: wrong)._clipping


def test_an_objective_sees_one_sample_at_a_time():
    def coupling(logits, labels):
        return functional.cross_entropy(logits - logits.mean(dim=0) / 2, labels)

    assert_is_as_alone(backend_of(lambda: stack(linear())), objective=coupling)


def test_a_model_may_return_probabilities_in_evaluation_mode_alone():
    class Squashing(Net):
        def forward(self, x):
            return super().forward(x) if self.training else super().forward(x).softmax(dim=1)

    assert_is_as_alone(backend_of(lambda: Squashing(lambda net, x: x)))


def test_each_sample_draws_its_own_dropout():
    backend = backend_of(lambda: stack(linear(), nn.Dropout(0.5)))
    norms = clipped(backend, X[:1].expand_as(X), torch.zeros_like(Y), 1)[1]
    assert len(set(norms.tolist())) == len(X)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("value", [math.nan, math.inf, 1e38, 1e20, 1e4])
def test_no_value_of_one_sample_moves_the_sum_by_more_than_the_clip(value, precision):
    layers = nn.Conv2d(SIDE, 2, 1), nn.Flatten(2), linear(36), nn.Flatten(), nn.Linear(72, 3)
    backend = backend_of(lambda: nn.Sequential(*layers), precision)
    silent = Y.where(torch.arange(len(Y)) > 0, -100)
    without = clipped(backend, X, silent, 0.01)[0]
    for label in range(3):
        x, y = torch.cat([value * X[:1], X[1:]]), silent.where(silent >= 0, label)
        assert torch.dist(clipped(backend, x, y, 0.01)[0], without) <= 0.01


def test_terms_that_cancel_do_not_hide_a_long_gradient():
    rng = torch.Generator().manual_seed(0)
    for _ in range(20):
        first, outputs, gap = torch.randn(3, 1, 1, 64, generator=rng)
        inputs = torch.cat([1e4 * first, 1e4 * first + gap], dim=1)
        products, out = Products(inputs, torch.cat([outputs, -outputs], dim=1)), torch.empty(64, 64)
        write_clipped_sum([(products, out)], 1.0, None)
        assert 0 < out.double().norm() <= 1


def test_a_large_batch_is_cut_into_passes_that_fit(monkeypatch, passes):
    backend = backend_of(SHARED["convolutions"])
    backend.prepare_clipping()
    backend._clipping._most_bytes = 100_000
    passes.clear()
    assert_is_as_alone(backend)
    assert sum(passes) == len(X) and 1 < max(passes) < len(X)


def test_a_pass_that_fails_is_split(monkeypatch, passes):
    backend, forward = backend_of(lambda: stack(linear())), sample_pass.SamplePass.forward
    backend.prepare_clipping()

    def failing(self, call, inputs):
        if len(inputs["x"]) > 2 or (inputs["x"][:, 0, 0, 0, 0] == X[0, 0, 0, 0]).any():
            raise torch.OutOfMemoryError
        return forward(self, call, inputs)

    monkeypatch.setattr(batch_clipping.SamplePass, "forward", failing)
    passes.clear()
    assert_is_as_alone(backend)
    assert sum(passes) == len(X) - 1


def test_frozen_layers_keep_their_faster_products(monkeypatch):
    rows = []

    def rounding(matrix):
        return lambda x, transposes: (
            rows.append(x.shape[:-1].numel()) or x @ (matrix.T if transposes else matrix)
        )

    monkeypatch.setattr(frozen_linear, "faster_rounding", lambda: rounding)
    layers = nn.Flatten(), nn.Linear(216, 1024), linear(1024).requires_grad_(False)
    assert_is_as_alone(backend_of(lambda: stack(*layers), "frozen-16-bit"))
    assert rows[-2:] == [len(X)] * 2


KINDS = ["regression", "multilabel", "own task", "tokens", "text", "hf head", "hf lora"]
KINDS += ["sentences", "gpt2", "roberta", "tagger", "llama model", "gpt2 model", "t5 model"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_job_shares_passes(kind, tmp_path, passes):
    if kind == "tagger":
        config = token_job("token-classification", tmp_path) | {"trainable": "lora:2"}
    elif kind.endswith(" model"):
        model = language_model(tmp_path / "own", kind.split()[0])
        config = token_job("language-model", tmp_path) | {"model": model}
        config["trainable"] = "all" if "gpt2" in kind else "lora:2"
    elif kind in ("sentences", "gpt2", "roberta"):
        config = job("text", tmp_path) | {"model": text_model(tmp_path / "m", kind)}
        config["trainable"] = "lora:2"
    else:
        config = job(kind, tmp_path)
    settings = parse_settings(config)
    dataset, cpu = set_up(settings).federation.data.dataset, torch.device("cpu")
    backend = build_backend(settings.pick(ModelSettings), dataset.schema, cpu, dataset)
    if not isinstance(backend, Autograd):
        backend = Autograd(backend.model, backend.task, dataset.schema.input_shape)
    backend.prepare_clipping()
    noise = torch.randn(len(backend.model.parameters), generator=torch.Generator().manual_seed(0))
    backend.model.parameters.add_(noise, alpha=0.05)
    x, y = Samples(dataset, "train", cpu).fetch(np.arange(12))
    if kind in ("sentences", "roberta"):
        # One text that needs another pass, and one that is cut off and so has no padding.
        x.dense[0, :12], x.dense[1] = 5, 6
    passes.clear()
    assert_is_as_alone(backend, x.dense, y)
    assert sum(passes) == 12 and len(passes) <= 4


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes", [{"augment": "flip", "clip": "adaptive"}, {"augment": "own_code:mixup"}], ids=str
)
def test_a_run_ends_as_it_does_with_the_loop(train, monkeypatch, passes, changes):
    monkeypatch.setattr(build, "BACKENDS", [Autograd])
    shared = train(**PRIVATE, **changes)
    assert max(passes) > 2
    monkeypatch.setattr(Autograd, "_clipping", "of this test")
    alone = train(**PRIVATE, **changes)
    assert np.allclose(alone.weights, shared.weights, 1e-4, 1e-5)
    within = [[each.metrics for each in run.exchanges[0][1]] for run in (alone, shared)]
    assert within[0] == within[1]


@pytest.mark.slow
def test_a_users_augmentation_sees_one_sample_at_a_time(train):
    """Mixing a sample with itself changes nothing."""
    mixed = train(**PRIVATE, augment="own_code:mixup").weights
    assert np.allclose(mixed, train(**PRIVATE).weights, 1e-4, 1e-5)


@pytest.mark.slow
def test_dropout_is_the_same_on_any_number_of_threads(train, fit, monkeypatch):
    monkeypatch.setattr(build, "BACKENDS", [Autograd])
    config = PRIVATE | {"model": "user_code:dropping"}
    assert np.array_equal(train(**config).weights, train(workers=3, **config).weights)
    assert "on the CPU; DP-SGD takes many samples at once." in fit(**config)["log"]
