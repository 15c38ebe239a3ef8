"""Stock Flower through `flwr run`, on a SuperLink of its own: `-m benchmarks.run_flower FOLDER`."""

import json
import shutil
import sys
from pathlib import Path

from fedmoo_app.base.machine import usable_cores
from fedmoo_app.launch.stream import exit_on_sigterm
from fedmoo_app.launch.superlink import private_superlink, scratch_folder, supervised

_PYPROJECT = """\
[project]
name = "stock"
version = "0.0.0"
description = "Flower's own FedAvg"
license = "Apache-2.0"

[tool.flwr.app]
publisher = "fedmoo"

[tool.flwr.app.components]
serverapp = "stock_flower_app:server"
clientapp = "stock_flower_app:client"

[tool.flwr.app.config]
folder = {folder}
"""


def main(folder: Path) -> None:
    exit_on_sigterm()
    clients = json.loads((folder / "config.json").read_text())["num-partitions"]
    app = folder / "app"
    app.mkdir()
    (folder / "run").mkdir()
    shutil.copy(Path(__file__).with_name("stock_flower_app.py"), app)
    (app / "pyproject.toml").write_text(_PYPROJECT.format(folder=json.dumps(str(folder))))
    resources = (
        f"num-supernodes={clients} client-resources-num-cpus=1 client-resources-num-gpus=0.0 "
        f"init-args-num-cpus={usable_cores()}"
    )
    command = ["flwr", "run", ".", "--stream", "--federation-config", resources]
    with (
        scratch_folder() as scratch,
        private_superlink(scratch, app) as superlink,
        supervised(command, superlink.environment, app, sys.stdout) as process,
    ):
        process.wait()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
