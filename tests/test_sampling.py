"""The `sampled` method: when it starts, how near it is, and when it gives way."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import TESTS, app_library, eventually
from support.gpu import REAL, assert_exact, run, serve
from support.prometheus import page_of, values
from support.recordings import gpuspan

# Kernels and their length in milliseconds: far too many to trace cheaply.
STORM = (10_000, 0.002)


def method(job):
    return job["gpu.time.method"]


@pytest.fixture
def launcher(rig):
    return app_library("launcher.c", rig.folder)


def callbacks_of(app, *order):
    before = int(run(app, "callbacks", 0, 0).output)
    job = run(app, *order)
    return job, int(run(app, "callbacks", 0, 0).output) - before


def until_sampled(app, order=("plain", *STORM)):
    return eventually(lambda: method(run(app, *order)) == "sampled", 60)


def assert_falls_back_once(app, function):
    """A job of that function, among sampled ones, gets the time of its events. The next is traced."""
    until_sampled(app)
    job = run(app, function, 5, 40)
    assert (method(job), job["gpuspan.probe.paused"]) == ("events", True)
    assert job["gpu.time_ms"] >= 200
    assert_exact(run(app, "plain", 5, 40), 5, 40)


def assert_never_sampled(app, *order):
    """Six are enough to start it."""
    assert {method(run(app, *order)) for _ in range(12)} == {"kernels"}


@pytest.mark.parametrize(
    ("gpu", "is_wrapped"), [("12", False), ("13", True), pytest.param("real", True, marks=pytest.mark.gpu)]
)
def test_a_storm_of_launches_is_counted_until_something_new_comes(rig, doubles, launcher, gpu, is_wrapped):
    app = serve(rig, doubles, gpu, LAUNCHER=launcher if is_wrapped else None)
    traced = run(app, "plain", *STORM)
    assert method(traced) == "kernels"
    until_sampled(app)

    job = run(app, "plain", 7000, STORM[1])
    print(f"{job['gpu.time_ms']:.3f} ms sampled for {0.7 * traced['gpu.time_ms']:.3f} ms")
    assert (method(job), job["gpu.kernel.count"]) == ("sampled", 7000)
    assert job["gpu.time_ms"] == pytest.approx(0.7 * traced["gpu.time_ms"], rel=0.05)
    assert 0 <= job["gpu.time.error_ms"] <= 0.05 * job["gpu.time_ms"]
    assert "gpu.time.error_ms" not in traced
    assert [child["gpu.kernel.count"] for child in job.children if child.name.startswith("kernel ")] == [7000]

    # The copy is new, so it and the long kernels after it are traced.
    job = run(app, "plain_then_copy", *STORM)
    assert (method(job), job["gpu.kernel.count"], job["gpu.copy.bytes"]) == ("sampled", 10_002, 1 << 20)
    assert job["gpu.time_ms"] == pytest.approx(traced["gpu.time_ms"] + 20, rel=0.05)
    assert job["gpu.memory.peak_bytes"] == 1 << 20
    assert "gpuspan.incomplete" not in job
    assert method(run(app, "plain", *STORM)) == "kernels"


@pytest.mark.parametrize("gpu", ["13", REAL])
@pytest.mark.parametrize("function", ["plain", "read_back"])
def test_a_known_kernel_that_turns_long_is_not_reported_short(rig, doubles, gpu, function):
    assert_falls_back_once(serve(rig, doubles, gpu), function)


@pytest.mark.parametrize("gpu", ["13", REAL])
def test_nor_is_one_that_turns_short_reported_long(rig, doubles, gpu):
    app = serve(rig, doubles, gpu)
    until_sampled(app, ("storm_then", STORM[0], 100))
    job = run(app, "storm_then", 10, 1)
    assert (method(job), job["gpuspan.probe.paused"]) == ("events", True)
    assert method(run(app, "storm_then", 10, 1)) == "kernels"


@pytest.mark.parametrize("gpu", ["13", REAL])
@pytest.mark.parametrize("function", ["unrecorded", "unrecorded_graph"])
def test_records_that_do_not_resume_are_noticed_and_started_again(rig, doubles, gpu, function):
    assert_falls_back_once(serve(rig, doubles, gpu), function)


def test_records_without_times_are_lost_and_not_taken_for_no_kernels(rig, doubles):
    job = run(serve(rig, doubles, "13", ["--timing", "kernels"]), "untimed", 5, 40)
    assert (method(job), job["gpuspan.incomplete"]) == ("events", True)
    assert job["gpu.time_ms"] >= 200


def test_wrappers_replace_the_callbacks_until_a_launch_goes_past_them(rig, doubles, launcher):
    app = serve(rig, doubles, "13", LAUNCHER=launcher)
    until_sampled(app)
    job, callbacks = callbacks_of(app, "plain", *STORM)
    assert (method(job), job["gpu.kernel.count"]) == ("sampled", 10_000)
    assert callbacks < 10

    job = run(app, "unwrapped", 5, 40)
    assert (method(job), job["gpuspan.probe.paused"]) == ("events", True)
    until_sampled(app)
    job, callbacks = callbacks_of(app, "plain", *STORM)
    assert (method(job), job["gpu.kernel.count"]) == ("sampled", 10_000)
    assert callbacks >= 20_000


# A stall of 3 ms in any of its eleven waits would rightly end sampling.
@pytest.mark.alone
@pytest.mark.parametrize("gpu", ["13", REAL])
def test_callbacks_that_go_off_in_mid_storm_leave_later_kernels_their_job(rig, doubles, launcher, gpu):
    app = serve(rig, doubles, gpu, LAUNCHER=launcher)
    until_sampled(app)
    job = run(app, "storms_between_look_ups", 25_000, STORM[1])
    assert "gpu.time.shared_ms" not in job
    assert (method(job), job["gpu.kernel.count"]) == ("sampled", 250_005)


@pytest.mark.parametrize(("options", "is_wrapped"), [([], "1"), (["--timing", "kernels"], "0")])
def test_entry_points_are_wrapped_only_where_sampling_may_need_it(
    rig, doubles, launcher, options, is_wrapped
):
    app = serve(rig, doubles, "13", options, LAUNCHER=launcher)
    assert_exact(run(app, "plain", 5, 10), 5, 10)
    assert run(app, "is_wrapped", 0, 0).output == is_wrapped


@pytest.mark.parametrize("gpu", ["13", REAL])
def test_a_new_graph_is_traced_and_a_known_one_is_counted(rig, doubles, gpu):
    app = serve(rig, doubles, gpu)
    until_sampled(app)
    assert_exact(run(app, "graph", 20, 5), 20, 5)

    traced = run(app, "replays", 40, 0.01)
    assert (method(traced), traced["gpu.kernel.count"]) == ("kernels", 10_000)
    until_sampled(app, ("replays", 40, 0.01))
    job = run(app, "replays", 28, 0.01)
    print(f"{job['gpu.time_ms']:.3f} ms sampled for {0.7 * traced['gpu.time_ms']:.3f} ms")
    assert (method(job), job["gpu.kernel.count"]) == ("sampled", 7000)
    assert job["gpu.time_ms"] == pytest.approx(0.7 * traced["gpu.time_ms"], rel=0.05)
    assert [child["gpu.kernel.count"] for child in job.children if child.name.startswith("kernel ")] == [7000]


@pytest.mark.parametrize("gpu", ["13", REAL])
def test_an_app_that_never_rests_is_sampled_and_still_names_the_blocker(rig, doubles, launcher, gpu):
    app = serve(rig, doubles, gpu, LAUNCHER=launcher)
    jobs = []

    def is_enough():
        return sum(method(job) == "sampled" for job in jobs if job.name == "gradio storm_then") >= 6

    def use(*order):
        deadline = time.monotonic() + 60
        while not is_enough() and time.monotonic() < deadline:
            jobs.append(run(app, *order))

    # Each user waits for its span, but there are four, so their jobs overlap.
    with ThreadPoolExecutor(4) as users:
        list(users.map(lambda order: use(*order), [("storm_then", 2000, 300), ("plain", 2000, 0.002)] * 2))
    assert is_enough()
    assert not any("gpuspan.incomplete" in job for job in jobs)
    sampled = [job for job in jobs if method(job) == "sampled"]
    assert {(job.name, job["gpu.kernel.count"]) for job in sampled} == {
        ("gradio storm_then", 2001),
        ("gradio plain", 2000),
    }
    delayed = [job for job in sampled if job["gpu.wait_ms"] > 100]
    print(len(delayed), "delayed;", *(method(job) for job in jobs))
    assert delayed
    assert {job["gpu.wait.blocker.name"] for job in delayed} == {"gradio storm_then"}


def test_the_cost_is_a_metric_and_falls_with_sampling(rig, doubles):
    app = serve(rig, doubles, "13")

    def overhead():
        return values(page_of(app), "gpuspan_probe_overhead_ratio")

    assert overhead() == []
    run(app, "plain", *STORM)
    [traced] = eventually(overhead)
    assert traced > 0.01
    lines = gpuspan("doctor", GPUSPAN_DATA_DIR=rig.folder / "data").stdout
    assert f"slows them by an estimated {100 * traced:.1f}%" in lines
    until_sampled(app)
    eventually(lambda: run(app, "plain", *STORM) and overhead()[0] < traced / 2)


@pytest.mark.parametrize("percent", ["-1", "101", "2,5", "nan"])
def test_a_bad_budget_is_refused_with_the_remedy(percent):
    done = gpuspan("run", "--overhead", percent, "--", "true")
    assert done.returncode == 2
    assert "give a percentage from 0 to 100, as in 2 or 0.5" in done.stderr


def test_the_apps_profiler_ends_sampling_for_good(rig, doubles):
    app = serve(rig, doubles, "13", PYTHONPATH=TESTS / "doubles/python")
    until_sampled(app)
    assert run(app, "profiled", 5, 10)["gpuspan.probe.paused"]
    assert_never_sampled(app, "plain", *STORM)


@pytest.mark.parametrize(
    ("gpu", "options", "order"),
    [
        ("13", ["--timing", "kernels"], ("plain", *STORM)),
        ("12.4", [], ("plain", *STORM)),
        ("13", ["--overhead", "10%"], ("plain", 3500, 0.05)),
    ],
    ids=["when told so", "with an old CUPTI", "when that fits the budget"],
)
def test_every_kernel_is_traced(rig, doubles, gpu, options, order):
    assert_never_sampled(serve(rig, doubles, gpu, options), *order)
