"""What real sites notice of their own data and state, and what they drop and delete."""

import os
from pathlib import Path

import numpy as np
import pytest
from table_files import patients, write
from three_sites import failures

import fedmoo_app
from fedmoo_app.base import locations
from fedmoo_app.base.errors import FedmooError
from fedmoo_app.client.downloads import ModelFiles
from fedmoo_app.client.site.data import options_at
from fedmoo_app.client.site.kept_state import KeptState
from fedmoo_app.codecs.deltas import LatticePoint, Origin
from fedmoo_app.data.options import ReadOptions
from fedmoo_app.flower import wire
from fedmoo_app.flower.messages import Introduction
from fedmoo_app.flower.site_transport import SiteTransport
from fedmoo_app.records.conventions import Conventions
from fedmoo_app.records.site_config import parse_site_config

pytestmark = pytest.mark.slow

RUN = {"model": "mlp", "sites": 2, "n-ac": 2, "n-sc": 2, "num-server-rounds": 3, "device": "cpu"}
PRIVATE = {"privacy": "client", "epsilon": 100, "schema-from": "a.csv"}
A, B = 100, 101


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FEDMOO_HOME", str(tmp_path / "home"))


def node(name, table=None, **config):
    path = write(f"{name}.csv", table or patients(seed=ord(name))).absolute()
    return {"data-path": str(path), **{key.replace("_", "-"): each for key, each in config.items()}}


def in_round(number, grid, action):
    def interfere(node, order, serve):
        if (node, order.request.server_round) == (B, number):
            action()
        return serve()

    grid.interfere = interfere


def test_a_sites_drop_columns_add_to_the_runs_which_it_may_lack(make_grid, on_grid):
    nodes = [
        node("a", patients(bed=[1, 2, 3], days=[0, 4, 5]), drop_columns="bed"),
        node("b", patients(note=[7, 8, 9])),
    ]
    summary = on_grid(make_grid(nodes), RUN | {"drop-columns": "days,Note"}).summary
    assert fedmoo_app.load_model(summary["folder"]).feature_names == ("weight",)
    assert failures(summary) == [{}] * 3


def test_a_misspelt_drop_column_is_refused(make_grid, on_grid):
    with pytest.raises(FedmooError, match='no site has a column "dyas"'):
        on_grid(make_grid([node("a"), node("b")]), RUN | {"drop-columns": "dyas"})
    with pytest.raises(FedmooError, match="Site 'b' cannot take part"):
        on_grid(make_grid([node("a"), node("b", drop_columns="nmae")]), RUN)


def test_a_run_of_the_earlier_rules_keeps_its_columns():
    site = parse_site_config({"data-path": "a.csv", "drop-columns": "bed"})
    earlier = ReadOptions(drop_columns="days", conventions=Conventions(site_drops_alone=True))
    assert options_at(site, earlier).drop_columns == "bed"


def swap_two_labels():
    table = patients(seed=ord("b"))
    table["label"][:2] = table["label"][1::-1]
    write("b.csv", table)


