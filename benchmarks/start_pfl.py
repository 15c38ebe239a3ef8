"""pfl in one process, or in one for each core: `python -m benchmarks.start_pfl FOLDER SETUP`."""

import contextlib
import os
import subprocess
import sys

from fedmoo_app.base.machine import usable_cores
from fedmoo_app.launch.stream import exit_on_sigterm


def main(folder: str, setup: str) -> int:
    command = [sys.executable, "-m", "benchmarks.run_pfl", folder, setup]
    if "processes" not in setup:
        os.execv(command[0], command)
    exit_on_sigterm()
    addresses = ",".join(["127.0.0.1:0"] * usable_cores())
    shared = os.environ | {"PFL_WORKER_ADDRESSES": addresses, "GLOO_SOCKET_IFNAME": "lo"}
    with contextlib.ExitStack() as stack:
        workers = []
        for rank in range(usable_cores()):
            workers.append(subprocess.Popen(command, env=shared | {"PFL_WORKER_RANK": str(rank)}))
            stack.callback(workers[-1].kill)
        return max(abs(worker.wait()) for worker in workers)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
