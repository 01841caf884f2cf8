"""`--guard` under load, and the jobs that it holds back before they start."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from support import GPUSPAN, app_command, eventually, gpu
from support.crowds import crowd, peaks
from support.gradio import Session, python_of
from support.shortages import PYTHONS, job, serve

TORCHES = pytest.mark.parametrize("torch", ["2.5", gpu.REAL])
EXPANDED = "the guard has turned on PyTorch's expandable_segments"


@TORCHES
def test_a_crowd_loses_none_that_it_loses_unguarded(rig, doubles, torch):
    bare = serve(rig, doubles, torch)
    results, _ = crowd(bare, "at_once", peaks(40))
    assert list(results.values()).count(False) >= 2
    bare.wait_for("Try the option --guard")
    bare.stop()
    app = serve(rig, doubles, torch, options=["--guard", "--history-size", 0])
    results, _ = crowd(app, "at_once", peaks(40))
    assert all(results.values())
    assert EXPANDED in app.output
    assert any("gpuspan.guard.prevented" in app.sink.take(trace=trace) for trace in results)


@TORCHES
def test_jobs_that_grow_in_steps_are_held_in_the_queue_by_what_the_history_has_of_them(rig, doubles, torch):
    before = serve(rig, doubles, torch, options=["--guard"])

    def held_share(share):
        taught = job(before, "in_steps", "x" * int(share * 10_000))
        return taught["gpuspan.guard.held_bytes"] / taught["gpu.memory.peak_bytes"]

    for share in (0.1, 0.3, 0.5):
        held_share(share)
    # On a busy host, the probe can miss a step that lasts a tenth of a second.
    assert any(held_share(0.7) == pytest.approx(0.75) for _ in range(3))
    before.stop()

    app = serve(rig, doubles, torch, options=["--guard"])
    sessions = [Session(app.url) for _ in range(3)]
    traces = [
        session.join("in_steps", text).headers["x-trace-id"]
        for session, text in zip(sessions, ("s" * 7000, "x" * 7000, "x" * 900), strict=True)
    ]
    with sessions[1].listen() as until:
        assert until("estimation")["rank"] is not None
        assert until("process_completed")["success"]
    assert sessions[0].finish()["success"] and sessions[2].finish()["success"]
    first, second, small = (app.sink.take(trace=trace) for trace in traces)
    assert 1000 < second["gpuspan.guard.hold_ms"] <= second["gradio.queue_ms"]
    assert next(trace for trace, link in second.links if link["gpuspan.link.kind"] == "guard") == first.trace
    assert "gpuspan.guard.wait_ms" not in first
    # It may be held for a moment, until its join has been answered and its size is known.
    assert small.end < first.child("run").end < second.child("run").end
    assert "gradio.queue.blocker.name" not in second

    results, seconds = crowd(app, "in_steps", peaks(200 if app.is_real else 100))
    spans = [app.sink.take(trace=trace) for trace in results]
    waits = sum(
        span.attributes.get("gpuspan.guard.wait_ms", 0) - span.attributes.get("gpuspan.guard.hold_ms", 0)
        for span in spans
    )
    working = sum(child.ms for span in spans for child in span.children if child.name == "run") - waits
    failed, speed = list(results.values()).count(False), working / 1000 / seconds
    print(
        f"{failed} of {len(results)} failed, in {seconds:.1f} s: {speed:.2f} times as fast as one at a time"
    )
    assert failed <= len(results) / 100
    assert speed > 1.4


def test_a_model_whose_small_tensors_pin_its_large_ones_loses_none_once_it_is_known(rig, doubles):
    app = serve(rig, doubles, "2.5", ["--guard"], "attention_app.py", ROOM_GIB=5)
    # The long one first leaves large blocks in the cache, for the threads' workspaces to pin.
    assert job(app, "recognize", "x" * 14_000).outcome == "ok"
    assert EXPANDED not in app.output
    # The first collision teaches the guard what these jobs hold, and may cost one of them.
    eventually(lambda: crowd(app, "recognize", [1.3, 0.9, 0.9, 0.9]) and "prevented an" in app.output, 60)
    results, _ = crowd(app, "recognize", peaks(60, 0.05, 1.4))
    assert (all(results.values()), app.output.count(EXPANDED)) == (True, 1)


@pytest.mark.parametrize(
    "environment",
    [
        {},
        {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:False"},
        {"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:128"},
        {"DOUBLE_NO_VIRTUAL_MEMORY": 1},
    ],
    ids=["plain", "refused", "max_split_size", "unsupported"],
)
def test_segments_expand_unless_the_app_or_the_driver_forbids_it(rig, doubles, environment):
    app = serve(rig, doubles, "2.5", ["--guard"], **environment)
    assert job(app, "grow", 0.96)["gpuspan.guard.gave_way"] == "no_room"
    assert job(app, "take", 0.9).outcome == "ok"
    assert (EXPANDED in app.output) == (not environment)


SHARES = """
import torch, torch.multiprocessing.reductions as reductions
from gpuspan._hook.guard_segments import expand
torch.empty(1, device=0)
# As PyTorch notes a CUDA tensor that it has sent, and then one of the CPU's.
for key in (b"handle", (1, 2)):
    reductions.shared_cache.clear()
    reductions.shared_cache[key] = None
    expand(torch)
    print("after", type(key).__name__)
