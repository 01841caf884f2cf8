"""Export to a collector that is down, slow or refusing."""

import asyncio
import re
import socket
import time
from collections import Counter
from email.utils import formatdate
from itertools import pairwise

import httpx
import pytest
from support import TESTS, eventually
from support.collector import Collector, Reply
from support.prometheus import page_of, values, wait_for_values
from support.recordings import gpuspan

PROTOCOLS = ["http/protobuf", "http/json", "grpc"]
WHISPER = TESTS / "fixtures/recordings/v1-whisper.jsonl.gz"
OOM = "CUDA out of memory. Tried to allocate 20.00 GiB"
RATE, SECONDS = 200, 60
# With no reply, nothing listens.
OUTAGES = {
    "down": ("http/protobuf", None),
    "down, gRPC": ("grpc", None),
    "slow": ("http/protobuf", Reply(delay=6)),
    "slower than the timeout": ("http/protobuf", Reply(504, delay=15)),
    "slower than the timeout, gRPC": ("grpc", Reply("UNAVAILABLE", delay=15)),
    "429": ("http/json", Reply(429, hint=7)),
    "503": ("http/protobuf", Reply(503)),
    "UNAVAILABLE": ("grpc", Reply("UNAVAILABLE")),
    "RESOURCE_EXHAUSTED": ("grpc", Reply("RESOURCE_EXHAUSTED", hint=7)),
}


def trace_of(app, **query):
    return httpx.get(app.url, params=query).headers["x-trace-id"]


def lost(app):
    return values(page_of(app), "gpuspan_losses_total", gpuspan_kind="spans")


async def load(upstream, apps):
    """Plays the app too, as cheaply as Python can. Returns the trace ids that each sidecar gave out."""

    async def answer(reader, writer):
        while line := await reader.readline():
            if line == b"\r\n":
                writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")
        writer.close()

    async def ask(app):
        reader, writer = await asyncio.open_connection("127.0.0.1", httpx.URL(app.url).port)
        began, traces = time.monotonic(), []
        while len(traces) < RATE * SECONDS:
            await asyncio.sleep(began + len(traces) / RATE - time.monotonic())
            writer.write(b"GET / HTTP/1.1\r\nHost: a\r\n\r\n")
            head = (await reader.readuntil(b"\r\n\r\n")).decode()
            assert head.startswith("HTTP/1.1 200")
            traces.append(re.search(r"(?i)x-trace-id: (\w+)", head)[1])
        writer.close()
        return traces

    server = await asyncio.start_server(answer, sock=upstream)
    try:
        return await asyncio.gather(*map(ask, apps))
    finally:
        server.close()


def test_every_span_arrives_after_a_minute_of_any_outage(rig):
    upstream = rig.enter_context(socket.create_server(("127.0.0.1", 0)))
    options, collectors, apps = ["--upstream", upstream.getsockname()[1], "--history-size", 0], {}, {}
    for name, (protocol, reply) in OUTAGES.items():
        collector = collectors[name] = Collector(rig, protocol, reply)
        if reply:
            collector.start()
        settings = {**collector.environment, "OTEL_BSP_SCHEDULE_DELAY": None}
        apps[name] = rig.gpuspan("proxy", *options, **settings)
    traces = dict(zip(apps, asyncio.run(load(upstream, apps.values())), strict=True))

    for name, (_, reply) in OUTAGES.items():
        collector = collectors[name]
        (waiting,) = values(page_of(apps[name]), "gpuspan_queue_size", gpuspan_kind="spans")
        assert waiting > (0 if name == "slow" else 0.9 * RATE * SECONDS), name
        # It backs off, and for as long as it is asked to.
        assert len(collector.tries) < 10 + (time.monotonic() - min(collector.tries, default=0)) / 3, name
        if reply and reply.hint:
            assert min(later - at for at, later in pairwise(collector.tries)) >= reply.hint, name
        collector.reply = Reply()
        if not reply:
            collector.start()
    for name, app in apps.items():
        eventually(
            lambda name=name: len(collectors[name].spans) >= RATE * SECONDS, 60, lambda name=name: name
        )
        wait_for_values(app, [0], "gpuspan_queue_size", gpuspan_kind="spans")
        assert (sorted(collectors[name].traces) == sorted(traces[name]), lost(app)) == (True, [0]), name
        said = [app.output.count(words) for words in ("cannot export to", "works again")]
        assert said == [int(name != "slow")] * 2, name


def test_past_the_bound_the_oldest_ordinary_traces_go_and_incidents_stay(rig):
    collector = Collector(rig, reply=Reply(503)).start()
    app = rig.serve_http(
        **collector.environment, OTEL_BSP_MAX_QUEUE_SIZE=20, OTEL_BSP_MAX_EXPORT_BATCH_SIZE=5
    )
    victim = trace_of(app, status=500, text=OOM)
    wait_for_values(app, [2], "gpuspan_queue_size", gpuspan_kind="spans")
    ordinary = [trace_of(app) for _ in range(50)]
    app.wait_for(ordinary[-1])
    app.wait_for(r"lost so far: [1-9]\d* spans")
    collector.reply = Reply()
    wait_for_values(app, [0], "gpuspan_queue_size", gpuspan_kind="spans")
    assert sorted(name for _, name in collector.spans[:2]) == ["GET /", "gpu out of memory"]
    kept = [trace for trace, _ in collector.spans[2:]]
    assert (victim in collector.traces[:2], kept, 10 < len(kept) < 25) == (True, ordinary[-len(kept) :], True)
    wait_for_values(app, [50 - len(kept)], "gpuspan_losses_total", gpuspan_kind="spans")


