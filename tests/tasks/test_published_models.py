"""A model of transformers is pooled, padded and found again as it was published."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers as hf
from tiny_models import ENCODER, WORDS, image_model, pictures, reviews, text_model

import fedmoo_app
from fedmoo_app import FedmooError, SettingError
from fedmoo_app.data.text import tokenizer_of
from fedmoo_app.records.conventions import Conventions
from fedmoo_app.tasks.pretrained.from_transformers import Sentences, Texts
from fedmoo_app.tasks.pretrained.pooling import pooled

pytestmark = pytest.mark.slow

TEXTS, MOODS = reviews(40)
IMAGES, COLOURS = pictures(24)
SHORT = {"num_partitions": 2, "n_ac": 2, "n_sc": 2, "num_server_rounds": 1, "trainable": "head"}
SHORT |= {"optimizer": "adam", "learning_rate": 0.05}
ON_TEXTS, ON_IMAGES = SHORT | {"x": TEXTS, "y": MOODS}, SHORT | {"x": IMAGES, "y": COLOURS}
VISION = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION |= {"intermediate_size": 16, "image_size": 16, "patch_size": 8}
DECODER = ENCODER | {"num_key_value_heads": 2, "head_dim": 8}
CONFIGS = {
    "xlnet": {"vocab_size": len(WORDS), "d_model": 16, "n_layer": 1, "n_head": 2, "d_inner": 16}
    | {"pad_token_id": 0, "initializer_range": 0.3},
    "fnet": ENCODER,
    "gemma3": {"text_config": DECODER, "vision_config": VISION, "mm_tokens_per_image": 4},
    "beit": VISION,
    "clip": {"text_config": ENCODER, "vision_config": VISION},
}


def base_of(folder, kind):
    if kind in ("beit", "clip"):
        image_model(folder, "vit")
    else:
        text_model(folder)
    hf.AutoModel.from_config(hf.AutoConfig.for_model(kind, **CONFIGS[kind])).save_pretrained(folder)
    return f"hf:{folder}"


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def exported_answers(folder, texts):
    net = hf.AutoModelForSequenceClassification.from_pretrained(folder, use_kernels=False)
    tokenizer = hf.AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer(texts, padding=len(texts) > 1, truncation=True, return_tensors="pt")
    return net(**inputs).logits.softmax(dim=1).detach()


@pytest.mark.parametrize("kind", ["xlnet", "fnet", "gemma3"])
def test_a_texts_answer_does_not_depend_on_its_batch(fit, tmp_path, kind):
    saved = fedmoo_app.load_model(fit(**ON_TEXTS, model=base_of(tmp_path / "a", kind))["folder"])
    texts, folder = TEXTS[:6], saved.export(tmp_path / "out")
    together = saved.probabilities(texts)
    np.testing.assert_allclose([saved.probabilities([t])[0] for t in texts], together, atol=1e-5)
    np.testing.assert_allclose(exported_answers(folder, texts[:1]), together[:1], atol=1e-5)
    if kind == "fnet":
        with pytest.raises(ValueError, match="padding token"):
            exported_answers(folder, texts)
    else:
        np.testing.assert_allclose(exported_answers(folder, texts), together, atol=1e-5)
    assert (
        replace(saved.blueprint, conventions=Conventions(plain_padding=True)).build().side
        == "right"
    )


@pytest.mark.parametrize(
    "tokenizer",
    [
        {},
        {"pad_token": "[PAD]"},
        {"pad_token": "[PAD]", "padding_side": "left"},
        {"model_input_names": ["input_ids", "token_type_ids", "attention_mask"]},
    ],
)
def test_an_exported_decoder_answers_a_batch_as_the_run_does(fit, tmp_path, tokenizer):
    model = text_model(tmp_path / "a", "gpt2")
    edit(tmp_path / "a/tokenizer_config.json", **tokenizer)
    saved = fedmoo_app.load_model(fit(**ON_TEXTS, model=model)["folder"])
    texts = [*TEXTS[:6], "the film " * 200 + "dull"]
    found = exported_answers(saved.export(tmp_path / "out"), texts)
    np.testing.assert_allclose(found, saved.probabilities(texts), atol=1e-5)


def test_an_export_that_pads_wrongly_is_not_written(fit, tmp_path, monkeypatch):
    model = text_model(tmp_path / "a", "gpt2")
    edit(tmp_path / "a/tokenizer_config.json", pad_token="[PAD]", padding_side="left")
    saved = fedmoo_app.load_model(fit(**ON_TEXTS, model=model)["folder"])
    monkeypatch.setattr(Texts, "_save_tokenizer", lambda self, f: self.processor.save_pretrained(f))
    with pytest.raises(FedmooError, match="does not give the run's own answers"):
        saved.export(tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("kind", ["beit", "clip"])
def test_an_image_model_with_a_vocabulary_takes_images(fit, tmp_path, kind):
    model = base_of(tmp_path, kind)
    assert fit(**ON_IMAGES, model=model)["parameters"] == 3 * 17
    with pytest.raises(SettingError, match="does not take text"):
        fit(**ON_TEXTS, model=model)


@pytest.mark.parametrize("mask", [[1, 1, 1, 0], [0, 1, 1, 1]])
def test_each_pooling_is_what_it_says(mask):
    mask, hidden = torch.tensor([mask]), torch.full((1, 4, 1), 99.0)
    hidden[mask == 1] = torch.tensor([[1.0], [6.0], [2.0]])
    due = {"cls": 1, "max": 6, "mean": 3, "mean_sqrt_len_tokens": 9 / 3**0.5}
    due |= {"weightedmean": 19 / 6, "lasttoken": 2}
    assert pooled(hidden, mask, list(due))[0].tolist() == pytest.approx(list(due.values()))


@pytest.mark.parametrize(
    "config", [{"pooling_mode_lasttoken": True}, {"pooling_mode": "lasttoken"}]
)
def test_a_model_that_pools_its_last_token_does_so(fit, tmp_path, config):
    model = text_model(tmp_path / "a", "sentences")
    (tmp_path / "a/1_Pooling/config.json").write_text(json.dumps(config))
    saved = fedmoo_app.load_model(fit(**ON_TEXTS, model=model)["folder"])
    net, tokenizer = hf.AutoModel.from_pretrained(model[3:]), tokenizer_of(model)[0]
    states = [net(torch.tensor([tokenizer(t)["input_ids"]]))[0][0, -1] for t in TEXTS[:6]]
    due = saved.module.classifier(torch.stack(states)).softmax(dim=1).detach()
    np.testing.assert_allclose(saved.probabilities(TEXTS[:6]), due, atol=1e-5)
    pooling = json.loads((saved.export(tmp_path / "out") / "1_Pooling/config.json").read_text())
    assert [key for key, value in pooling.items() if value is True] == ["pooling_mode_lasttoken"]
    stored = Conventions(first_or_mean_pooling=True)
    assert replace(saved.blueprint, conventions=stored).build().modes == ("mean",)


def test_an_unknown_pooling_is_refused(fit, tmp_path):
    model = text_model(tmp_path, "sentences")
    edit(tmp_path / "1_Pooling/config.json", pooling_mode="attention")
    with pytest.raises(SettingError, match="pools by 'attention'"):
        fit(**ON_TEXTS, model=model)


@pytest.fixture
def publish(monkeypatch, tmp_path):
    """Makes a commit the newest in the cache of a hub that is out of reach; returns its folder."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    tokenizer_of.cache_clear()

    def newest(letter, name="a/b"):
        root = tmp_path / "hub" / f"models--{name.replace('/', '--')}"
        (root / "refs").mkdir(parents=True, exist_ok=True)
        (root / "refs/main").write_text(letter * 40)
        tokenizer_of.cache_clear()
        return root / "snapshots" / (letter * 40)

    return newest


