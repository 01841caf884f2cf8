"""A driver that hangs, a wall clock that steps, one CPU, and an exit while everything is stuck."""

import gzip
import json
import os
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from support import TESTS, app_command, eventually, gpu
from support.doubles import IDLE, Nvml
from support.facts import facts
from support.gradio import Session
from support.histories import json_of
from support.listeners import silent
from support.prometheus import page_of, values, wait_for_values
from support.recordings import gpuspan

HOUR = 3600
DRAIN_SECONDS = 25


def request(app, seconds=0.3):
    answer = httpx.get(f"{app.url}/work?sleep={seconds}", timeout=20).raise_for_status()
    return app.sink.take(trace=answer.headers["x-trace-id"])


def assert_nothing_is_lost(app):
    assert set(values(page_of(app), "gpuspan_losses_total")) == {0}


def test_nvml_hangs_as_it_starts_and_in_a_later_call(rig, doubles):
    nvml = Nvml(rig.folder, hung=True)
    app = rig.serve_http(**doubles.environment(nvml))
    for outage in (1, 2):
        with ThreadPoolExecutor() as pool:
            # The second time, the driver stops answering under this request.
            straddling = pool.submit(request, app, 2)
            wait_for_values(app, [1], "http_server_active_requests")
            nvml.set(IDLE, hung=True)
            assert "gpu.time_ms" not in straddling.result()
        eventually(lambda outage=outage: app.output.count("has not answered for 5 s") == outage)
        assert "gpu.device.name" not in request(app)
        wait_for_values(app, [0], "gpuspan_working", gpuspan_part="readings")
        if outage == 1:
            nvml.set(IDLE)
            app.wait_for("available now")
            assert request(app)["gpu.time.method"] == "estimate"
    # Long enough for the watchdog to look again.
    request(app, 6.5)
    assert (app.output.count("no GPU readings"), app.output.count("available now")) == (2, 1)
    app.popen.terminate()
    assert app.popen.wait(5) == 0


class Clock:
    def __init__(self, rig, doubles):
        self._path, self._record = rig.folder / "clock", rig.folder / "record"
        self.environment = {"LD_PRELOAD": doubles.clock, "DOUBLE_CLOCK": self._path}
        self.options = ["--record", self._record]

    def step_to(self, seconds):
        """Returns once the sidecar has seen it."""
        self._path.with_suffix(".draft").write_text(str(seconds))
        self._path.with_suffix(".draft").replace(self._path)
        eventually(
            lambda: abs(facts(self._record, "clock")[-1]["unix_ns"] / 1e9 - time.time() - seconds) < 60
        )


def assert_children_are_inside(span):
    for child in span.children:
        assert span.start <= child.start <= child.end <= span.end, child.name
        assert_children_are_inside(child)


@pytest.mark.parametrize("mode", ["run", "proxy"])
def test_the_wall_clock_steps_while_jobs_run(rig, doubles, mode):
    clock = Clock(rig, doubles)
    environment = doubles.environment(Nvml(rig.folder)) | clock.environment
    app = rig.serve(lambda port: app_command("gradio_app.py", port), mode, clock.options, **environment)
    app.wait_for_app("/config")
    jobs = [gpu.run(app, "nap", "0")]
    # Further than the history is kept, and back.
    for ahead in (40 * 24 * HOUR, 0):
        first, second = Session(app.url), Session(app.url)
        began = time.monotonic()
        traces = [session.join("nap", "3").headers["x-trace-id"] for session in (first, second)]
        with ThreadPoolExecutor() as pool:
            endings = [pool.submit(session.finish) for session in (first, second)]
            endings[0].result()
            # The second has had its time in the queue, and now runs.
            waited = time.monotonic() - began
            clock.step_to(ahead)
            assert endings[1].result()["success"]
        took = time.monotonic() - began
        before, during = (app.sink.take(trace=trace) for trace in traces)
        jobs += [before, during]
        assert 5900 < during.ms <= took * 1000
        assert 2500 < during["gradio.queue_ms"] < waited * 1000 + 500
        assert during.end / 1e9 == pytest.approx(time.time() + ahead, abs=60)
        assert 2900 < during.child("run").ms < during.ms - 2500
        assert_children_are_inside(before)
        assert_children_are_inside(during)
    assert_nothing_is_lost(app)
    app.stop()
    stored = json.loads(gpuspan("requests", "--json", "--data-dir", rig.folder / "data").stdout)
    assert "cannot write the history" not in app.output
    durations = {row["trace_id"]: row["duration_ms"] for row in stored}
    assert (durations[jobs[0].trace], durations[jobs[-1].trace]) == pytest.approx(
        (jobs[0].ms, jobs[-1].ms), abs=0.01
    )


def test_an_incident_stays_with_its_victim_however_the_clock_steps(rig):
    recording = TESTS / "fixtures/recordings/v1-oom-concurrent_requests.jsonl.gz"
    lines = gzip.decompress(recording.read_bytes()).decode().splitlines()
    stepping = []
    for number, line in enumerate(lines):
        if (event := json.loads(line)).get("fact") == "tick":
            step = {"clock": {"unix_ns": event["at"] + number * HOUR * 10**9}}
            stepping.append(json.dumps({"at": event["at"], "fact": step}))
        stepping.append(line)

    def places(lines):
        (rig.folder / "record").write_text("\n".join(lines) + "\n")
        sink = rig.sink()
        assert gpuspan("replay", rig.folder / "record", **sink.environment).returncode == 0
        starts = {span.id: span.start for span in sink.spans}
        assert any(span.name == "gpu out of memory" and span.parent in starts for span in sink.spans)
        return {span.id: (span.start - starts.get(span.parent, span.start), span.ms) for span in sink.spans}

    assert places(stepping) == places(lines)