@pytest.mark.parametrize(
    ("protocol", "refusal"),
    [
        ("http/protobuf", 400),
        ("http/json", 500),
        ("grpc", "INVALID_ARGUMENT"),
        ("grpc", "RESOURCE_EXHAUSTED"),
    ],
)
def test_a_batch_that_is_refused_for_good_is_counted_and_the_next_goes_on(rig, protocol, refusal):
    collector = Collector(rig, protocol, Reply(refusal)).start()
    app = rig.serve_http(**collector.environment)
    trace_of(app)
    app.wait_for("cannot export to .*spans are lost")
    app.wait_for("lost so far: 1 spans")
    collector.reply = Reply()
    trace = trace_of(app)
    app.wait_for("works again")
    assert (collector.traces, len(collector.tries)) == ([trace], 2)
    wait_for_values(app, [1], "gpuspan_losses_total", gpuspan_kind="spans")


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_spans_that_are_rejected_from_a_batch_are_counted_and_not_sent_again(rig, protocol):
    collector = Collector(rig, protocol, Reply(rejected=2)).start()
    app = rig.serve_http(
        **collector.environment, OTEL_BSP_MAX_EXPORT_BATCH_SIZE=5, OTEL_BSP_SCHEDULE_DELAY=60_000
    )
    for _ in range(10):
        trace_of(app)
    wait_for_values(app, [4], "gpuspan_losses_total", gpuspan_kind="spans")
    assert (len(collector.spans), len(collector.tries)) == (6, 2)
    assert app.output.count("rejects some spans: too old") == 1


def test_a_date_in_retry_after_is_obeyed(rig):
    collector = Collector(rig).start()
    app = rig.serve_http(**collector.environment)
    due = time.monotonic() + 4
    collector.reply = Reply(503, hint=formatdate(time.time() + 5, usegmt=True))
    trace = trace_of(app)
    eventually(lambda: collector.tries)
    collector.reply = Reply()
    eventually(lambda: collector.traces == [trace])
    assert collector.tries[1] >= due


def test_a_first_refusal_that_asks_for_a_long_pause_is_told_at_once(rig):
    collector = Collector(rig, reply=Reply(429, hint=300)).start()
    app = rig.serve_http(**collector.environment)
    trace_of(app)
    app.wait_for("cannot export to .*429.*spans wait", 20)
    app.wait_for(trace_of(app), 20)
    wait_for_values(app, [0], "gpuspan_working", gpuspan_part="trace_export")
    assert len(collector.tries) == 1


def test_headers_and_gzip_reach_a_grpc_collector(rig):
    collector = Collector(rig, "grpc").start()
    address = collector.environment["OTEL_EXPORTER_OTLP_ENDPOINT"].removeprefix("http://")
    settings = {"ENDPOINT": address, "INSECURE": "true", "HEADERS": "x-key=a%20b", "COMPRESSION": "gzip"}
    own = {f"OTEL_EXPORTER_OTLP_TRACES_{name}": value for name, value in settings.items()}
    trace = trace_of(rig.serve_http(**collector.environment, **own))
    eventually(lambda: collector.traces == [trace])
    assert collector.metadata["x-key"] == "a b"


def test_the_exit_does_not_sit_out_a_backoff(rig):
    collector = Collector(rig, reply=Reply(503)).start()
    app = rig.serve_http(**collector.environment)
    trace = trace_of(app)
    # The pause after the seventh is longer than the exit waits.
    eventually(lambda: len(collector.tries) == 7)
    collector.reply = Reply()
    assert (app.stop(), collector.traces, "lost so far" in app.output) == (0, [trace], False)


def test_a_replay_waits_for_a_slow_collector_and_fails_with_one_that_is_down(rig):
    quick, slow = Collector(rig).start(), Collector(rig, reply=Reply(delay=0.02)).start()
    assert gpuspan("replay", WHISPER, **quick.environment).returncode == 0
    small = {"OTEL_BSP_MAX_QUEUE_SIZE": 200, "OTEL_BSP_MAX_EXPORT_BATCH_SIZE": 7}
    assert gpuspan("replay", WHISPER, **slow.environment, **small).returncode == 0
    assert (Counter(slow.spans), len(slow.tries) >= len(slow.spans) / 7) == (Counter(quick.spans), True)
    done = gpuspan("replay", WHISPER, **Collector(rig).environment)
    assert (done.returncode, f"{len(quick.spans)} spans did not reach" in done.stderr) == (1, True)
