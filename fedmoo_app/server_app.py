"""Flower's entry point on the server."""

import importlib

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedmoo_app.flower.startup import importing_torch

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    # Flower starts Ray on another thread. Its import goes first, and ours fills its waiting.
    if grid.run.primary_task_type == "flwr-simulation":
        importlib.import_module("ray")
    with importing_torch():
        from fedmoo_app.flower.server_main import serve

    serve(grid, context.run_config)
