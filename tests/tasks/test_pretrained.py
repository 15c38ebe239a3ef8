import csv
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import peft
import pytest
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file
from tiny_models import image_model, pictures, reviews, text_model

import fedmoo_app
from fedmoo_app import FedmooError, SettingError
from fedmoo_app.backends.cached_head import CachedHead
from fedmoo_app.tasks.pretrained.base import Pretrained

pytestmark = pytest.mark.slow

TEXTS, MOODS = reviews(120)
IMAGES, COLOURS = pictures(60)
QUICK = {"optimizer": "adamw", "learning_rate": 0.02, "num_server_rounds": 4, "batch_size": 8}
TEXT_KINDS = ["bert", "no-pooler", "distilbert", "roberta", "gpt2", "bart", "sentences"]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    root, names = tmp_path_factory.mktemp("models"), {}

    def model(kind, seed=0):
        make = text_model if kind in TEXT_KINDS else image_model
        if (kind, seed) not in names:
            names[kind, seed] = make(root / f"{kind}-{seed}", kind, seed)
        return names[kind, seed]

    return model


def data_for(kind):
    return {"x": TEXTS, "y": MOODS} if kind in TEXT_KINDS else {"x": IMAGES, "y": COLOURS}


def text_logits(net, folder, texts):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    outputs = [net(torch.tensor([tokenizer(text)["input_ids"]])) for text in texts]
    if not (folder / "head.safetensors").exists():
        return torch.cat([each.logits for each in outputs])
    head = load_file(folder / "head.safetensors")
    pooled = torch.cat([each.last_hidden_state.mean(dim=1) for each in outputs])
    return pooled @ head["weight"].T + head["bias"]


@pytest.mark.parametrize("trainable", ["all", "head", "lora:2"])
@pytest.mark.parametrize("kind", TEXT_KINDS)
def test_plain_transformers_and_peft_load_the_export(fit, made, tmp_path, kind, trainable):
    summary = fit(**data_for(kind), model=made(kind), trainable=trainable, **QUICK)
    saved = fedmoo_app.load_model(summary["folder"])
    folder, expected = saved.export(tmp_path / "out"), saved.probabilities(TEXTS[:9])
    is_bare = kind == "sentences"
    auto = transformers.AutoModel if is_bare else transformers.AutoModelForSequenceClassification
    nets = [auto.from_pretrained(folder, use_kernels=False)]
    if trainable == "lora:2":
        base = auto.from_pretrained(made(kind)[3:], num_labels=2, use_kernels=False)
        nets.append(peft.PeftModel.from_pretrained(base, folder / "adapter"))
    assert nets[0].config.id2label == {0: "bad", 1: "good"}
    assert f"transformers.{auto.__name__}." in (folder / "README.md").read_text()
    for net in nets:
        with torch.no_grad():
            own = text_logits(net.eval(), folder, TEXTS[:9]).softmax(dim=1)
        np.testing.assert_allclose(own, expected, atol=1e-4)
    np.testing.assert_array_equal(saved.probabilities(TEXTS[:9]), expected)


@pytest.mark.parametrize("trainable", ["all", "head", "lora:2"])
@pytest.mark.parametrize("kind", ["timm", "vit", "resnet"])
def test_an_exported_image_model_agrees_under_its_librarys_own_preprocessing(
    fit, made, tmp_path, kind, trainable
):
    summary = fit(**data_for(kind), model=made(kind), trainable=trainable, **QUICK)
    saved = fedmoo_app.load_model(summary["folder"])
    folder, images = saved.export(tmp_path / "out"), list(map(Image.fromarray, IMAGES[:6]))
    with torch.no_grad():
        if kind == "timm":
            net = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
            transform = timm.data.create_transform(**timm.data.resolve_data_config(model=net))
            x = torch.stack([transform(image) for image in images])
            logits = net(x)
        else:
            net = transformers.AutoModelForImageClassification.from_pretrained(folder)
            processor = transformers.AutoImageProcessor.from_pretrained(folder)
            x = processor(images, return_tensors="pt")["pixel_values"]
            logits = net(x).logits
    # The libraries round to bytes, and clip, after resizing along each axis.
    errors = (saved.module.steps(saved.preprocess(images)) - x).abs()
    assert errors.mean() < 0.008 and errors.max() < 0.06
    np.testing.assert_allclose(logits.softmax(dim=1), saved.probabilities(images), atol=0.02)


