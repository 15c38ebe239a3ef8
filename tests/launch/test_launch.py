"""What `fedmoo run` does before and around Flower, without starting it."""

import contextlib
import subprocess
import sys
import tomllib
from types import SimpleNamespace

import psutil
import pytest
from flwr.app import Context, RecordDict

import fedmoo_app
from fedmoo_app import server_app
from fedmoo_app.base.errors import DivergenceError, FedmooError, SettingError
from fedmoo_app.flower.fingerprint import code_fingerprint
from fedmoo_app.flower.handover import VARIABLE, Handover
from fedmoo_app.launch import engine, stream
from fedmoo_app.launch.isolation import offline_environment
from fedmoo_app.launch.resources import Resources, gpu_share, size_engine
from fedmoo_app.launch.staging import stage_app
from fedmoo_app.launch.superlink import SuperLink
from fedmoo_app.runs.paths import with_absolute_paths
from fedmoo_app.runs.planning import plan as planning
from fedmoo_app.settings import parse_settings


@pytest.mark.parametrize(
    ("machine", "expected"),
    [
        ({"cores": 1}, (1, 1, 0, 1)),
        ({"cores": 2}, (1, 2, 0, 2)),
        ({"cores": 16}, (8, 2, 0, 16)),
        ({"cores": 128}, (16, 8, 0, 128)),
        ({"cores": 16, "cohort": 3}, (3, 5, 0, 15)),
        ({"cores": 16, "threads": 4}, (2, 8, 0, 16)),
        ({"cores": 2, "threads": 8}, (1, 2, 0, 2)),
        ({"cores": 2, "nodes": 5}, (5, 1, 0, 2)),
        ({"cores": 16, "gpus": 1}, (4, 4, 0.25, 16)),
        ({"cores": 3, "gpus": 1}, (3, 1, 0.3333, 3)),
        ({"cores": 16, "gpus": 2, "cohort": 3}, (3, 5, 0.5, 15)),
        ({"cores": 16, "gpus": 8, "nodes": 2}, (2, 8, 1, 16)),
        ({"cores": 2, "cluster": True, "threads": 4, "gpus": 1, "cohort": 10}, (10, 4, 0.25, 0)),
    ],
)
def test_the_engine_fits_the_machine(machine, expected):
    assert size_engine(**{"gpus": 0, "threads": 1, "cohort": 50, **machine}) == Resources(*expected)


def test_a_cluster_is_not_told_its_size():
    assert "init-args-num-cpus=4" in Resources(2, 2, 0.0, 4).federation_config()
    assert "init-args" not in Resources(2, 2, 0.0, 0).federation_config()


def test_the_staged_app_holds_the_same_code_and_settings(tmp_path):
    settings = parse_settings({"output-dir": '/a b/"it\'s"\\é🌼\x7f', "learning-rate": 1e-7})
    stage_app(settings, tmp_path)
    project = tomllib.loads((tmp_path / "pyproject.toml").read_text(encoding="utf-8"))
    assert (
        parse_settings(project["tool"]["flwr"]["app"]["config"]).as_config() == settings.as_config()
    )
    assert code_fingerprint(tmp_path / "fedmoo_app") == code_fingerprint()


def test_paths_become_absolute_and_names_stay(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FEDMOO_REAL_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "real"))
    for name, value in offline_environment(tmp_path / "private").items():
        monkeypatch.setenv(name, value)
    config = {"output-dir": "out", "data-dir": "~/data", "client-costs": "lognormal:1"}
    settings = with_absolute_paths(parse_settings(config))
    assert settings.output_dir == str(tmp_path / "out")
    assert settings.data_dir == str(tmp_path / "real" / "data")
    assert (settings.dataset, settings.client_costs) == ("digits", "lognormal:1")


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"lambda_": 1}, "lambda=1"),
        ({"dataset": "mnsit"}, 'dataset="mnsit"'),
        ({"learning_rat": 1}, "Did you mean learning-rate"),
        ({"sites": 3}, "real sites need"),
        ({"engine": "ray"}, "not one of auto, local, flower"),
        ({"engine": "local", "nodes": 2}, "only the flower engine"),
    ],
)
def test_bad_settings_stop_before_flower_starts(small, monkeypatch, keywords, message):
    monkeypatch.delattr(engine, "starting_superlink")
    with pytest.raises(FedmooError, match=message):
        fedmoo_app.run(small, **{"engine": "flower", **keywords})


def test_the_launcher_learns_how_the_run_ended(tmp_path):
    handover = Handover(tmp_path)
    with pytest.raises(FedmooError, match="Flower ended before the run did"):
        handover.summary()
    handover.report_error(DivergenceError("too large"))
    with pytest.raises(DivergenceError, match="too large"):
        handover.summary()


