"""Flower's entry point on a node. Messages carry the settings, so it serves any ServerApp.

Flower loads it before it starts Ray, so all that is slow to import waits for the first message.
"""

import os
from collections.abc import Callable

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

# Ray gives its workers a niceness of 15, at which any other program takes their cores.
os.environ.setdefault("RAY_worker_niceness", "0")


def _at_most_once(
    message: Message, context: Context, handle: Callable[[Message, Context], Message]
) -> Message:
    from fedmoo_app.flower.repeats import at_most_once

    return at_most_once(message, context, handle)


app = ClientApp(mods=[_at_most_once])


@app.query()
def introduce(message: Message, context: Context) -> Message:
    from fedmoo_app.flower import node

    return node.introduce(message, context)


@app.train()
@app.evaluate()
def work(message: Message, context: Context) -> Message:
    from fedmoo_app.flower import node

    return node.work(message, context)
