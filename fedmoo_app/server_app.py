"""Flower's entry point on the server."""

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.flower.failure import hide_traceback
from fedmoo_app.flower.handover import Handover
from fedmoo_app.flower.strategy import FedMooStrategy
from fedmoo_app.runs.progress import print_now

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    launcher = Handover.inherited()
    try:
        should_stop = launcher.should_stop if launcher else None
        strategy = FedMooStrategy(context.run_config, should_stop=should_stop)
        strategy.start(grid)
    except (FedmooError, KeyboardInterrupt) as error:
        if launcher:
            launcher.report(error)
        else:
            print_now(f"Error: {error}")
        hide_traceback(error)
        raise
    if launcher:
        launcher.report(strategy.run_summary)
