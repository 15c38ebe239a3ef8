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
    assert "1 not disclosed, for fewer than 5 rows" in text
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
