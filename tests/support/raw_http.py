"""HTTP/1.1 on raw sockets, for tests that must choose every byte."""

import contextlib
import hashlib
import random
import socket
import threading
from concurrent.futures import Future
from dataclasses import dataclass
from http import HTTPStatus

PUBLIC_HOST = "demo.example:7860"
MIB = 2**20
CHUNKED = ("Transfer-Encoding", "chunked")
EVENT_STREAM = ("Content-Type", "text/event-stream")


class Failure(Exception):
    """The proxy did not do what the check requires."""


def require(condition, problem):
    if not condition:
        raise Failure(problem)


def in_background(function, *args):
    future = Future()

    def run():
        try:
            future.set_result(function(*args))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def noise(size):
    return random.Random(size).randbytes(size)


def digest(pieces):
    state = hashlib.sha256()
    for piece in pieces:
        state.update(piece)
    return state.hexdigest()


@dataclass
class Message:
    """A request or a response. Text is Latin-1: one character per byte."""

    start: list[str]
    headers: list[tuple[str, str]]
    body: bytes = b""

    @property
    def status(self):
        return int(self.start[1])

    @property
    def target(self):
        return self.start[1]

    def values(self, name):
        return [value for key, value in self.headers if key.lower() == name.lower()]

    def header(self, name):
        return ", ".join(self.values(name))


class Wire:
    """One end of a connection, with exact control over what is sent."""

    def __init__(self, sock):
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.sock = sock
        self.reader = sock.makefile("rb")
        self.send = sock.sendall
        self.requests_served = 0

    def shutdown(self):
        with contextlib.suppress(OSError):
            self.sock.shutdown(socket.SHUT_RDWR)

    def close(self):
        self.shutdown()
        self.reader.close()
        self.sock.close()

    def send_head(self, start, headers):
        lines = [start, *(f"{name}: {value}" for name, value in headers), "", ""]
        self.send("\r\n".join(lines).encode("latin-1"))

    def send_chunk(self, data):
        """Send one chunk; an empty one ends the body."""
        self.send(b"%x\r\n%b\r\n" % (len(data), data))

    def start_request(self, method="GET", target="/", headers=(), version="HTTP/1.1"):
        self.send_head(f"{method} {target} {version}", [("Host", PUBLIC_HOST), *headers])

    def start_response(self, status=200, headers=()):
        self.send_head(f"HTTP/1.1 {status} {HTTPStatus(status).phrase}", headers)

    def respond(self, status=200, headers=(), body=b"ok"):
        self.start_response(status, [*headers, ("Content-Length", len(body))])
        self.send(body)

    def read(self, size):
        data = self.reader.read(size)
        if len(data) < size:
            raise EOFError("connection closed early")
        return data

    def read_line(self):
        line = self.reader.readline()
        if not line.endswith(b"\n"):
            raise EOFError("connection closed early")
        return line.rstrip(b"\r\n").decode("latin-1")

    def read_head(self):
        start = self.read_line().split(" ", 2)
        headers = []
        while line := self.read_line():
            name, _, value = line.partition(":")
            headers.append((name, value.strip(" \t")))
        return Message(start, headers)

    def read_pieces(self, size):
        while size:
            piece = self.reader.read1(min(size, MIB))
            if not piece:
                raise EOFError("connection closed early")
            size -= len(piece)
            yield piece

    def iter_body(self, message):
        """Yield the body as it arrives; raise EOFError if it is cut short."""
        if "chunked" in message.header("Transfer-Encoding").lower():
            while size := int(self.read_line().split(";")[0], 16):
                yield from self.read_pieces(size)
                self.read_line()
            while self.read_line():  # Trailers.
                pass
        elif length := message.header("Content-Length"):
            yield from self.read_pieces(int(length))
        elif message.start[0].startswith("HTTP/"):
            yield from iter(lambda: self.reader.read1(MIB), b"")

    def read_body(self, message):
        message.body = b"".join(self.iter_body(message))
        return message.body

    def read_response(self, method="GET"):
        response = self.read_head()
        while True:
            require(response.start[0].startswith("HTTP/1."), f"not a status line: {response.start!r:.80}")
            if response.status != 100:
                break
            response = self.read_head()
        if method != "HEAD" and response.status not in (101, 204, 304):
            self.read_body(response)
        return response

    def fetch(self, method="GET", target="/", headers=(), body=None):
        length = [] if body is None else [("Content-Length", len(body))]
        self.start_request(method, target, [*headers, *length])
        if body:
            self.send(body)
        return self.read_response(method)
