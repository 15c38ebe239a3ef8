"""Flower's simulation engine, which runs in the ServerApp's process.

The engine looks for new messages ten times a second, and a grid must poll it for replies. Here a
message goes straight into the queue of the engine's threads, and a reply wakes the server.

The engine keeps its parts in local variables, and starts beside the ServerApp, so a patch of its
module could come too late. They are therefore read from the frames of its threads.
"""

import os
import sys
import threading
from collections.abc import Callable, Collection
from queue import Queue
from types import FrameType
from typing import Any, NamedTuple

from flwr.app import Message
from flwr.serverapp import Grid

from fedmoo_app.flower.internals import is_supported

# The engine has a thread for each busy actor, from a pool of Python's default size.
_MOST_THREADS = min(32, (os.cpu_count() or 1) + 4)


class ActorPool(NamedTuple):
    """Any actor serves any node, and holds its CPUs even while it is idle."""

    # How many can work at once.
    actors: int
    # The CPUs of all actors together, if they share one machine and have no GPU, or else 0.
    cores: int


class RayEngine:
    def __init__(self, grid: Any, has_stopped: threading.Event) -> None:
        self._grid, self._state, self._has_stopped = grid, grid.state, has_stopped
        self._queue: Queue[Message] | None = None
        self._backend: Any = None
        self._replied = threading.Event()
        store = type(self._state).store_message_res

        def store_and_wake(message: Message) -> object:
            try:
                return store(self._state, message)
            finally:
                self._replied.set()

        self._state.store_message_res = store_and_wake

    @classmethod
    def behind(cls, grid: Grid) -> "RayEngine | None":
        """Return None for another version of Flower, or a grid that is not Flower's own."""
        if not ("flwr.simulation.run_simulation" in sys.modules and is_supported()):
            return None
        from flwr.simulation.run_simulation import _main_loop

        found = _variables_of(_main_loop, grid=grid)
        return cls(grid, found["f_stop"]) if found else None

    def is_starting(self) -> bool:
        if self._queue is None:
            from flwr.server.superlink.fleet.vce.vce_api import worker

            if found := _variables_of(worker, f_stop=self._has_stopped):
                self._queue, self._backend = found["messageins_queue"], found["backend"]
        return self._queue is None and not self._has_stopped.is_set()

    def pool(self) -> ActorPool | None:
        """Return None until it has started."""
        if self._backend is None:
            return None
        import ray

        actors, needs = self._backend.num_workers, self._backend.client_resources
        listed = ray.nodes()  # type: ignore[no-untyped-call]
        machines = sum(bool(node["Resources"].get("CPU")) for node in listed)
        can_lend = machines == 1 and not needs.get("num_gpus")
        return ActorPool(min(actors, _MOST_THREADS), int(actors * needs["num_cpus"]) * can_lend)

    def push(self, messages: Collection[Message]) -> None:
        # Under the lock, the engine's own poll cannot take a message too.
        with self._state.lock:
            self._grid.push_messages(messages)
            if self._queue is not None:
                for node in dict.fromkeys(each.metadata.dst_node_id for each in messages):
                    for message in self._state.get_message_ins(node, None):
                        self._queue.put(message)

    def has_replies(self) -> bool:
        return bool(self._state.num_message_res())

    def wait(self, seconds: float) -> None:
        """Return early if a reply has arrived since the last call."""
        if self._replied.wait(seconds):
            self._replied.clear()


def _variables_of(function: Callable[..., object], **known: object) -> dict[str, Any]:
    """Return the local variables of a running call of `function` that has these among them."""
    frame: FrameType | None
    for frame in sys._current_frames().values():
        while frame:
            if frame.f_code is function.__code__:
                found = dict(frame.f_locals)
                if all(found.get(name) is value for name, value in known.items()):
                    return found
            frame = frame.f_back
    return {}
