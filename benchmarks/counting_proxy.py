"""Counts what passes between sites and a SuperLink: on the wire, and inside TLS by request.

It can also be a bad network, which is slow, loses responses and answers with errors.
"""

import contextlib
import http.client
import random
import socket
import socketserver
import ssl
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from fedmoo_app.flower.internals.long_poll import Download, Poll
from fedmoo_app.launch.keys import KeyFolder

_LOOPBACK = ("127.0.0.1", 0)
# Flower's objects begin with their type. fedmoo's content is in those of these two.
_CONTENT = (b"ConfigRecord ", b"ArrayChunk ")
# TLS 1.3 adds 22 bytes to each of a request's head, its body and its response.
_TLS_BYTES = 3 * 22
# The request is answered with 500, or the SuperLink handles it and its response is lost.
ERROR, DROP = "error", "drop"

# Takes the last word of a request's path and its body, and returns a fault or "".
Faults = Callable[[str, bytes], str]


def random_faults(rate: float, seed: int) -> Faults:
    """Each of the two faults befalls this share of all requests."""
    rng = random.Random(seed)
    return lambda *_: rng.choices([ERROR, DROP, ""], [rate, rate, 1 - 2 * rate])[0]


class CountingProxy:
    """`wire` is all TCP payload. `requests` is all HTTP by the last word of its path, and
    `content` is the part of that which fedmoo wrote. `idle` is the part of `wire` in heartbeats
    and in polls that carried no message either way.

    All sites together may send `uplink` bytes a second.
    """

    def __init__(self, faults: Faults = lambda *_: "", uplink: float = 0) -> None:
        self._faults, self._uplink, self._uplink_free_at = faults, uplink, 0.0
        self.wire = self.content = self.idle = 0
        self.faults: Counter[str] = Counter()
        self.requests: Counter[str] = Counter()
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def __call__(
        self, address: str, keys: KeyFolder, listen: tuple[str, int] = _LOOPBACK
    ) -> Iterator[str]:
        with (
            _serving(self._reader(address, keys)) as reader_port,
            _serving(self._relay(listen, reader_port)) as port,
        ):
            yield f"{listen[0]}:{port}"

    def _relay(self, listen: tuple[str, int], port: int) -> socketserver.TCPServer:
        def pump(source: socket.socket, sink: socket.socket, is_slow: bool = False) -> None:
            with contextlib.suppress(OSError):
                sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                while data := source.recv(2**12 if is_slow else 2**16):
                    if is_slow:
                        self._await_uplink(len(data))
                    with self._lock:
                        self.wire += len(data)
                    sink.sendall(data)
                sink.shutdown(socket.SHUT_WR)

        is_slow = self._uplink > 0

        class Handler(socketserver.BaseRequestHandler):
            def handle(self) -> None:
                with socket.create_connection(("127.0.0.1", port)) as onward:
                    back = threading.Thread(target=pump, args=(onward, self.request), daemon=True)
                    back.start()
                    pump(self.request, onward, is_slow)
                    back.join()

        server = socketserver.ThreadingTCPServer(listen, Handler)
        server.daemon_threads = True
        return server

    def _await_uplink(self, size: int) -> None:
        with self._lock:
            now = time.monotonic()
            due = self._uplink_free_at = max(self._uplink_free_at, now) + size / self._uplink
        time.sleep(due - now)

    def _reader(self, address: str, keys: KeyFolder) -> socketserver.TCPServer:
        trust, proxy = ssl.create_default_context(cafile=keys.authority), self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"

            def handle(self) -> None:
                # Either side may hang up at any time.
                with contextlib.suppress(OSError, http.client.HTTPException):
                    super().handle()

            def do_POST(self) -> None:
                asked = self.rfile.read(length := int(self.headers["Content-Length"] or 0))
                if len(asked) < length:
                    raise ConnectionError
                name = self.path.rpartition("/")[2]
                if fault := proxy._faults(name, asked):
                    proxy.faults[fault] += 1
                status, headers, answer = 500, [("content-length", "0")], b""
                if fault != ERROR:
                    with contextlib.closing(
                        http.client.HTTPSConnection(address, context=trust)
                    ) as link:
                        link.request(self.command, self.path, asked, dict(self.headers))
                        response = link.getresponse()
                        status, headers = response.status, response.getheaders()
                        answer = response.read()
                if fault == DROP:
                    raise ConnectionError
                head = _head(f"HTTP/1.1 {status} {http.HTTPStatus(status).phrase}", headers)
                self.wfile.write(head + answer)
                heads = len(head) + len(_head(self.requestline, self.headers.items()))
                proxy._count(name, heads, asked, answer, status == 200)

            do_GET = do_POST

        server = ThreadingHTTPServer(_LOOPBACK, Handler)
        identity = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        identity.load_cert_chain(keys.certificate, keys.server_key)
        server.socket = identity.wrap_socket(server.socket, server_side=True)
        return server

    def _count(self, name: str, heads: int, asked: bytes, answer: bytes, is_ok: bool) -> None:
        size, objects = heads + len(asked) + len(answer), []
        is_idle = name == "send-node-heartbeat" or (name == "pull-messages" and not answer)
        if name.endswith("-object"):
            objects = [asked, answer]
        elif name == "next" and is_ok:
            upload = Poll.decoded(asked).upload
            objects = [*(upload.objects.values() if upload else ())]
            objects += Download.decoded(answer).objects.values()
            is_idle = not (upload or answer)
        with self._lock:
            self.requests[name] += size
            self.content += sum(map(_content_bytes, objects))
            self.idle += (size + _TLS_BYTES) * is_idle


def _content_bytes(body: bytes) -> int:
    """An object's head is its type, its children and its length, and ends in a zero byte."""
    for kind in _CONTENT:
        if (start := body.find(kind, 0, 200)) >= 0:
            return int(body[start : body.index(b"\0", start)].split()[-1])
    return 0


def _head(first_line: str, headers: list[tuple[str, Any]]) -> bytes:
    lines = [first_line, *(f"{name}: {value}" for name, value in headers), "", ""]
    return "\r\n".join(lines).encode("latin-1")


@contextlib.contextmanager
def _serving(server: socketserver.TCPServer) -> Iterator[int]:
    with server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()
