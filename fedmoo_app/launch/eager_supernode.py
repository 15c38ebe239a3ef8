"""`flower-supernode`, but it looks for the next message soon after the last.

Flower 1.42 sleeps for 3 s whenever it finds none, as it does after every reply, and has no
setting for that. An idle node still asks that seldom, since each look costs traffic.
"""

import math
import time

_EAGER_SECONDS, _EAGER_PAUSE, _LOCAL_PAUSE = 10.0, 0.3, 0.05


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


if __name__ == "__main__":
    from flwr.supernode import start_client_internal
    from flwr.supernode.cli import flower_supernode

    vars(start_client_internal)["time"] = Pauses()
    flower_supernode()
