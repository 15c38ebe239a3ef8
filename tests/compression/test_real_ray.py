"""The example app through the real `flwr run`, on Ray."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from fedmoo_app.launch.superlink import private_superlink, scratch_folder

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


def test_the_example_learns_within_its_budget_and_logs_its_traffic(tmp_path, monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    command = [
        *("flwr", "run", ".", "--stream", "--run-config", "num-server-rounds=6 budget-mb=0.2"),
        *(
            "--federation-config",
            "num-supernodes=2 client-resources-num-cpus=1 init-args-num-cpus=1",
        ),
    ]
    with scratch_folder() as scratch, private_superlink(scratch, tmp_path) as superlink:
        app, environment = ROOT / "examples" / "compressed_app", superlink.environment
        output = subprocess.check_output(command, cwd=app, env=environment, text=True, timeout=900)
    assert output.count("Received 2 results and 0 failures") == 12, output
    assert float(re.search(r"The accuracy is (0\.\d+)", output)[1]) > 0.85
    ((sent, plain),) = re.findall(r"fedmoo sent (\S+) MB .* in place of (\S+) MB", output)
    assert 0.15 < float(sent) <= 0.2 and float(plain) > 5
