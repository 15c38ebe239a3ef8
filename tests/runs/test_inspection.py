import json
import socket

import pytest
from typer.testing import CliRunner

from fedmoo_app.cli.main import app

SURNAMES = [f"{first}{last}" for first in ("Ash", "Bel", "Cor", "Dun") for last in "aeiouy"]


def inspected(*words):
    result = CliRunner().invoke(app, ["inspect", *map(str, words)])
    assert result.exit_code == 0, (result.output, result.exception)
    return result.stdout


def ward(path, unit=1):
    rows = [
        f"Ann {SURNAMES[n % 24]},{'' if n % 9 == 0 else unit * (60 + n % 30)},"
        f"{'kuru' if n < 3 else ['flu', 'gout'][n % 2]},{n % 3 == 0}"
        for n in range(100)
    ]
    path.write_text("\n".join(["shift_lead,weight,diagnosis,label", *rows]))
    return path


@pytest.fixture(autouse=True)
def no_sockets(monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("it contacted someone"))


def test_it_shows_each_column_and_nothing_that_stays(tmp_path):
    text = inspected(ward(tmp_path / "north.csv"))
    assert "left out, and stays on the site: it looks like people's names" in text
    assert "1 not disclosed, as found in fewer than 5 rows" in text
    assert "diagnosis=gout" in text
    assert not any(word in text for word in ("kuru", *SURNAMES))


def test_the_sites_own_keys_change_what_it_discloses(tmp_path):
    keys = ("category-columns=shift_lead", "min-category-rows=1", "drop-columns=weight")
    (site,) = json.loads(inspected(ward(tmp_path / "north.csv"), *keys, "--json"))["sites"]
    features = site["disclosed"]["feature_names"]
    assert {"shift_lead=Ann Asha", "diagnosis=kuru"} <= set(features)
    assert not any(name.startswith("weight") for name in features)


def test_a_folder_of_sites_gets_the_runs_warnings(tmp_path):
    ward(tmp_path / "north.csv"), ward(tmp_path / "south.csv", unit=1000)
    (warning,) = json.loads(inspected(tmp_path, "partition=site", "--json"))["warnings"]
    assert all(word in warning for word in ("weight", "north", "south"))


def test_a_gap_is_not_counted_among_the_categories(tmp_path):
    rows = [f"{['a', 'b', '', 'a'][n % 4]},x,{'' if n % 4 else n},{n % 2}" for n in range(100)]
    (tmp_path / "train.csv").write_text("\n".join(["kind,ward,dose,label", *rows]))
    (tmp_path / "test.csv").write_text("\n".join(["kind,ward,dose,label", *rows[:8]]))
    lines = [" ".join(line.split()) for line in inspected(tmp_path).splitlines()]
    assert "kind 2 categories, missing in 25 of the training rows" in lines
    assert "ward 1 category" in lines
    assert "dose numbers, missing in 75 of the training rows" in lines


@pytest.mark.parametrize(
    ("text", "cause"), [("", "is empty"), ("x,label\n1,a\0\n2,b\n", "NUL characters")]
)
def test_a_fault_in_the_file_is_not_blamed_on_a_key(tmp_path, text, cause):
    (tmp_path / "t.csv").write_text(text)
    message = str(CliRunner().invoke(app, ["inspect", str(tmp_path / "t.csv")]).exception)
    assert cause in message and "t.csv" in message and "data-path" not in message