def test_an_exported_regression_answers_in_the_targets_units(fit, made, tmp_path):
    stars = [40 + 10 * (mood == "good") for mood in MOODS]
    summary = fit(x=TEXTS, y=stars, task="regression", model=made("bert"), **QUICK)
    saved = fedmoo_app.load_model(summary["folder"])
    folder = saved.export(tmp_path / "out")
    net = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    own = text_logits(net, folder, TEXTS[:5]).detach().flatten()
    np.testing.assert_allclose(own, saved.predict(TEXTS[:5]), rtol=1e-5)
    with pytest.raises(FedmooError, match="nothing is overwritten"):
        saved.export(folder)


@pytest.mark.parametrize(("trainable", "weights"), [("head", 34), ("lora:3", 34 + 2 * 3 * 32)])
def test_only_what_trains_travels_or_is_stored(fit, made, trainable, weights):
    summary = fit(x=TEXTS, y=MOODS, model=made("sentences"), trainable=trainable, **QUICK)
    assert summary["parameters"] == weights
    assert summary["cost"]["total_bytes"] == 4 * weights * (4 * 2 * 4 + 4)
    for file in Path(summary["folder"]).glob("*.safetensors"):
        assert sum(each.numel() for each in load_file(file).values()) <= 2 * weights + 20, file


@pytest.fixture
def passes(monkeypatch):
    """The samples that went through a backbone."""
    sizes, forward = [], Pretrained.forward
    monkeypatch.setattr(
        Pretrained, "forward", lambda self, x: sizes.append(len(x)) or forward(self, x)
    )
    return sizes


