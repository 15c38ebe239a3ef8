import json
import math

import numpy as np
import pytest

from fedmoo_app.flower import wire
from fedmoo_app.flower.messages import Answer, Order, code_fingerprint
from fedmoo_app.protocol.exchange import Reply, Request, Task
from fedmoo_app.records.settings import parse_settings
from fedmoo_app.tasks.classification import Tally


def answer():
    first = Reply(
        2,
        update=np.arange(3, dtype=np.uint8),
        metrics={"train_loss": 0.1 + 0.2, "objective": math.inf},
        tallies={"test": Tally(1.5, [1, 0], [2, 0], [1, 1])},
        client_state=np.array([0.5, -1], np.float32),
    )
    return Answer(7, [first, Reply(5, failure="tired"), Reply(6, np.full(4, 9, np.uint8))])


def test_many_replies_share_one_array_and_come_back_exactly():
    content = wire.pack(answer())
    (record,) = content.array_records.values()
    (array,) = record.values()
    assert array.numpy().shape == (wire.payload_bytes(content),) == (3 + 8 + 4,)
    first, second, third = wire.unpack(Answer, content).replies
    assert (first.update.tolist(), third.update.tolist()) == ([0, 1, 2], [9] * 4)
    assert first.client_state.tolist() == [0.5, -1]
    assert first.metrics == {"train_loss": 0.1 + 0.2, "objective": math.inf}
    assert first.tallies == {"test": Tally(1.5, [1, 0], [2, 0], [1, 1])}
    assert second == Reply(5, failure="tired")
    assert first.client_state.flags.writeable and first.client_state.flags.owndata


@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
def test_an_order_keeps_its_settings_tasks_and_dtypes(dtype):
    settings = parse_settings({"lambda": 0.87, "n-sc": 3})
    tasks = {4: Task.TRAIN | Task.TEST, 11: Task.VALIDATE}
    request = Request(2, np.arange(5, dtype=dtype), tasks, {11: np.ones(2, np.float32)})
    order = wire.unpack(Order, wire.pack(Order("abc", settings, request)))
    assert (order.settings, order.request.tasks) == (settings, tasks)
    assert Task.TEST in order.request.tasks[4]
    assert order.request.weights.dtype == dtype
    assert order.request.weights.tolist() == [0, 1, 2, 3, 4]
    assert order.request.client_state[11].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("client", "two"),
        ("surprise", 1),
        ("metrics", [["train_loss", "low"]]),
        ("tallies", [["test", {"loss_sum": 1}]]),
        ("update", [1, 2, 3]),
        ("update", None),
        ("update", {"$array": "|i1", "shape": [3]}),
        ("update", {"$array": "|O", "shape": [1]}),
        ("update", {"$array": "|u1", "shape": [10**12]}),
        ("update", {"$array": "|u1", "shape": [-1]}),
    ],
)
def test_anything_out_of_place_is_malformed(field, value):
    content = wire.pack(answer())
    plain = json.loads(content["fedmoo"]["json"])
    plain["replies"][0][field] = value
    content["fedmoo"]["json"] = json.dumps(plain)
    with pytest.raises(wire.MalformedError):
        wire.unpack(Answer, content)


def test_another_format_is_refused():
    content = wire.pack(answer())
    content["fedmoo"]["format"] = 99
    with pytest.raises(wire.MalformedError, match="format 99"):
        wire.unpack(Answer, content)


def test_the_fingerprint_follows_the_source_but_not_its_place_or_line_endings(tmp_path):
    for name, text in {"a": b"x = 1\n", "b": b"x = 1\r\n", "c": b"x = 2\n"}.items():
        (tmp_path / name / "sub").mkdir(parents=True)
        (tmp_path / name / "sub" / "module.py").write_bytes(text)
    a, b, c = (code_fingerprint(tmp_path / name) for name in "abc")
    assert a == b != c
