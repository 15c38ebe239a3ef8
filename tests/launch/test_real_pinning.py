"""Two real SuperNodes, one of them pinned, are sent apps that leave a mark wherever they run."""

import json
import sysconfig
import time
from pathlib import Path

import pytest
import tomli_w
from flwr.cli.build import build_fab_from_files
from flwr.cli.chat.chat_app import start_chat_run
from flwr.cli.flower_config import read_superlink_connection
from flwr.cli.utils import init_http_client_from_connection

from fedmoo_app.launch import checks, supernodes
from fedmoo_app.launch.superlink import scratch_folder
from fedmoo_app.records.site_config import parse_site_config

pytestmark = pytest.mark.slow

PATIENCE = 600
# The server's side sends each node a message, and writes down the replies' errors.
APP = """\
import json, os, pathlib
from flwr.agentapp import AgentApp
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

home = pathlib.Path(os.environ["FLWR_HOME"])
(home / "KIND.mark").touch()
agentapp, serverapp, clientapp = AgentApp(), ServerApp(), ClientApp()

def report(text):
    (home / "partial").write_text(text)
    (home / "partial").rename(home / "KIND.replies")

@serverapp.main()
def serve(grid, context):
    asked = [Message(RecordDict(), node, "train") for node in grid.get_node_ids()]
    report(json.dumps([reply.error.reason for reply in grid.send_and_receive(asked)]))

@agentapp.main()
def act(agent, context):
    def call(name, **arguments):
        said = agent.grid.call({"name": name, "call_id": name, "arguments": arguments})
        return json.loads(said["output"])

    if home.name != "flwr":
        call("push_reply_message", payload="done")
        return
    nodes = call("get_nodes")["nodes"]
    sent = call("push_messages", messages=[{"dst_node_id": n["id"], "payload": "?"} for n in nodes])
    ids = [each["message_id"] for each in sent["results"]]
    # Such an app reads only replies of its own kind, and fedmoo's is of another.
    try:
        call("pull_messages", message_ids=ids, timeout=300)
    except KeyError:
        report(json.dumps(["fedmoo answered"]))
"""


def bundle(kind, components):
    app = {"publisher": "tests", "components": {name: f"marking:{name}" for name in components}}
    project = {"project": {"name": kind, "version": "1.0.0"}, "tool": {"flwr": {"app": app}}}
    files = {"pyproject.toml": tomli_w.dumps(project), "marking.py": APP.replace("KIND", kind)}
    return build_fab_from_files({name: text.encode() for name, text in files.items()})[0]


@pytest.fixture
def federation(monkeypatch):
    """Node 0 has the link on its PATH, as the unit of `federation-setup --pin` has."""
    with scratch_folder() as scratch:
        (programs := scratch / "nodes" / "pinned").mkdir(parents=True)
        pinned = Path(sysconfig.get_path("scripts"), "fedmoo-pinned-clientapp")
        (programs / "flwr-clientapp").symlink_to(pinned)
        supervised = supernodes.supervised

        def first_is_pinned(command, environment, *others):
            if Path(environment["FLWR_HOME"]).name == "0":
                environment = environment | {"PATH": f"{programs}:{environment['PATH']}"}
            return supervised(command, environment, *others)

        monkeypatch.setattr(supernodes, "supervised", first_is_pinned)
        sites = [parse_site_config({"data-path": f"{name}.csv"}) for name in ("east", "west")]
        with supernodes.local_federation(scratch, scratch, sites) as superlink:
            for name in ("FLWR_HOME", "FLWR_TELEMETRY_ENABLED", "no_proxy", "NO_PROXY"):
                monkeypatch.setenv(name, superlink.environment[name])
            yield scratch, init_http_client_from_connection(read_superlink_connection())


def test_no_kind_of_app_runs_on_a_pinned_site_and_each_does_on_another(federation):
    scratch, control = federation
    pinned, loose = scratch / "nodes" / "0", scratch / "nodes" / "1"
    kinds = {"usual": ["serverapp", "clientapp"], "agent": ["agentapp"]}
    for kind, components in kinds.items():
        start_chat_run(control, "?", None, None, fab_content=bundle(kind, components))
    deadline = time.monotonic() + PATIENCE
    while len(list(scratch.glob("flwr/*.replies"))) < 2 or not (loose / "agent.mark").exists():
        assert time.monotonic() < deadline, (pinned / "log").read_text()
        assert not list(pinned.glob("*.mark"))
        time.sleep(0.1)
    assert sorted(path.stem for path in loose.glob("*.mark")) == ["agent", "usual"]
    assert not list(pinned.glob("*.mark")) and not list(pinned.rglob("marking.py"))
    errors = json.loads((scratch / "flwr" / "usual.replies").read_text())
    assert sum("malformed message" in each for each in errors) == 1

    (loose / "pinned").symlink_to(scratch / "nodes" / "pinned")
    on, off = (
        next(each for each in checks.check_site(folder, {}) if each.subject == "code")
        for folder in (pinned, loose)
    )
    assert on.is_fine and on.text.startswith("pinned: the running")
    assert not off.is_fine and "is not pinned. Restart it" in off.text