@pytest.mark.parametrize("kind", [*TEXT_KINDS, "timm", "vit", "resnet"])
def test_cached_features_train_as_the_whole_model_does(
    fit, made, monkeypatch, passes, tmp_path, kind
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    config = {**data_for(kind), "model": made(kind), "trainable": "head", "num_server_rounds": 6}
    config["y"] = np.arange(len(config["y"])) % 2
    counts = []
    for _ in range(2):
        cached = fit(**config)
        counts.append(sum(passes))
        passes.clear()
    monkeypatch.setattr(CachedHead, "of", lambda *_: None)
    whole = fit(**config)
    distinct = len(set(map(str, config["x"])))
    assert distinct <= counts[0] - counts[1] < 2 * distinct < sum(passes) / 2
    assert cached["test"]["loss"] == pytest.approx(whole["test"]["loss"], rel=1e-4)


def test_a_decoders_cached_token_is_the_last_before_the_padding(fit, made, tmp_path):
    ids = np.random.default_rng(0).integers(4, 16, (60, 6))
    ids[:, 4:] = 3
    np.savez(
        tmp_path / "a.npz", x_train=ids, y_train=ids[:, 3] % 2, x_test=ids, y_test=ids[:, 3] % 2
    )
    config = {"model": made("gpt2"), "trainable": "head", "input_kind": "tokens", **QUICK}
    summary = fit(dataset=tmp_path / "a.npz", **config)
    whole = fedmoo_app.load_model(summary["folder"]).evaluate(tmp_path / "a.npz")
    assert summary["test"]["loss"] == pytest.approx(whole["loss"], rel=1e-4)


def test_augmented_samples_are_not_cached(fit, made, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    fit(x=IMAGES, y=COLOURS, model=made("timm"), trainable="head", augment="flip", **QUICK)
    assert not list(tmp_path.rglob("*.sqlite"))


def test_a_damaged_or_unwritable_store_changes_nothing(fit, made, monkeypatch, tmp_path):
    config = {"x": IMAGES, "y": COLOURS, "model": made("vit"), "trainable": "head", **QUICK}
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a"))
    first = fit(**config)["weights_sha256"]
    (store,) = (tmp_path / "a").rglob("*.sqlite")
    (tmp_path / "b/fedmoo/features").mkdir(parents=True)
    (tmp_path / "b/fedmoo/features" / store.name).write_text("torn" * 999)
    for folder in (tmp_path / "b", store):
        monkeypatch.setenv("XDG_CACHE_HOME", str(folder))
        assert fit(**config)["weights_sha256"] == first


def test_grey_images_and_shares_of_white_are_taken_too(fit, made):
    config = {"y": COLOURS, "model": made("vit"), "trainable": "head", **QUICK}
    grey = IMAGES[..., 0]
    forms = (grey, np.stack([grey] * 3, axis=-1), grey / 255)
    assert np.ptp([fit(x=x, **config)["test"]["loss"] for x in forms]) < 1e-4
    with pytest.raises(FedmooError, match="input-kind=raw"):
        fit(x=grey / 100 - 1, **config)


def test_adapters_in_a_model_of_ones_own_are_not_bypassed(fit, tmp_path):
    from own_code import Attending

    x = np.random.default_rng(0).normal(size=(80, 3))
    config = {"model": "own_code:Attending", "trainable": "lora:2"}
    saved = fedmoo_app.load_model(
        fit(x=x, y=x[:, 0] > 0, **config, **QUICK)["folder"], model=config["model"]
    )
    plain = Attending((3,), 2).eval()
    plain.load_state_dict(load_file(saved.export(tmp_path / "out") / "model.safetensors"))
    own = plain(saved.preprocess(x)).softmax(dim=1).detach()
    np.testing.assert_allclose(own, saved.probabilities(x), atol=1e-5)


def test_another_base_is_refused_on_loading_and_on_resuming(fit, made, tmp_path):
    base = shutil.copytree(made("bert")[3:], tmp_path / "base")
    config = {"x": TEXTS, "y": MOODS, "model": f"hf:{base}", "trainable": "head", **QUICK}
    folder = fit(**config)["folder"]
    shutil.copy(Path(made("bert", 1)[3:], "model.safetensors"), base)
    with pytest.raises(FedmooError, match="has other weights"):
        fedmoo_app.load_model(folder)
    with pytest.raises(SettingError, match="other frozen values"):
        fit(**config, output_dir=folder, resume=True)
    assert fedmoo_app.load_model(folder, model=made("bert")).predict("great") in (["good"], ["bad"])


def test_a_site_with_another_base_is_named_before_training(made, make_grid, on_grid, tmp_path):
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *zip(TEXTS, MOODS, strict=True)])
    config = {"model": made("bert"), "trainable": "head", "text-column": "text", "device": "cpu"}
    sites = [{"name": name, "data-path": str(tmp_path / "a.csv")} for name in ("north", "south")]
    sites[0]["model-path"] = str(shutil.copytree(made("bert")[3:], tmp_path / "copy"))
    assert on_grid(make_grid(sites), config | {"num-server-rounds": 1}).summary["rounds"] == 1
    grid = make_grid([sites[0], sites[1] | {"model-path": made("bert", 1)[3:]}])
    with pytest.raises(
        FedmooError, match=r"frozen base .* differs between the server and site 'south'\."
    ):
        on_grid(grid, config)
    assert not grid.orders


