"""An OTLP/JSON receiver that keeps what it gets."""

import gzip
import json
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from . import eventually


def _value(typed):
    ((kind, value),) = typed.items()
    if kind == "arrayValue":
        return [_value(item) for item in value.get("values", [])]
    return int(value) if kind == "intValue" else value


def _attributes(holder):
    return {pair["key"]: _value(pair["value"]) for pair in holder.get("attributes", [])}


@dataclass
class Span:
    raw: dict = field(repr=False)
    name: str
    attributes: dict
    children: list = field(default_factory=list, repr=False)

    def __getitem__(self, key):
        return self.attributes[key]

    def __contains__(self, key):
        return key in self.attributes

    trace = property(lambda self: self.raw["traceId"])
    id = property(lambda self: self.raw["spanId"])
    parent = property(lambda self: self.raw.get("parentSpanId", ""))
    start = property(lambda self: int(self.raw["startTimeUnixNano"]))
    end = property(lambda self: int(self.raw["endTimeUnixNano"]))
    ms = property(lambda self: (self.end - self.start) / 1e6)
    failed = property(lambda self: self.raw.get("status", {}).get("code") == 2)
    outcome = property(lambda self: self["gpuspan.outcome"])
    links = property(
        lambda self: [(link["traceId"], _attributes(link)) for link in self.raw.get("links", [])]
    )
    events = property(
        lambda self: {event["name"]: _attributes(event) for event in self.raw.get("events", [])}
    )

    def child(self, name):
        (found,) = [child for child in self.children if child.name == name]
        return found


class Sink:
    def __init__(self, port=0):
        self.spans, self.bodies, self.headers, self.resource = [], [], None, None
        self._taken = set()
        # Of the latest export of metrics: each metric by name, its headers, and its resource.
        self.metrics, self.metric_headers, self.metric_resource = {}, None, None
        sink = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                body = gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body
                if self.path.endswith("/metrics"):
                    sink.metric_headers = self.headers
                    sink._receive_metrics(body)
                else:
                    sink.headers = self.headers
                    sink._receive(body)
                self.send_response(200)
                self.send_header("Content-Length", "0")
                self.end_headers()

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", port), Handler)
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        self.environment = {
            "OTEL_TRACES_EXPORTER": None,
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{self._server.server_port}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": "http/json",
            "OTEL_BSP_SCHEDULE_DELAY": 30,
        }

    def _receive(self, body):
        self.bodies.append(body.decode())
        spans = []
        for resource in json.loads(body)["resourceSpans"]:
            self.resource = _attributes(resource["resource"])
            spans += [raw for scope in resource["scopeSpans"] for raw in scope["spans"]]
        self.spans = self.spans + [Span(raw, raw["name"], _attributes(raw)) for raw in spans]

    def _receive_metrics(self, body):
        (resource,) = json.loads(body)["resourceMetrics"]
        self.metric_resource = _attributes(resource["resource"])
        self.metrics = {raw["name"]: raw for scope in resource["scopeMetrics"] for raw in scope["metrics"]}

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def untaken(self):
        """Server spans that no test has asked for."""
        return [span for span in self.spans if span.raw["kind"] == 2 and span.id not in self._taken]

    def forget(self):
        self._taken.update(span.id for span in self.spans)

    def take(self, name=None, trace=None, seconds=20):
        """Waits for the next server span with this name or trace id, and gives it its children."""

        def find():
            matching = (s for s in self.untaken() if name in (None, s.name) and trace in (None, s.trace))
            return next(matching, None)

        span = eventually(find, seconds, lambda: f"wanted {name or trace}, have {self.untaken()}")
        self._taken.add(span.id)
        # Children are sent before their parent.
        self._adopt(span)
        return span

    def _adopt(self, span):
        span.children = [child for child in self.spans if child.parent == span.id]
        for child in span.children:
            self._adopt(child)
