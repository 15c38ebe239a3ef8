"""A grid in this process that serialises every message as Flower does, for any ClientApp."""

import functools
import threading
from types import SimpleNamespace

import numpy as np
from flwr.app import Array, ArrayRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid
from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents

from fedmoo_app import compression_mod


def carried(thing):
    """Return what the other side of Flower's transport would have."""
    contents = {name: each.deflate() for name, each in get_all_nested_objects(thing).items()}
    return inflate_object_from_contents(thing.object_id, contents)


def nbytes(message):
    """Flower's own count fails on an empty list."""
    records = [each.copy() for each in message.content.values()]
    empty = [(each, key) for each in records for key in each if each[key] in ([], b"", "")]
    for each, key in empty:
        del each[key]
    return sum(each.count_bytes() for each in records) + sum(len(key) for _, key in empty)


class WireGrid(Grid):
    """`on_request` and `on_reply` may change a message in transit, or lose it by returning None."""

    run = SimpleNamespace(run_id=1)
    set_run = create_message = None

    def __init__(self, app, nodes=4):
        self.apps = dict.fromkeys(range(10, 10 + nodes), app)
        self.states = {node: RecordDict() for node in self.apps}
        self.on_request = self.on_reply = lambda message: message
        self.requests, self.replies = [], []
        self._waiting, self._lock = {}, threading.Lock()

    def get_node_ids(self):
        return list(self.apps)

    def push_messages(self, messages):
        with self._lock:
            for message in messages:
                message.metadata.__dict__["_message_id"] = message.object_id
            for message in messages:
                self.requests.append(nbytes(message))
                arrived = carried(message)
                arrived.metadata.__dict__["_message_id"] = message.metadata.message_id
                if (arrived := self.on_request(arrived)) and (reply := self._served(arrived)):
                    self._waiting[message.metadata.message_id] = reply
        return [message.metadata.message_id for message in messages]

    def pull_messages(self, message_ids):
        replies = [self._waiting.pop(each) for each in message_ids if each in self._waiting]
        self.replies += [nbytes(each) for each in replies if each.has_content()]
        return replies[::-1]

    def send_and_receive(self, messages, *, timeout=None):
        return self.pull_messages(self.push_messages(messages))

    def _served(self, message):
        node = message.metadata.dst_node_id
        context = Context(1, node, {"partition-id": node - 10}, carried(self.states[node]), {})
        try:
            reply = self.apps[node](message, context)
            self.states[node] = context.state
        except Exception as error:
            reply = Message(Error(2, f"{type(error)}:<'{error}'>"), reply_to=message)
        return self.on_reply(carried(reply))


def record(arrays):
    return ArrayRecord({name: Array(np.asarray(each)) for name, each in arrays.items()})


def arrays_of(record):
    return {name: each.numpy() for name, each in record.items()}


def model(seed=0, rows=96):
    return {name: each.copy() for name, each in _model(seed, rows).items()}


@functools.cache
def _model(seed, rows):
    rng = np.random.default_rng(seed)
    shapes = {"w1": (rows, 128), "b1": (rows,), "w2": (32, rows)}
    return {name: rng.normal(0, 0.1, shape).astype(np.float32) for name, shape in shapes.items()}


def gradient(seed):
    """It has a model's size, and the low rank that tells a layer's gradient from a mask."""
    arrays = model(seed)
    return arrays | {k: arrays[k][:, :4] @ arrays[k][-4:] * 5 for k in ("w1", "w2")}


def stepped(arrays, node, rate=0.02):
    """One step towards an optimum of the node's own, which is near `model(1)`."""
    rows = len(arrays["b1"])
    common, own = model(1, rows), model(node, rows)
    moves = {name: common[name] + 0.3 * own[name] - arrays[name] for name in common}
    return arrays | {name: arrays[name] + rate * move for name, move in moves.items()}


def distance(first, second):
    squares = [np.square(first[name] - second[name]).sum() for name in ("w1", "b1", "w2")]
    return float(np.sqrt(sum(squares)))


def client_app(train=stepped, mods=(compression_mod,), seen=None):
    """`train(arrays, node)` returns the reply's arrays. `seen` collects the arrays received."""
    app = ClientApp(mods=list(mods))

    def received(message):
        arrays = arrays_of(message.content["arrays"])
        if seen is not None:
            seen.append(arrays_of(message.content["arrays"]))
        return arrays

    @app.train()
    def _(message, context):
        arrays = record(train(received(message), context.node_id))
        metrics = MetricRecord({"num-examples": context.node_id, "train_loss": 1.0})
        return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)

    @app.evaluate()
    def _(message, context):
        metrics = MetricRecord({"num-examples": 1, "tensors": len(received(message))})
        return Message(RecordDict({"metrics": metrics}), reply_to=message)

    return app


def echo_app(answer, mods=(compression_mod,)):
    """`answer(content, context)` returns the content of the reply to any message."""
    app = ClientApp(mods=list(mods))
    for register in (app.train, app.evaluate, app.query):
        register()(lambda m, context: Message(answer(m.content, context), reply_to=m))
    return app


def messages(grid, content, nodes=None, kind="train"):
    if not isinstance(content, RecordDict):
        content = RecordDict({"arrays": record(content)})
    return [Message(content, node, kind) for node in nodes or grid.get_node_ids()]


def exchange(grid, content, nodes=None, kind="train"):
    """Return the replies by their nodes."""
    replies = grid.send_and_receive(messages(grid, content, nodes, kind))
    return {reply.metadata.src_node_id: reply for reply in replies}


def averaged(replies):
    models = [arrays_of(each.content["arrays"]) for each in replies.values() if each.has_content()]
    return {name: np.mean([each[name] for each in models], axis=0) for name in models[0]}
