"""Too many, too slow and vanishing clients."""

import contextlib
import fcntl
import os
import resource
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import pytest
from support import eventually, rpc
from support.ends import CLOSE, Ends, await_hang_up, reset
from support.processes import Rig
from support.prometheus import admin_port
from support.raw_http import MIB, in_background
from support.shortages import stored_incidents
from support.usage import open_files, peak_mib, resident_mib

IP_MINTTL = 21
HEAD_SECONDS = 120
HISTORY_ENTRIES = 16_384
OOM = b"CUDA error: out of memory"


@pytest.fixture
def ends(rig):
    return Ends(rig)


def go_deaf(wire):
    """Drops every packet for this socket, as when a laptop leaves the network: no reset is sent."""
    # Packets on loopback have a time to live of 64.
    wire.sock.setsockopt(socket.IPPROTO_IP, IP_MINTTL, 255)


def dribble(wire):
    with contextlib.suppress(OSError):
        while True:
            wire.send(b"x")
            time.sleep(1)


@pytest.fixture(scope="module", autouse=True)
def dawdlers():
    """They take two minutes to be found out, which pass while the other tests run."""
    with Rig() as rig:
        ends = Ends(rig)
        ends.since, ends.unfinished = time.monotonic(), {}
        # The second and third could be the start of HTTP/2.
        for start in (b"", b"P", b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", b"GET / HTTP/1.1\r\nHost: "):
            ends.unfinished[start] = ends.connect()
            ends.unfinished[start].send(start)
        in_background(dribble, ends.unfinished[start])
        ends.vanished, ends.quiet = ends.stream("/vanished"), ends.stream("/quiet")
        go_deaf(ends.vanished[0])
        yield ends


def test_five_thousand_open_streams(rig):
    count, (soft, hard) = 5000, resource.getrlimit(resource.RLIMIT_NOFILE)
    assert hard > 2 * count + 500, "This test needs more open files. Raise `ulimit -Hn`."
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    rig.callback(resource.setrlimit, resource.RLIMIT_NOFILE, (soft, hard))
    ends = Ends(rig)
    before, files = resident_mib(ends.proxy), open_files(ends.proxy)

    def typical_ms():
        def one():
            started = time.monotonic()
            ends.exchange("GET", "/well", b"", b"{}")
            return (time.monotonic() - started) * 1000

        return sorted(one() for _ in range(21))[10]

    alone_ms = typical_ms()
    streams = [ends.stream("/v1/chat/completions", "POST") for _ in range(count)]
    for number, (client, app) in enumerate(streams):
        app.send_chunk(event := b'data: {"choices":[{"text":"%d"}]}\n\n' % number)
        assert next(client.pieces) == event
    eventually(lambda: ends.figure("http_server_active_requests") == count)
    among_ms, each_kib = typical_ms(), (peak_mib(ends.proxy) - before) * 1024 / count
    print(f"{each_kib:.0f} KiB a stream; a request takes {among_ms:.1f} ms, and {alone_ms:.1f} ms alone")
    assert each_kib < 60
    assert among_ms < 10 * alone_ms + 50
    ends.assert_serves()

    for client, app in streams:
        app.send_chunk(b"data: [DONE]\n\n")
        app.send_chunk(b"")
        assert b"".join(client.pieces) == b"data: [DONE]\n\n"
        client.close()
    traces = {client.trace for client, _ in streams}
    eventually(lambda: traces <= {span.trace for span in ends.sink.spans}, 60)
    assert {span.outcome for span in ends.sink.untaken()} == {"ok"}
    assert ends.figure("gpuspan_losses_total") == 0
    eventually(lambda: open_files(ends.proxy) < files + 10)


def test_when_files_run_out_new_requests_are_refused_and_the_rest_goes_on(rig):
    ends = Ends(rig, files=256)
    streams = [ends.stream("/held") for _ in range(60)]
    waiting = [ends.connect() for _ in range(300)]
    # The first was let in, and there is no room for its way to the app. The last was not let in.
    turned_away = waiting[-1].read_response()
    refused = waiting[0].fetch()
    for answer in (refused, turned_away):
        assert (answer.status, answer.header("retry-after")) == (503, "2")
        assert b"too many open connections" in answer.body
    span = ends.sink.take(trace=refused.header("x-trace-id"))
    assert (span["http.response.status_code"], span["error.type"]) == (503, "upstream_unreachable")
    assert span.failed
    ends.proxy.wait_for(r"open files.* `ulimit -Hn` \(64 so far\)", seconds=10)
    assert httpx.get(f"http://127.0.0.1:{admin_port(ends.proxy)}/healthz").text == "ok\n"
    for client, app in streams:
        app.send_chunk(b"data: more\n\n")
        assert next(client.pieces) == b"data: more\n\n"

    for client in waiting:
        client.close()
    eventually(lambda: open_files(ends.proxy) < 180)
    ends.assert_serves()


def test_a_reader_that_stalls_holds_the_app_back_and_then_gets_everything(ends):
    client, app = ends.stream("/fast")
    before, event, sent = resident_mib(ends.proxy), b"data: %b\n\n" % (b"x" * 8000), 0
    chunk = b"%x\r\n%b\r\n" % (len(event), event)
    app.sock.settimeout(2)
    with pytest.raises(TimeoutError):
        while sent < 256 * MIB:
            sent += app.sock.send(chunk[sent % len(chunk) :])
    ends.assert_serves()
    assert peak_mib(ends.proxy) - before < 10
    app.sock.settimeout(30)
    in_background(app.send, chunk[sent % len(chunk) :] + b"0\r\n\r\n")
    assert b"".join(client.pieces) == event * (sent // len(chunk) + 1)
    assert ends.sink.take(trace=client.trace).outcome == "ok"


def test_resets_in_mid_upload_and_mid_answer_reach_the_app_and_leave_nothing(ends):
    files, traces = open_files(ends.proxy), []
    for _ in range(50):
        client, app = ends.ask("POST", "/v1/chat/completions", [("Content-Length", MIB)])
        client.send(b'{"model": "m", "messages": "')
        app.read(5)
        reset(client)
        with pytest.raises((EOFError, ConnectionError)):
            app.read_body(app.request)
        traces.append(client.trace)

        client, app = ends.stream("/v1/chat/completions", "POST")
        app.send_chunk(b'data: {"choi')
        next(client.pieces)
        reset(client)
        await_hang_up(app)
        traces.append(client.trace)
    assert {ends.sink.take(trace=trace).outcome for trace in traces} == {"abandoned"}
    eventually(lambda: ends.figure("http_server_active_requests") == 0)
    eventually(lambda: open_files(ends.proxy) < files + 5)
    ends.assert_serves()


@pytest.mark.parametrize(
    ("head", "status"),
    [
        (b"GET / HTTP/1.1\r\nCookie: " + b"x" * MIB, 431),
        (b"GET / HTTP/1.1\r\n" + b"".join(b"h%d: x\r\n" % n for n in range(257)) + b"\r\n", 431),
        (b"GET /" + b"x" * 65_535 + b" HTTP/1.1\r\n\r\n", 414),
        (b"POST / HTTP/1.1\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\n", 400),
        (b"\x16\x03\x01\x02\x00\x01\x00\x01\xfc\x03\x03", 400),
    ],
    ids=["endless head", "many headers", "long target", "two lengths", "TLS"],
)
def test_past_a_protocol_limit_the_refusal_does_not_wait_for_more(ends, head, status):
    client = ends.connect()
    in_background(client.send, head)
    assert client.read_head().status == status
    ends.assert_serves()


def test_heads_just_within_the_limits_pass_both_ways(ends):
    headers = [(f"x-{number}", "x" * 900) for number in range(250)]
    client, app = ends.ask("GET", "/" + "x" * 16_000, headers)
    app.respond(200, [*headers, CLOSE])
    for message in (app.request, client.read_response()):
        assert [header for header in message.headers if header[0][2:].isdigit()] == headers


def test_calls_to_an_app_that_drops_packets_fail_together(rig):
    # With its backlog full, a listener lets each further attempt go unanswered.
    listener = rig.enter_context(socket.create_server(("127.0.0.1", 0), backlog=0))
    rig.enter_context(socket.create_connection(listener.getsockname()))
    call = rpc.connect(rig, rig.gpuspan("proxy", "--upstream", listener.getsockname()[1])).unary_unary(
        "/a.B/C"
    )

    def status(_):
        with pytest.raises(grpc.RpcError) as raised:
            call(b"", timeout=28)
        return raised.value.code()

    with ThreadPoolExecutor(5) as callers:
        assert set(callers.map(status, range(5))) == {grpc.StatusCode.UNAVAILABLE}


def unread_pipe(rig):
    """A recording to it stalls the pipeline, as a hung disk would."""
    os.mkfifo(path := rig.folder / "record")
    rig.callback(os.close, recording := os.open(path, os.O_RDONLY | os.O_NONBLOCK))
    fcntl.fcntl(recording, fcntl.F_SETPIPE_SZ, 16_384)
    return path


def flood(ends, count):
    """Takes the app away, and sends so many requests. Each refusal makes two events."""
    ends.listener.close()
    client = ends.connect()
    in_background(client.send, b"GET / HTTP/1.1\r\nHost: a\r\n\r\n" * count)
    assert {client.read_response().status for _ in range(count)} == {502}


def flood_served(ends, count):
    """The history keeps only one refusal a minute, so these are answered."""

    def answer_all(app):
        while True:
            app.respond(body=b"")
            app.read_head()

    def accept_all():
        while True:
            in_background(answer_all, ends.accept())

    in_background(accept_all)
    client = ends.connect()
    in_background(client.send, b"GET /well HTTP/1.1\r\nHost: a\r\n\r\n" * count)
    assert {client.read_response().status for _ in range(count)} == {200}


def test_when_the_queue_of_events_overflows_the_loss_is_counted_and_no_job_is_left_open(rig):
    path, count = unread_pipe(rig), 35_000
    ends = Ends(rig, GPUSPAN_RECORD=path, OTEL_TRACES_SAMPLER="parentbased_always_off")
    client, app = ends.stream("/held")
    flood(ends, count)
    app.send_chunk(b"")
    assert list(client.pieces) == []

    rig.start(["sh", "-c", 'exec cat "$0" >/dev/null', path])
    assert ends.sink.take(trace=client.trace, seconds=90).outcome == "ok"
    lost = eventually(lambda: ends.figure("gpuspan_losses_total", gpuspan_kind="events"))
    ends.proxy.wait_for(r"lost so far: .* [1-9]\d* events in the sidecar")
    eventually(lambda: ends.figure("http_server_active_requests") == 0)
    assert ends.figure("http_server_request_duration_seconds_count") >= count + 2 - lost


def test_a_recording_that_has_stalled_does_not_hold_up_the_exit(rig):
    ends = Ends(rig, GPUSPAN_RECORD=unread_pipe(rig))
    flood(ends, 10_000)
    ends.proxy.popen.terminate()
    # It promises 5 s, and the rest is for a busy machine.
    assert ends.proxy.popen.wait(7) == 0
    assert "a pipe given to --record" in ends.proxy.output
    ends.proxy.wait_for(r"lost so far: .* [1-9]\d* events in the sidecar")


def test_when_the_queue_of_the_history_overflows_the_loss_is_counted_and_an_incident_still_waits(rig):
    (rig.folder / "data").mkdir()
    (damaged := rig.folder / "data/history.sqlite").write_bytes(b"\xa5" * 4096)
    ends = Ends(rig, OTEL_TRACES_SAMPLER="parentbased_always_off")
    client, app = ends.ask()
    flood_served(ends, HISTORY_ENTRIES + 100)
    # The first request of `Ends` waits too.
    eventually(lambda: ends.figure("gpuspan_losses_total", gpuspan_kind="history") >= 101)
    ends.proxy.wait_for(r"lost so far: .* [1-9]\d* rows of history")
    assert ends.figure("gpuspan_queue_size", gpuspan_kind="history") == HISTORY_ENTRIES

    app.start_response(500, [CLOSE, ("Content-Length", len(OOM))])
    app.send(OOM)
    eventually(lambda: ends.figure("gpuspan_queue_size", gpuspan_kind="history") > HISTORY_ENTRIES)
    damaged.unlink()
    ends.proxy.wait_for("being written again")
    assert [incident["trace_id"] for incident in stored_incidents(rig)] == [client.trace]


def test_slow_heads_and_silently_vanished_clients_are_let_go_and_a_quiet_stream_is_not(dawdlers):
    dawdlers.assert_serves()
    for wire in [*dawdlers.unfinished.values(), dawdlers.vanished[1]]:
        wire.sock.settimeout(max(dawdlers.since + HEAD_SECONDS + 30 - time.monotonic(), 5))
        await_hang_up(wire)
        assert time.monotonic() - dawdlers.since > HEAD_SECONDS - 5
    assert dawdlers.sink.take(trace=dawdlers.vanished[0].trace).outcome == "abandoned"
    client, app = dawdlers.quiet
    app.send_chunk(b"data: at last\n\n")
    assert next(client.pieces) == b"data: at last\n\n"
