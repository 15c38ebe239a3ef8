"""A site whose ClientApp or SuperExec has died, and a site that is sent a message twice."""

from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
from flwr.app import ArrayRecord, ConfigRecord, Context, Error, Message, RecordDict
from flwr.common.constant import ErrorCode, Status, SubStatus
from flwr.supercore.constant import TaskType
from flwr.supercore.corestate import in_memory_corestate
from flwr.supercore.object_store.in_memory_object_store import InMemoryObjectStore
from flwr.supernode.nodestate.in_memory_nodestate import InMemoryNodeState
from flwr.supernode.start_client_internal import _insert_message
from three_sites import CONFIG, NORTH, failures

from fedmoo_app.flower import repeats
from fedmoo_app.flower.internals import MESSAGE_UNAVAILABLE, supernode


@pytest.fixture
def awaited(make_grid, clock, monkeypatch):
    """Takes the fate of each ClientApp that is started, and returns the reply and the unused."""
    state = InMemoryNodeState(InMemoryObjectStore())
    message = Message(RecordDict(), 7, "train")
    _insert_message(message, state, state.object_store)
    state.create_task(TaskType.CLIENT_APP, 1, fab_hash="app")

    def run(fates, processes=lambda parent: [] if parent == "superexec" else ["superexec"]):
        def sleep(seconds):
            clock.now += seconds
            for task in state.get_tasks(statuses=[Status.PENDING]) if fates else ():
                fate = fates.pop(0)
                state.claim_task(task.task_id)
                if fate != "dies at its start":
                    state.activate_task(task.task_id)
                if fate in ("dies at work", "dies in its reply", "replies"):
                    state.get_messages_legacy(is_reply=False)
                if fate in ("dies in its reply", "replies"):
                    reply = Message(RecordDict({"own": ConfigRecord({"a": 1})}), reply_to=message)
                    _insert_message(reply, state, state.object_store)
                if fate == "dies in its reply":
                    state.object_store.store[reply.content.object_id].content = b""
                if fate == "replies":
                    state.finish_task(task.task_id, SubStatus.COMPLETED, "")

        clock.sleep = sleep
        monkeypatch.setattr(supernode, "time", clock)
        monkeypatch.setattr(supernode, "_living_children", processes)
        upload = supernode.SuperNode(has_superexec=True).await_reply(state, message)
        assert not fates and not state.msg_store and not state.object_store.store
        assert clock.now < 15
        return upload.request.messages_list[0]

    return run


def test_a_clientapp_that_dies_before_it_reads_its_message_is_started_again(awaited):
    assert not awaited(["dies at its start", "dies before reading", "replies"]).HasField("error")


@pytest.mark.parametrize(
    "fates", [["dies at work"], ["dies in its reply"], ["dies before reading"] * 3]
)
def test_otherwise_the_site_answers_with_an_error_within_seconds(awaited, fates):
    assert awaited(list(fates)).error.code == ErrorCode.CLIENT_APP_CRASHED


def test_a_clientapp_may_take_minutes_to_start(make_grid, clock, monkeypatch):
    state, began = InMemoryNodeState(InMemoryObjectStore()), datetime.now(UTC)
    monkeypatch.setattr(in_memory_corestate, "now", lambda: began + timedelta(seconds=clock.now))
    task = state.create_task(TaskType.CLIENT_APP, 1, fab_hash="app")
    state.claim_task(task)

    def sleep(_):
        clock.now += 1
        if clock.now == 200:
            assert state.activate_task(task) and state.finish_task(task, SubStatus.COMPLETED, "")

    clock.sleep = sleep
    monkeypatch.setattr(supernode, "time", clock)
    monkeypatch.setattr(supernode, "_living_children", lambda parent: ["a process"])
    supernode.SuperNode(has_superexec=True)._await_clientapp(state)
    assert clock.now == 200


def test_a_site_without_its_superexec_ends(awaited):
    with pytest.raises(ChildProcessError, match="SuperExec has ended"):
        awaited([], processes=lambda parent: [])


def test_work_is_not_repeated_even_after_a_large_reply_or_a_restart(make_grid):
    context, calls = Context(1, 1, {"data-path": "north.csv"}, RecordDict(), {}), []

    def work(message, _):
        calls.append(message)
        return Message(RecordDict({"arrays": ArrayRecord([np.ones(2)])}), reply_to=message)

    first, again = (Message(RecordDict(), 7, "train", group_id=n) for n in ("", "repeat of first"))
    first.metadata.__dict__["_message_id"] = "first"
    assert repeats.at_most_once(first, context, work).has_content()
    assert repeats.at_most_once(again, context, work).error.reason == repeats.REPLY_LOST
    assert not context.state.array_records
    # A restart empties the context.
    context.state = RecordDict()
    assert repeats.at_most_once(again, context, work).error.reason == repeats.RESTARTED
    assert len(calls) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"codec": "topk:0.3", "correction": "scaffold"},
        {"secure-aggregation": True},
        {"privacy": "sample", "epsilon": 8.0, "privacy-seed": 1},
    ],
)
def test_a_run_that_loses_every_message_or_reply_of_a_site_once_gives_the_same_model(
    make_grid, on_grid, sites, settings
):
    config, grid, asked = CONFIG | settings | {"num-server-rounds": 3}, make_grid(sites), []
    serve = grid._serve

    def losing(message):
        if message.metadata.dst_node_id != NORTH or message.metadata.group_id:
            return serve(message)
        asked.append(message)
        if len(asked) % 2:
            serve(message)
        return Message(Error(MESSAGE_UNAVAILABLE, "lost"), reply_to=message)

    grid._serve = losing
    lossy, sound = (on_grid(each, config).summary for each in (grid, make_grid(sites)))
    assert len(asked) > 4 and not any(failures(lossy))
    assert lossy["weights_sha256"] == sound["weights_sha256"]
    assert lossy.get("privacy") == sound.get("privacy")
