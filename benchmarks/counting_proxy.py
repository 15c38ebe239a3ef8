"""Counts what passes between sites and a SuperLink: on the wire, and inside TLS by request."""

import contextlib
import http.client
import socket
import socketserver
import ssl
import threading
from collections import Counter
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from fedmoo_app.launch.keys import KeyFolder

_LOOPBACK = ("127.0.0.1", 0)
# Flower's objects begin with their type. fedmoo's content is in those of these two.
_CONTENT = (b"ConfigRecord ", b"ArrayChunk ")


class CountingProxy:
    """`wire` is all TCP payload. `requests` is all HTTP by the last word of its path, and
    `content` is the part of that which fedmoo wrote.
    """

    def __init__(self) -> None:
        self.wire = self.content = 0
        self.requests: Counter[str] = Counter()
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def __call__(self, address: str, keys: KeyFolder) -> Iterator[str]:
        with (
            _serving(self._reader(address, keys)) as reader_port,
            _serving(self._relay(reader_port)) as port,
        ):
            yield f"127.0.0.1:{port}"

    def _relay(self, port: int) -> socketserver.TCPServer:
        def pump(source: socket.socket, sink: socket.socket) -> None:
            with contextlib.suppress(OSError):
                while data := source.recv(2**16):
                    with self._lock:
                        self.wire += len(data)
                    sink.sendall(data)
                sink.shutdown(socket.SHUT_WR)

        class Handler(socketserver.BaseRequestHandler):
            def handle(self) -> None:
                with socket.create_connection(("127.0.0.1", port)) as onward:
                    back = threading.Thread(target=pump, args=(onward, self.request), daemon=True)
                    back.start()
                    pump(self.request, onward)
                    back.join()

        server = socketserver.ThreadingTCPServer(_LOOPBACK, Handler)
        server.daemon_threads = True
        return server

    def _reader(self, address: str, keys: KeyFolder) -> socketserver.TCPServer:
        trust, count = ssl.create_default_context(cafile=keys.authority), self._count

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"

            def do_POST(self) -> None:
                asked = self.rfile.read(int(self.headers["Content-Length"]))
                with contextlib.closing(
                    http.client.HTTPSConnection(address, context=trust)
                ) as link:
                    link.request("POST", self.path, asked, dict(self.headers))
                    response = link.getresponse()
                    answer = response.read()
                status = f"HTTP/1.1 {response.status} {response.reason}"
                head = _head(status, response.getheaders())
                self.wfile.write(head + answer)
                heads = len(head) + len(_head(self.requestline, self.headers.items()))
                count(self.path.rpartition("/")[2], heads, asked, answer)

        server = ThreadingHTTPServer(_LOOPBACK, Handler)
        identity = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        identity.load_cert_chain(keys.certificate, keys.server_key)
        server.socket = identity.wrap_socket(server.socket, server_side=True)
        return server

    def _count(self, name: str, heads: int, *bodies: bytes) -> None:
        with self._lock:
            self.requests[name] += heads + sum(map(len, bodies))
            if name.endswith("-object"):
                self.content += sum(map(_content_bytes, bodies))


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
