import bz2
import datetime
import gzip
import lzma
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pytest
from table_files import federation, loaded, patients, write

from fedmoo_app.base import limits
from fedmoo_app.base.errors import FedmooError
from fedmoo_app.data.loading import load_dataset
from fedmoo_app.data.options import ReadOptions
from fedmoo_app.records.conventions import Conventions

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def workbook(name, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(name)
    return name


def rows_of(columns):
    return [list(columns), *map(list, zip(*columns.values(), strict=True))]


def zipped(content):
    with zipfile.ZipFile("scratch.zip", "w") as archive:
        archive.writestr("export/t.csv", content)
        archive.writestr("__MACOSX/export/._t.csv", b"\0")
    return Path("scratch.zip").read_bytes()


@pytest.mark.parametrize(
    ("name", "saved"),
    [
        ("t.csv.gz", gzip.compress),
        ("t.csv.bz2", lambda content: bz2.compress(content, 1)),
        ("t.data.xz", lzma.compress),
        ("t.zip", zipped),
        ("t.csv.gz", bytes),
        ("t.xls", lambda content: content.replace(b",", b"\t")),
        ("t.data", lambda content: b" " + content.replace(b",", b"   ").replace(b"\r", b" ")),
        ("t.export", bytes),
    ],
)
def test_every_way_of_packing_gives_the_same_dataset(name, saved):
    plain = write("plain.csv", patients(ward=["a", "b", "c"]))
    Path(name).write_bytes(saved(plain.read_bytes()))
    data = loaded(name)
    assert data.fingerprint == loaded("plain.csv").fingerprint and data.name == "t"


def test_a_workbook_reads_as_its_csv_does():
    days = [datetime.date(2024, 1, day) for day in range(1, 8)]
    columns = patients(age=[40, 51, None], smokes=[True, False, True], seen=days)
    write("t.csv", columns)
    codebook = [["name", "meaning"], ["weight", "in kg"], ["label", "the finding"]]
    workbook("t.xlsx", codes=codebook, data=[["Export"], [], *rows_of(columns)], blank=[])
    data = loaded("t.xlsx")
    assert data.fingerprint == loaded("t.csv").fingerprint
    assert data.feature_names == ("weight", "age", "age=(missing)", "smokes=false", "smokes=true")


@pytest.mark.parametrize(
    ("income", "other", "keys"),
    [
        ("34.836", "70,5", {}),
        ("34,836", 70.5, {}),
        ("34.836", 70, {"decimal_mark": "comma"}),
        ("34,836", 70, {"decimal_mark": "point"}),
    ],
)
def test_a_workbooks_texts_have_either_mark_but_its_numbers_are_exact(income, other, keys):
    rows = [[income, 1.234, other, label] for label in "ab" * 5]
    data = loaded(workbook("t.xlsx", data=[["income", "dose", "other", "label"], *rows]), **keys)
    assert data.x_train[0, :2] == pytest.approx([34_836, 1.234])


@pytest.mark.parametrize("end", ["\0\n", "\n\0"])
@pytest.mark.parametrize("label", ["a", "ab", "abc"])
def test_a_stray_nul_does_not_make_a_file_utf_16(end, label):
    Path("t.csv").write_text(f"x,label\n1,{label}{end}" + "2,b\n" * 20)
    with pytest.raises(FedmooError, match="NUL characters"):
        loaded("t.csv")


def test_sheet_settles_a_workbook_of_several_tables():
    workbook("t.xlsx", North=rows_of(patients(20)), South=rows_of(patients(40)))
    with pytest.raises(FedmooError, match='North, South; choose one, as in sheet="North"'):
        loaded("t.xlsx")
    assert len(loaded("t.xlsx", sheet="south").y_train) == 32
    with pytest.raises(FedmooError, match='no sheet="West"'):
        loaded("t.xlsx", sheet="West")


def test_a_cell_in_a_workbooks_far_corner_is_refused():
    book = openpyxl.Workbook()
    book.active["A1"], book.active["XFD1048576"] = "label", "oops"
    book.save("t.xlsx")
    with pytest.raises(FedmooError, match="the limit"):
        loaded("t.xlsx")


def test_the_limits_hold_for_what_a_file_unpacks_to_and_for_one_sample(monkeypatch):
    Path("t.csv.gz").write_bytes(gzip.compress(b"a,label\n" + b"1,x\n2,y\n" * 1000))
    np.savez_compressed("t.npz", x=np.zeros((4, 20, 20)), y=[0, 1, 0, 1])
    monkeypatch.setattr(limits, "TEXT_FILE_BYTES", 1000)
    monkeypatch.setattr(limits, "SAMPLE_VALUES", 399)
    with pytest.raises(FedmooError, match="unpacks to more than"):
        loaded("t.csv.gz")
    with pytest.raises(FedmooError, match=r"a sample of x in .* has 400 values; the limit is 399"):
        loaded("t.npz")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("labels", [("guéri", "décédé"), ("€", "£"), ("Ääni", "ei")])
@pytest.mark.parametrize("rows", [10, 30_000])
def test_western_text_needs_no_key(encoding, labels, rows):
    text = "x,label\n" + "1.5,other\n" * rows + "".join(f"2.5,{each}\n" for each in labels * 3)
    Path("t.csv").write_bytes(text.encode(encoding))
    assert set(loaded("t.csv").class_names) == {"other", *labels}


@pytest.mark.parametrize(
    ("encoding", "labels"),
    [
        ("cp1251", ("болен", "здоров")),
        ("cp1253", ("άρρωστος", "υγιής")),
        ("shift_jis", ("健康", "病気")),
    ],
)
def test_encoding_settles_another_code_page(encoding, labels):
    Path("t.csv").write_bytes(write("t.csv", patients(labels=labels)).read_text().encode(encoding))
    assert loaded("t.csv", encoding=encoding).class_names == labels


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_without_a_mark_needs_its_key_unless_the_run_is_older(encoding):
    Path("t.csv").write_bytes(write("t.csv", patients()).read_text().encode(encoding))
    with pytest.raises(FedmooError, match=r"set its encoding, .* utf-16-le"):
        loaded("t.csv")
    assert loaded("t.csv", encoding=encoding).class_names == ("ill", "well")
    older = load_dataset("t.csv", options=ReadOptions(conventions=Conventions(plain_layout=True)))
    assert older.class_names == ("ill", "well")


@pytest.mark.parametrize("encoding", ["klingon", "base64"])
def test_an_unknown_encoding_is_named(encoding):
    with pytest.raises(FedmooError, match=f'encoding="{encoding}": is no known'):
        loaded(write("t.csv", patients()), encoding=encoding)


def test_three_decimals_are_decimals_unless_semicolons_leave_it_open():
    text = "x\tlabel\n" + "6.398\ta\n8.119\tb\n" * 5
    Path("t.tsv").write_text(text)
    Path("t.csv").write_text(text.replace("\t", ";"))
    assert loaded("t.tsv").x_train.max() == np.float32(8.119)
    with pytest.raises(FedmooError, match="set decimal-mark=point or decimal-mark=comma"):
        loaded("t.csv")
    assert loaded("t.csv", decimal_mark="point").x_train.max() == np.float32(8.119)
    assert loaded("t.csv", decimal_mark="comma").x_train.max() == 8119


@pytest.mark.parametrize("label", ["label", "well"])
@pytest.mark.parametrize(
    "columns",
    [
        patients(),
        patients(ca=["?", 1, 2]),
        {"cap": list("xxy") * 20, "label": ["well", "ill"] * 30},
    ],
)
def test_a_missing_header_is_named_and_columns_supplies_it(columns, label):
    write("t.data", columns, has_header=False)
    with pytest.raises(FedmooError, match=r"header of .* is missing: line 1 .* columns="):
        loaded("t.data", label_column=label)
    expected = loaded(write("t.csv", columns)).fingerprint
    for name in ("t.data", "t.csv"):
        assert loaded(name, columns=",".join(columns)).fingerprint == expected


@pytest.mark.parametrize("header", ["0,1,2", "400.5,401.5,label", "2019,2020,2021"])
def test_a_header_of_numbers_is_still_a_header(header):
    Path("t.csv").write_text(f"{header}\n" + "1.5,2.5,2\n2.5,1.5,1\n" * 10)
    data = loaded("t.csv", label_column=header.split(",")[-1])
    assert (len(data.y_train), len(data.feature_names)) == (16, 2)


@pytest.mark.parametrize(
    ("columns", "message"),
    [("a,b,c,label", "has 2 columns, but columns names 4"), ("a,A", "a name of its own")],
)
def test_columns_must_fit(columns, message):
    with pytest.raises(FedmooError, match=message):
        loaded(write("t.data", patients(), has_header=False), columns=columns)


def test_splits_as_the_uci_repository_publishes_them():
    write("d/a.data", patients(50), has_header=False)
    test = write("d/a.test", patients(10, labels=("well.", "ill.")), has_header=False)
    test.write_text("|1x3 Cross validator\n" + test.read_text())
    Path("d/a.names").write_text("All about it.")
    data = loaded("d", columns="weight,label")
    assert (len(data.y_train), data.y_test.tolist()) == (50, [1, 0] * 5)


def test_a_folder_of_sites_in_any_format_leaves_out_what_has_no_labels():
    content = write("d/a.csv", patients()).read_bytes()
    Path("d/b.csv.gz").write_bytes(gzip.compress(content))
    Path("d/c.data").write_bytes(content)
    workbook("d/d.xlsx", data=rows_of(patients()))
    workbook("d/a.xlsx", data=rows_of(patients()))
    Path("d/readme.txt").write_text("Four sites.\nOne file each.\n")
    found = federation("d", partition="site")
    assert found.roster.names == ["a", "b", "c", "d"]
    assert found.data.dataset.notes[0].endswith("readme.txt")


@pytest.mark.parametrize("column", ["label", "ward"])
def test_one_long_cell_does_not_take_its_room_in_every_row(column):
    columns = patients(4000, ward=["a", "b"])
    columns[column][7] = "long " * 10_000
    write("d/a.csv", columns)
    tracemalloc.start()
    try:
        loaded("d/a.csv", partition="site:ward")
        loaded("d", partition="site")
        assert tracemalloc.get_traced_memory()[1] < 40e6
    finally:
        tracemalloc.stop()