def test_with_one_cpu_every_job_is_served_and_exact(rig, doubles):
    allowed = os.sched_getaffinity(0)
    # As `taskset` does: what this thread starts inherits it.
    os.sched_setaffinity(0, {min(allowed)})
    try:
        app = gpu.serve(rig, doubles, "13")
    finally:
        os.sched_setaffinity(0, allowed)
    threads = os.listdir(f"/proc/{app.popen.pid}/task")
    assert {len(os.sched_getaffinity(int(thread))) for thread in threads} == {1}
    orders = [("plain", 20, 10), ("steps", 10, 15), ("thread", 10, 20), ("awaiting", 10, 5)]
    with ThreadPoolExecutor(4) as pool, httpx.Client() as http:
        crowd = pool.map(lambda _: http.get(f"{app.url}/config").status_code, range(200))
        for job, (_, count, ms) in zip(gpu.at_once(app, orders), orders, strict=True):
            gpu.assert_exact(job, count, ms)
        assert set(crowd) == {200}
    assert_nothing_is_lost(app)
    app.popen.terminate()
    app.popen.wait(5)


@pytest.mark.parametrize(
    ("mode", "protocol", "status"), [("proxy", "grpc", 0), ("run", "http/protobuf", 143)]
)
def test_sigterm_with_streams_open_a_stalled_collector_and_a_hung_driver(
    rig, doubles, mode, protocol, status
):
    nvml = Nvml(rig.folder)
    stalled = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{silent(rig)}"}
    stalled |= {"OTEL_EXPORTER_OTLP_PROTOCOL": protocol, "OTEL_METRIC_EXPORT_INTERVAL": 100}
    app = rig.serve_http(mode, **stalled, **doubles.environment(nvml))
    app.wait_for("GPU 0")
    httpx.get(app.url)
    wait_for_values(app, [1], "gpuspan_queue_size", gpuspan_kind="spans")
    address = ("127.0.0.1", httpx.URL(app.url).port)
    websocket, heartbeat, kept_alive = (
        rig.enter_context(socket.create_connection(address)) for _ in range(3)
    )
    websocket.sendall(b"GET /socket HTTP/1.1\r\nHost: a\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n")
    heartbeat.sendall(b"GET /gradio_api/heartbeat/abc?sleep=600 HTTP/1.1\r\nHost: a\r\n\r\n")
    kept_alive.sendall(b"GET / HTTP/1.1\r\nHost: a\r\n\r\n")
    assert (websocket.recv(12), kept_alive.recv(12)) == (b"HTTP/1.1 101", b"HTTP/1.1 200")
    with ThreadPoolExecutor() as pool:
        last = pool.submit(httpx.get, f"{app.url}/last?sleep=3", timeout=20)
        wait_for_values(app, [2], "http_server_active_requests")
        app.popen.send_signal(signal.SIGTERM)
        nvml.set(IDLE, hung=True)
        assert last.result().status_code == 200
    assert app.popen.wait(5) == status
    assert "lost so far: 4 spans" in app.output
    assert "panic" not in app.output


@pytest.mark.parametrize(("mode", "status", "outcome"), [("proxy", 0, None), ("run", 143, "crashed")])
def test_a_job_that_outlasts_the_drain_is_cut_off_stored_and_counted(rig, mode, status, outcome):
    stalled = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{silent(rig)}"}
    app = rig.serve(lambda port: app_command("gradio_app.py", port), mode, **stalled)
    app.wait_for_app("/config")
    session = Session(app.url)
    trace = session.join("nap", "600").headers["x-trace-id"]
    with session.listen() as until:
        until("process_starts")
        began = time.monotonic()
        app.popen.send_signal(signal.SIGTERM)
        with pytest.raises(httpx.TransportError):
            until("process_completed")
        assert time.monotonic() - began >= DRAIN_SECONDS
    # It promises 5 s more, and the rest is for a busy machine.
    assert app.popen.wait(began + DRAIN_SECONDS + 7 - time.monotonic()) == status
    assert "still open after 25 s" in app.output
    job = json_of(rig.folder / "data", "show", trace)
    # Behind `proxy` the app goes on, so how the job ends is unknown.
    assert (job["attributes"].get("gpuspan.outcome"), job["attributes"]["gpuspan.incomplete"]) == (
        outcome,
        True,
    )
    assert job["duration_ms"] > DRAIN_SECONDS * 1000
    assert f"lost so far: {1 + len(job['children'])} spans" in app.output


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_a_stalled_endpoint_for_metrics_holds_up_neither_traces_nor_the_page(rig, protocol):
    settings = {"ENDPOINT": f"http://127.0.0.1:{silent(rig)}", "PROTOCOL": protocol, "TIMEOUT": 2000}
    stalled = {f"OTEL_EXPORTER_OTLP_METRICS_{name}": value for name, value in settings.items()}
    app = rig.serve_http(**stalled, OTEL_METRIC_EXPORT_INTERVAL=100)
    for count in range(1, 17):
        request(app)
        wait_for_values(app, [count], "http_server_request_duration_seconds_count")
    wait_for_values(app, [0], "gpuspan_working", gpuspan_part="metric_export")
    wait_for_values(app, [1], "gpuspan_working", gpuspan_part="trace_export")
    app.popen.terminate()
    assert (app.popen.wait(5), app.output.count("cannot send metrics")) == (0, 1)
