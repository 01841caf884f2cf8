"""`gpuspan profile` on a live Gradio app, and the app's own traces, with the real PyTorch Profiler."""

import gzip
import json
import os
import re
import signal
import sys
import time
from pathlib import Path

import httpx
import pytest
from support import APPS, CACHE, app_command, eventually
from support.dashboard import address_of
from support.gpu import at_once, run
from support.histories import error_of, json_of, output_of
from support.processes import Rig

PRODUCT_LINE = (APPS / "profiled_app.py").read_text().split("# the product")[0].count("\n") + 1


def serve(rig, python, *options):
    app = rig.serve(lambda port: app_command("profiled_app.py", port, python=python), options=options)
    app.wait_for("Ready")
    app.rig, app.data = rig, rig.folder / "data"
    return app


@pytest.fixture(scope="module")
def app():
    with Rig() as rig:
        yield serve(rig, CACHE / "libraries/bin/python")


def order(app, *options):
    command = app.rig.start([app.rig.binary, "profile", *options])
    await_order(app, command)
    return command


def await_order(app, command):
    command.wait_until((app.data / "profiles/wanted").exists)


def whole(app, trace):
    eventually(lambda: trace in output_of(app.data, "requests", "--json"))
    return json_of(app.data, "show", trace)


def products(app, trace):
    """The calls, the kernels' time and the source of the profile's matrix products, by their rows."""
    (profile,) = whole(app, trace)["imports"]
    spans = [span["attributes"] for span in profile["children"] if span["name"] == "aten::linear"]
    figures = ("gpuspan.operator.calls", "gpu.kernel.time_ms", "gpuspan.operator.source")
    return {
        json.loads(span["gpuspan.operator.shapes"])[0][0]: tuple(span.get(key) for key in figures)
        for span in spans
    }


def test_the_next_call_of_a_function_is_profiled_and_its_page_has_operators_and_the_file(app, page):
    command = order(app, "--function", "multiply")
    other, job = run(app, "stream", "3"), run(app, "multiply", "40")
    assert (command.popen.wait(120), job.output) == (0, "40")
    source = f"profiled_app.py:{PRODUCT_LINE} in multiply"
    assert products(app, job.trace) == {40: (5, 0.2, source)}
    assert re.search(rf"0.2 ms .* 5 +aten::linear +{source} +\[\[40,16\],\[1024,16\],\[\]\]", command.output)
    assert "imports" not in whole(app, other.trace)
    assert source in output_of(app.data, "show", job.trace)
    assert whole(app, job.trace)["verdict"].endswith("It ran under the PyTorch Profiler, which slows it.")

    kept = Path(re.search(r"TensorBoard: (.+)", command.output)[1])
    events = json.loads(gzip.decompress(kept.read_bytes()))["traceEvents"]
    assert [event["args"]["Concrete Inputs"] for event in events if event["name"] == "aten::full"] == [[]]
    dashboard = address_of(app)
    page.goto(f"{dashboard}#/request?trace={job.trace}")
    page.get_by_role("row").filter(has_text="aten::linear").filter(has_text=source).wait_for()
    with page.expect_download() as download:
        page.get_by_role("link", name="Download the trace").click()
    assert Path(download.value.path()).read_bytes() == kept.read_bytes()
    assert json_of(app.data, "incidents") == []


def test_a_profile_has_only_its_own_request_among_three_at_once(app):
    command = order(app, "--function", "gradio together")
    jobs = at_once(app, [("together", rows) for rows in ("10", "20", "30")])
    assert command.popen.wait(120) == 0
    (job,) = [job for job in jobs if job.trace in command.output]
    assert list(products(app, job.trace)) == [int(job.output)]
    assert whole(app, job.trace)["imports"][0]["attributes"]["gpu.time_ms"] == 5 * int(job.output) / 1000


def test_a_generator_with_its_helper_and_a_route_are_profiled_and_a_job_without_pytorch_does_not_count(app):
    command = order(app, "--count", 2)
    run(app, "shout", "a")
    command.wait_for("shout called no operator")
    await_order(app, command)
    streamed = run(app, "stream", "7")
    command.wait_for(streamed.trace)
    await_order(app, command)
    routed = httpx.post(f"{app.url}/v1/embed?rows=9", timeout=120).headers["x-trace-id"]
    assert command.popen.wait(120) == 0
    assert (set(products(app, streamed.trace)), set(products(app, routed))) == ({7, 8}, {9})


def assert_stops_early(app):
    command = order(app, "--function", "grind")
    assert (run(app, "grind", "3").output, command.popen.wait(120)) == ("0", 0)
    assert "were recorded, to spare" in command.output