def test_offline_a_sentence_model_is_not_taken_for_another(fit, publish):
    snapshot = publish("a")
    text_model(snapshot, "sentences")
    folder = fit(**ON_TEXTS, model="hf:a/b")["folder"]
    assert type(fedmoo_app.load_model(folder).module) is Sentences
    shutil.rmtree(snapshot / "1_Pooling")
    for attempt in (lambda: fit(**ON_TEXTS, model="hf:a/b"), lambda: fedmoo_app.load_model(folder)):
        with pytest.raises(SettingError, match=r"cannot be reached.*decides its architecture"):
            attempt()


def test_offline_a_model_that_is_known_to_have_no_pooling_loads(fit, publish):
    snapshot = publish("a")
    text_model(snapshot)
    note = snapshot.parents[1] / ".no_exist" / snapshot.name / "1_Pooling/config.json"
    note.parent.mkdir(parents=True)
    note.touch()
    folder = fit(**ON_TEXTS, model="hf:a/b")["folder"]
    # The saved model itself shows what it was built on.
    note.unlink()
    assert type(fedmoo_app.load_model(folder).module) is Texts


@pytest.mark.parametrize("library", ["hf", "timm"])
def test_a_change_on_the_hub_strands_no_run(fit, publish, library):
    def release(letter, seed):
        if library == "timm":
            return image_model(publish(letter), "timm", seed)
        text_model(snapshot := publish(letter), "sentences", seed)
        file = snapshot / "tokenizer.json"
        return file.write_text(file.read_text().replace("great", "grand" if seed else "great"))

    config = ON_TEXTS if library == "hf" else ON_IMAGES
    config = config | {
        "model": f"{library}:a/b",
        "trainable": "lora:2" if library == "hf" else "head",
    }
    release("a", 0)
    folder, longer = fit(**config)["folder"], config | {"num_server_rounds": 2}
    due, unbroken = fedmoo_app.load_model(folder).probabilities(config["x"]), fit(**longer)
    release("b", 1)
    np.testing.assert_array_equal(fedmoo_app.load_model(folder).probabilities(config["x"]), due)
    resumed = fit(**longer, output_dir=folder, resume=True)
    assert resumed["weights_sha256"] == unbroken["weights_sha256"]
    assert fit(**longer, output_dir=folder, resume=True)["rounds"] == 2


def test_a_lost_revision_gives_way_to_another_with_the_same_weights(fit, publish):
    text_model(first := publish("a"), "sentences")
    folder = fit(**ON_TEXTS, model="hf:a/b")["folder"]
    due = fedmoo_app.load_model(folder).probabilities(TEXTS)
    first.rename(publish("b"))
    np.testing.assert_array_equal(fedmoo_app.load_model(folder).probabilities(TEXTS), due)
