"""`federation-setup` and the two checks, against a server of the test's own on loopback."""

import http.server
import os
import re
import socket
import ssl
import stat
import subprocess
import threading
import time
from types import SimpleNamespace

import psutil
import pytest
from typer.testing import CliRunner

from fedmoo_app.cli.main import app
from fedmoo_app.flower.exposure import exposure_warnings
from fedmoo_app.launch.keys import KeyFolder


def fedmoo(*words):
    return CliRunner().invoke(app, list(map(str, words)))


def set_up(folder, *words, host="127.0.0.1"):
    return fedmoo("federation-setup", folder, "--host", host, "--site", "north", *words)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_each_side_gets_only_its_own_secrets_and_a_second_call_adds_a_site(tmp_path):
    assert set_up(tmp_path, "--site", "south").exit_code == 0
    secrets = {str(path.relative_to(tmp_path)): path for path in tmp_path.glob("s*/**/*.key")}
    sites = {f"sites/{name}/config/sites/{name}.key" for name in ("north", "south")}
    assert secrets.keys() == {"server/config/server.key", *sites}
    assert {stat.S_IMODE(path.stat().st_mode) for path in secrets.values()} == {0o600}
    (tmp_path / "sites/north/config/site.toml").write_text("edited")
    before = contents(tmp_path)
    assert "not what these options" in str(set_up(tmp_path, "--port", 8443).exception)
    assert contents(tmp_path) == before

    KeyFolder(tmp_path / "keys").complete([], ["west"])
    (tmp_path / "keys/sites/west.key").unlink()
    assert set_up(tmp_path, "--site", "west").exit_code == 0
    assert before.items() < contents(tmp_path).items()
    assert (tmp_path / "server/config/sites/west.pub").exists()
    assert not list((tmp_path / "sites/west").rglob("*.key"))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--host", "a.org; return 200"], "is not a host name"),
        (["--host", "::1%x;\nreturn 200"], "is not a host name"),
        (["--host", "fe80::1%eth0"], "is not a host name"),
        (["--host", "a.org\n"], "is not a host name"),
        (["--host", "\u212a.org"], "is not a host name"),
        (["--host=-a.org"], "is not a host name"),
        (["--host", "10.0.0.256"], "is not a host name"),
        (["--site", "a\nb"], "cannot name a key file"),
        (["--site", "../up"], "cannot name a key file"),
        (["--venv", "/opt/$(id)"], "is not an absolute path of plain"),
        (["--port", "8000"], "the SuperLink's own"),
    ],
)
def test_what_would_not_stay_text_in_the_files_is_refused(tmp_path, words, message):
    assert message in str(set_up(tmp_path, *words).exception)
    assert not contents(tmp_path)


@pytest.mark.parametrize(
    ("side", "wanted"),
    [
        (
            "server",
            ["enable --now fedmoo-superlink", "register config/sites/north.pub", "check-server"],
        ),
        ("sites/north", ["check-site", "systemctl enable fedmoo-supernode"]),
    ],
)
def test_an_installer_copies_its_files_and_takes_its_steps_in_order(tmp_path, side, wanted):
    programs, root = tmp_path / "venv" / "bin", tmp_path / "root"
    programs.mkdir(parents=True)
    for name in ("id", "useradd", "chown", "systemctl", "runuser", "flwr", "fedmoo"):
        (programs / name).write_text(f'#!/bin/sh\necho {name} "$@"\n')
        (programs / name).chmod(0o755)
    set_up(tmp_path / "out", "--venv", programs.parent, "--pin")
    environment = {"PATH": f"{programs}:{os.defpath}", "DESTDIR": str(root)}
    command = ["sh", tmp_path / "out" / side / "install.sh"]
    said = subprocess.check_output(command, env=environment, text=True)
    places = [said.index(each) for each in wanted]
    assert places == sorted(places)
    if side == "server":
        restart = "systemctl restart fedmoo-superlink"
        assert restart not in said + subprocess.check_output(command, env=environment, text=True)
        (tmp_path / "out/server/config/server.crt").write_text("renewed")
        assert restart in subprocess.check_output(command, env=environment, text=True)
    (unit,) = root.glob("etc/systemd/system/*.service")
    named = [word.partition("=")[2] or word for word in unit.read_text().split()]
    paths = [word.partition(":")[0] for word in named if "/etc/fedmoo" in word]
    paths = [path.rpartition("=")[2] for path in paths]
    assert len(paths) >= 3 and all((root / path[1:]).exists() for path in paths)


def test_a_sites_unit_makes_the_gpus_files_before_it_gives_up_privileges(tmp_path):
    set_up(tmp_path)
    lines = (tmp_path / "sites/north/fedmoo-supernode.service").read_text().splitlines()
    assert {"ExecStartPre=-+/usr/bin/nvidia-modprobe -u -c 0", "NoNewPrivileges=true"} <= {*lines}


