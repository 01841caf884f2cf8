"""Whisper and PyTorch on a real GPU."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import app_command
from support.gradio import Session
from support.processes import Rig

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def app():
    with Rig() as rig:
        sidecar = rig.serve(lambda port: app_command("torch_app.py", port))
        sidecar.wait_for("Running on")
        yield sidecar


def run(app, name, *data):
    trace, output = Session(app.url).call(name, *data)
    return app.sink.take(trace=trace), output


def test_whisper_requests_show_their_kernels_alone_and_among_four_users(app):
    run(app, "transcribe", 8, 20)
    alone, _ = run(app, "transcribe", 8, 20)
    names = [child["gpu.kernel.name"] for child in alone.children if child.name.startswith("kernel ")]
    assert len(names) == 10
    assert not any(name.startswith("_Z") for name in names)
    assert alone["gpu.copy.bytes"] >= 8 * 80 * 3000 * 2
    with ThreadPoolExecutor(4) as users:
        jobs = [job for job, _ in users.map(lambda _: run(app, "transcribe", 8, 20), range(4))]
    print([(job["gpu.kernel.count"], job["gpu.time_ms"], job.ms) for job in [alone, *jobs]])
    for job in jobs:
        assert (job["gpu.time.method"], job["gpu.kernel.count"]) == ("kernels", alone["gpu.kernel.count"])
        assert job["gpu.time_ms"] == pytest.approx(alone["gpu.time_ms"], rel=0.15)


def test_torch_graphs(app):
    run(app, "graphed", 1, 1)
    job, _ = run(app, "graphed", 50, 4)
    assert max(child["gpu.kernel.count"] for child in job.children if child.name.startswith("kernel ")) == 200


def test_torch_profiler_works_agrees_with_us_and_we_resume(app):
    before, _ = run(app, "transcribe", 8, 20)
    for _ in range(2):
        job, output = run(app, "profiled", 8, 20)
        profiler = json.loads(output)
        after, _ = run(app, "transcribe", 8, 20)
        print(
            profiler, [(ours["gpu.kernel.count"], ours["gpu.time_ms"], ours.ms) for ours in (before, after)]
        )
        assert job["gpu.time.method"] == "events"
        assert profiler["count"] == before["gpu.kernel.count"] == after["gpu.kernel.count"]
        assert profiler["linked"] >= profiler["count"]
        assert (after["gpu.time.method"], after["gpu.time_ms"]) == (
            "kernels",
            pytest.approx(profiler["ms"], rel=0.1),
        )
