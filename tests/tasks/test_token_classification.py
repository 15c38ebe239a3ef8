import csv
import json
import re

import numpy as np
import pytest
import torch
import transformers
from seqeval import metrics as seqeval
from tiny_models import reviews, tagged, text_model, write_records
from typer.testing import CliRunner

import fedmoo_app
from fedmoo_app import FedmooError
from fedmoo_app.cli.main import app
from fedmoo_app.data.tags import tag_numbers
from fedmoo_app.records.schema import Schema
from fedmoo_app.tasks.token_tasks import TokenClassification

RECORDS = tagged(120)
QUICK = {"num_server_rounds": 3, "num_partitions": 2, "n_ac": 2, "n_sc": 2, "learning_rate": 0.03}
TAGGING = QUICK | {"task": "token-classification"}


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return text_model(tmp_path_factory.mktemp("bert"))


@pytest.mark.parametrize("positions", ["BI", "I", "BIES"])
def test_merged_scores_of_any_tag_sequences_are_seqevals(positions):
    names = ("O", *(f"{position}-{kind}" for position in positions for kind in ("a", "b-c")))
    layout = {"input_kind": "text", "input_shape": (2, 9), "mean": (0, 0), "std": (1, 1)}
    task = TokenClassification(Schema(**layout, target_kind="tag", tag_names=names))
    rng = np.random.default_rng(0)
    actual = [rng.choice(names, rng.integers(1, 9)).tolist() for _ in range(200)]
    said = [[rng.choice([tag, tag, rng.choice(names)]).item() for tag in own] for own in actual]
    y, best = (torch.from_numpy(tag_numbers(each, names)) for each in (actual, said))
    outputs = torch.eye(len(names))[best].where(best[..., None] >= 0, torch.nan)
    scores = task.scores(task.tally(outputs[:7], y[:7]) + task.tally(outputs[7:], y[7:]))
    for name in ("f1", "precision", "recall", "accuracy"):
        assert scores[name] == pytest.approx(getattr(seqeval, f"{name}_score")(actual, said))
    assert scores["loss"] == pytest.approx(task.loss(outputs, y).item())


@pytest.mark.slow
def test_a_tagger_learns_predicts_every_word_and_exports(fit, bert, tmp_path):
    summary = fit(
        x=[r["tokens"] for r in RECORDS], y=[r["tags"] for r in RECORDS], model=bert, **TAGGING
    )
    assert summary["test"]["f1"] > 0.6
    saved = fedmoo_app.load_model(summary["folder"])
    # One is longer than the model's 24 tokens, and one has words of two tokens and of none.
    odd = [["great", "a"] * 30, ["fine,dull", " ", "poor"]]
    records = RECORDS[:20] + [{"tokens": own, "tags": ["B-good"] * len(own)} for own in odd]
    new = write_records(tmp_path / "new.jsonl", records)
    output = CliRunner().invoke(app, ["predict", summary["folder"], new]).stdout
    said = [json.loads(row["prediction"]) for row in csv.DictReader(output.splitlines())]
    assert said == saved.predict([each["tokens"] for each in records])
    assert saved.predict(odd[0]) == [said[-2]]
    actual = [each["tags"] for each in records]
    assert saved.evaluate(new)["f1"] == pytest.approx(seqeval.f1_score(actual, said))
    folder = saved.export(tmp_path / "out")
    code = re.search(r"```python\n(.*?)# The adapters", (folder / "README.md").read_text(), re.S)[1]
    names = {"transformers": transformers, "folder": folder, "words": records[1]["tokens"]}
    exec(code, names)
    assert names["tags"] == said[1] and (folder / "adapter").is_dir()


@pytest.mark.slow
@pytest.mark.parametrize("privacy", ["", "sample"])
def test_sites_unite_their_tags_and_name_no_rare_one(make_grid, on_grid, bert, tmp_path, privacy):
    rare = {"tokens": ["a"] * 20, "tags": ["B-secret"] * 20}
    parts = [[each for each in RECORDS if tag in each["tags"]] * 4 for tag in ("B-good", "B-bad")]
    nodes = [
        {"data-path": write_records(tmp_path / f"{name}.jsonl", [*own, rare]), "name": name}
        for name, own in zip("ab", parts, strict=True)
    ]
    config = {"task": "token-classification", "model": bert, "n-ac": 2, "n-sc": 2, "sites": "2"}
    config |= {"num-server-rounds": 1, "local-steps": 1, "output-dir": str(tmp_path / "run")}
    on_grid(make_grid(nodes), config | ({"privacy": privacy, "epsilon": 8.0} if privacy else {}))
    tags = fedmoo_app.load_model(tmp_path / "run").preprocessing.schema.tag_names
    assert tags == ("O", "B-bad", "B-good", "I-good")
    assert not any(b"secret" in file.read_bytes() for file in (tmp_path / "run").glob("*.json"))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bert", "cnn"])
def test_two_text_columns_are_a_pair(fit, bert, tmp_path, kind):
    (firsts, _), (seconds, moods) = reviews(80, 1), reviews(80)
    records = [{"a": a, "b": b, "label": y} for a, b, y in zip(firsts, seconds, moods, strict=True)]
    data = write_records(tmp_path / "d.jsonl", records)
    keys = {"model": bert, "trainable": "lora:2"} if kind == "bert" else {}
    saved = fedmoo_app.load_model(fit(dataset=data, text_column="a,b", **QUICK | keys)["folder"])
    found = saved.probabilities(list(zip(firsts, seconds, strict=True)))
    np.testing.assert_array_equal(saved.probabilities(data), found)
    assert not np.allclose(saved.probabilities((firsts[0], "awful dull poor")), found[:1])
    assert saved.evaluate(data)["samples"] == 80
    with pytest.raises(FedmooError, match="pairs of texts"):
        saved.predict(firsts)


@pytest.mark.slow
def test_a_pairs_second_text_has_its_own_segment(fit, tmp_path):
    model = text_model(tmp_path / "m")
    words = transformers.AutoTokenizer.from_pretrained(tmp_path / "m").get_vocab()
    tokenizer = transformers.BertTokenizer(vocab=words, mask_token="[UNK]")
    tokenizer.save_pretrained(tmp_path / "m")
    texts = reviews(40)[0]
    records = [{"a": text, "b": "a plot", "label": n} for n, text in enumerate(texts)]
    data = write_records(tmp_path / "d.jsonl", records)
    summary = fit(dataset=data, text_column="a,b", task="regression", model=model, **QUICK)
    saved = fedmoo_app.load_model(summary["folder"])
    net = transformers.AutoModelForSequenceClassification.from_pretrained(
        saved.export(tmp_path / "out")
    )
    inputs = tokenizer(texts, ["a plot"] * 40, padding=True, return_tensors="pt")
    assert inputs["token_type_ids"].any()
    np.testing.assert_allclose(net(**inputs).logits[:, 0].detach(), saved.predict(data), atol=1e-3)
