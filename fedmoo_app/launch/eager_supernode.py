"""`flower-supernode`, but it looks for the next message soon after the last, and can be pinned.

Flower 1.42 sleeps for 3 s whenever it finds none, as it does after every reply, and has no
setting for that. An idle node still asks that seldom, since each look costs traffic.
"""

import math
import os
import sys
import time
from pathlib import Path

_EAGER_SECONDS, _EAGER_PAUSE, _LOCAL_PAUSE = 10.0, 0.3, 0.05
_PINNED_FOLDER = Path("/etc/fedmoo/pinned")


class Pauses:
    """Stands in for `time` in Flower's loop, whose pauses under 1 s await the node's own app."""

    def __init__(self) -> None:
        self._worked_at = -math.inf

    def sleep(self, seconds: float) -> None:
        if seconds < 1:
            self._worked_at, seconds = time.monotonic(), _LOCAL_PAUSE
        elif time.monotonic() < self._worked_at + _EAGER_SECONDS:
            seconds = _EAGER_PAUSE
        time.sleep(seconds)

    def __getattr__(self, name: str) -> object:
        return getattr(time, name)


def marks_as_pinned(folder: Path) -> bool:
    """On a SuperNode's PATH. A broken link counts, and so does the unit's folder without one."""
    target = Path(os.path.realpath(folder / "flwr-clientapp"))
    return folder == _PINNED_FOLDER or target.name == "fedmoo-pinned-clientapp"


def main() -> None:
    from flwr.supernode import start_client_internal
    from flwr.supernode.cli import flower_supernode

    if any(marks_as_pinned(Path(each)) for each in os.get_exec_path()):
        # Only here, since a local federation runs this file without the package on its path.
        from fedmoo_app.base.errors import FedmooError
        from fedmoo_app.launch.pinned import pin_supernode

        try:
            pin_supernode()
        except FedmooError as error:
            sys.exit(f"Error: {error}.")
        print("This SuperNode is pinned: it runs only the installed fedmoo.", flush=True)
    vars(start_client_internal)["time"] = Pauses()
    flower_supernode()


if __name__ == "__main__":
    main()
