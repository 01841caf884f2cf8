"""`--guard` with the real allocator of PyTorch, in scenes with one right outcome."""

import json
import os
import signal
import time

import httpx
import pytest
from support import GPUSPAN, app_command, gpu
from support.gradio import Session
from support.processes import Rig
from support.recordings import gpuspan
from support.shortages import PYTHONS, exported_incident, holding, job, serve, stored_incidents, submit


@pytest.fixture(scope="module", params=["2.5", "newest", gpu.REAL])
def shared(request, doubles):
    with Rig() as rig:
        yield serve(rig, doubles, request.param, options=["--guard", "--record", rig.folder / "events"])


@pytest.fixture
def app(shared):
    yield shared
    # On a real card, its cache would also be in the way of the tests that start an app of their own.
    submit(shared, "reset", 0)


def waiting(app, name, share):
    """Starts a job, and returns once it has waited for a while."""
    session = Session(app.url)
    session.trace = session.join(name, share).headers["x-trace-id"]
    admin = app.wait_for(r"health check on (\S+)healthz")[1]

    def has_waited():
        jobs = httpx.get(f"{admin}api/live").json()["jobs"]
        lanes = [lane for job in jobs if job["trace_id"] == session.trace for lane in job.get("guarded", [])]
        return sum(lane[2] for lane in lanes) > 300

    app.wait_until(has_waited, 20)
    return session


def assert_saved(app, session, blocker):
    assert session.finish()["success"]
    span = app.sink.take(trace=session.trace)
    assert (span["gpuspan.guard.prevented"], span["gpuspan.outcome"]) == (True, "ok")
    assert 300 < span["gpuspan.guard.wait_ms"] < span.ms
    (child,) = [child for child in span.children if child.name == "guard wait"]
    for links in (span.links, child.links):
        assert [trace for trace, link in links if link["gpuspan.link.kind"] == "guard"] == [blocker]
    assert session.trace not in json.dumps(stored_incidents(app.rig))
    return span


def assert_gave_way(app, span, reason, words):
    assert (span["error.type"], span["gpuspan.guard.gave_way"]) == ("gpu_out_of_memory", reason)
    assert "gpuspan.guard.prevented" not in span
    assert words in span["gpuspan.incident.explanation"]


@pytest.mark.parametrize("function", ["take", "take_by_worker"])
def test_an_allocation_waits_for_the_job_that_holds_the_memory(app, function):
    with holding(app, "hog", 0.7) as hog:
        session = waiting(app, function, 0.3)
    assert_saved(app, session, hog)
    app.wait_for(f"prevented an out-of-memory error: gradio {function} waited .* held by gradio hog")
    data = ["--data-dir", app.rig.folder / "data"]
    app.wait_until(
        lambda: "waiting for GPU memory behind hog" in gpuspan("show", session.trace, *data).stdout
    )
    findings = json.loads(gpuspan("report", "--json", *data).stdout)["findings"]
    (finding,) = [found for found in findings if found["sentence"].endswith(f"error in {function}.")]
    assert "concurrency_limit=3;" in finding["next_step"], finding
    metrics = httpx.get(app.wait_for(r"health check on (\S+)healthz")[1] + "metrics").text
    assert f'gpuspan_function_guard_prevented_total{{gpuspan_function="{function}"}} 1' in metrics


def test_a_memory_fraction_is_waited_for_too(app):
    submit(app, "limit", 0.4)
    with holding(app, "hog", 0.3) as hog:
        session = waiting(app, "hide", 0.2)
        assert_gave_way(app, job(app, "grow", 0.5), "no_room", "held too little")
    span = assert_saved(app, session, hog)
    assert span["gpuspan.guard.room_bytes"] / span["gpu.device.memory.total_bytes"] < 0.4


