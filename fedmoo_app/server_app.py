"""Flower's entry point on the server."""

import importlib

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedmoo_app.base.machine import importing_torch
from fedmoo_app.flower.internals import check_version, is_simulation

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    check_version("the run may fail, or misreport the errors of its nodes")
    # Flower starts Ray on another thread. Its import goes first, and ours fills its waiting.
    if is_simulation(grid):
        importlib.import_module("ray")
    with importing_torch():
        from fedmoo_app.flower.server_main import serve

    serve(grid, context.run_config)
