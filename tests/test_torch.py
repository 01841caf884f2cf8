"""Whisper, PyTorch, CuPy and JAX on a real GPU."""

import functools
import itertools
import json

import pytest
from support import app_command, eventually
from support.gpu import assert_exact, at_once, run
from support.processes import Rig

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def app():
    with Rig() as rig:
        sidecar = rig.serve(lambda port: app_command("torch_app.py", port), options=["--timing", "kernels"])
        sidecar.wait_for("Running on")
        yield sidecar


def test_whisper_requests_show_their_kernels_alone_and_among_four_users(app):
    run(app, "transcribe", 8, 20)
    alone = run(app, "transcribe", 8, 20)
    names = [child["gpu.kernel.name"] for child in alone.children if child.name.startswith("kernel ")]
    assert len(names) == 10
    assert not any(name.startswith("_Z") for name in names)
    assert alone["gpu.copy.bytes"] >= 8 * 80 * 3000 * 2
    assert alone["gpu.energy_j"] > 0
    jobs = at_once(app, [("transcribe", 8, 20)] * 4)
    print([(job["gpu.kernel.count"], job["gpu.time_ms"], job.ms) for job in [alone, *jobs]])
    for job in jobs:
        assert (job["gpu.time.method"], job["gpu.kernel.count"]) == ("kernels", alone["gpu.kernel.count"])
        assert job["gpu.time_ms"] == pytest.approx(alone["gpu.time_ms"], rel=0.15)


def test_torch_graphs(app):
    run(app, "graphed", 1, 1)
    job = run(app, "graphed", 50, 4)
    assert max(child["gpu.kernel.count"] for child in job.children if child.name.startswith("kernel ")) == 200


def test_a_thread_that_waits_as_the_first_profiler_starts_is_profiled_rightly_later(app):
    kernels = run(app, "transcribe", 8, 20)["gpu.kernel.count"]
    profiler = json.loads(run(app, "profiled_beside_a_wait", 8, 20).output)
    print(profiler)
    assert profiler["linked"] >= profiler["count"] == kernels


def test_torch_profiler_works_agrees_with_us_and_we_resume(app):
    before = run(app, "transcribe", 8, 20)
    for _ in range(2):
        job = run(app, "profiled", 8, 20)
        profiler = json.loads(job.output)
        after = run(app, "transcribe", 8, 20)
        print(
            profiler, [(ours["gpu.kernel.count"], ours["gpu.time_ms"], ours.ms) for ours in (before, after)]
        )
        assert (job["gpu.time.method"], job["gpuspan.probe.paused"]) == ("events", True)
        assert profiler["count"] == before["gpu.kernel.count"] == after["gpu.kernel.count"]
        assert profiler["linked"] >= profiler["count"]
        assert (after["gpu.time.method"], after["gpu.time_ms"]) == (
            "kernels",
            pytest.approx(profiler["ms"], rel=0.1),
        )


def test_sampled_whisper_requests_are_within_5_percent_of_traced_ones(rig, app):
    exact, app = app, rig.serve(lambda port: app_command("torch_app.py", port))
    app.wait_for("Running on")
    learnt = itertools.cycle([(4, 30), (1, 30)])

    def while_sampling(order):
        """A stall of the host in one of the app's waits rightly starts tracing again, for a few requests."""
        job = run(app, *order)
        if job["gpu.time.method"] == "sampled":
            return job
        eventually(lambda: run(app, "transcribe", *next(learnt))["gpu.time.method"] == "sampled", 20)
        return None

    orders = [("transcribe", clips, tokens) for clips in (1, 4) for tokens in (30, 17, 5)]
    sampled = [eventually(functools.partial(while_sampling, order), 30) for order in orders]
    sampled += at_once(app, orders[:4])
    traced = [run(exact, *order) for order in orders]
    for ours, truth in zip(sampled, traced + traced[:4], strict=True):
        print(f"{ours['gpu.time.method']} {ours['gpu.time_ms']:.2f} ms, traced {truth['gpu.time_ms']:.2f} ms")
        assert truth["gpu.time.method"] == "kernels"
        assert ours["gpu.time_ms"] == pytest.approx(truth["gpu.time_ms"], rel=0.05)
        for exact in ("gpu.kernel.count", "gpu.copy.bytes"):
            assert ours[exact] == truth[exact]


def test_cupy_and_jax(rig):
    app = rig.serve(
        lambda port: app_command("frameworks_app.py", port), XLA_PYTHON_CLIENT_PREALLOCATE="false"
    )
    app.wait_for("Running on")
    once = run(app, "by_jax", 1, 0)
    *by_cupy, by_jax = at_once(
        app, [("by_cupy", 20, 10), ("by_cupy", 50, 3), ("by_cupy", 4, 50), ("by_jax", 30, 0)]
    )
    print(
        "JAX:",
        [
            (job["gpu.time.method"], job.attributes.get("gpu.kernel.count"), job["gpu.time_ms"])
            for job in (once, by_jax)
        ],
    )
    for job, order in zip(by_cupy, [(20, 10), (50, 3), (4, 50)], strict=True):
        assert_exact(job, *order)
    assert (by_jax["gpu.time.method"], by_jax["gpu.kernel.count"]) == (
        "kernels",
        30 * once["gpu.kernel.count"],
    )
