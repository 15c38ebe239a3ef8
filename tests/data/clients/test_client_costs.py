import numpy as np
import pytest

from fedmoo_app.base.errors import SettingError
from fedmoo_app.data.clients.costs import load_costs
from fedmoo_app.data.clients.federation import Roster


def roster_of(declared=()):
    return Roster(["0", "1", "2"], np.ones((3, 2), np.int64), np.ones(3), declared)


@pytest.fixture
def read(tmp_path):
    def costs_of(text, encoding="utf-8", declared=()):
        (tmp_path / "costs.csv").write_bytes(text.encode(encoding))
        return load_costs(str(tmp_path / "costs.csv"), roster_of(declared), 0)

    return costs_of


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("client,price,availability\n2,3,1\n0,0.5,0.9\n1,0,0.25\n", "utf-8"),
        (
            "Costs 2026;;\r\n\r\n Client ;PRICE per MB;Availability\r\n"
            "0;0,50;90%\r\n;;\r\n1;0;25%\r\n2;3;100%\r\n",
            "utf-8-sig",
        ),
        ("name\tnote\tprice\tavailability\n0.0\tx\t0.5\t.9\n1.0\t\t0\t.25\n2.0\t\t3\t1", "utf-16"),
    ],
)
def test_a_file_is_read_as_people_save_it(read, text, encoding):
    costs = read(text, encoding)
    assert costs.priced and costs.price.tolist() == [0.5, 0, 3]
    assert costs.availability.tolist() == [0.9, 0.25, 1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("client,price\n0,1\n2,1\n", "no row for client 1"),
        ("client,price\n0,1\n1,1\n\n1,2\n2,1\n", 'line 5 repeats client "1" of line 3'),
        ("client,price\n1,1\n2,1\n3,1\n", 'line 4 names "3", but the clients are 0, 1, 2'),
        ("client,price\n0,1\n1,-2\n2,1\n", '"-2" in line 3, column "price" must be'),
        ("client,price\n0,1\n1,\n2,1\n", "line 3.*is empty"),
        ("client,price\n0,1\n1,nan\n2,1\n", "line 3.*not a number"),
        ("client,availability\n0,1\n1,90\n2,1\n", "line 3.*at most 1"),
        ("client,bandwidth\n0,1\n1,1\n2,0\n", "line 4.*above 0"),
        ("client,price per GB\n0,1\n1,1\n2,1\n", 'rename its column "price_per_gb"'),
        ("client,cost,speed\n0,1,1\n1,1,1\n2,1,1\n", 'rename its column "cost" to "price"'),
        ("client,town\n0,1\n1,1\n2,1\n", "needs the column client and any of price"),
    ],
)
def test_a_bad_file_is_refused_with_its_row(read, text, message):
    with pytest.raises(SettingError, match=f"client-costs=.*{message}"):
        read(text)


def test_a_missing_file_is_named():
    with pytest.raises(SettingError, match=r"nowhere\.csv cannot be read"):
        load_costs("nowhere.csv", roster_of(), 0)


def test_sites_declare_costs_and_a_file_overrides_its_own_columns(read):
    declared = [{"price": 1, "speed": 7}, {"availability": 0.5}, {"price": 3}]
    costs = read("client,speed\n0,1\n1,2\n2,3\n", declared=declared)
    assert costs.price.tolist() == [1, 2, 3]
    assert costs.speed.tolist() == [1, 2, 3]
    assert costs.availability.tolist() == [1, 0.5, 1]


def test_lognormal_costs_follow_the_seed():
    first, again, other = (load_costs("lognormal:1", roster_of(), seed) for seed in (0, 0, 1))
    assert first.price.tolist() == again.price.tolist() != other.price.tolist()