def test_a_request_too_big_for_the_card_fails_promptly_with_pytorchs_own_error_and_harms_nobody(app):
    with holding(app, "hog", 0.3):
        span = job(app, "grow", 0.96)
    assert_gave_way(app, span, "no_room", "held too little to make room")
    print(f"it failed after {span.ms:.0f} ms")
    assert span["gpuspan.guard.wait_ms"] < 2000
    assert exported_incident(app, span.trace)["gpu.oom.cause"] == "own_demand"
    assert "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate" in app.output


def test_nobody_waits_for_a_leak(app):
    submit(app, "keep", 0.7)
    span = job(app, "take", 0.3)
    assert_gave_way(app, span, "no_room", "had finished but still held")
    assert span["gpuspan.guard.wait_ms"] < 2000


def test_another_exception_of_the_allocator_passes_through(app):
    card = job(app, "take", 0.001)["gpu.device.memory.total_bytes"]
    span = job(app, "take", 2**61 / card)
    assert "more than 1EB" in app.output
    assert (span["gpuspan.outcome"], "gpuspan.guard.wait_ms" in span) == ("error", False)


@pytest.mark.parametrize(
    ("function", "reason", "words"),
    [("take_on_loop", "event_loop", "async def"), ("take_with_gil", "gil", "GIL")],
)
def test_a_thread_that_would_stop_the_others_gives_way(app, function, reason, words):
    with holding(app, "hog", 0.7):
        span = job(app, function, 0.3)
    assert_gave_way(app, span, reason, words)
    assert span["gpuspan.guard.wait_ms"] < 2000


def test_when_all_wait_exactly_one_gives_way(app):
    sessions, before = [Session(app.url) for _ in range(3)], app.output.count("take_twice is holding")
    shares = (0.25, 0.3, 0.26)
    traces = [
        each.join("take_twice", share).headers["x-trace-id"]
        for each, share in zip(sessions, shares, strict=True)
    ]
    app.wait_until(lambda: app.output.count("take_twice is holding") == before + 3)
    submit(app, "release", 0)
    assert [session.finish()["success"] for session in sessions] == [True, False, True]
    assert_gave_way(app, app.sink.take(trace=traces[1]), "all_waiting", "so one gave way")


@pytest.mark.parametrize("function", ["behind_lock", "behind_worker"])
def test_nobody_waits_for_a_job_that_is_stuck_behind_it(app, function):
    first, second, before = Session(app.url), Session(app.url), app.output.count("take_twice is holding")
    trace = first.join(function, 0.2).headers["x-trace-id"]
    app.wait_until(lambda: app.output.count("take_twice is holding") > before)
    second.join(function, 0.4)
    live = app.wait_for(r"health check on (\S+)healthz")[1] + "api/live"
    app.wait_until(lambda: sum(bool(job["memory_bytes"]) for job in httpx.get(live).json()["jobs"]) == 2)
    submit(app, "release", 0)
    assert [first.finish()["success"], second.finish()["success"]] == [False, True]
    span = app.sink.take(trace=trace)
    assert_gave_way(app, span, "all_waiting", "so one gave way")
    assert span["gpuspan.guard.wait_ms"] < 2000


@pytest.mark.timeout(90)
def test_a_shared_task_outlives_the_failure_that_it_passes_on(app):
    assert [job(app, "by_shared_task", share).outcome for share in (0.1, 2, 0.1)] == ["ok", "error", "ok"]


def test_a_waiter_whose_client_leaves_stops_waiting(app):
    with holding(app, "hog", 0.7):
        session = waiting(app, "hide", 0.31)
        with session.listen() as until:
            until("process_starts")
        span = app.sink.take(trace=session.trace)
    assert (span.outcome, span["gpuspan.guard.gave_way"]) == ("abandoned", "client_left")


def test_a_recording_gives_the_same_figures(app):
    with holding(app, "hog", 0.7) as hog:
        session = waiting(app, "take", 0.3)
    span = assert_saved(app, session, hog)

    def replayed():
        done = gpuspan("replay", "--json", app.rig.folder / "events")
        return [row["attributes"] for row in json.loads(done.stdout) if row["trace_id"] == session.trace]

    app.wait_until(lambda: replayed() == [span.attributes], 10)


