"""Flower's SuperNode with fedmoo's connection, and with a watch on its ClientApp.

Whatever it cannot recover from ends its process, so that its systemd unit restarts it.
"""

import contextlib
import threading
import time
from collections.abc import Iterator
from logging import ERROR, INFO, WARNING
from types import SimpleNamespace
from typing import Any

import httpx
import psutil
from flwr.app import Message
from flwr.common.constant import ErrorCode, Status, SubStatus
from flwr.supercore import log
from flwr.supercore.exit import ExitCode, flwr_exit
from flwr.supercore.inflatable.inflatable_object import iterate_object_tree
from flwr.supercore.run import RunNotRunningException
from flwr.supernode import start_client_internal
from flwr.supernode.nodestate.in_memory_nodestate import InMemoryNodeState
from flwr.supernode.servicer.runtime import runtime_handlers

from fedmoo_app.flower.internals import patch
from fedmoo_app.flower.internals.connection import Connection, Keys, described, http_client
from fedmoo_app.flower.internals.long_poll import Upload

_UNFINISHED = [Status.PENDING, Status.STARTING, Status.RUNNING]
_PAUSE, _TASK_WAIT_SECONDS, _WATCH_SECONDS, _MOST_STARTS = 0.05, 1.0, 2.0, 3


class SuperNode:
    """`has_superexec` says whether it starts its own, whose processes it can then watch."""

    def __init__(self, has_superexec: bool) -> None:
        self._has_superexec = has_superexec
        self._has_task = threading.Event()

    def install(self) -> None:
        """Call this before Flower's SuperNode starts in this process."""
        patch(
            start_client_internal,
            http_request_response=self._connected,
            _push_messages=self._reply,
            # The connection sets the pace of the polls.
            time=SimpleNamespace(sleep=lambda _: self._check_superexec()),
        )
        acquire = runtime_handlers.acquire_task

        def acquire_when_ready(*arguments: Any) -> object:
            # The SuperExec asks ten times a second, which would keep an idle site busy.
            self._has_task.wait(_TASK_WAIT_SECONDS)
            self._has_task.clear()
            return acquire(*arguments)

        patch(runtime_handlers, acquire_task=acquire_when_ready)

    @contextlib.contextmanager
    def _connected(
        self, address: str, insecure: bool, authority: bytes | str, keys: Keys | None, *limits: Any
    ) -> Iterator[tuple[object, ...]]:
        try:
            with http_client(address, insecure, authority) as client:
                self._connection = link = Connection(client, keys, *limits)
                with link.activated():
                    fetching = (link.get_run, link.get_fab, link.pull_object)
                    yield link.node.node_id, link.receive, None, *fetching, None, link.confirm
        # Flower would log it, and live on without a connection.
        except Exception as error:
            flwr_exit(ExitCode.SUPERNODE_CONNECTION_ERROR, f"The node ends: {described(error)}")

    def _reply(self, state: InMemoryNodeState, **_: object) -> None:
        message = self._connection.message
        assert message is not None
        upload = self.await_reply(state, message)
        log(INFO, "Sending: %s reply", message.metadata.message_type)
        try:
            self._connection.send(upload)
        except RunNotRunningException:
            log(INFO, "The run has ended, so the reply is dropped.")
        except httpx.HTTPError as error:
            log(ERROR, "The reply could not be sent: %s", described(error))

    def await_reply(self, state: InMemoryNodeState, message: Message) -> Upload:
        """A ClientApp that dies is started again, unless it had read the message."""
        name, starts = message.metadata.message_id, 1
        tasks = state.get_tasks(statuses=_UNFINISHED)
        self._await_clientapp(state)
        while tasks and starts < _MOST_STARTS and not state.msg_store[name].is_retrieved:
            log(WARNING, "The ClientApp ended before it read its message, and is started again.")
            state.create_task(tasks[0].type, tasks[0].run_id, fab_hash=tasks[0].fab_hash)
            self._await_clientapp(state)
            starts += 1
        reason = "its ClientApp ended without a reply; see the site's log"
        upload = Upload.of_error(ErrorCode.CLIENT_APP_CRASHED, reason, message)
        store, replies = state.object_store, state.get_messages_legacy(is_reply=True)
        for reply in replies:
            tree = store.get_object_tree(reply.metadata.message_id)
            names = [each.object_id for each in iterate_object_tree(tree)]
            objects = {each: store.get(each) or b"" for each in names}
            if reply.metadata.reply_to_message_id == name and all(objects.values()):
                seconds = state.get_message_processing_duration(name)
                upload = Upload.of(reply, tree, objects, seconds)
        for each in (message, *replies):
            state.delete_messages(message_ids=[each.metadata.message_id])
            store.delete(each.metadata.message_id)
        return upload

    def _await_clientapp(self, state: InMemoryNodeState) -> None:
        """Its task finishes after its reply, when it has saved its context.

        Flower takes up to a minute to notice a ClientApp that has died. And it replaces one that
        needs over 30 s to start, so that on a slow machine none would ever get to work.
        """
        self._has_task.set()
        due, absences = time.monotonic() + _WATCH_SECONDS, 0
        while tasks := state.get_tasks(statuses=_UNFINISHED):
            time.sleep(_PAUSE)
            if self._has_superexec and time.monotonic() >= due:
                due = time.monotonic() + _WATCH_SECONDS
                is_claimed = tasks[0].status.status != Status.PENDING
                has_clientapp = any(map(_living_children, self._check_superexec()))
                absences = absences + 1 if is_claimed and not has_clientapp else 0
                if has_clientapp and tasks[0].status.status == Status.STARTING:
                    state.acknowledge_task_heartbeat(tasks[0].task_id)
                if absences > 1:
                    state.finish_task(tasks[0].task_id, SubStatus.FAILED, "Its process has ended.")

    def _check_superexec(self) -> list[psutil.Process]:
        children = _living_children(psutil.Process())
        if self._has_superexec and not children:
            raise ChildProcessError("its SuperExec has ended")
        return children


def _living_children(parent: psutil.Process) -> list[psutil.Process]:
    living = []
    with contextlib.suppress(psutil.NoSuchProcess):
        for child in parent.children():
            with contextlib.suppress(psutil.NoSuchProcess):
                living += [child] * (child.status() != psutil.STATUS_ZOMBIE)
    return living
