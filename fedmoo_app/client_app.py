"""Flower's entry point on a node. Messages carry the settings, so it serves any ServerApp.

Flower loads it before it starts Ray, so all that is slow to import waits for the first message.
"""

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

app = ClientApp()


@app.query()
def introduce(message: Message, context: Context) -> Message:
    from fedmoo_app.flower import node

    return node.introduce(message, context)


@app.train()
@app.evaluate()
def work(message: Message, context: Context) -> Message:
    from fedmoo_app.flower import node

    return node.work(message, context)
