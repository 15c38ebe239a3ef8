"""Every trainable tensor learns or is named, however the model uses its layers."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import odd_models
import pytest
import timm
import torch
from safetensors.torch import load_file
from tiny_models import pictures

import fedmoo_app
from fedmoo_app import FedmooError, SettingError
from fedmoo_app.backends.batched import Batched
from fedmoo_app.backends.flat import FlatModel
from fedmoo_app.records.conventions import Conventions
from fedmoo_app.records.schema import Schema
from fedmoo_app.tasks.classification import Classification
from fedmoo_app.tasks.networks.calling import NamedTensors

pytestmark = pytest.mark.slow

X = np.random.default_rng(0).normal(size=(80, 3))
ROWS = {"x": X, "y": X[:, 0] > 0, "num_server_rounds": 2, "optimizer": "adam"}
ROWS |= {"learning_rate": 0.05}


def tensors(summary):
    return load_file(Path(summary["folder"]) / "model.safetensors")


def adapters_moved(summary):
    return [bool(each.any()) for name, each in tensors(summary).items() if "lora_B" in name]


def unreached(summary):
    return [each for each in summary["warnings"] if "no gradient" in each]


@pytest.mark.parametrize("trainable", ["head", "lora:2"])
@pytest.mark.parametrize(
    "name", ["Reading", "Aliased", "wrapped", "partly_wrapped", "in_place", "Decorated"]
)
def test_another_spelling_of_a_model_trains_and_exports_alike(fit, tmp_path, name, trainable):
    answers = []
    for model in ("odd_models:Plain", f"odd_models:{name}"):
        summary = fit(**ROWS, model=model, trainable=trainable)
        saved = fedmoo_app.load_model(summary["folder"], model=model)
        answers.append(saved.probabilities(X))
        assert summary["parameters"] == 18 + (trainable != "head") * 2 * (3 + 8 + 8 + 8)
    np.testing.assert_allclose(*answers, atol=1e-4)
    own = getattr(odd_models, name)((3,), 2)
    own.load_state_dict(load_file(saved.export(tmp_path / "out") / "model.safetensors"))
    np.testing.assert_allclose(own(saved.preprocess(X)).softmax(1).detach(), answers[0], atol=1e-4)


def test_a_weight_that_is_read_for_a_penalty_is_not_the_head(fit):
    assert fit(**ROWS, model="odd_models:Penalised", trainable="head")["parameters"] == 18


def test_a_factorys_own_adapters_are_exported_as_it_builds_them(fit, tmp_path):
    model = "odd_models:self_adapted"
    saved = fedmoo_app.load_model(fit(**ROWS, model=model)["folder"], model=model)
    own = odd_models.self_adapted((3,), 2)
    own.load_state_dict(load_file(saved.export(tmp_path / "out") / "model.safetensors"))
    assert own(saved.preprocess(X)).equal(saved.module(saved.preprocess(X)))


def test_an_adapter_trains_on_a_kernel_that_is_only_read(fit):
    summary = fit(**ROWS, model="odd_models:ReadingKernel", trainable="lora:2")
    assert adapters_moved(summary) == [True] * 3


def test_a_model_of_called_layers_only_keeps_its_head_and_its_answers(fit):
    summary = fit(**ROWS, model="odd_models:Reading", trainable="lora:2")
    saved = fedmoo_app.load_model(summary["folder"], model="odd_models:Reading")
    earlier = replace(saved.blueprint, conventions=Conventions(called_layers_only=True))
    module, x = earlier.build(), saved.preprocess(X)
    before = module(x)
    torch.nn.init.ones_(module.second.lora_B["default"].weight)
    assert earlier.head(module) == ["first"] and module(x).equal(before)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("eva02_tiny_patch14_224", {"depth": 1, "embed_dim": 24, "num_heads": 2}),
        ("beit_base_patch16_224", {"depth": 1, "embed_dim": 24, "num_heads": 2}),
        ("swinv2_tiny_window8_256", {"depths": (1,), "embed_dim": 8, "num_heads": (1,)}),
    ],
)
def test_adapters_train_where_timm_reads_the_weight(fit, tmp_path, name, sizes):
    torch.manual_seed(0)
    base = timm.create_model(name, **sizes)
    for each in base.parameters():
        each.data += 0.1 * torch.randn_like(each)
    timm.models.save_for_hf(base, tmp_path / "base", model_args=sizes, safe_serialization=True)
    x, y = pictures(24)
    config = ROWS | {"x": x, "y": y, "model": f"timm:{tmp_path / 'base'}", "learning_rate": 0.2}
    summary = fit(**config, trainable="lora:2", num_partitions=2, n_ac=2, n_sc=2)
    assert adapters_moved(summary) == [True] and not unreached(summary)
    folder = fedmoo_app.load_model(summary["folder"]).export(tmp_path / "out")
    # Plain peft would pass those adapters by.
    assert not (folder / "adapter").exists() and "peft would" in (folder / "README.md").read_text()


@pytest.mark.parametrize(
    ("name", "named"),
    [
        ("Detached", "first.weight, first.bias, second.weight, second.bias."),
        ("Rounding", "first.weight, first.bias."),
        ("Spare", "spare.weight."),
    ],
)
def test_tensors_without_a_gradient_are_named(fit, caplog, name, named):
    (warning,) = unreached(fit(**ROWS, model=f"odd_models:{name}"))
    assert f"trainable tensors: {named}" in warning and warning in caplog.text


def test_weights_behind_a_zero_are_not_named(fit):
    assert not unreached(fit(**ROWS, model="odd_models:Gated"))


def test_adapters_of_which_none_can_train_are_refused(fit):
    with pytest.raises(SettingError, match="no gradient reaches the adapters of first, second"):
        fit(**ROWS, model="odd_models:Detached", trainable="lora:2")


@pytest.mark.parametrize("more", [{}, {"privacy": "sample", "epsilon": 8, "privacy_seed": 1}])
def test_sparse_gradients_train_as_dense_ones_do(fit, more):
    x = np.random.default_rng(0).integers(0, 20, (200, 3))
    config = ROWS | {"x": x, "y": x[:, 0] % 2, "input_kind": "tokens"} | more
    dense, sparse = (fit(**config, model=f"odd_models:{n}") for n in ("Table", "SparseTable"))
    torch.testing.assert_close(tensors(sparse), tensors(dense), atol=1e-4, rtol=0)


def test_a_sparse_buffer_is_named(fit):
    with pytest.raises(SettingError, match=r"graph is a sparse tensor.*to_dense"):
        fit(**ROWS, model="odd_models:SparseState")


def test_a_saved_model_draws_what_its_run_drew(fit):
    summary = fit(**ROWS, model="odd_models:Projecting", seed=5)
    saved = fedmoo_app.load_model(summary["folder"], model="odd_models:Projecting")
    assert saved.module.projection.equal(replace(saved.blueprint, seed=5).build().projection)


@pytest.mark.parametrize(
    ("name", "trainable", "cause"),
    [("Projecting", "all", "outside its state_dict"), ("Tied", "lora:2", "shares its weight")],
)
def test_an_export_with_other_answers_is_not_written(fit, tmp_path, name, trainable, cause):
    model = f"odd_models:{name}"
    summary = fit(**ROWS, model=model, trainable=trainable)
    with pytest.raises(FedmooError, match=f"does not give the run's own answers.*{cause}"):
        fedmoo_app.load_model(summary["folder"], model=model).export(tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_sparse_gradients_train_in_a_batch_of_clients_too():
    def build():
        table = torch.nn.Embedding(30, 2, sparse=True)
        return torch.nn.Sequential(table, torch.nn.Flatten(), torch.nn.Linear(12, 2))

    schema = Schema(
        input_kind="tokens", input_shape=(6,), mean=(0,) * 6, std=(1,) * 6, class_names=("a", "b")
    ).changed(vocabulary=30)
    model = FlatModel(build, NamedTensors.of_dense(torch.ones(2, 6).long()))
    assert type(Batched.tried(model, Classification(schema), (6,))) is Batched