"""


def test_nor_do_they_in_a_process_that_has_shared_a_cuda_tensor(rig, doubles):
    python = ["env", f"LD_PRELOAD={doubles.runtime}", PYTHONS["2.5"], "-c", SHARES]
    app = rig.start([GPUSPAN, "exec", "--guard", "--", *python], **gpu.gpu_environment(rig, doubles, "13"))
    assert app.popen.wait(60) == 0
    assert [EXPANDED in part for part in app.output.split("after bytes")] == [False, True]


@pytest.mark.parametrize("major", [4, 5])
def test_older_gradios_hold_the_jobs_of_an_app_that_calls_the_driver_itself(rig, doubles, major):
    app = rig.serve(
        lambda port: app_command("failing_app.py", port, python=python_of(major)),
        options=["--guard"],
        **gpu.gpu_environment(rig, doubles, "13"),
    )
    app.wait_for("Running on")
    job(app, "in_steps", "x" * 7000)
    results, _ = crowd(app, "in_steps", [0.7] * 4)
    held = ["gpuspan.guard.hold_ms" in app.sink.take(trace=trace) for trace in results]
    assert (all(results.values()), sum(held), "hook cannot follow" in app.output) == (True, 3, False)


@TORCHES
def test_plain_requests_wait_in_the_proxy_and_for_another_process(rig, doubles, torch):
    options, card = ["--guard"], rig.folder / "card"
    app = serve(rig, doubles, torch, options, "memory_service.py", apart=True, DOUBLE_CARD=card)

    def post(path, share=0.0, **query):
        body, query = "x" * int(share * 10_000), {"share": share, **query}
        answer = httpx.post(app.url + path, json=body, params=query, timeout=120).raise_for_status()
        return app.sink.take(trace=answer.headers["x-trace-id"])

    def meanwhile(pool, *order, **query):
        before = app.process.output.count("holding")
        running = pool.submit(post, *order, **query)
        app.process.wait_until(lambda: app.process.output.count("holding") > before)
        return running

    post("/grow", 0.7, seconds=0.6)
    with ThreadPoolExecutor() as pool:
        # Each process has the other's cache in its way.
        child = meanwhile(pool, "/child", 0.8, seconds=2)
        saved = post("/grow", 0.4, seconds=0.1)
        assert child.result()["gpuspan.guard.prevented"] and saved["gpuspan.guard.prevented"]
        assert saved["gpuspan.guard.room_bytes"] < saved["gpu.device.memory.total_bytes"]
        assert [trace for trace, _ in saved.links] == [child.result().trace]

        first = meanwhile(pool, "/grow", 0.7, seconds=3)
        second = pool.submit(post, "/grow", 0.7, seconds=0.1)
        check = httpx.get(f"{app.url}/health").headers["x-trace-id"]
        assert "gpuspan.guard.wait_ms" not in app.sink.take(trace=check)
        first, second = first.result(), second.result()
        assert 1000 < second["gpuspan.guard.hold_ms"] == second["gpuspan.guard.wait_ms"] < second.ms
        assert (first["gpu.concurrent_requests"] <= 1, second["gpu.concurrent_requests"]) == (True, 0)
