import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.data.readers.delimited import read_delimited

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=150)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    file = tmp_path_factory.mktemp("tables") / "t.csv"

    def read(content, expected=()):
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_delimited(file, expected)

    return read


def test_rows_keep_their_line_numbers(read):
    table = read('sep=;\nSurvey;;\n\n Client ;Unit-Price;\n"a\nb";1,5;\n;;\nc;2;\n')
    assert list(table.rows()) == [
        (5, {"client": "a\nb", "unit_price": "1,5"}),
        (8, {"client": "c", "unit_price": "2"}),
    ]


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1,5", "1.234"], [1.5, 1234]),
        (["1.5", "1,234"], [1.5, 1234]),
        (["1.234.567", "1.234"], [1234567, 1234]),
        (["0.125", "1.234"], [0.125, 1.234]),
        (["1 234,5", "1'000"], [1234.5, 1000]),
        (["$1,200.50", "(3)", "\u22122e3"], [1200.5, -3, -2000]),
        (["7%", "12,5 %"], [0.07, 0.125]),
    ],
)
def test_each_column_has_its_own_decimal_mark(read, cells, values):
    table = read("a;b\n" + "\n".join(f"{cell};x" for cell in cells))
    assert table.numbers("a").tolist() == values


def test_other_columns_settle_an_ambiguous_one(read):
    assert read("a;b\n1.234;0,5").numbers("a").tolist() == [1234]
    assert read("a;b\n1.234;0.5").numbers("a").tolist() == [1.234]
    assert read("a,b\n1.234,x").numbers("a").tolist() == [1.234]


def test_a_text_may_look_like_rows_where_others_have_line_breaks_too(read):
    table = read('a,b\n1,"Main St\n5, Leeds"\n2,"High St\nYork"')
    assert table.column("b").tolist() == ["Main St\n5, Leeds", "High St\nYork"]


def test_blank_cells_need_a_stand_in(read):
    assert read("a,b\n,x\n2,y").numbers("a", blank=9).tolist() == [9, 2]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a;b\n1.234;x\n7;y", "line 2.*may mean 1.234 or 1234"),
        ('a,b\n"1,234",x', "may mean 1.234 or 1234"),
        ("a;b\n1.5;x\n2,5;y", "line 3.*decimal comma, but line 2"),
        ("a,b\n5%,x\n5,y", "another unit"),
        ("a,b\n$5,x\n€5,y", "another unit"),
        ("a,b\n1,x\n,y", 'line 3, column "a".* is empty'),
        ("a,b\n2024_01,x", "not a number"),
        ("a,b\n1e999,x", "not a number"),
        ("a,b\n1,x\n2,5,y\n3,z", "line 3 .* has 3 cells, but the header has 2"),
        ('a,b\n1,"x\n2,y\n3,z', "line 2 .*never closed"),
        ('a,b,c\n1,"see,x\n2,y,x\n\n3,"see,x\n4,y,x', "marks in lines 2 and 5"),
        ('a;b\n1;"\n2;"\n3;z', "marks in lines 2 and 3"),
        ('a,b\n0,"two\nlines"\n1,"\n2,y\n3,y\n4,"', "marks in lines 4 and 7"),
        ("a,A\n1,2", 'has "a" 2 times'),
        ("a,b\n", "no rows"),
        ("\n", "is empty"),
        (b"PK\x03\x04...", "damaged"),
    ],
)
def test_refusals_name_their_cause(read, content, message):
    with pytest.raises(FedmooError, match=message):
        read(content, ["a"]).numbers("a")


@SEEDED
@given(
    rows=st.lists(
        st.tuples(st.text('aé€ ,;|\t"\n', max_size=6), st.integers(-(10**9), 10**9)),
        min_size=1,
        max_size=6,
    ),
    separator=st.sampled_from(",;\t|"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    line_end=st.sampled_from(["\n", "\r\n", "\r"]),
    marks=st.sampled_from([(".", ""), (",", ""), (".", ","), (",", "."), (",", "\u00a0")]),
    title=st.sampled_from([[], [["Survey"], []], [["Survey", "", ""], ["Made by", "me", ""]]]),
)
def test_every_way_of_saving_gives_the_same_values(
    read, rows, separator, encoding, line_end, marks, title
):
    def numeral(cents):
        return f"{cents / 100:,.2f}".translate({ord("."): marks[0], ord(","): marks[1]})

    text = io.StringIO()
    body = [[name, numeral(cents), "k"] for name, cents in rows]
    csv.writer(text, delimiter=separator, lineterminator="\n").writerows(
        [*title, ["Name", "Net Value", "LABEL"], *body]
    )
    table = read(text.getvalue().replace("\n", line_end).encode(encoding), ["label"])
    assert table.column("name").tolist() == [name.strip() for name, _ in rows]
    assert table.numbers("net_value").tolist() == [cents / 100 for _, cents in rows]


@SEEDED
@given(st.binary(max_size=40) | st.text('a1,.;%e- \t"\n\r\0', max_size=40))
def test_any_content_is_read_or_refused(read, content):
    try:
        table = read(content)
        for name in table.header:
            assert len(table.numbers_or_nan(name)) == len(table.lines)
    except FedmooError:
        pass
