"""Neither a run's keys nor one row may change how a private site reads its other rows."""

import json
from pathlib import Path

import openpyxl
import pytest
from PIL import Image
from table_files import loaded, site

from fedmoo_app import FedmooError
from fedmoo_app.client.site.terms import check_terms
from fedmoo_app.protocol.settings import HostSettings
from fedmoo_app.records.site_config import SiteConfig
from fedmoo_app.runs.data_settings import data_settings
from fedmoo_app.settings import parse_settings, run_config

PRIVATE = {"privacy": "sample", "epsilon": 4}
DROPS_NAMES = {"drop_columns": "patient_name"}
ROWS = "".join(f"P{n // 10:03},{n},{n * 37 % 200},{n // 3 % 2}\n" for n in range(600))


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(text, name="a.csv"):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return name


def pictures(count):
    Path("d/images").mkdir(parents=True)
    for n in range(count):
        Image.new("L", (8, 8), n).save(f"d/images/i{n}.png")


@pytest.mark.parametrize("own", [{}, {"subject-column": "none"}])
@pytest.mark.parametrize(
    ("key", "value"),
    [("encoding", "cp1252"), ("sheet", "b"), ("header-rows", 3), ("columns", "a,b,c,label")],
)
def test_a_site_with_terms_alone_says_how_its_rows_are_read(key, value, own):
    settings = parse_settings(run_config({key: value}, PRIVATE))
    run = settings.pick(HostSettings), data_settings(settings), "run"
    own = own | {"data-path": "a.csv", "privacy": "sample"}
    with pytest.raises(FedmooError, match=f"the run's {key} could change"):
        check_terms(SiteConfig.model_validate(own), *run)
    check_terms(SiteConfig.model_validate(own | {key: value}), *run)


@pytest.mark.parametrize("lower", ["patient_id,tag,chol,label", "code,tag,chol,label"])
def test_the_label_cannot_choose_the_upper_of_two_headers(lower):
    path = saved(f"Person,,Labs,Outcome\n{lower}\n{ROWS}")
    with pytest.raises(FedmooError, match=r"line 2 .* further row of its header"):
        loaded(path, label_column="outcome", **PRIVATE)
    assert loaded(path, **PRIVATE).class_names == ("0", "1")


def test_the_subject_cannot_be_a_label():
    path = saved("patient_id,tag,chol,label\n" + ROWS.replace("P", "1"))
    with pytest.raises(FedmooError, match="is also the label"):
        loaded(path, task="regression", label_column="chol,patient_id", **PRIVATE)


def test_one_rows_bytes_decide_no_encoding():
    text = ("code,tag,chol,label\n" + ROWS).replace(",1\n", ",bösartig\n").encode()
    path = saved(text + "Kö,1,1,0\n".encode("cp1252"))
    with pytest.raises(FedmooError, match="set its encoding"):
        loaded(path, **PRIVATE)
    assert "bösartig" in loaded(saved(text), **PRIVATE).class_names


@pytest.mark.parametrize("odd", [0, 7])
def test_no_json_line_has_keys_of_its_own(odd):
    rows = [{"chol": n, "label": n % 2} for n in range(50)]
    rows[odd]["dx"] = {"C50.9": 1}
    with pytest.raises(FedmooError, match="every line must have the same keys"):
        loaded(saved("\n".join(map(json.dumps, rows)), "a.jsonl"), **PRIVATE)


def test_a_cap_on_samples_counts_protected_subjects():
    path = saved("patient_id,tag,chol,label\n" + ROWS)
    sizes = [site(path, PRIVATE | {"samples_per_client": n})[1].size for n in (1, 7, 20)]
    assert sizes == [1, 7, 20]
    assert site(path, {"samples_per_client": 20})[1].size == 20


def test_an_unreadable_test_table_does_not_turn_trained_images_into_test_images():
    pictures(30)
    for split, numbers in (("train", range(20)), ("test", range(20, 30))):
        book = openpyxl.Workbook()
        book.active.title = split
        for row in [("file", "label"), *((f"i{n}.png", n % 2) for n in numbers)]:
            book.active.append(row)
        book.save(f"d/{split}.xlsx")
    assert len(loaded("d").y_test) == 10
    with pytest.raises(FedmooError, match=r"test\.xlsx"):
        loaded("d", sheet="train")


def test_the_run_cannot_make_classes_of_names_in_a_table_of_images():
    pictures(30)
    rows = "".join(f"i{n}.png,Anna {('Koch', 'Meyer')[n % 2]},{n // 2 % 2}\n" for n in range(30))
    saved("file,patient_name,label\n" + rows, "d/labels.csv")
    for _ in ("read", "cached"):
        with pytest.raises(FedmooError, match="among this site's drop-columns"):
            site("d", {"label_column": "patient_name", "subject_column": "none"}, **DROPS_NAMES)


def test_the_run_cannot_train_on_text_that_a_site_drops():
    path = saved("patient_name,tag,chol,label\n" + ROWS)
    with pytest.raises(FedmooError, match=r"text-column.*among this site's drop-columns"):
        site(path, {"text_column": "patient_name"}, **DROPS_NAMES)


def test_the_run_cannot_let_subjects_codes_out():
    rows = "".join(f"x{chr(97 + n // 10)}y,{n * 37 % 50},{n // 3 % 2}\n" for n in range(250))
    run = {"keep_columns": "pid", "category_columns": "pid"}
    assert site(saved("pid,chol,label\n" + rows), run)[1].feature_names == ("chol",)
