"""Recodings of the label are left out; columns that only give it away stay, with a warning."""

import numpy as np
import pytest
from table_files import federation, of_sites, write

from fedmoo_app import FedmooError
from fedmoo_app.data.loading import load_dataset
from fedmoo_app.data.options import ReadOptions
from fedmoo_app.records.conventions import Conventions

RNG, ROWS = np.random.default_rng(0), 600
NOISE, AMOUNT = RNG.normal(size=ROWS).round(2), RNG.normal(80, 15, ROWS).round(1)
COIN, OTHER_COIN, GRADE = (RNG.integers(count, size=ROWS) for count in (2, 2, 5))
SITES = np.resize([*"abc"], ROWS)
ONE_HOT = {f"is_{n}": (n == GRADE) * 1 for n in range(5)}


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def verdicts(label, columns, **keys):
    """The columns that are left out, and those that are used despite a warning."""
    found = federation(write("t.csv", {"x": NOISE, **columns, "label": label}), **keys)
    used = {name.partition("=")[0] for name in found.schema.feature_names}
    left_out, warned = (
        {name for name in ("x", *columns) if f'"{name}" {words}' in " ".join(found.warnings)}
        for words in ("repeats the label", "gives the label away")
    )
    assert {"x", *columns} - used - {"site"} == left_out
    return left_out, warned


def slipped(values, rows):
    return np.where(np.arange(ROWS) < rows, 8, values)


@pytest.mark.parametrize(
    ("label", "columns", "keys"),
    [
        ((GRADE > 0) * 1, {"num": GRADE}, {}),
        (GRADE, ONE_HOT, {}),
        (GRADE, dict(list(ONE_HOT.items())[1:]), {}),
        (AMOUNT, {"copy": slipped(AMOUNT, 3)}, {"task": "regression"}),
        (AMOUNT, {"copy": slipped(-1000 * AMOUNT, 5)}, {"task": "regression"}),
    ],
)
def test_a_recoding_is_left_out_but_not_of_a_run_that_an_earlier_release_began(
    label, columns, keys
):
    assert verdicts(label, columns, **keys) == (set(columns), set())
    assert verdicts(label, columns, keep_columns=",".join(columns), **keys) == (set(), set(columns))
    options = ReadOptions(
        conventions=Conventions(literal_values=True), target_kind="real" if keys else "class"
    )
    earlier = load_dataset("t.csv", options=options)
    assert earlier.feature_names == ("x", *columns)
    assert not any(each.repeats_label for each in earlier.columns)


@pytest.mark.parametrize(
    ("label", "column"),
    [
        ((GRADE > 1) * 1, np.array(["almond", "anise", "foul", "fishy", "spicy"])[GRADE]),
        ((GRADE > 1) * 1, GRADE),
        (np.digitize(AMOUNT, [70, 90]), AMOUNT),
        (GRADE, ONE_HOT["is_2"]),
        (COIN, np.where(COIN, AMOUNT.astype(str), "")),
    ],
    ids=["odour", "steps", "thresholds", "feathers", "filled for one class"],
)
def test_what_may_be_a_real_feature_stays_with_a_warning(label, column):
    assert verdicts(label, {"trait": column}) == (set(), {"trait"})
    assert verdicts(label, {"trait": column}, keep_columns="trait") == (set(), set())


@pytest.mark.parametrize(
    ("label", "column", "keys"),
    [
        (COIN, COIN ^ (NOISE > 1.7), {}),
        (COIN, AMOUNT + 50 * COIN, {}),
        ((AMOUNT > 115) * 1, (NOISE > 2) * 1, {}),
        (AMOUNT, AMOUNT + NOISE, {"task": "regression"}),
        (AMOUNT.round(), AMOUNT + 9 * NOISE, {"task": "regression"}),
        (AMOUNT, np.where(NOISE > 1.6, AMOUNT[::-1], 0), {"task": "regression"}),
    ],
)
def test_a_good_feature_is_neither_left_out_nor_warned_of(label, column, keys):
    assert verdicts(label, {"trait": column}, **keys) == (set(), set())


@pytest.mark.parametrize("elsewhere", [0, OTHER_COIN], ids=["unfilled", "unrelated"])
def test_a_copy_at_most_simulated_sites_is_left_out(elsewhere):
    columns = {"site": SITES, "outcome": np.where(SITES == "c", elsewhere, COIN)}
    assert verdicts(COIN, columns, partition="site:site") == ({"outcome"}, set())
    columns["outcome"] = np.where(SITES == "c", elsewhere, AMOUNT)
    keys = {"partition": "site:site", "task": "regression", "accept_differences": "all"}
    assert verdicts(AMOUNT, columns, **keys) == ({"outcome"}, set())


def test_a_time_that_follows_the_target_within_each_site_stays():
    days = np.arange(ROWS) // 18 * 7
    score = np.resize([0.11, -0.2, 0.37], ROWS) * days + 50
    keys = {"partition": "site:site", "task": "regression", "accept_differences": "all"}
    assert verdicts(score, {"site": SITES, "days": days}, **keys) == (set(), set())


def test_excluded_sites_hide_no_copy():
    columns = {"site": SITES, "outcome": np.where(SITES == "a", COIN, OTHER_COIN)}
    assert verdicts(COIN, columns, partition="site:site") == (set(), {"outcome"})
    keys = {"partition": "site:site", "excluded_clients": "b,c"}
    assert verdicts(COIN, columns, **keys) == ({"outcome"}, set())
    write("public.csv", {"x": NOISE, "outcome": OTHER_COIN, "label": COIN})
    with pytest.raises(FedmooError, match="repeats the label, but the model reads it"):
        federation("t.csv", schema_from="public.csv", **keys)


def test_real_sites_tell_what_gives_the_label_away():
    write("a.csv", {"x": NOISE, "num": GRADE, "label": (GRADE > 1) * 1})
    write("b.csv", {"x": NOISE, "num": GRADE, "label": (GRADE > 0) * 1})
    assert "gives the label away at site 'a' and is used" in of_sites("a.csv").warnings[0]
    assert "repeats the label at site 'b'" in of_sites("a.csv", "b.csv").warnings[0]


@pytest.mark.parametrize("copy", [COIN, np.array(["no", "yes"])[COIN]], ids=["numbers", "text"])
def test_a_private_simulation_warns_only_the_terminal(fit, caplog, copy):
    name = f"outcome_{copy.dtype.kind.lower()}"
    path = write("t.csv", {"x": NOISE, name: copy, "label": COIN})
    summary = fit(dataset=path, privacy="sample", epsilon=50, privacy_seed="1", num_server_rounds=1)
    assert f'"{name}" gives the label away' in caplog.text
    assert name not in " ".join([*summary["warnings"], *summary["notes"]])
