"""For heavy traffic: a sidecar whose spans and rows are counted."""

import contextlib
import gzip
import os
import sqlite3
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from . import eventually


def _varint(data, at):
    value = shift = 0
    while True:
        byte = data[at]
        at += 1
        value |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            return value, at


def _fields(message, number):
    """Of a protobuf message that holds only other messages and text."""
    at = 0
    while at < len(message):
        key, at = _varint(message, at)
        assert key & 7 == 2, f"field {key >> 3} has no length"
        size, at = _varint(message, at)
        if key >> 3 == number:
            yield message[at : at + size]
        at += size


def _count_spans(request):
    scopes = (scope for resource in _fields(memoryview(request), 1) for scope in _fields(resource, 2))
    return sum(1 for scope in scopes for _ in _fields(scope, 2))


class CountingSink:
    """An OTLP/HTTP receiver that only counts spans, and so keeps up with any rate."""

    def __init__(self):
        self.spans = 0
        sink, lock = self, threading.Lock()

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"

            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                if self.path.endswith("/traces"):
                    is_zipped = self.headers["Content-Encoding"] == "gzip"
                    count = _count_spans(gzip.decompress(body) if is_zipped else body)
                    with lock:
                        sink.spans += count
                self.send_response(200)
                self.send_header("Content-Length", "0")
                self.end_headers()

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        self.environment = {
            "OTEL_TRACES_EXPORTER": None,
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{self._server.server_port}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
            "OTEL_BSP_SCHEDULE_DELAY": None,
        }

    def close(self):
        self._server.shutdown()
        self._server.server_close()


class CountedSidecar:
    """gpuspan with its defaults: it exports every span and keeps a history."""

    def __init__(self, rig, upstream_port, options=(), cpus=None, mode="proxy", **environment):
        self.sink = CountingSink()
        rig.callback(self.sink.close)
        environment |= self.sink.environment
        own_cpus = os.sched_getaffinity(0)
        # It counts its CPUs as it starts, so it must inherit them.
        os.sched_setaffinity(0, cpus or own_cpus)
        try:
            self.process = rig.gpuspan(mode, "--upstream", upstream_port, *options, **environment)
        finally:
            os.sched_setaffinity(0, own_cpus)
        self.pid, self.url = self.process.popen.pid, self.process.url
        self._history = rig.folder / "data/history.sqlite"

    def rows(self):
        """Requests in the history."""
        if not self._history.exists():
            return 0
        with contextlib.closing(sqlite3.connect(self._history)) as history:
            sums = "SELECT total(requests) FROM totals WHERE kind = 0 GROUP BY step_ns"
            return int(max((count for (count,) in history.execute(sums)), default=0))

    def count_rows(self):
        """As `rows`, by reading each one, which takes a while."""
        with contextlib.closing(sqlite3.connect(self._history)) as history:
            return history.execute("SELECT count(*) FROM jobs JOIN details USING (id)").fetchone()[0]

    def settle(self, requests, seconds=20):
        """Waits until so many have been exported and stored. Returns whether they were."""
        with contextlib.suppress(AssertionError):
            return eventually(lambda: self.sink.spans >= requests and self.rows() >= requests, seconds)
        return False
