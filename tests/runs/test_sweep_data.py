"""A sweep's points follow the content of their data."""

import json
import os
import shutil
import time
from pathlib import Path

import pytest
import torch
from torch.utils.data import TensorDataset

from fedmoo_app.records.point_log import read_log
from fedmoo_app.report.render.markdown import as_markdown
from fedmoo_app.report.sweeps import sweep_tables
from fedmoo_app.runs.sweeps.design_point import point_id, settings_id, train_point
from fedmoo_app.runs.sweeps.sweep import run_sweep
from fedmoo_app.settings import parse_settings

KEYS = {"num-partitions": 2, "n-ac": 2, "n-sc": 2, "num-server-rounds": 3, "task": "regression"}
KEYS |= {"dataset": "a.csv", "device": "cpu", "keep-columns": "a"}


def write(path, slope=1):
    path.write_text("a,label\n" + "".join(f"{n % 17},{slope * (n % 17)}\n" for n in range(100)))


def samples(path):
    x = torch.arange(100.0)[:, None]
    return TensorDataset(x, x[:, 0] * float(Path(path, "slope").read_text()))


@pytest.fixture
def sweep(tmp_path):
    write(tmp_path / "a.csv")

    def run(seeds=(0, 1), folder=tmp_path, **options):
        trained, lines = [], []

        def train(points):
            trained.extend(each.seed for each in points)
            yield from ((each, train_point(each)) for each in points)

        points = [parse_settings(KEYS | {"seed": n, "data-dir": str(folder)}) for n in seeds]
        assert not run_sweep(points, tmp_path / "out.jsonl", lines.append, train, **options)
        return trained, "\n".join(lines)

    return run


def test_points_of_changed_data_are_trained_again_and_leave_the_table(sweep, tmp_path):
    data, output = tmp_path / "a.csv", tmp_path / "out.jsonl"
    assert sweep()[0] == [0, 1]
    before, status = output.read_bytes(), data.stat()
    # An edit that keeps the file's size and time.
    data.write_text(data.read_text().replace("\n3,3\n", "\n3,9\n"))
    os.utime(data, ns=(status.st_atime_ns, status.st_mtime_ns))
    trained, log = sweep(seeds=[0])
    assert trained == [0] and "2 points moved" in log
    assert [point["seed"] for point in read_log(output)] == [0]
    assert (tmp_path / "out.jsonl.stale").read_bytes() == before


def test_points_are_found_if_their_data_are_touched_moved_or_absent(sweep, tmp_path):
    sweep(seeds=[0])
    (tmp_path / "moved").mkdir()
    shutil.copy(tmp_path / "a.csv", tmp_path / "moved")
    os.utime(tmp_path / "a.csv", (time.time() + 999,) * 2)
    for folder in (tmp_path, tmp_path / "moved", tmp_path / "nowhere"):
        assert sweep([0], folder)[0] == []


def test_an_earlier_releases_point_counts_until_its_data_are_written_again(sweep, tmp_path):
    sweep(seeds=[0])
    (point,) = read_log(output := tmp_path / "out.jsonl")
    output.write_text(json.dumps(point | {"id": settings_id(parse_settings(KEYS))}) + "\n")
    assert sweep([0])[0] == []
    os.utime(tmp_path / "a.csv", (time.time() + 999,) * 2)
    assert sweep([0], trusts_old=True)[0] == []
    assert sweep([0])[0] == [0] and len(read_log(output)) == 1


def test_an_id_follows_the_costs_file_and_a_functions_samples(tmp_path):
    costs, ids = tmp_path / "costs.csv", set()
    function = KEYS | {"dataset": f"{__name__}:samples", "data-dir": str(tmp_path)}
    for number in (1, 22, 1):
        costs.write_text(f"client,price\n0,{number}\n")
        (tmp_path / "slope").write_text(str(number))
        ids |= {point_id(parse_settings(c)) for c in ({"client-costs": str(costs)}, function)}
    assert len(ids) == 4
    assert point_id(parse_settings({})) == settings_id(parse_settings({}))


def test_a_progress_line_has_the_score_of_the_table(sweep, tmp_path):
    _, log = sweep(seeds=[0])
    (point,) = read_log(tmp_path / "out.jsonl")
    shown = log.split("test r2 ")[1].split()[0]
    assert float(shown) == pytest.approx(point["test"]["r2"], abs=1e-4) != point["score"]
    assert f"| {shown} " in as_markdown(sweep_tables([point]))


def test_a_point_keeps_its_notes_without_the_folder_of_its_data(sweep, tmp_path):
    with (tmp_path / "a.csv").open("a") as file:
        file.write("5,\n")
    sweep(seeds=[0])
    (point,) = read_log(tmp_path / "out.jsonl")
    assert "dropped 1 of 101 rows" in point["notes"][0] and str(tmp_path) not in json.dumps(point)
