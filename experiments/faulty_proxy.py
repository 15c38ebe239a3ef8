"""Stands between the sites and nginx in `edge_sites`, inside the server's network namespace.

    python -m experiments.faulty_proxy FOLDER RATE

Its faults begin once FOLDER has a file `faults.json`, in which it then counts them.
"""

import json
import sys
import time
from pathlib import Path

from benchmarks.counting_proxy import CountingProxy, random_faults
from experiments.namespaces import SERVER_ADDRESS
from fedmoo_app.base.files import write_atomically
from fedmoo_app.launch.keys import KeyFolder

BEHIND, COUNTS = "127.0.0.1:8443", "faults.json"


def main(folder, rate):
    counts, faults = Path(folder, COUNTS), random_faults(float(rate), seed=0)
    proxy = CountingProxy(lambda *request: faults(*request) if counts.exists() else "")
    with proxy(BEHIND, KeyFolder(Path(folder, "config")), listen=(SERVER_ADDRESS, 443)):
        while True:
            time.sleep(1)
            if counts.exists():
                write_atomically(counts, json.dumps(proxy.faults).encode())


if __name__ == "__main__":
    main(*sys.argv[1:])
