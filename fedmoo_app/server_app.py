"""Flower's entry point on the server."""

import importlib
import os

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedmoo_app.base.machine import importing_torch
from fedmoo_app.flower.internals import check_version, is_simulation

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    check_version("the run may fail, or misreport the errors of its nodes")
    if is_simulation(grid):
        # Ray gives its workers a niceness of 15, at which any other program takes their cores.
        os.environ.setdefault("RAY_worker_niceness", "0")
        # Flower starts Ray on another thread. Its import goes first, and ours fills its waiting.
        importlib.import_module("ray")
    with importing_torch():
        from fedmoo_app.flower.server_main import serve

    serve(grid, context.run_config)
