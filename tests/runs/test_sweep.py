import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
from filelock import FileLock

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.launch.ray_pool import train_on_ray
from fedmoo_app.records.point_log import read_log, resume_log
from fedmoo_app.runs.sweeps.design_point import train_point
from fedmoo_app.runs.sweeps.sweep import run_sweep
from fedmoo_app.runs.sweeps.sweep_file import read_sweep
from fedmoo_app.settings import parse_settings

pytestmark = pytest.mark.slow

EXPERIMENTS = sorted((Path(__file__).parents[2] / "experiments").glob("*.toml"))
LINE = '{"format":1,"id":"a","settings":{}}'


def sweep_of(tmp_path, text, encoding="utf-8", **overrides):
    (tmp_path / "sweep.toml").write_text(text, encoding=encoding)
    return read_sweep(tmp_path / "sweep.toml", overrides)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_runs_are_crossed_with_the_grid_and_impossible_pairs_left_out(tmp_path, encoding):
    text = """
        [settings]
        lambda = 0.5
        [grid]
        n-ac = [2, 4]
        [[runs]]
        n-sc = [2, 3]
        [[runs]]
        n-ac = 9
        n-sc = 9
        lambda = 0.0
    """
    points = sweep_of(tmp_path, text, encoding, seed="7")
    assert [(p.n_ac, p.n_sc, p.lambda_, p.seed) for p in points] == [
        (2, 2, 0.5, 7),
        (4, 2, 0.5, 7),
        (4, 3, 0.5, 7),
        (9, 9, 0.0, 7),
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[grid]\nlamda = [0.1]", "Did you mean lambda"),
        ("[grid]\nlambda = [0.1, 1.0]", "lambda=1.0"),
        ("lambda = 0.1", "must stand under"),
        ("[grid]\nseed = []", "no point"),
        ("", "no settings"),
        ("[runs]\nseed = 1", r"\[\[runs\]\]"),
        ("[grid", "not valid TOML"),
        ('format = "one"\n[grid]\nseed = 1', "format 'one', which is no format number"),
        ("format = true\n[grid]\nseed = 1", "no format number"),
        ('format = "2"\n[grid]\nseed = 1', "has format 2, and this fedmoo reads up to 1"),
        ("format = 2\n[grid]\nseed = 1", "format 2"),
        (f"[grid]\nseed = {list(range(400))}\nbatch-size = {list(range(1, 401))}", "160,000"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_sweep_file_is_refused_with_its_cause(tmp_path, text, cause):
    with pytest.raises(FedmooError, match=cause):
        sweep_of(tmp_path, text)


@pytest.mark.parametrize("written", ["1", '"1"', "1.0"])
def test_the_format_may_be_typed_as_text(tmp_path, written):
    assert len(sweep_of(tmp_path, f"format = {written}\n[grid]\nseed = [1, 2]")) == 2


@pytest.mark.parametrize("path", EXPERIMENTS, ids=lambda path: path.stem)
def test_every_shipped_experiment_expands(path):
    assert read_sweep(path, {})


@pytest.mark.parametrize("ending", ["", "\n", "\n{", '\n{"format":1,"id":"b","se'])
def test_resuming_cuts_a_torn_line_and_keeps_the_rest(tmp_path, ending):
    path = tmp_path / "points.jsonl"
    path.write_text(LINE + ending)
    assert [point["id"] for point in resume_log(path)] == ["a"]
    assert path.read_text() == LINE + "\n"


@pytest.mark.parametrize("line_end", ["\r", "\r\n"])
def test_points_with_other_line_ends_are_not_taken_for_one_torn_line(tmp_path, line_end):
    path, content = tmp_path / "points.jsonl", (2 * (LINE + line_end)).encode()
    path.write_bytes(content)
    assert len(resume_log(path)) == 2 and path.read_bytes() == content


@pytest.mark.parametrize("text", ["my notes", f'{{"format":1,"id\n{LINE}\n', '{"other": 1}\n'])
def test_another_kind_of_file_is_left_untouched(tmp_path, text):
    path = tmp_path / "points.jsonl"
    path.write_text(text)
    with pytest.raises(FedmooError, match="line 1"):
        resume_log(path)
    assert path.read_text() == text


def test_two_sweeps_cannot_share_a_file(tmp_path):
    with FileLock(tmp_path / "out.jsonl.lock"), pytest.raises(FedmooError, match="Another sweep"):
        run_sweep([parse_settings({})], tmp_path / "out.jsonl", print, train_on_ray)


@pytest.mark.parametrize(
    ("address", "error", "message"),
    [
        ("", Exception("timed out"), "Ray did not start: timed out"),
        ("local", OSError("no space"), "Ray did not start: no space"),
        ("auto", ConnectionError("none found"), "Cannot join RAY_ADDRESS=auto: none found"),
    ],
)
def test_a_ray_that_does_not_start_is_named(tmp_path, monkeypatch, address, error, message):
    monkeypatch.setitem(sys.modules, "ray", Mock(init=Mock(side_effect=error)))
    monkeypatch.setenv("RAY_ADDRESS", address)
    before = dict(os.environ)
    with pytest.raises(FedmooError) as raised:
        run_sweep([parse_settings({})], tmp_path / "out.jsonl", print, train_on_ray)
    assert str(raised.value) == message
    assert os.environ == before


@pytest.mark.parametrize(("device", "most_calls"), [("auto", 1), ("cpu", None)])
def test_a_worker_with_a_gpu_serves_one_point(monkeypatch, device, most_calls):
    def remote(function=None, max_calls=None):
        call = Mock(remote=lambda *_: max_calls)
        return Mock(options=lambda **_: call) if function else lambda f: remote(f, max_calls)

    ray = Mock(remote=remote, get=lambda call: call, wait=lambda calls: (calls, []))
    ray.nodes.return_value = [{"Alive": True, "Resources": {"CPU": 2, "GPU": 2}}]
    monkeypatch.setitem(sys.modules, "ray", ray)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    ((_, found),) = train_on_ray([parse_settings({"device": device})])
    assert found == most_calls


def test_a_points_score_is_the_median_of_its_last_five_rounds():
    config = {"n-ac": 4, "n-sc": 2, "num-server-rounds": 23, "device": "cpu", "data-dir": "/here"}
    point = train_point(parse_settings(config | {"eval-every": 0})).plain()
    every_round = train_point(parse_settings(config | {"eval-every": 1})).plain()["curve"]
    assert [entry["round"] for entry in point["curve"]] == [10, 20, 23]
    for score in ("loss", "accuracy"):
        expected = statistics.median(entry[score] for entry in every_round[-5:])
        assert point[score] == pytest.approx(expected, abs=1e-6)
    assert "/here" not in json.dumps(point)


def test_a_sweep_on_ray_survives_a_failed_point_and_resumes(tmp_path):
    (tmp_path / "small.toml").write_text(
        "[settings]\nn-ac = 4\nn-sc = 2\nnum-server-rounds = 10\n"
        '[[runs]]\ndataset = "absent.npz"\n[[runs]]\nlambda = [0.0, 0.5, 0.9]\n'
    )
    output = tmp_path / "results" / "small.jsonl"
    output.parent.mkdir()
    finished = train_point(read_sweep(tmp_path / "small.toml", {})[1])
    output.write_text(json.dumps(finished.plain()) + '\n{"format":1,"id":"torn')
    command = [sys.executable, "-m", "fedmoo_app", "sweep", "small.toml", "--cores", "1"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert done.returncode == 1
    assert "4 points, 1 already" in done.stdout
    assert "left" in done.stdout
    assert 'FAILED: dataset="absent.npz"' in done.stdout
    assert "1 of 4 points failed" in done.stderr
    assert "Traceback" not in done.stderr
    assert sorted(point["settings"]["lambda"] for point in read_log(output)) == [0, 0.5, 0.9]


def test_a_point_does_not_simulate_in_place_of_real_sites():
    with pytest.raises(FedmooError, match="real sites need"):
        train_point(parse_settings({"sites": "north,south"}))
