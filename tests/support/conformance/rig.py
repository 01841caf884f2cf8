"""The proxy under test, and the scripted servers around it."""

import contextlib
import os
import random
import resource
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from ..raw_http import MIB, Failure, Wire, in_background, require

HOST = "127.0.0.1"
PORTS = range(18000, 19000)
OPEN_STREAMS = 500
IO_SECONDS = 2  # One read or write.


class Hangup(Exception):
    """Raised by an upstream handler to close its connection."""


def require_equal(what, got, want):
    if got != want:
        raise Failure(f"{what}: got {got!r:.100}, want {want!r:.100}")


def free_port():
    for port in random.sample(PORTS, len(PORTS)):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind((HOST, port))
            return port
    sys.exit("no free port")


def reply(status=200, headers=(), body=b"ok"):
    """Make an upstream handler that always gives the same answer."""

    def handler(wire, request):
        wire.read_body(request)
        wire.respond(status, headers, body)

    return handler


def echo(wire, request):
    wire.respond(body=wire.read_body(request))


class Upstream:
    """A keep-alive server that records requests and passes them to `handler`."""

    def __init__(self):
        self.port = free_port()
        self.handler = reply(body=b"")
        self.requests = []
        self.wires = set()
        self.start()

    def start(self):
        self.listener = socket.create_server((HOST, self.port), backlog=2 * OPEN_STREAMS)
        self.accepting = in_background(self.accept)

    def stop(self):
        self.listener.shutdown(socket.SHUT_RDWR)
        self.accepting.exception()  # Wait for the loop to end.
        self.listener.close()
        self.drop_connections()

    def drop_connections(self):
        for wire in self.wires.copy():
            wire.shutdown()

    def accept(self):
        while True:
            wire = Wire(self.listener.accept()[0])
            self.wires.add(wire)
            in_background(self.serve, wire)

    def serve(self, wire):
        try:
            while True:  # Until a handler hangs up or the peer goes away.
                request = wire.read_head()
                self.requests.append(request)
                self.handler(wire, request)
                wire.requests_served += 1
        finally:
            self.wires.discard(wire)
            wire.close()


class Rig:
    """The proxy, in a process group of its own, and the servers around it."""

    def __init__(self, command):
        self.upstream, self.sink = Upstream(), Upstream()
        self.port = free_port()
        self.clients = []
        self.check_over = threading.Event()
        self.rss_before_bulk = None
        argv = [
            word.replace("{listen}", f"{HOST}:{self.port}").replace(
                "{upstream}", f"http://{HOST}:{self.upstream.port}"
            )
            for word in command
        ]
        env = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("OTEL_EXPORTER_OTLP_")
            and name.lower() not in ("http_proxy", "https_proxy", "all_proxy")
        }
        env["OTEL_EXPORTER_OTLP_ENDPOINT"] = f"http://{HOST}:{self.sink.port}"
        env["OTEL_EXPORTER_OTLP_PROTOCOL"] = "http/protobuf"
        self.log = tempfile.TemporaryFile("a+b")  # noqa: SIM115 (it lives as long as the rig)
        self.process = subprocess.Popen(
            argv,
            env=env,
            start_new_session=True,
            stdin=subprocess.DEVNULL,
            stdout=self.log,
            stderr=self.log,
        )

    def require_running(self):
        require(self.process.poll() is None, f"the proxy exited with status {self.process.returncode}")

    def wait_until_serving(self, seconds):
        self.serve(reply())
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            self.require_running()
            with contextlib.suppress(OSError, EOFError):
                if self.fetch().status == 200:
                    return
            time.sleep(0.05)
        raise Failure(f"no 200 through the proxy within {seconds} s")

    def serve(self, handler):
        """Give the upstream a new handler; return the requests it will see."""
        self.upstream.handler = handler
        self.upstream.requests = []
        return self.upstream.requests

    def connect(self, timeout=IO_SECONDS):
        self.clients.append(Wire(socket.create_connection((HOST, self.port), timeout)))
        return self.clients[-1]

    def fetch(self, *args, **kwargs):
        return self.connect().fetch(*args, **kwargs)

    def forwarded(self, target="/", headers=()):
        """Send a GET and return it as the upstream saw it."""
        seen = self.serve(reply())
        require_equal(f"status of {target!r:.60}", self.fetch("GET", target, headers).status, 200)
        require(seen, "the request did not reach the upstream")
        return seen[-1]

    def end_check(self):
        self.check_over.set()
        self.check_over = threading.Event()
        while self.clients:
            self.clients.pop().close()

    def rss_mib(self):
        pages = 0
        for stat in Path("/proc").glob("[0-9]*/stat"):
            with contextlib.suppress(OSError, IndexError):
                fields = stat.read_bytes().rpartition(b")")[2].split()
                if int(fields[2]) == self.process.pid:
                    pages += int(fields[21])
        return pages * resource.getpagesize() / MIB

    def output(self):
        self.log.seek(0)
        return self.log.read()[-2000:].decode(errors="replace")

    def stop(self):
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(self.process.pid, signal.SIGTERM)
            self.process.wait(1)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
