import json
import math
import tomllib
import zlib

import numpy as np
import pytest

from fedmoo_app.flower import fingerprint, wire
from fedmoo_app.flower.fingerprint import code_fingerprint
from fedmoo_app.flower.messages import Briefing, NodeSettings, ReplyMessage, RequestMessage
from fedmoo_app.protocol.exchange import Reply, Request, Work
from fedmoo_app.protocol.settings import HostSettings
from fedmoo_app.runs.data_settings import data_settings
from fedmoo_app.settings import parse_settings
from fedmoo_app.tasks.metrics.tally import Tally


def answer():
    first = Reply(
        2,
        update=np.arange(3, dtype=np.uint8),
        metrics={"train_loss": 0.1 + 0.2, "objective": math.inf},
        tallies={"test": Tally(2, 1.5, {"correct": [1, 0], "error": [0.25]})},
        client_state={"residual": np.array([0.5, -1], np.float32)},
    )
    return ReplyMessage(
        server_round=7,
        replies=[first, Reply(5, failure="tired"), Reply(6, np.full(4, 9, np.uint8))],
    )


@pytest.mark.parametrize("is_large", [False, True])
def test_many_replies_share_one_array_and_come_back_exactly(monkeypatch, is_large):
    monkeypatch.setattr(wire, "_INLINE_BYTES", 14 if is_large else 15)
    content = wire.pack(answer())
    arrays = [array for record in content.array_records.values() for array in record.values()]
    assert [array.numpy().shape for array in arrays] == [(15,)] * is_large
    assert wire.payload_bytes(content) == 3 + 8 + 4
    first, second, third = wire.unpack(ReplyMessage, content).replies
    assert (first.update.tolist(), third.update.tolist()) == ([0, 1, 2], [9] * 4)
    assert first.client_state["residual"].tolist() == [0.5, -1]
    assert first.metrics == {"train_loss": 0.1 + 0.2, "objective": math.inf}
    assert first.tallies == {"test": Tally(2, 1.5, {"correct": [1, 0], "error": [0.25]})}
    assert second == Reply(5, failure="tired")
    assert (
        first.client_state["residual"].flags.writeable
        and first.client_state["residual"].flags.owndata
    )


@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
def test_an_order_keeps_its_settings_tasks_and_dtypes(dtype):
    given = parse_settings({"lambda": 0.87, "partition": "dirichlet:1"})
    settings = NodeSettings(data=data_settings(given), host=given.pick(HostSettings))
    tasks = {4: Work.TRAIN | Work.TEST, 11: Work.VALIDATE}
    request = Request(2, np.arange(5, dtype=dtype), tasks, {11: {"kept": np.ones(2, np.float32)}})
    briefing = Briefing(code="abc", settings=settings)
    content = wire.pack(RequestMessage(name="run", briefing=briefing, request=request))
    order = wire.unpack(RequestMessage, content)
    assert (order.briefing.settings, order.request.work) == (settings, tasks)
    assert Work.TEST in order.request.work[4]
    assert order.request.weights.dtype == dtype
    assert order.request.weights.tolist() == [0, 1, 2, 3, 4]
    assert order.request.client_state[11]["kept"].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("client", "two"),
        ("surprise", 1),
        ("client", "2"),
        ("metrics", {"train_loss": "low"}),
        ("tallies", {"test": {"loss_sum": 1}}),
        ("update", [1, 2, 3]),
        ("update", None),
        ("update", ["int8", 0, 3]),
        ("update", ["object", 0, 3]),
        ("update", ["uint8", 0, 10**12]),
        ("update", ["uint8", 0, -1]),
        ("update", ["uint8", 1, 3]),
        ("client_state", {"residual": ["uint8", 3, 8]}),
    ],
)
def test_anything_out_of_place_is_malformed(field, value):
    content = wire.pack(answer())
    plain = json.loads(wire.inflated(content["fedmoo"]["json"], ReplyMessage.usual_text))
    plain["replies"][0][field] = value
    content["fedmoo"]["json"] = zlib.compress(json.dumps(plain).encode())
    with pytest.raises(wire.MalformedError):
        wire.unpack(ReplyMessage, content)


@pytest.mark.parametrize(
    "packed", ["{}", b"{}", zlib.compress(b"{}")[:-2], zlib.compress(b" " * 10**7 + b"{}")], ids=len
)
def test_json_that_is_not_deflated_or_inflates_without_end_is_malformed(packed):
    content = wire.pack(answer())
    content["fedmoo"]["json"] = packed
    with pytest.raises(wire.MalformedError, match=r"flate|decompressing"):
        wire.unpack(ReplyMessage, content)


def test_a_sound_message_that_deflates_very_well_arrives():
    message = ReplyMessage(server_round=1, replies=[Reply(0, failure="a" * 10**7)])
    assert wire.unpack(ReplyMessage, wire.pack(message)) == message


def test_another_format_is_refused():
    content = wire.pack(answer())
    content["fedmoo"]["format"] = 99
    with pytest.raises(wire.MalformedError, match="format 99"):
        wire.unpack(ReplyMessage, content)


def test_the_fingerprint_follows_the_source_but_not_its_place_or_line_endings(tmp_path):
    for name, text in {"a": b"x = 1\n", "b": b"x = 1\r\n", "c": b"x = 2\n"}.items():
        (tmp_path / name / "sub").mkdir(parents=True)
        (tmp_path / name / "sub" / "module.py").write_bytes(text)
    a, b, c = (code_fingerprint(tmp_path / name) for name in "abc")
    assert a == b != c


def test_the_fingerprint_leaves_out_what_the_bundle_does():
    project = tomllib.loads((fingerprint.PACKAGE.parent / "pyproject.toml").read_text())
    excluded = project["tool"]["flwr"]["app"]["fab-exclude"]
    names = {each.removeprefix("fedmoo_app/").removesuffix("**") for each in excluded}
    assert names == set(fingerprint._UNBUNDLED)