CHANGES = {
    "pounds": lambda: write("b.csv", patients(150, scale=2.2)),
    "labels": swap_two_labels,
    "gone": lambda: Path("b.csv").unlink(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_site_whose_file_changes_stops_and_is_named(make_grid, on_grid, change):
    in_round(2, grid := make_grid([node("a"), node("b")]), CHANGES[change])
    summary = on_grid(grid, RUN).summary
    assert [list(each) for each in failures(summary)] == [[], ["b"], ["b"]]
    assert summary["warnings"][0].startswith("The data of site 'b' changed during the run")
    assert summary["test_samples"] == 20


@pytest.mark.parametrize("keys", [{}, PRIVATE])
def test_the_same_data_written_again_are_no_change(make_grid, on_grid, keys):
    in_round(2, grid := make_grid([node("a"), node("b")]), lambda: node("b"))
    run = on_grid(grid, RUN | keys)
    assert "changed" not in run.log and run.summary["skipped_rounds"] == 0


@pytest.mark.parametrize(("keys", "change"), [({}, "pounds"), (PRIVATE, "labels")])
def test_a_resume_names_the_site_whose_file_changed(make_grid, on_grid, keys, change):
    nodes, config = [node("a"), node("b")], RUN | keys | {"output-dir": "run", "resume": True}
    config |= {"accept-differences": "weight"}
    on_grid(make_grid(nodes), config)
    CHANGES[change]()
    with pytest.raises(FedmooError, match="data of site 'b' have changed since the run began"):
        on_grid(make_grid(nodes), config)


def test_a_private_site_notices_and_says_nothing_of_its_rows(make_grid, on_grid):
    def introduction():
        return wire.unpack(Introduction, grid.received[1].content)

    nodes = [node("a"), node("b")]
    in_round(2, grid := make_grid(nodes), swap_two_labels)
    assert "the data of site 'b' have changed" in on_grid(grid, RUN | PRIVATE).log
    before = introduction()
    on_grid(grid := make_grid(nodes), RUN | PRIVATE)
    assert introduction() == before


@pytest.mark.parametrize(("rows", "scale"), [(100, 2.2046), (6, 1000)])
def test_a_late_site_in_another_unit_is_turned_away(make_grid, on_grid, rows, scale):
    late = node("c", patients(rows, scale=scale), min_category_rows=1)
    for accepted, joins in (("", False), ("weight", True)):
        grid = make_grid([node("a"), node("b")])
        in_round(1, grid, lambda grid=grid: grid.join(late))
        log = on_grid(grid, RUN | {"accept-differences": accepted}).log
        assert ("Site 'c' joins" in log) == joins
        assert ('is left out: Column "weight" is around' in log) != joins


def test_a_site_too_small_to_name_its_classes_is_refused_only_for_another_coding(
    make_grid, on_grid
):
    with pytest.raises(FedmooError, match=r"Site 'b' cannot.*column \"label\".*label-map"):
        on_grid(make_grid([node("a"), node("b", patients(8, labels=(0, 1)))]), RUN)
    summary = on_grid(make_grid([node("a"), node("b", patients(8))]), RUN).summary
    assert failures(summary) == [{}] * 3


@pytest.fixture
def train(make_grid, on_grid):
    def run(folder, rounds=2, keys=None, **node_config):
        config = RUN | (keys or {"correction": "scaffold"}) | {"num-server-rounds": rounds}
        nodes = [node(name, **node_config) for name in "ab"]
        return on_grid(make_grid(nodes), config | {"output-dir": folder, "resume": True}).summary

    return run


def folders_with(pattern):
    return {path.parent for path in locations.site_runs().glob(f"*/{pattern}")}


def test_only_the_last_finished_run_keeps_its_state_and_goes_on_exactly(train):
    whole = train("whole", 4)
    train("first")
    assert len(folders_with("state-*")) == 2
    assert train("first", 4)["weights_sha256"] == whole["weights_sha256"]
    before = Path("whole/model.safetensors").read_bytes()
    with pytest.raises(FedmooError, match=r"site 'a', 'b' deleted its state.*keep-finished-runs"):
        train("whole", 5)
    assert Path("whole/model.safetensors").read_bytes() == before
    # Asking for the finished run again costs the last one nothing.
    train("whole", 4)
    assert not any("lost" in each for each in train("first", 5)["warnings"])


def test_a_site_may_keep_more_and_an_unfinished_run_is_never_pruned(train, make_grid, on_grid):
    def interrupt():
        raise KeyboardInterrupt

    in_round(3, grid := make_grid([node("a"), node("b")]), interrupt)
    with pytest.raises(KeyboardInterrupt):
        on_grid(grid, RUN | {"correction": "scaffold", "output-dir": "cut"})
    whole, *_ = [train(name, 3, keep_finished_runs=2) for name in "xyz"]
    assert len(folders_with("state-*")) == 2 * 3
    assert train("cut", 3)["weights_sha256"] == whole["weights_sha256"]


def test_pruning_spares_own_models_and_the_privacy_file(train):
    (privacy := locations.home() / "privacy" / "a.json").parent.mkdir(parents=True)
    privacy.write_text("{}")
    summary = train("own", keys={"personalise": "head"})
    train("later")
    assert not folders_with("state-*") & folders_with("model.*") and privacy.exists()
    assert fedmoo_app.load_model(summary["folder"], client="a").class_names == ("ill", "well")


def test_sites_that_get_no_closing_request_prune_too(train, monkeypatch):
    # As under privacy, or with a budget that leaves them out of the last evaluation.
    monkeypatch.setattr(
        SiteTransport, "is_closing", property(lambda _: bool, lambda *_: None), False
    )
    for name in "xy":
        train(name, keys={"codec": "topk:0.5"})
    assert len(folders_with("state-*")) == 2


def flipped(path):
    """Leaves the file with each of its bytes changed in turn."""
    content = path.read_bytes()
    for position in range(len(content)):
        for mask in (1, ord("I") ^ ord("U"), ord("F") ^ ord("I")):
            changed = bytes([content[position] ^ mask])
            path.write_bytes(content[:position] + changed + content[position + 1 :])
            yield


def test_a_damaged_state_is_never_used(caplog):
    state = {"memory": np.arange(3, dtype=np.float32)}
    tag = KeptState("").keep(state, 1)
    assert KeptState(tag).state["memory"].tolist() == [0, 1, 2]
    for _ in flipped(next(locations.site_runs().glob("*/state-*"))):
        found = KeptState(tag).state
        assert not found or (found.keys(), found["memory"].tolist()) == (state.keys(), [0, 1, 2])
    assert "is damaged" in caplog.text


def test_a_damaged_held_model_is_never_used(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", os.fspath(Path("cache").absolute()))
    files, start = ModelFiles("a", "mlp"), Origin(np.ones(3, np.float32))
    files.keep_origin(start)
    files.keep_point(point := LatticePoint(start, 0.5, np.array([-1, 0, 2], np.int8)))
    for _ in flipped(next(Path("cache").rglob("*.point"))):
        found = files.point(start, point.digest)
        assert found is None or found.parameters().tolist() == [0.5, 1, 2]
    for _ in flipped(next(Path("cache").rglob("start"))):
        found = files.origin(start.digest)
        assert found is None or found.parameters.tolist() == [1, 1, 1]


def rarely(usual, rare, rows):
    return patients(rows, seed=3) | {"label": [rare] * 3 + (usual * rows)[: rows - 3]}


@pytest.mark.parametrize(
    ("usual", "other", "rows"),
    [
        ((0, 1), (1, 2), 40),
        ((0, 1), (1, 2), 14),
        ((1, 2), (0, 1), 40),
        (("benign", "malignant"), ("B", "M"), 14),
        (("no", "yes"), ("nein", "ja"), 14),
    ],
)
def test_a_rare_class_does_not_hide_another_coding(make_grid, on_grid, usual, other, rows):
    nodes = [node("a", patients(labels=usual)), node("b", rarely([other[0]], other[1], rows))]
    with pytest.raises(FedmooError, match=r"Site 'b' cannot.*another coding.*label-map"):
        on_grid(make_grid(nodes), RUN)
    assert on_grid(make_grid(nodes), RUN | {"accept-differences": "label"}).summary["rounds"] == 3


@pytest.mark.parametrize(
    ("usual", "common", "rare"), [((0, 1), [0, 1], 2), ((0, 1), [0], 1), (("a", "b"), ["a"], "c")]
)
def test_a_site_with_a_rare_class_trains(make_grid, on_grid, usual, common, rare):
    nodes = [node("a", patients(labels=usual)), node("b", rarely(common, rare, 40))]
    assert failures(on_grid(make_grid(nodes), RUN).summary) == [{}] * 3
