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


@pytest.mark.parametrize("layer", [nn.Linear, transformers.pytorch_utils.Conv1D])
def test_frozen_layers_train_in_bfloat16_where_the_cpu_has_it(monkeypatch, layer):
    def gradient(net):
        return torch.autograd.grad(net(X).square().sum(), net[0].weight)[0]

    model = flat(layer)
    net = model.module
    exact, due = net(X).detach(), gradient(net)
    for has_products in (False, True):
        monkeypatch.setattr(frozen_linear, "has_bfloat16_products", lambda has=has_products: has)
        frozen_linear.speed_up_frozen_linears(net, may_round=True)
        error = (gradient(net) - due).norm() / due.norm()
        assert 1e-4 < error < 0.02 if has_products else error < 1e-5
    with torch.no_grad():
        torch.testing.assert_close(net(X), exact)
    model.load_frozen(np.zeros_like(model.frozen()))
    assert not net(X).any()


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