@pytest.mark.parametrize(
    ("kind", "data", "message"),
    [
        ("bert", "timm", "takes text, but the inputs are image"),
        ("vit", "bert", "does not take text"),
        ("timm", "bert", "takes images, not text"),
    ],
)
def test_a_model_for_other_inputs_is_named(fit, made, kind, data, message):
    with pytest.raises(SettingError, match=message):
        fit(**data_for(data), model=made(kind))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "timm:no_such_net"}, "no such model"),
        ({"model": "hf:./nowhere"}, "there is no folder"),
        ({"model": "hf:"}, "needs a model's name"),
        ({"model": "hf:someone/something"}, "hub cannot be reached"),
        ({"model": "timm:resnet10t.c3_in1k"}, "hub cannot be reached"),
        ({"trainable": "lora:0"}, "a rank from 1"),
        ({"trainable": "backbone"}, "is not one of all, head, lora"),
    ],
)
def test_what_cannot_be_had_is_named(fit, monkeypatch, tmp_path, changes, message):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(SettingError, match=message):
        fit(x=IMAGES, y=COLOURS, **changes)


@pytest.mark.parametrize(
    ("module", "changes"),
    [
        ("timm", {"model": "timm:resnet18"}),
        ("transformers", {"model": "hf:a/b"}),
        ("peft", {"trainable": "lora:2"}),
    ],
)
def test_a_missing_extra_gives_its_install_command(fit, monkeypatch, module, changes):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(SettingError, match=r'pip install "\.\[pretrained\]"'):
        fit(x=IMAGES, y=COLOURS, **changes)


def test_another_tokenizer_or_pooling_is_another_base(fit, made, tmp_path):
    folder = fit(x=TEXTS, y=MOODS, model=made("sentences"), trainable="head", **QUICK)["folder"]
    edits = {
        "tokenizer.json": ('"great"', '"grand"'),
        "1_Pooling/config.json": ("mean_tokens", "cls_token"),
    }
    for number, (name, edit) in enumerate(edits.items()):
        file = shutil.copytree(made("sentences")[3:], tmp_path / str(number)) / name
        file.write_text(file.read_text().replace(*edit))
        with pytest.raises(FedmooError, match="has other weights"):
            fedmoo_app.load_model(folder, model=f"hf:{tmp_path / str(number)}")


@pytest.mark.parametrize("kind", ["bert", "timm"])
def test_a_published_head_is_kept_only_for_its_own_classes(fit, made, tmp_path, kind):
    data, still = (
        data_for(kind),
        {"learning_rate": 1e-12, "num_server_rounds": 1, "trainable": "head"},
    )
    first = fedmoo_app.load_model(fit(**data, model=made(kind), **QUICK)["folder"])
    model = f"{made(kind).partition(':')[0]}:{first.export(tmp_path / 'out')}"
    for labels, is_kept in ((data["y"], True), ([f"{y}!" for y in data["y"]], False)):
        again = fedmoo_app.load_model(fit(x=data["x"], y=labels, model=model, **still)["folder"])
        assert (
            np.allclose(again.probabilities(data["x"]), first.probabilities(data["x"]), atol=1e-4)
            == is_kept
        )


def test_an_export_says_what_it_cannot_hold(fit, made, tmp_path):
    config = {
        "x": TEXTS,
        "y": np.arange(120) + 500,
        "task": "regression",
        "model": made("gpt2"),
        **QUICK,
    }
    tuned = fit(**config, trainable="lora:2", init_from=fit(**config)["folder"])
    saved = fedmoo_app.load_model(tuned["folder"])
    folder = saved.export(tmp_path / "out")
    schema = json.loads((folder / "schema.json").read_text())
    net = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    outputs = text_logits(net, folder, TEXTS[:5]).detach().flatten()
    np.testing.assert_allclose(
        schema["shift"][0] + schema["scale"][0] * outputs, saved.predict(TEXTS[:5]), rtol=1e-5
    )
    assert not (folder / "adapter").exists()


def test_a_processor_that_does_more_is_refused(fit, made, tmp_path):
    base = shutil.copytree(made("vit")[3:], tmp_path / "base")
    transformers.ViTImageProcessor(
        size={"height": 16, "width": 16}, do_rescale=False
    ).save_pretrained(base)
    with pytest.raises(SettingError, match="does more than resize"):
        fit(x=IMAGES, y=COLOURS, model=f"hf:{base}")
