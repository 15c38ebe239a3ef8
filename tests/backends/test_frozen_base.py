import copy
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file
from tiny_models import text_model
from torch import nn

import fedmoo_app
from fedmoo_app import FedmooError
from fedmoo_app.backends import frozen_linear
from fedmoo_app.backends.flat import FlatModel
from fedmoo_app.base.machine import with_spare_cores
from fedmoo_app.tasks.networks.calling import NamedTensors

X = torch.linspace(-1, 1, 512).view(2, 256)
FACTORY = """
import peft, torch, transformers

class Net(torch.nn.Module):
    def __init__(self, shape, outputs):
        super().__init__()
        base = transformers.AutoModel.from_pretrained({folder!r})
        self.base = peft.get_peft_model(base, peft.LoraConfig(r=2))
        self.head = torch.nn.Linear(16, outputs)

    def forward(self, ids):
        return self.head(self.base(ids).pooler_output)
"""


def flat(layer=nn.Linear):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(256, 256), layer(256, 256).requires_grad_(False))
    return FlatModel(lambda: net, NamedTensors.of_dense(X))


def test_models_share_a_large_frozen_tensor_until_one_is_given_another():
    one, other, third = flat(), flat(), flat()
    weights = [each.module[1].weight for each in (one, other, third)]
    assert len({each.data_ptr() for each in weights}) == 1
    before = weights[0].clone()
    other.load_frozen(np.zeros_like(other.frozen()))
    third.load_state_dict({"1.weight": before + 1}, strict=False)
    assert torch.equal(weights[0], before) and not weights[1].any()
    assert torch.equal(weights[2], before + 1)
    other.load_frozen(one.frozen())
    assert weights[1].data_ptr() == weights[0].data_ptr()
    one.check_frozen()


HAS_AVX2 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
needs_avx2 = pytest.mark.skipif(not HAS_AVX2, reason="the integer kernel needs AVX2")


@pytest.mark.parametrize("layer", [nn.Linear, transformers.pytorch_utils.Conv1D])
@pytest.mark.parametrize(
    ("rounding", "least", "most"),
    [
        (None, 0, 1e-5),
        (frozen_linear._InBfloat16, 1e-4, 0.02),
        pytest.param(frozen_linear._InIntegers, 1e-5, 1e-3, marks=needs_avx2),
    ],
)
def test_frozen_layers_train_in_16_bits_where_that_is_faster(
    monkeypatch, layer, rounding, least, most
):
    def gradient(net):
        return torch.autograd.grad(net(X).square().sum(), net[0].weight)[0]

    model = flat(layer)
    net = model.module
    exact, due = net(X).detach(), gradient(net)
    monkeypatch.setattr(frozen_linear, "faster_rounding", lambda: rounding)
    frozen_linear.speed_up_frozen_linears(net, may_round=True)
    assert least <= (gradient(net) - due).norm() / due.norm() < most
    with torch.no_grad():
        torch.testing.assert_close(net(X), exact)
    model.load_frozen(np.zeros_like(model.frozen()))
    assert not net(X).any()