def test_a_long_request_is_recorded_only_at_first(app):
    assert_stops_early(app)


def test_an_order_ends_with_its_command_however_that_ends(app, tmp_path):
    assert "was not recorded in time" in error_of(
        app.data, "profile", "--function", "none", "--timeout", "200ms"
    )
    assert "no sidecar is running" in error_of(tmp_path, "profile")
    command, wanted = order(app), app.data / "profiles/wanted"
    assert "another `gpuspan profile`" in error_of(app.data, "profile")
    command.popen.send_signal(signal.SIGINT)
    assert (command.popen.wait(20), wanted.exists()) == (1, False)

    command = order(app)
    command.popen.kill()
    command.popen.wait()
    os.utime(wanted, (time.time() - 6,) * 2)
    run(app, "multiply", "2")
    # It would be gone if the hook had taken it.
    wanted.unlink()


def test_the_apps_own_trace_is_joined_by_thread_and_is_not_disturbed(app):
    trace = app.rig.folder / "own.json"
    assert run(app, "own_profiler", str(trace)).output == "True"
    command = order(app)
    jobs = at_once(app, [("together", rows) for rows in ("100", "200", "300")])
    assert (command.popen.wait(120), "own profiler is running" in command.output) == (1, True)
    assert run(app, "own_profiler", "").output == "True"
    for job in jobs:
        whole(app, job.trace)
    assert json_of(app.data, "import", trace)["requests_joined"] == 3
    for job in jobs:
        found = whole(app, job.trace)["imports"][0]["attributes"]
        assert (found["gpu.kernel.count"], found["gpu.time.method"]) == (5, "kernels")
        assert found["gpu.time_ms"] == pytest.approx(5 * int(job.output) / 1000)


def test_an_older_pytorch_records_the_functions_own_thread_and_says_so(rig):
    app = serve(rig, CACHE / "torch25/bin/python")
    for function, rows in (("multiply", 40), ("stream", 6)):
        command = order(app, "--function", function)
        job = run(app, function, str(rows))
        assert (command.popen.wait(120), "one thread at a time" in command.output) == (0, True)
        ((found, (calls, ms, source)),) = products(app, job.trace).items()
        assert (found, calls, ms) == (rows, 5, 5 * rows / 1000)
        assert re.fullmatch(r"profiled_app.py:\d+, def multiply", source)
    assert_stops_early(app)


@pytest.mark.gpu
def test_on_a_real_gpu_profiles_and_traces_agree_with_the_probe(rig):
    app, sizes = serve(rig, sys.executable, "--timing", "kernels"), ("20000", "40000", "60000")
    query = "--query-gpu=timestamp,index,utilization.gpu,memory.used"
    monitors = {
        "gpu.csv": rig.start(["nvidia-smi", query, "--format=csv", "-lms", 50]),
        "dmon.txt": rig.start(["nvidia-smi", "dmon", "-s", "pucm", "-o", "DT"]),
    }
    by_probe = {rows: [run(app, "multiply", rows) for _ in range(2)][1] for rows in sizes}
    command = order(app)
    job = run(app, "multiply", sizes[0])
    assert command.popen.wait(120) == 0
    assert products(app, job.trace)[int(sizes[0])][1] == pytest.approx(
        by_probe[sizes[0]]["gpu.time_ms"], rel=0.05
    )

    run(app, "own_profiler", str(rig.folder / "own.json"))
    jobs = at_once(app, [("together", rows) for rows in sizes])
    run(app, "own_profiler", "")
    # dmon reads once a second.
    long = run(app, "grind", "4")
    for name, monitor in monitors.items():
        monitor.stop()
        (rig.folder / name).write_text(monitor.output)
    for job in (*jobs, long):
        whole(app, job.trace)
    output_of(app.data, "import", *(rig.folder / name for name in ("own.json", *monitors)), "--tz", "local")

    def imported(job):
        spans = (span["attributes"] for span in whole(app, job.trace)["imports"])
        return {span["gpuspan.import.format"]: span for span in spans}

    for job in jobs:
        files, ours = imported(job), by_probe[job.output]["gpu.time_ms"]
        print(f"{files['pytorch']['gpu.time_ms']:.3f} ms in the trace, {ours:.3f} ms by the probe")
        assert files["pytorch"]["gpu.time_ms"] == pytest.approx(ours, rel=0.01)
        assert files["nvidia-smi"]["gpuspan.import.readings"] > 0
    files = imported(long)
    print(long.attributes, files)
    assert files.keys() == {"nvidia-smi", "dmon"}
    for read in files.values():
        assert read["gpu.device.utilization.max"] == pytest.approx(
            long["gpu.device.utilization.max"], abs=0.05
        )
