"""Runs `flower-supernode` with fedmoo's connection, and pins it if its PATH marks it as pinned.

Users' systemd units start this module by its name.
"""

import os
import sys
from pathlib import Path

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.flower.internals import run_supernode
from fedmoo_app.launch.pinned import has_own_superexec, marks_as_pinned, pin_supernode


def main() -> None:
    if any(marks_as_pinned(Path(each)) for each in os.get_exec_path()):
        try:
            pin_supernode()
        except FedmooError as error:
            sys.exit(f"Error: {error}.")
        print("This SuperNode is pinned: it runs only the installed fedmoo.", flush=True)
    run_supernode(has_own_superexec())


if __name__ == "__main__":
    main()
