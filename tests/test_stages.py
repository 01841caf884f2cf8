"""Named stages, and the app's own spans."""

import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from support import ROOT, app_command, clean_environment
from support.gpu import REAL, assert_exact, run, serve
from support.gradio import Session
from support.recordings import gpuspan


@pytest.mark.parametrize("gpu", ["13", REAL])
def test_stages_from_code_and_from_options(rig, doubles, gpu):
    options = ["--stage", "decoder=gpu_app:Recognizer.decode,load=kernels:copy_to_device"]
    app = serve(
        rig,
        doubles,
        gpu,
        [
            *options,
            "--stage",
            "typo=kernels:absent",
            "--stage",
            "unused=absent:f",
            "--stage",
            "late=gpu_app:plain,cache=kernels:_load",
        ],
    )
    job = run(app, "staged", 3, 20)
    assert_exact(job, 9, 20)
    asr = job.child("asr")
    for stage, count in (
        (asr, 7),
        (asr.child("decoder"), 6),
        (job.child("punctuation"), 1),
        (job.child("load"), 0),
    ):
        assert (stage["gpuspan.stage"], stage["gpu.kernel.count"]) == (True, count)
        assert stage["gpu.kernel.time_ms"] == pytest.approx(count * 20, rel=0.01)
        assert count * 19.9 <= stage["gpu.time.events_ms"] <= stage.ms + 1
    assert asr.child("decoder")["gpuspan.step.count"] == 2
    assert [top.split(" ")[:2] for top in asr["gpu.kernel.top"]] == [["spin", "x7"]]
    app.wait_for("stage typo: cannot wrap kernels:absent")
    app.wait_for("stage late: .* has passed it on already")
    app.wait_for("stage cache: .* not a plain function")

    session = Session(app.url)
    trace = session.join("leaves_early", 5, 10).headers["x-trace-id"]
    assert not session.finish()["success"]
    job = app.sink.take(trace=trace, seconds=10)
    assert (job["gpu.kernel.count"], job.child("tokens")["gpu.kernel.count"]) == (6, 1)
    app.wait_for("stage unused: the app has served a job without importing absent")


@pytest.mark.parametrize("socket", [None, "/absent"], ids=["without-the-sidecar", "outside-a-job"])
def test_stages_change_nothing(socket):
    code = """
import asyncio, gpuspan, inspect

@gpuspan.stage("a")
def echo():
    received = yield 1
    try:
        yield received
    except KeyError:
        yield "caught"
    return "end"

@gpuspan.stage("b")
async def double(x):
    with gpuspan.stage("c"):
        return 2 * x

@gpuspan.stage("d")
async def left_open():
    try:
        yield
    finally:
        await asyncio.sleep(0.01)

async def leave_open(generator):
    await anext(generator)

asyncio.run(leave_open(kept := left_open()))
steps = echo()
print(next(steps), steps.send("sent"), steps.throw(KeyError()), asyncio.run(double(2)))
print(inspect.isgeneratorfunction(echo), echo.__name__)"""
    environment = clean_environment(PYTHONPATH=ROOT / "src/instrument/python", _GPUSPAN_SOCKET=socket)
    output = subprocess.check_output(
        [sys.executable, "-c", code], env=environment, stderr=subprocess.STDOUT, text=True
    )
    assert output == "1 sent caught 4\nTrue echo\n"


def test_beside_opentelemetry_instrument_the_apps_spans_nest_under_ours(rig):
    silent = ["env", *(f"OTEL_{signal}_EXPORTER=none" for signal in ("TRACES", "METRICS", "LOGS"))]
    launcher = [
        *silent,
        "OTEL_EXPORTER_OTLP_PROTOCOL=grpc",
        Path(sys.executable).with_name("opentelemetry-instrument"),
    ]
    app = rig.serve(lambda port: [*launcher, *app_command("web_app.py", port, "with-gradio")])
    trace, output = Session(app.url).call("own", "")
    job = app.sink.take("gradio own", trace)
    assert (job["gpuspan.source"], output) == ("hook", f"{job.trace} {job.id}")
    answer = httpx.get(f"{app.url}/v1/own")
    assert answer.json().startswith(app.sink.take("GET /v1/own").trace)
    # These are the app's own, though Gradio has the root and once had routes of these names.
    for path in ("/upload", "/api/transcribe", "/stream/speech"):
        assert app.sink.take(trace=httpx.post(app.url + path).headers["x-trace-id"]).name == f"POST {path}"
    assert app.sink.untaken() == []


def test_a_bad_stage_option_shows_the_form():
    done = gpuspan("exec", "--stage", "asr=models.Paraformer.inference", "--", "true")
    assert (done.returncode, "NAME=module:Qual.name, with no spaces" in done.stderr) == (2, True)
