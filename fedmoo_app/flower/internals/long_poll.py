"""The one request that fedmoo's SuperNode and SuperLink add to Flower's Fleet API.

It carries the node's reply to its last message, and is held until there is a next message, which
the response carries. An exchange thus takes one request where Flower needs nine, and a waiting site
does not poll. A message with arrays travels in Flower's own requests.
"""

import io
import zlib
from dataclasses import dataclass, field
from typing import Protocol

from flwr.app import Error, Message
from flwr.app.message import remove_content_from_message
from flwr.common.serde import message_to_proto
from flwr.proto.fleet_pb2 import PullMessagesResponse, PushMessagesRequest
from flwr.proto.message_pb2 import ObjectTree
from flwr.proto.node_pb2 import Node
from flwr.supercore.inflatable.inflatable_object import get_object_id, get_object_tree

from fedmoo_app.protocol.message import inflate

# A proxy such as nginx gives up on a response after 60 s.
LONGEST_WAIT_SECONDS = 45
# A message with an array has at least five objects.
MOST_OBJECTS, MOST_BYTES = 4, 2**20
# So many characters of a message's id identify it among a node's messages.
ID_LENGTH = 12


class Proto(Protocol):
    def SerializeToString(self) -> bytes: ...


@dataclass(frozen=True)
class Upload:
    """A reply as Flower's objects, by their ids and with children before their parents."""

    request: PushMessagesRequest
    objects: dict[str, bytes]

    @classmethod
    def of(
        cls, reply: Message, tree: ObjectTree, objects: dict[str, bytes], seconds: float = 0
    ) -> "Upload":
        request = PushMessagesRequest(
            node=Node(node_id=reply.metadata.src_node_id),
            messages_list=[message_to_proto(remove_content_from_message(reply))],
            message_object_trees=[tree],
            clientapp_runtime_list=[seconds],
        )
        return cls(request, objects)

    @classmethod
    def of_error(cls, code: int, reason: str, reply_to: Message) -> "Upload":
        reply = Message(Error(code, reason), reply_to=reply_to)
        reply.metadata.__dict__["_message_id"] = reply.object_id
        return cls.of(reply, get_object_tree(reply), {reply.object_id: reply.deflate()})

    @property
    def nbytes(self) -> int:
        return sum(map(len, self.objects.values()))


@dataclass(frozen=True)
class Poll:
    """`answered` begins the id of the last message that the node has answered."""

    node: int
    wait: int
    answered: str
    upload: Upload | None = None

    def encoded(self) -> bytes:
        parts = [f"{self.node} {self.wait} {self.answered}".encode()]
        if self.upload is None:
            return _joined(parts, {})
        return _joined([*parts, self.upload.request.SerializeToString()], self.upload.objects)

    @classmethod
    def decoded(cls, body: bytes) -> "Poll":
        (head, *pushed), objects = _split(body)
        node, wait, answered = head.decode().split(" ")
        upload = Upload(PushMessagesRequest.FromString(pushed[0]), objects) if pushed else None
        return cls(int(node), min(int(wait), LONGEST_WAIT_SECONDS), answered, upload)


@dataclass(frozen=True)
class Download:
    """The next message, if there is one. It comes with all of its objects or with none."""

    response: PullMessagesResponse = field(default_factory=PullMessagesResponse)
    objects: dict[str, bytes] = field(default_factory=dict)

    def encoded(self) -> bytes:
        envelope = self.response.SerializeToString()
        return _joined([envelope], self.objects) if envelope else b""

    @classmethod
    def decoded(cls, body: bytes) -> "Download":
        if not body:
            return cls()
        (envelope,), objects = _split(body)
        return cls(PullMessagesResponse.FromString(envelope), objects)


def _joined(parts: list[bytes], objects: dict[str, bytes]) -> bytes:
    """Flower's envelopes repeat their ids and are deflated. The first object is the content."""
    content, *envelopes = [*objects.values()] or [b""]
    framed = b"".join(len(each).to_bytes(3) + each for each in [*parts, *envelopes])
    return zlib.compress(bytes([len(parts)]) + framed, 9, -zlib.MAX_WBITS) + content


def _split(body: bytes) -> tuple[list[bytes], dict[str, bytes]]:
    text, content = inflate(body, 2 * MOST_BYTES, "the body", wbits=-zlib.MAX_WBITS)
    framed = io.BytesIO(text)
    count, parts = int.from_bytes(framed.read(1)), list[bytes]()
    while (length := framed.read(3)) and len(parts) <= count + MOST_OBJECTS:
        parts.append(framed.read(int.from_bytes(length)))
    contents = filter(None, [content, *parts[count:]])
    return parts[:count], {get_object_id(each): each for each in contents}
