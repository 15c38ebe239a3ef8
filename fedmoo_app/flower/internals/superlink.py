"""Flower's SuperLink with the long poll in front of it.

A long poll is turned into Flower's ordinary requests, with the node's own signature, so Flower
still authenticates and checks everything. Nodes that do not use it are served as before.
"""

import asyncio
import contextlib
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import httpx
import uvicorn
from flwr.common.constant import TIMESTAMP_HEADER
from flwr.common.serde import message_from_proto
from flwr.proto import fleet_pb2, heartbeat_pb2, message_pb2, runtime_pb2
from flwr.proto.node_pb2 import Node
from flwr.supercore.constant import FLEET_HTTP_PUBLIC_KEY_HEADER, FLEET_HTTP_SIGNATURE_HEADER
from flwr.supercore.inflatable.inflatable_object import iterate_object_tree
from flwr.supercore.protobuf.constants import PROTOBUF_MEDIA_TYPE
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fedmoo_app.flower.internals import (
    LONG_POLL_HEARTBEAT,
    LONG_POLL_PATH,
    MESSAGE_UNAVAILABLE,
    long_poll,
    patch,
)
from fedmoo_app.flower.internals.long_poll import Download, Poll, Proto, Upload

_SIGNATURE = (FLEET_HTTP_PUBLIC_KEY_HEADER, FLEET_HTTP_SIGNATURE_HEADER, TIMESTAMP_HEADER)
# As long as nginx. A TLS handshake costs as much as three polls.
_KEEP_ALIVE_SECONDS = 75
# A ServerApp announces its messages first, and then stores their objects.
_OBJECT_PAUSES = (0.02, 0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2)


def add_long_poll() -> None:
    """Call this before Flower's SuperLink starts in this process."""
    import flwr.superlink.cli  # noqa: F401

    def run(app: ASGIApp, **options: Any) -> None:
        options |= {"timeout_keep_alive": _KEEP_ALIVE_SECONDS, "timeout_graceful_shutdown": 2}
        uvicorn.run(LongPolling(app), **options)

    patch(sys.modules["flwr.superlink.cli.flower_superlink"], uvicorn=SimpleNamespace(run=run))


@dataclass
class _Mailbox:
    # The envelopes of the node's messages that it has not answered, by their short ids.
    unanswered: dict[str, message_pb2.Message] = field(default_factory=dict)
    # That of its latest poll, which alone may take a message.
    wake: asyncio.Event = field(default_factory=asyncio.Event)

    def expect(self, message: message_pb2.Message) -> None:
        self.unanswered[message.metadata.message_id[: long_poll.ID_LENGTH]] = message


class LongPolling:
    """An ASGI application around Flower's."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        transport = httpx.ASGITransport(app, raise_app_exceptions=False)
        self._flower = httpx.AsyncClient(transport=transport, base_url="http://superlink")
        self._mailboxes: dict[int, _Mailbox] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("path") == LONG_POLL_PATH:
            with contextlib.suppress(ClientDisconnect):
                response = await self._answer(Request(scope, receive))
                await response(scope, receive, send)
        elif scope.get("path") == "/v1/runtime/push-messages":
            await self._announce(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    async def _announce(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Let Flower store a ServerApp's messages, and then wake the polls that wait for them."""
        body = bytearray()

        async def noting() -> Message:
            event = await receive()
            body.extend(event.get("body", b""))
            return event

        async def waking(event: Message) -> None:
            if event.get("status") == httpx.codes.OK:
                for each in runtime_pb2.PushAppMessagesRequest.FromString(body).messages_list:
                    if mailbox := self._mailboxes.get(each.metadata.dst_node_id):
                        mailbox.expect(each)
                        mailbox.wake.set()
            await send(event)

        await self._app(scope, noting, waking)

    async def _answer(self, request: Request) -> Response:
        body = bytearray()
        async for chunk in request.stream():
            body.extend(chunk)
            if len(body) > 2 * long_poll.MOST_BYTES:
                return Response(status_code=httpx.codes.REQUEST_ENTITY_TOO_LARGE)
        try:
            poll = Poll.decoded(bytes(body))
            fleet = _Fleet(self._flower, Node(node_id=poll.node), request.headers)
        except (ValueError, DecodeError):
            return Response(status_code=httpx.codes.BAD_REQUEST)
        # The node's own time limit runs from now, however busy the SuperLink is.
        deadline = time.monotonic() + poll.wait
        try:
            # This also authenticates the node, before anything is kept for it.
            await fleet.heartbeat()
            if poll.upload:
                await fleet.push(poll.upload)
            download = await self._next(poll, fleet, request.receive, deadline)
        except httpx.HTTPStatusError as error:
            return Response(error.response.content, error.response.status_code)
        return Response(download.encoded())

    async def _next(
        self, poll: Poll, fleet: "_Fleet", receive: Receive, deadline: float
    ) -> Download:
        mailbox = self._mailboxes.setdefault(poll.node, _Mailbox())
        mailbox.unanswered.pop(poll.answered, None)
        mailbox.wake.set()
        wake = mailbox.wake = asyncio.Event()

        async def end() -> None:
            # After the body, the only event is that the node has hung up.
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(receive(), deadline - time.monotonic())
            wake.set()

        ending = asyncio.create_task(end())
        try:
            while mailbox.wake is wake and not ending.done():
                wake.clear()
                earlier = dict(mailbox.unanswered)
                response = await fleet.pull()
                if response.messages_list:
                    mailbox.expect(response.messages_list[0])
                    return await fleet.with_objects(response)
                # Flower delivers a message once. The node is free and has not answered these, so
                # they never arrived.
                for name, lost in earlier.items():
                    reason, message = "the message was lost", message_from_proto(lost)
                    with contextlib.suppress(httpx.HTTPStatusError):
                        await fleet.push(Upload.of_error(MESSAGE_UNAVAILABLE, reason, message))
                        mailbox.unanswered.pop(name, None)
                await wake.wait()
        finally:
            ending.cancel()
        return Download()