@needs_avx2
def test_a_rounded_layer_can_be_copied_mapped_and_differentiated_twice(monkeypatch):
    def curvature(net):
        x = X.clone().requires_grad_()
        (slope,) = torch.autograd.grad(net(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)[0]

    net = flat().module
    exact, due = net(X).detach(), curvature(net)
    monkeypatch.setattr(frozen_linear, "faster_rounding", lambda: frozen_linear._InIntegers)
    frozen_linear.speed_up_frozen_linears(net, may_round=True)
    assert 0 < (curvature(net) - due).norm() / due.norm() < 2e-3
    torch.testing.assert_close(torch.func.vmap(net)(X), exact)
    twin = copy.deepcopy(net)
    twin[1].weight.zero_()
    assert torch.equal(twin(X)[0], twin[1].bias)
    torch.testing.assert_close(net(X), exact, atol=1e-3, rtol=0)


@needs_avx2
@pytest.mark.parametrize("shape", [(1, 1, 1), (29, 37, 83), (0, 16, 16), (300, 1030, 200)], ids=str)
def test_an_integer_product_is_near_the_exact_one_at_any_scale(shape):
    (rows, depth, columns), rng = shape, torch.Generator().manual_seed(0)
    left = torch.randn(rows, depth, generator=rng) * torch.logspace(-9, 9, rows)[:, None]
    right = torch.randn(depth, columns, generator=rng) * torch.logspace(-4, 4, columns)
    # These give the largest sums that there can be.
    left[:1], right[:, 0] = 1, -1
    error = frozen_linear._InIntegers(right)(left, False) - left.double() @ right.double()
    assert (error.abs() <= 1.1e-3 * left.norm(dim=1)[:, None] * right.norm(dim=0)).all()


@needs_avx2
def test_an_integer_product_keeps_zeros_and_values_that_are_not_finite():
    left = torch.tensor([[0.0, 0], [1, torch.nan], [torch.inf, 1], [1, 2]])
    product = frozen_linear._InIntegers(torch.ones(2, 3))(left, False)
    assert not product[0].any() and not product[1:3].isfinite().any()
    torch.testing.assert_close(product[3], torch.full((3,), 3.0), atol=1e-3, rtol=0)


@needs_avx2
def test_a_gradient_over_a_vocabulary_keeps_its_many_small_values():
    embeddings = torch.randn(32_000, 16, generator=torch.Generator().manual_seed(0)) + 10
    gradient = torch.full((1, 32_000), 1e-5)
    gradient[0, :2] = torch.tensor([-1, 0.68])
    product = frozen_linear._InIntegers(embeddings)(gradient, False)
    torch.testing.assert_close(product, gradient @ embeddings)


@pytest.mark.slow
def test_a_factorys_pretrained_base_is_not_saved_and_a_change_is_noticed(
    fit, tmp_path, monkeypatch
):
    # This checkpoint has no pooler, which is therefore frozen and random.
    text_model(tmp_path / "base", "no-pooler")
    (tmp_path / "around_base.py").write_text(FACTORY.format(folder=str(tmp_path / "base")))
    monkeypatch.syspath_prepend(tmp_path)
    x = np.random.default_rng(0).integers(4, 16, (40, 5))
    keys = {"x": x, "y": x[:, 0] % 2, "input_kind": "tokens", "model": "around_base:Net"}
    folder = Path(fit(**keys, num_server_rounds=1)["folder"])
    summary = fit(**keys, num_server_rounds=2, output_dir=folder, resume=True)
    assert summary["weights_sha256"] == fit(**keys, num_server_rounds=2)["weights_sha256"]
    names = [name for name in load_file(folder / "model.safetensors") if ".lora_" not in name]
    assert sorted(names) == [
        "base.base_model.model.pooler.dense.weight",
        "head.bias",
        "head.weight",
    ]
    assert not list(folder.glob("frozen-*"))
    saved = fedmoo_app.load_model(folder, model="around_base:Net")
    assert (saved.export(tmp_path / "out") / "adapter/adapter_model.safetensors").exists()
    text_model(tmp_path / "base", "no-pooler", seed=1)
    with pytest.raises(FedmooError, match="must load the same pretrained base"):
        fedmoo_app.load_model(folder, model="around_base:Net")
    with pytest.raises(FedmooError, match="other frozen values"):
        fit(**keys, num_server_rounds=3, output_dir=folder, resume=True)


@pytest.mark.parametrize(
    "kind", [frozen_linear._InFloats, pytest.param(frozen_linear._InIntegers, marks=needs_avx2)]
)
@pytest.mark.parametrize("is_transposed", [False, True])
def test_spare_cores_share_a_product_and_leave_it_the_same(monkeypatch, kind, is_transposed):
    torch.manual_seed(0)
    product, left = kind(torch.randn(512, 512)), torch.randn(7, 29, 512)
    alone, handed, submit = product(left, is_transposed), [], frozen_linear._HELPERS.submit
    monkeypatch.setattr(frozen_linear._HELPERS, "submit", lambda f: handed.append(f) or submit(f))
    for spare in (1, 2, 4):
        handed.clear()
        with with_spare_cores(lambda spare=spare: spare):
            assert torch.equal(product(left, is_transposed), alone)
        assert len(handed) == spare
