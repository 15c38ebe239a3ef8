"""Models as people write them."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import fedmoo_app
from fedmoo_app import SettingError

pytestmark = pytest.mark.slow

X = np.random.default_rng(0).normal(size=(200, 5))
THREE, TWO = X[:, :3].argmax(axis=1), (X[:, 0] > 0) * 1


def chances(fit, name, y, **changes):
    """After making sure that the saved model scores as the run said."""
    model = f"own_code:{name}"
    summary = fit(x=X, y=y, model=model, learning_rate=0.3, **changes)
    assert summary["test"]["accuracy"] > 0.8
    saved = fedmoo_app.load_model(summary["folder"], model=model)
    assert len(saved.predict(X[0])) == 1
    return saved.probabilities(X)


@pytest.mark.parametrize(
    "name",
    [
        *("pair", "features_first", "auxiliary", "named", "one_fits", "attribute", "map"),
        *("squeezed", "softmax", "log_softmax", "sigmoid"),
        *("softmax_to_score", "exponentiated", "normalised"),
    ],
)
def test_however_the_logits_are_wrapped_the_result_is_the_same(fit, name):
    np.testing.assert_allclose(chances(fit, name, THREE), chances(fit, "plain", THREE), atol=2e-3)


@pytest.mark.parametrize(
    ("name", "objective"),
    [
        ("one_logit", "own_code:binary_loss"),
        ("one_logit", "focal:0"),
        ("OneColumn", "cross-entropy"),
        ("one_probability", "cross-entropy"),
    ],
)
def test_one_output_stands_for_two_classes(fit, name, objective):
    own = chances(fit, name, TWO, objectives=objective)
    assert own.shape == (200, 2)
    np.testing.assert_allclose(own, chances(fit, "one_logit", TWO), atol=2e-3)


@pytest.mark.parametrize("name", ["bfloat16", "float16", "float64", "Autocasting", "Casting"])
def test_every_precision_trains_like_float32(fit, name):
    np.testing.assert_allclose(chances(fit, name, THREE), chances(fit, "plain", THREE), atol=0.06)


def test_steps_below_a_precisions_resolution_add_up_and_it_is_saved_in_its_own(fit, train):
    run = train(model="own_code:bfloat16", learning_rate=1e-5, num_server_rounds=1)
    assert (run.weights != run.server.model.initial_weights).mean() > 0.9
    folder = fit(x=X, y=TWO, model="own_code:bfloat16")["folder"]
    assert {each.dtype for each in load_file(f"{folder}/model.safetensors").values()} == {
        torch.bfloat16
    }


def test_lazy_layers_are_made_from_the_seed(fit):
    assert np.array_equal(chances(fit, "lazy", THREE), chances(fit, "lazy", THREE))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("unclear", 'dict of a, b.*name that one "logits"'),
        ("nothing", "must return a tensor"),
        ("guesses", r"logits of shape \(2, 3\), not \(2,\)"),
        ("one_logit", r"logits of shape \(2, 3\), not \(2, 1\)"),
        ("Reader", "try input-kind=tokens"),
    ],
)
def test_what_cannot_train_is_named(fit, name, message):
    with pytest.raises(SettingError, match=f"model=.*{message}"):
        fit(x=X, y=THREE, model=f"own_code:{name}")


def test_the_group_norm_resnet_has_no_buffers():
    from harness import build_model

    model = build_model("resnet18-gn", (1, 8, 8), 10)
    assert not list(model.buffers()) and model(torch.zeros(1, 1, 8, 8)).shape == (1, 10)


def test_the_head_is_the_layer_that_gives_the_outputs(train):
    layout = train(
        model="own_code:SideHead", input_kind="table", trainable="head"
    ).server.model.layout
    assert [each.name for each in layout.entries if each.role == "shared"] == [
        "net.3.weight",
        "net.3.bias",
    ]


@pytest.mark.parametrize(("name", "kind"), [("pair", "CachedHead"), ("clamped", "Autograd")])
def test_features_are_cached_only_if_the_head_is_the_last_step(train, name, kind):
    run = train(model=f"own_code:{name}", trainable="head", num_server_rounds=1)
    assert type(run.hosts[0].backend).__name__ == kind


def test_an_edit_to_a_model_of_ones_own_starts_a_new_cache(fit, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    source = (
        "import own_code\nclass Net(own_code.Wrapping):\n"
        " def forward(self, x): return self.net(x.clamp({}))"
    )
    losses = []
    for name, limit in (("wide", -100), ("narrow", -3)):
        (tmp_path / f"{name}.py").write_text(source.format(limit))
        losses.append(
            fit(x=9 * X, y=TWO, input_kind="raw", model=f"{name}:Net", trainable="head")["test"][
                "loss"
            ]
        )
    assert losses[0] != losses[1]