@pytest.fixture
def link(tmp_path):
    """A site's folder, and a stand-in for its proxy."""
    state = SimpleNamespace(fleet=401, health=404, ahead=0, activation=400)

    class Proxy(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers["Content-Length"] or 0))
            fleet = state.activation if self.path.endswith("activate-node") else state.fleet
            self.send_response(fleet if self.path.startswith("/v1/fleet/") else state.health)
            self.end_headers()

        do_POST = do_GET

        def date_time_string(self, timestamp=None):
            return super().date_time_string(time.time() + state.ahead)

    with http.server.HTTPServer(("127.0.0.1", 0), Proxy) as server:
        set_up(tmp_path, "--port", server.server_port)
        keys, context = KeyFolder(tmp_path / "keys"), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(keys.certificate, keys.server_key)
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        state.folder, state.data = tmp_path / "sites/north/config", tmp_path / "north.csv"
        state.data.write_text("dose,label\n" + "".join(f"{n / 7},{n % 2}\n" for n in range(40)))
        (state.folder / "site.toml").write_text(f'name = "north"\ndata-path = "{state.data}"')
        yield state
        server.shutdown()


def other_authority(link):
    KeyFolder(link.folder / "other").complete(["127.0.0.1"], [])
    (link.folder / "other/ca.crt").replace(link.folder / "ca.crt")


def closed_port(link):
    link.held = socket.socket()
    link.held.bind(("127.0.0.1", 0))
    (link.folder / "link.toml").write_text(f'address = "127.0.0.1:{link.held.getsockname()[1]}"')


def resaved(link, form):
    path = link.folder / "site.toml"
    path.write_text(form.format(path.read_text()), encoding="utf-8")


FAULTS = {
    "data: .*north.csv": lambda link: link.data.unlink(),
    "data: .*label": lambda link: link.data.write_text("dose,outcome\n1,0\n2,1\n"),
    "node config: .*byte order mark": lambda link: resaved(link, "\ufeff{}"),
    "node config: name=.*no comma": lambda link: resaved(link, 'name = "a, b"\ndata-path = "x"'),
    "key: .*`name` must be": lambda link: (link.folder / "sites/north.key").unlink(),
    "key: .*north.key is damaged": lambda link: (link.folder / "sites/north.key").write_text("x"),
    "certificate: .*cannot be verified": other_authority,
    "connection: cannot read .*ca.crt": lambda link: (link.folder / "ca.crt").unlink(),
    "connection: cannot reach .*refused": closed_port,
    "connection: .*cannot reach the SuperLink": lambda link: setattr(link, "fleet", 502),
    r"clock: \d+ s ahead": lambda link: setattr(link, "ahead", -60),
    r"clock: \d+ s behind": lambda link: setattr(link, "ahead", 900),
    "registration: .*does not know": lambda link: setattr(link, "activation", 412),
    "control API: .*run code at every site": lambda link: setattr(link, "health", 200),
}


def test_a_sound_site_passes(link):
    for folder in (link.folder, link.folder.parent):
        done = fedmoo("check-site", "--folder", folder)
        assert done.exit_code == 0 and done.output.count("ok  ") == 8, done.output


@pytest.mark.parametrize(
    ("own", "run"),
    [
        ('objective = "focal:2"', "model=mlp"),
        ('privacy = "sample"', "seed=1"),
        ("", "task=regression"),
        ("", ""),
    ],
)
def test_a_light_site_is_told_what_would_need_torch(link, own, run):
    with (link.folder / "site.toml").open("a") as file:
        file.write(f"\nlight = true\n{own}")
    done = fedmoo("check-site", "--folder", link.folder, *run.split())
    assert ("needs torch" in done.output) == bool(done.exit_code) == bool(run), done.output


@pytest.mark.parametrize("fault", FAULTS)
def test_the_check_names_what_is_wrong_and_nothing_else(link, fault):
    FAULTS[fault](link)
    done = fedmoo("check-site", "--folder", link.folder)
    assert done.exit_code and done.output.count("WRONG") == 1, done.output
    assert re.search(f"WRONG {fault}", done.output), done.output


def test_the_server_is_warned_of_a_control_api_beyond_loopback(link):
    def superlink(ip, command="python /bin/flower-superlink"):
        socket = SimpleNamespace(status=psutil.CONN_LISTEN, laddr=SimpleNamespace(ip=ip, port=8000))
        return SimpleNamespace(cmdline=command.split, net_connections=lambda _: [socket])

    (warning,) = exposure_warnings([superlink("127.0.0.1"), superlink("0.0.0.0")])
    assert "listens on 0.0.0.0, port 8000" in warning
    own = superlink("0.0.0.0", "python -P -m fedmoo_app.launch.eager_superlink")
    assert exposure_warnings([own]) == [warning]
    link.health = 200
    assert "WRONG control API" in fedmoo("check-server", "--folder", link.folder).output
