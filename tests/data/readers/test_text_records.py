import csv
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tiny_models import language_model, write_records

from fedmoo_app import FedmooError
from fedmoo_app.data.loading import find_source
from fedmoo_app.data.marked_text import Passage, language_tokenizer
from fedmoo_app.data.options import ReadOptions
from fedmoo_app.data.readers.tables import Columns
from fedmoo_app.records.table_keys import TableKeys


def chat(*turns):
    return [{"role": role, "content": text} for role, text in (t.split(":") for t in turns)]


CHAT = chat("user:It's ab", "assistant:NA")
WORDS, TAGS = ["[", "it's", '"a"', "b"], ["O", "B-x", "I-x", "O"]


def read(path, kind="token", label="label", **options):
    columns = Columns(label, "", ReadOptions(target_kind=kind, **options))
    (piece,) = find_source(str(path), "", columns).read().pieces
    return piece


def as_csv(path, record):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([record, record.values(), record.values()])
    return path


@pytest.mark.parametrize(
    "record",
    [
        {"messages": CHAT, "label": 1},
        {"dialogue": CHAT},
        {"conversations": [{"from": "human", "value": "It's ab"}, {"from": "gpt", "value": "NA"}]},
        {"messages": [m | {"content": [{"type": "text", "text": m["content"]}]} for m in CHAT]},
        {"messages": [*CHAT, *chat("user:bye")]},
        {"prompt": CHAT[:1], "completion": CHAT[1:]},
        {"prompt": "It's ab", "completion": "NA"},
        {"instruction": "It's ab", "input": "", "output": "NA"},
    ],
)
def test_the_usual_records_give_one_chat_in_every_format(tmp_path, record):
    pq.write_table(pa.Table.from_pylist([record]), tmp_path / "d.parquet")
    files = [tmp_path / "d.parquet", as_csv(tmp_path / "d.csv", record)]
    for file in (*files, write_records(tmp_path / "d.jsonl", [record])):
        found = read(file, text_column="dialogue" * ("dialogue" in record)).inputs[0]
        assert found == Passage(messages=tuple(CHAT))


def test_an_answer_that_is_an_object_is_its_json_text(tmp_path):
    record = {"prompt": "a", "answer": {"city": "Köln", "days": [1, 2]}}
    pq.write_table(pa.Table.from_pylist([record]), tmp_path / "d.parquet")
    lines = write_records(tmp_path / "d.jsonl", [record])
    for file in (tmp_path / "d.parquet", lines):
        assert read(file).inputs[0].messages[1]["content"] == '{"city": "Köln", "days": [1, 2]}'
    assert read(lines, label="answer.city").inputs[0].messages[1]["content"] == "Köln"


@pytest.mark.parametrize(
    "written", [list, json.dumps, repr, lambda own: str(np.array(own)), " ".join]
)
def test_lists_of_words_are_read_however_they_were_printed(tmp_path, written):
    record = {"tokens": written(WORDS), "tags": written(TAGS)}
    for file in (as_csv(tmp_path / "d.csv", record), write_records(tmp_path / "d.jsonl", [record])):
        piece = read(file, "tag")
        assert (piece.inputs[0], piece.labels[0]) == (tuple(WORDS), tuple(TAGS))


def test_numbered_tags_take_the_names_of_hugging_face_or_of_label_map(tmp_path):
    record = {"tokens": WORDS, "ner_tags": [0, 1, 2, 0]}
    features = {"ner_tags": {"feature": {"names": TAGS[:3]}}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(pa.Table.from_pylist([record], metadata=metadata), tmp_path / "d.parquet")
    assert read(tmp_path / "d.parquet", "tag").labels[0] == tuple(TAGS)
    keys = TableKeys(label_map="0:O/1:B-x/2:I-x")
    assert read(write_records(tmp_path / "d.jsonl", [record]), "tag", table=keys).labels[
        0
    ] == tuple(TAGS)


@pytest.mark.parametrize(
    ("good", "bad", "problem"),
    [
        ({"prompt": "a", "answer": "b"}, {"prompt": "a"}, "has no answer"),
        ({"prompt": "a", "answer": "b"}, {"answer": "b"}, "has no prompt"),
        ({"messages": CHAT}, {"messages": CHAT[:1]}, "has no answer"),
        ({"messages": CHAT}, {"messages": chat("user:a", "bot:b")}, 'has the unknown role "bot"'),
        ({"messages": CHAT}, {"messages": "hello"}, "is no list of messages"),
        ({"tokens": WORDS, "tags": TAGS}, {"tokens": WORDS, "tags": ["O"]}, "has 4 words, but 1"),
    ],
)
def test_a_bad_record_is_named(tmp_path, good, bad, problem):
    file = write_records(tmp_path / "d.jsonl", [good, bad])
    kind = "tag" if "tags" in good else "token"
    with pytest.raises(FedmooError, match=f"line 2 of .* {problem}"):
        read(file, kind)
    if problem.startswith("has no"):
        assert len(read(file, kind, table=TableKeys(missing="drop")).labels) == 1


def test_a_totals_row_below_texts_is_refused(tmp_path):
    records = [{"text": "a", "label": 2}] * 9 + [{"text": "Total", "label": 18}]
    with pytest.raises(FedmooError, match=r"line 10 .* totals row"):
        read(write_records(tmp_path / "d.jsonl", records), "real", text_column="text")


@pytest.mark.slow
def test_only_answers_are_scored_and_a_long_prompt_loses_its_start(tmp_path):
    language, notes = language_tokenizer(language_model(tmp_path, positions=32)), []
    turns = chat("assistant:s", "user:b", "assistant:b", "user:c", "assistant:d")
    chats = [turns, chat(f"user:{'x' * 50}y", "assistant:ok")]
    x = language.encode([Passage(messages=tuple(each)) for each in chats], notes, False)
    scored = [language.tokenizer.decode(row[row[:, 1] > 0, 0]) for row in x]
    assert scored == ["b<end>d<end>", "ok<end>"]
    assert language.tokenizer.decode(x[1, :, 0]).endswith("xy<end>\n<a>ok<end>")
    assert notes == ["1 of 2 texts are cut to fit the model's 32 tokens"]
