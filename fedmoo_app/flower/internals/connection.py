"""A SuperNode's connection to its SuperLink, in place of Flower's.

Flower's own ends on a status of 500, drops a reply whose response was lost, and polls every 3 s.
This one repeats each request that fails. It uses the long poll if the SuperLink has it, and
otherwise polls less often the longer it has been idle.
"""

import contextlib
import itertools
import math
import os
import signal
import ssl
import threading
import time
from base64 import b64encode
from collections.abc import Iterator
from logging import ERROR, WARNING
from pathlib import Path

import httpx
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.app import Message
from flwr.common.constant import HEARTBEAT_MIN_INTERVAL, TIMESTAMP_HEADER
from flwr.common.serde import fab_from_proto, message_from_proto, run_from_proto
from flwr.proto import fab_pb2, fleet_pb2, heartbeat_pb2, message_pb2, run_pb2
from flwr.proto.node_pb2 import Node
from flwr.supercore import log
from flwr.supercore.constant import FLEET_HTTP_PUBLIC_KEY_HEADER, FLEET_HTTP_SIGNATURE_HEADER
from flwr.supercore.date import now
from flwr.supercore.fab import Fab
from flwr.supercore.inflatable.inflatable_protobuf_utils import make_pull_object_fn_protobuf
from flwr.supercore.inflatable.inflatable_utils import push_object_contents_from_iterable
from flwr.supercore.primitives.asymmetric import (
    generate_key_pairs,
    public_key_to_bytes,
    sign_message,
)
from flwr.supercore.protobuf.constants import PROTOBUF_MEDIA_TYPE
from flwr.supercore.run import Run, RunNotRunningException
from flwr.supercore.runtime_version_compatibility import RuntimeVersionMetadata

from fedmoo_app.flower.internals import (
    HEARTBEAT_PATIENCE,
    LONG_POLL_HEARTBEAT,
    LONG_POLL_PATH,
    SHORT_POLL_HEARTBEAT,
    long_poll,
)
from fedmoo_app.flower.internals.long_poll import (
    LONGEST_WAIT_SECONDS,
    Download,
    Poll,
    Proto,
    Upload,
)

Keys = tuple[ec.EllipticCurvePrivateKey, ec.EllipticCurvePublicKey]

_BEAT_SECONDS = 50.0
# A response that never comes is noticed only after the wait, so a site in a run waits less long.
_IN_A_RUN_SECONDS, _WAIT_IN_A_RUN = 120.0, 20
_RESPONSE_SECONDS, _KEEP_ALIVE_SECONDS, _LONGEST_BACKOFF = 15.0, 70.0, 20.0
# A request's time limit allows for so few bytes a second, as the system buffers what is sent.
_SLOWEST_UPLINK = 2500
# A larger poll may take too long to arrive for it to stand in for a heartbeat.
_QUICK_BYTES = 2**16
_MOST_SERVER_ERRORS = 12
_RETRY_LONG_POLL_SECONDS = 3600.0
_PASSING = (408, 429, 502, 503, 504)


def poll_pause(idle_seconds: float) -> float:
    """Without the long poll, a message waits for at most a tenth of the time since the last."""
    return min(max(min(1 + idle_seconds, 3), idle_seconds / 10), LONGEST_WAIT_SECONDS)


def signature(keys: Keys) -> dict[str, str]:
    """Return the headers that authenticate a request."""
    stamp = now().isoformat()
    return {
        FLEET_HTTP_PUBLIC_KEY_HEADER: b64encode(public_key_to_bytes(keys[1])).decode(),
        TIMESTAMP_HEADER: stamp,
        FLEET_HTTP_SIGNATURE_HEADER: b64encode(sign_message(keys[0], stamp.encode())).decode(),
    }


def http_client(address: str, insecure: bool, authority: bytes | str | None) -> httpx.Client:
    verify: ssl.SSLContext | bool = not insecure
    if isinstance(authority, str):
        verify = ssl.create_default_context(cafile=Path(authority).expanduser())
    elif authority:
        verify = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        verify.load_verify_locations(cadata=authority.decode("ascii"))
    client = httpx.Client(
        base_url=f"{'http' if insecure else 'https'}://{address}",
        verify=verify,
        follow_redirects=True,
        limits=httpx.Limits(keepalive_expiry=_KEEP_ALIVE_SECONDS),
    )
    client.headers.clear()
    return client