class _Fleet:
    """Flower's Fleet API, called in a node's name."""

    def __init__(self, flower: httpx.AsyncClient, node: Node, headers: Mapping[str, str]) -> None:
        self._flower, self._node = flower, node
        self._headers = {name: headers[name] for name in _SIGNATURE if name in headers}
        self._headers["content-type"] = PROTOBUF_MEDIA_TYPE

    async def heartbeat(self) -> None:
        beat = heartbeat_pb2.SendNodeHeartbeatRequest(
            node=self._node, heartbeat_interval=LONG_POLL_HEARTBEAT
        )
        await self._call("send-node-heartbeat", beat)

    async def push(self, upload: Upload) -> None:
        """A reply for a run that has ended is dropped."""
        try:
            answer = await self._call("push-messages", upload.request)
            pushed = fleet_pb2.PushMessagesResponse.FromString(answer)
            for name, content in upload.objects.items():
                if name in pushed.objects_to_push:
                    request = message_pb2.PushObjectRequest(
                        node=self._node,
                        run_id=upload.request.messages_list[0].metadata.run_id,
                        session_id=pushed.session_id,
                        object_id=name,
                        object_content=content,
                    )
                    await self._call("push-object", request)
        except httpx.HTTPStatusError as error:
            if error.response.status_code != httpx.codes.FORBIDDEN:
                raise

    async def pull(self) -> fleet_pb2.PullMessagesResponse:
        answer = await self._call("pull-messages", fleet_pb2.PullMessagesRequest(node=self._node))
        response: fleet_pb2.PullMessagesResponse = fleet_pb2.PullMessagesResponse.FromString(answer)
        return response

    async def with_objects(self, response: fleet_pb2.PullMessagesResponse) -> Download:
        """If anything stands in the way, the node fetches the objects itself."""
        names = [each.object_id for each in iterate_object_tree(response.message_object_trees[0])]
        run, objects = response.messages_list[0].metadata.run_id, {}
        if len(names) > long_poll.MOST_OBJECTS:
            return Download(response)
        try:
            for name in names:
                objects[name] = await self._object(run, name)
                if not objects[name]:
                    return Download(response)
        except httpx.HTTPStatusError:
            return Download(response)
        confirmation = message_pb2.ConfirmMessageReceivedRequest(
            node=self._node, run_id=run, message_object_id=names[-1]
        )
        with contextlib.suppress(httpx.HTTPStatusError):
            await self._call("confirm-message-received", confirmation)
        return Download(response, objects)

    async def _object(self, run: int, name: str) -> bytes:
        request = message_pb2.PullObjectRequest(node=self._node, run_id=run, object_id=name)
        for pause in _OBJECT_PAUSES:
            found = message_pb2.PullObjectResponse.FromString(
                await self._call("pull-object", request)
            )
            if found.object_available or not found.object_found:
                break
            await asyncio.sleep(pause)
        return bytes(found.object_content)

    async def _call(self, name: str, request: Proto) -> bytes:
        response = await self._flower.post(
            f"/v1/fleet/{name}", content=request.SerializeToString(), headers=self._headers
        )
        return response.raise_for_status().content
