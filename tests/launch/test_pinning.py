"""Each role of a pinned site, with Flower's own code up to where it would start a process."""

import os
import sys
from pathlib import Path

import pytest
from flwr.supercore.constant import TASK_TYPE_TO_COMMAND, TaskType
from flwr.supercore.superexec.executor import subprocess_executor
from flwr.supercore.superexec.plugin import AutoExecPlugin
from flwr.supernode import start_client_internal
from flwr.supernode.runtime import run_clientapp

from fedmoo_app import FedmooError, client_app
from fedmoo_app.base.plugins import load_callable
from fedmoo_app.flower import internals
from fedmoo_app.launch import checks, eager_supernode, pinned
from fedmoo_app.launch.deployment import Deployment

OWN = [sys.executable, "-P", "-m", "fedmoo_app.launch.pinned"]


@pytest.fixture
def started(monkeypatch):
    """What would have been started. Flower's modules are put back afterwards."""
    commands = []
    for module in (start_client_internal, subprocess_executor, run_clientapp):
        for name, value in list(vars(module).items()):
            monkeypatch.setitem(vars(module), name, value)
    for entry in ("supernode.cli.flower_supernode", "supernode.cli.flwr_clientapp"):
        monkeypatch.setattr(f"flwr.{entry}", lambda: None)
    monkeypatch.setattr("flwr.supercore.cli.flower_superexec", lambda: None)
    monkeypatch.setattr("subprocess.Popen", lambda command, **_: commands.append(command))
    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if "HF_" not in k})
    monkeypatch.setattr(sys, "argv", ["supernode"])
    return commands


def link(folder, target="/gone/bin/fedmoo-pinned-clientapp"):
    folder.mkdir()
    (folder / "flwr-clientapp").symlink_to(target)
    return folder


@pytest.mark.parametrize(
    ("path", "is_pinned"),
    [("{}:/usr/bin", True), ("/usr/bin:{}", True), ("/etc/fedmoo/pinned", True), ("/bin", False)],
)
def test_the_mark_pins_a_supernode_even_if_it_is_broken(started, tmp_path, path, is_pinned):
    os.environ["PATH"] = path.format(link(tmp_path / "programs"))
    eager_supernode.main()
    start_client_internal.subprocess.Popen(["flower-superexec", "--insecure"])
    program = [*OWN, "superexec"] if is_pinned else ["flower-superexec"]
    assert started == [[*program, "--insecure"]]


def test_a_supernode_that_cannot_be_pinned_does_not_start(started, tmp_path, monkeypatch):
    os.environ["PATH"] = str(link(tmp_path / "programs"))
    monkeypatch.setattr("flwr.supernode.cli.flower_supernode", lambda: started.append("a node"))
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="leave out --isolation"):
        patch.setattr(sys, "argv", ["supernode", "--insecure", "--iso=process"])
        eager_supernode.main()
    with monkeypatch.context() as patch, pytest.raises(AttributeError, match="subprocess"):
        patch.delattr(start_client_internal, "subprocess")
        eager_supernode.main()
    monkeypatch.setattr(internals.metadata, "version", lambda _: "1.43.0")
    with pytest.raises(SystemExit, match=r"only Flower 1\.42, and 1\.43\.0 is installed"):
        eager_supernode.main()
    assert not started


@pytest.mark.parametrize("role", [pinned._superexec, pinned._clientapp, pinned.main])
def test_no_pinned_role_runs_with_another_flower(started, monkeypatch, role):
    monkeypatch.setattr(internals.metadata, "version", lambda _: "1.43.0")
    with pytest.raises(FedmooError, match=r"can pin only Flower 1\.42"):
        role()


def test_every_type_of_task_starts_the_installed_app(started, monkeypatch):
    monkeypatch.setitem(TASK_TYPE_TO_COMMAND, TaskType.MODEL, "flwr-of-a-later-release")
    pinned._superexec()
    executor = subprocess_executor.SubprocessExecutor()
    plugin = AutoExecPlugin("127.0.0.1:9094", True, None, executor=executor)
    for kind in TaskType:
        plugin.launch_task("token", type("Task", (), {"type": kind, "task_id": 1}))
    assert [command[:5] for command in started] == [[*OWN, "clientapp"]] * len(TaskType)


def loaded_app():
    return run_clientapp.get_load_client_app_fn(multi_app=True)("a/b", "1", "f")


def test_the_installed_app_takes_no_code_from_the_run(started, train):
    pinned._clientapp()
    assert loaded_app() is client_app.app and os.environ["HF_HUB_OFFLINE"] == "1"
    with pytest.raises(FedmooError, match="installs nothing"):
        run_clientapp.install_app_dependencies(Path("app"))
    with pytest.raises(FedmooError, match="not among this machine's FEDMOO_TRUSTED_MODULES"):
        train(model="own_methods:softmax")
    os.environ["FEDMOO_TRUSTED_MODULES"] = "other, own_methods"
    assert train(model="own_methods:softmax").records


def test_a_trusted_module_offers_only_its_own_names(tmp_path, monkeypatch):
    text = "from os.path import exists, isdir\n__all__ = ['isdir']\ndef own(): ...\n"
    (tmp_path / "trusted_by_the_site.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)

    def load(name):
        return load_callable("dataset", f"trusted_by_the_site:{name}", "").__name__

    assert load("exists") == "exists"
    monkeypatch.setenv("FEDMOO_TRUSTED_MODULES", "trusted_by_the_site")
    assert [load("own"), load("isdir")] == ["own", "isdir"]
    with pytest.raises(FedmooError, match="only imports 'exists'"):
        load("exists")


def test_under_a_supernode_that_missed_the_mark_no_app_runs(started):
    pinned.main()
    with pytest.raises(FedmooError, match="should be pinned, but is not"):
        loaded_app()(message=None, context=None)


def test_the_check_tells_whether_a_site_is_set_up_to_be_pinned(tmp_path, monkeypatch):
    monkeypatch.setattr(checks, "_link", lambda *_: [])

    def finding(folder):
        (found,) = (each for each in checks.check_site(folder, {}) if each.subject == "code")
        return f"{found.is_fine} {found.text}"

    for name, is_pinned in {"loose": False, "pinned": True}.items():
        Deployment("127.0.0.1", 443, "/venv", is_pinned).write(tmp_path / name, ["north"])
    assert finding(tmp_path / "pinned/sites/north").startswith("True set up to be pinned")
    unit = tmp_path / "pinned/sites/north/fedmoo-supernode.service"
    unit.write_text(unit.read_text().replace(eager_supernode.__name__, "flwr.supernode"))
    assert finding(unit.parent).startswith("False fedmoo-supernode.service must start")

    # A link that an earlier installation left pins nothing.
    folder = tmp_path / "loose/sites/north/config"
    link(folder / "pinned")
    (units := folder.parent / "systemd/system").mkdir(parents=True)
    installed = (folder.parent / unit.name).rename(units / unit.name)
    assert finding(folder).startswith("True not pinned")
    installed.unlink()
    assert finding(folder).startswith("True set up to be pinned")
    link(tmp_path / "pinned/pinned", "/venv/bin/flwr-clientapp")
    assert "is not a link to" in finding(tmp_path / "pinned")
    monkeypatch.setattr(internals.metadata, "version", lambda _: "2.0.0")
    assert finding(folder).startswith("False this fedmoo can pin only Flower 1.42")