@pytest.mark.parametrize("torch", ["2.5", gpu.REAL])
def test_expandable_segments_and_the_timeout(rig, doubles, torch):
    options, setting = ["--guard", "--guard-timeout", "4"], "expandable_segments:True"
    app = serve(rig, doubles, torch, options=options, PYTORCH_CUDA_ALLOC_CONF=setting)
    with holding(app, "hog", 0.7) as hog:
        late = job(app, "disguise", 0.3)
        session = waiting(app, "take", 0.3)
    assert_saved(app, session, hog)
    assert_gave_way(app, late, "timeout", "--guard-timeout")
    assert late["gpuspan.guard.wait_ms"] == pytest.approx(4000, abs=500)


@pytest.mark.parametrize("device", ["13", gpu.REAL])
def test_an_app_that_calls_the_driver_itself_waits(rig, doubles, device):
    app = rig.serve(
        lambda port: app_command("failing_app.py", port),
        options=["--guard"],
        **gpu.gpu_environment(rig, doubles, device),
    )
    app.wait_for("Running on")
    app.rig, card = rig, job(app, "allocate", "1 0")["gpu.device.memory.total_bytes"] / 2**30
    hog = Session(app.url).join("allocate_too", f"{card * 0.7} 4").headers["x-trace-id"]
    app.wait_until(lambda: app.output.count("napping") == 2)
    assert_saved(app, waiting(app, "allocate", f"{card * 0.4} 0"), hog)


@pytest.mark.parametrize("torch", ["2.5", gpu.REAL])
def test_waiters_go_on_when_the_sidecar_hangs_and_when_it_dies(rig, doubles, torch):
    app = serve(rig, doubles, torch, options=["--guard"], apart=True)
    hog = Session(app.url)
    hog.join("hog", 0.7)
    app.process.wait_for("hog is holding")
    for count, (blow, seconds) in enumerate([(signal.SIGSTOP, 4), (signal.SIGKILL, 1.5)], 1):
        waiting(app, "announce", 0.3)
        os.kill(app.popen.pid, blow)
        struck = time.monotonic()
        app.process.wait_until(lambda count=count: app.process.output.count("there was no room") == count, 20)
        print(f"it went on {time.monotonic() - struck:.2f} s after {blow.name}")
        assert time.monotonic() - struck < seconds
        if blow == signal.SIGSTOP:
            os.kill(app.popen.pid, signal.SIGCONT)
            job(app, "take", 0.001)
    assert Session(app.app_url).join("take", 0.1).status_code == 200


GREEN = """
from gevent import monkey, sleep
monkey.patch_all()
import torch
torch.empty(1, device=0)
sleep(0.2)
print("it ran")
"""


UNKNOWN = "import torch; torch.version.__version__ = '2.99.0'; torch.empty(1, device=0); print('it ran')"


@pytest.mark.parametrize(("code", "stays_out"), [(GREEN, False), (UNKNOWN, True)], ids=["gevent", "unknown"])
def test_an_app_goes_on_under_gevent_and_with_an_unknown_pytorch(rig, doubles, code, stays_out):
    python = ["env", f"LD_PRELOAD={doubles.runtime}", PYTHONS["2.5"], "-c", code]
    app = rig.start([GPUSPAN, "exec", "--guard", "--", *python], **gpu.gpu_environment(rig, doubles, "13"))
    assert (app.popen.wait(60), "it ran" in app.output) == (0, True)
    assert ("cannot make PyTorch's allocations wait: it knows PyTorch 2.5 to" in app.output) == stays_out


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--guard", "--timing", "off"], "Use --timing events"),
        (["--guard-timeout", "0"], "give seconds from"),
    ],
)
def test_options_that_cannot_work_are_refused(options, words):
    done = gpuspan("run", *options, "--", "true")
    assert (done.returncode != 0, words in done.stderr) == (True, True), done.stderr