class Connection:
    """Without `keys`, the node registers itself."""

    def __init__(
        self,
        client: httpx.Client,
        keys: Keys | None,
        max_retries: int | None = None,
        max_wait_time: float | None = None,
    ) -> None:
        self._client, self._keys, self._is_guest = client, keys or generate_key_pairs(), not keys
        self._most_retries = math.inf if max_retries is None else max_retries
        self._most_seconds = math.inf if max_wait_time is None else max_wait_time
        self.node = Node()
        # The last message that was received, with the objects that came with it.
        self.message: Message | None = None
        self._objects: dict[str, bytes] = {}
        self._answered = ""
        self._upload: Upload | None = None
        self._worked_at, self._polled_at = time.monotonic(), -math.inf
        self._long_poll_from, self._beat_due = -math.inf, math.inf
        self._interval, self._failures = SHORT_POLL_HEARTBEAT, 0

    @contextlib.contextmanager
    def activated(self) -> Iterator[None]:
        key, leaving = public_key_to_bytes(self._keys[1]), threading.Event()
        if self._is_guest:
            self._register(key)
        self._activate(key)
        # The first poll stands in for the first heartbeat.
        self._beat_due = time.monotonic() + HEARTBEAT_MIN_INTERVAL / 2
        threading.Thread(target=self._keep_beating, args=[leaving], daemon=True).start()
        try:
            yield
        finally:
            leaving.set()
            with contextlib.suppress(httpx.HTTPError):
                farewell = fleet_pb2.DeactivateNodeRequest(node_id=self.node.node_id)
                self._post("/v1/fleet/deactivate-node", farewell.SerializeToString())
                if self._is_guest:
                    removal = fleet_pb2.UnregisterNodeFleetRequest(node_id=self.node.node_id)
                    self._post("/v1/fleet/unregister-node", removal.SerializeToString())

    def receive(self) -> tuple[Message, message_pb2.ObjectTree] | None:
        """Wait for a while for the next message."""
        download = self._long_poll() if time.monotonic() >= self._long_poll_from else None
        download = download or self._short_poll()
        self._objects = download.objects
        if not download.response.messages_list:
            return None
        self.message = message_from_proto(download.response.messages_list[0])
        return self.message, download.response.message_object_trees[0]

    def send(self, upload: Upload) -> None:
        """A small reply leaves with the next long poll, which follows at once."""
        is_small = len(upload.objects) <= long_poll.MOST_OBJECTS
        if is_small and upload.nbytes <= long_poll.MOST_BYTES and self._has_long_poll:
            self._upload = upload
        else:
            self._push(upload)
        answered = upload.request.messages_list[0].metadata.reply_to_message_id
        self._answered = answered[: long_poll.ID_LENGTH]
        self._worked_at = self._polled_at = time.monotonic()

    def get_run(self, run: int) -> Run:
        answer = self._call("get-run", run_pb2.GetRunRequest(node=self.node, run_id=run))
        return run_from_proto(run_pb2.GetRunResponse.FromString(answer).run)

    def get_fab(self, digest: str, run: int) -> Fab:
        request = fab_pb2.GetFabRequest(node=self.node, hash_str=digest, run_id=run)
        return fab_from_proto(fab_pb2.GetFabResponse.FromString(self._call("get-fab", request)).fab)

    def pull_object(self, run: int, name: str) -> bytes:
        pull = make_pull_object_fn_protobuf(self._pull_object, self.node, run)
        return self._objects.get(name) or pull(name)

    def confirm(self, run: int, name: str) -> None:
        """This never fails, as the ClientApp may have begun. It only frees the SuperLink's copy."""
        request = message_pb2.ConfirmMessageReceivedRequest(
            node=self.node, run_id=run, message_object_id=name
        )
        if not self._objects:
            with contextlib.suppress(httpx.HTTPError, RunNotRunningException):
                self._call("confirm-message-received", request)

    @property
    def _has_long_poll(self) -> bool:
        return self._interval == LONG_POLL_HEARTBEAT

    def _register(self, key: bytes) -> None:
        try:
            self._call("register-node", fleet_pb2.RegisterNodeFleetRequest(public_key=key))
        except httpx.HTTPStatusError:
            # An attempt whose response was lost may have succeeded.
            if not self._failures:
                raise

    def _activate(self, key: bytes) -> None:
        """A node that is online is refused, so a lost response has to lapse. It does so soon."""
        request = fleet_pb2.ActivateNodeRequest(
            public_key=key, heartbeat_interval=HEARTBEAT_MIN_INTERVAL
        )
        version = dict(RuntimeVersionMetadata.from_local_component("SuperNode").as_metadata())
        while not self.node.node_id:
            failures = self._failures
            try:
                answer = self._call("activate-node", request, version)
                self.node.node_id = fleet_pb2.ActivateNodeResponse.FromString(answer).node_id
            except httpx.HTTPStatusError as error:
                is_refused = error.response.status_code == httpx.codes.PRECONDITION_FAILED
                if not is_refused or self._failures == failures:
                    raise
                time.sleep(HEARTBEAT_PATIENCE * HEARTBEAT_MIN_INTERVAL)

    def _keep_beating(self, leaving: threading.Event) -> None:
        """Only a refused key ends the heartbeats, and then the node ends too."""
        failures = 0
        while not leaving.wait(1):
            if time.monotonic() < self._beat_due:
                continue
            try:
                self._beat()
                failures = 0
            except Exception as error:
                log(WARNING, "A heartbeat failed: %s", described(error))
                if _status(error) == httpx.codes.UNAUTHORIZED:
                    log(ERROR, "The SuperLink no longer accepts this node, which now ends.")
                    os.kill(os.getpid(), signal.SIGINT)
                    return
                leaving.wait(_backoff(failures))
                failures += 1

    def _beat(self) -> None:
        began = time.monotonic()
        request = heartbeat_pb2.SendNodeHeartbeatRequest(
            node=self.node, heartbeat_interval=self._interval
        )
        self._post("/v1/fleet/send-node-heartbeat", request.SerializeToString())
        self._beat_due = max(self._beat_due, began + _BEAT_SECONDS)

    def _long_poll(self) -> Download | None:
        """Return None if the SuperLink does not have it."""
        began = time.monotonic()
        for failures in itertools.count():
            upload, self._upload = self._upload, None
            is_in_a_run = time.monotonic() - self._worked_at < _IN_A_RUN_SECONDS
            wait = _WAIT_IN_A_RUN if is_in_a_run else LONGEST_WAIT_SECONDS
            body = Poll(self.node.node_id, wait, self._answered, upload).encoded()
            due, next_due = self._beat_due, time.monotonic() + _BEAT_SECONDS
            interval, self._interval = self._interval, LONG_POLL_HEARTBEAT
            if len(body) <= _QUICK_BYTES:
                self._beat_due = next_due
            try:
                answer = self._post(LONG_POLL_PATH, body, wait=wait)
            except httpx.HTTPError as error:
                self._beat_due, self._interval = due, interval
                if upload:
                    with contextlib.suppress(RunNotRunningException):
                        self._push(upload, may_have_begun=True)
                if _status(error) in (403, 404, 405, 413):
                    break
                self._back_off(error, failures, began)
            else:
                self._beat_due = max(self._beat_due, next_due)
                return Download.decoded(answer)
        self._interval = SHORT_POLL_HEARTBEAT
        self._long_poll_from = time.monotonic() + _RETRY_LONG_POLL_SECONDS
        return None

    def _short_poll(self) -> Download:
        pause = poll_pause(max(self._polled_at - self._worked_at, 0))
        time.sleep(max(self._polled_at + pause - time.monotonic(), 0))
        answer = self._call("pull-messages", fleet_pb2.PullMessagesRequest(node=self.node))
        self._polled_at = time.monotonic()
        # Now the connection is open. Without a proxy, Flower's SuperLink closes it after 5 s.
        if self._beat_due < self._polled_at + pause:
            with contextlib.suppress(httpx.HTTPError):
                self._beat()
        return Download(fleet_pb2.PullMessagesResponse.FromString(answer))

    def _push(self, upload: Upload, may_have_begun: bool = False) -> None:
        run, failures = upload.request.messages_list[0].metadata.run_id, self._failures
        pushed = fleet_pb2.PushMessagesResponse.FromString(
            self._call("push-messages", upload.request)
        )
        missing, session = set(pushed.objects_to_push), pushed.session_id
        if not missing and (may_have_begun or self._failures > failures):
            # Once the ServerApp has seen a reply's envelope, the SuperLink refuses it again and
            # names no objects. Without a session, it still takes those that it waits for.
            root = self._pull_object(
                message_pb2.PullObjectRequest(
                    node=self.node, run_id=run, object_id=[*upload.objects][-1]
                )
            )
            if root.object_found and not root.object_available:
                missing, session = set(upload.objects), ""

        def push(name: str, content: bytes) -> None:
            # The SuperLink says that it did not store an object which it has already.
            request = message_pb2.PushObjectRequest(
                node=self.node,
                run_id=run,
                session_id=session,
                object_id=name,
                object_content=content,
            )
            self._call("push-object", request)

        contents = [each for each in upload.objects.items() if each[0] in missing]
        at_once = 1 if upload.nbytes <= long_poll.MOST_BYTES else 2
        push_object_contents_from_iterable(contents, push, max_concurrent_pushes=at_once)

    def _pull_object(
        self, request: message_pb2.PullObjectRequest
    ) -> message_pb2.PullObjectResponse:
        response = message_pb2.PullObjectResponse()
        response.ParseFromString(self._call("pull-object", request))
        return response

    def _call(self, name: str, request: Proto, more: dict[str, str] | None = None) -> bytes:
        body, began, failures = request.SerializeToString(), time.monotonic(), 0
        headers = {"content-type": PROTOBUF_MEDIA_TYPE, **(more or {})}
        while True:
            try:
                return self._post(f"/v1/fleet/{name}", body, headers)
            except httpx.HTTPError as error:
                if _status(error) == httpx.codes.FORBIDDEN:
                    raise RunNotRunningException from error
                self._back_off(error, failures, began)
                failures += 1

    def _back_off(self, error: httpx.HTTPError, failures: int, began: float) -> None:
        """Raise the error if another attempt would be in vain."""
        status = _status(error)
        if status is None:
            may_pass = "certificate" not in str(error).lower()
        else:
            may_pass = status in _PASSING or (status >= 500 and failures < _MOST_SERVER_ERRORS)
        is_over = failures >= self._most_retries or time.monotonic() - began > self._most_seconds
        if is_over or not may_pass:
            raise error
        self._failures += 1
        log(WARNING, "A request failed, and is sent again: %s", described(error))
        time.sleep(_backoff(failures))

    def _post(
        self, path: str, body: bytes, headers: dict[str, str] | None = None, wait: float = 0
    ) -> bytes:
        if headers is None and path != LONG_POLL_PATH:
            headers = {"content-type": PROTOBUF_MEDIA_TYPE}
        limit = _RESPONSE_SECONDS + max(wait, _RESPONSE_SECONDS) + len(body) / _SLOWEST_UPLINK
        response = self._client.post(
            path,
            content=body,
            headers=signature(self._keys) | (headers or {}),
            timeout=httpx.Timeout(limit, connect=_RESPONSE_SECONDS),
        )
        return response.raise_for_status().content


def registration_request(key: ec.EllipticCurvePrivateKey) -> tuple[str, bytes, dict[str, str]]:
    """Return the path, body and headers of a request that asks whether the key is registered.

    It is an activation with an invalid interval, so it changes nothing. The SuperLink checks the
    key first, and answers 412 if it does not know it, and 400 otherwise.
    """
    public = key.public_key()
    request = fleet_pb2.ActivateNodeRequest(public_key=public_key_to_bytes(public))
    return "/v1/fleet/activate-node", request.SerializeToString(), signature((key, public))


def described(error: Exception) -> str:
    if isinstance(error, httpx.HTTPStatusError):
        text = " ".join(error.response.text.split())[:300]
        return f"status {error.response.status_code} for {error.request.url.path} {text}".strip()
    return f"{type(error).__name__}: {error}"


def _status(error: Exception) -> int | None:
    return error.response.status_code if isinstance(error, httpx.HTTPStatusError) else None


def _backoff(failures: int) -> float:
    return min(0.25 * 2.0 ** min(failures, 10), _LONGEST_BACKOFF)