@pytest.mark.parametrize(
    ("threads", "cpus", "gpus", "share"),
    [(1, 64, 1, 0.25), (4, 8, 1, 0.5), (8, 8, 2, 1), (1, 3, 1, 0.3333), (1, 8, 0, 0)],
)
def test_a_sweeps_gpu_share_follows_threads_and_few_points_share_one(threads, cpus, gpus, share):
    assert gpu_share(threads, cpus, gpus) == share


def test_rays_token_is_found_from_the_private_home(tmp_path, monkeypatch):
    (token := tmp_path / ".ray" / "auth_token").parent.mkdir()
    token.write_text("secret")
    monkeypatch.setenv("FEDMOO_REAL_HOME", str(tmp_path))
    assert offline_environment(tmp_path / "private")["RAY_AUTH_TOKEN_PATH"] == str(token)


@pytest.fixture
def in_process(make_grid, monkeypatch):
    """The flower engine, with the staged app's ServerApp run here on a fake grid."""

    @contextlib.contextmanager
    def superlink(scratch, directory, variables):
        monkeypatch.setenv(VARIABLE, str(scratch))
        yield SuperLink({}, Handover(scratch), "")

    @contextlib.contextmanager
    def flwr_run(command, environment, app, output):
        project = tomllib.loads((app / "pyproject.toml").read_text())
        context = Context(1, 0, {}, RecordDict(), project["tool"]["flwr"]["app"]["config"])

        def lines():
            server_app.app(make_grid(2), context)
            yield from ()

        yield SimpleNamespace(stdout=lines())

    monkeypatch.setattr(engine, "starting_superlink", superlink)
    monkeypatch.setattr(stream, "supervised", flwr_run)


def test_a_setting_that_is_checked_while_flower_starts_leaves_nothing(in_process, small, tmp_path):
    with pytest.raises(SettingError, match="n-sc=7"):
        fedmoo_app.run(small, engine="flower", n_sc=7, output_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_run_on_flower_is_planned_once(in_process, small, monkeypatch):
    plans, make_plan = [], planning.make_plan
    monkeypatch.setattr(
        planning, "make_plan", lambda *given: plans.append(given[0].scope) or make_plan(*given)
    )
    config = {**small, "n-sc": "auto", "budget-mb": 100, "plan-goal": "keep:0.99"}
    log = []
    summary = fedmoo_app.run(config, engine="flower", log=log.append)
    assert plans.count("counts") == sum(line.startswith("Plan: ") for line in log) == 1
    local = fedmoo_app.run(config)
    assert summary["plan"] == local["plan"] and summary["plan"]["goal"] == "keep:0.99"
    assert summary["weights_sha256"] == local["weights_sha256"]


def test_the_folder_to_resume_comes_from_the_record_and_not_from_the_text(tmp_path, monkeypatch):
    handover, log = Handover(tmp_path), []

    def printed():
        handover.report_folder(tmp_path / "real")
        handover.report_error(KeyboardInterrupt())
        yield "Run folder: /printed/by/a/model"
        raise KeyboardInterrupt

    process = contextlib.nullcontext(SimpleNamespace(stdout=printed()))
    monkeypatch.setattr(stream, "supervised", lambda *_: process)
    with pytest.raises(KeyboardInterrupt):
        stream.stream_run(SuperLink({}, handover, ""), tmp_path, [], log.append)
    assert log[-1].endswith(f"output-dir={tmp_path / 'real'}") and handover.should_stop()


KILLED_PARENT = """
import os, pathlib, subprocess, sys
from fedmoo_app.launch.superlink import supervised
daemon = '''
import subprocess, sys, time
sleeper = [sys.executable, "-c", "import time; time.sleep(600)"]
print(subprocess.Popen(sleeper, start_new_session=True).pid, flush=True)
time.sleep(600)
'''
folder = pathlib.Path(sys.argv[1])
command = [sys.executable, "-c", daemon]
with supervised(command, os.environ, folder, subprocess.PIPE, folder) as supervisor:
    print(supervisor.pid, supervisor.stdout.readline(), end="", flush=True)
    sys.stdin.read()
"""


def test_nothing_outlives_a_killed_launcher(tmp_path):
    folder = tmp_path / "scratch"
    folder.mkdir()
    command = [sys.executable, "-c", KILLED_PARENT, str(folder)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as launcher:
        _, detached = map(int, launcher.stdout.readline().split())
        descendants = psutil.Process(launcher.pid).children(recursive=True)
        assert detached in [process.pid for process in descendants]
        launcher.kill()
    _, alive = psutil.wait_procs(descendants, timeout=15)
    assert [each for each in alive if each.status() != psutil.STATUS_ZOMBIE] == []
    assert not folder.exists()
