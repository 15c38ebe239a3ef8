"""Flower's entry point on the server."""

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedmoo_app.flower.server_main import serve

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    serve(grid, context.run_config)
