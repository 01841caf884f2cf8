"""Recordings, among them two of four users on a real H100."""

import gzip
import json
import re

import httpx
import pytest
from support import ROOT, TESTS
from support.gpu import at_once, serve
from support.recordings import HEADER, gpuspan, replay
from support.shortages import CULPRITS

RECORDINGS = TESTS / "fixtures/recordings"
KNOWN = RECORDINGS / "v1-known-kernels.jsonl.gz"


def test_kernels_of_known_length():
    jobs = {job["name"]: job["attributes"] for job in replay(KNOWN)}
    truth = {"plain": (100, 5), "executor": (10, 30), "steps": (30, 4), "awaiting": (40, 3)}
    assert len(jobs) == len(truth)
    for name, (count, ms) in truth.items():
        job = jobs[f"gradio {name}"]
        assert (job["gpu.kernel.count"], job["gpu.time_ms"]) == (count, pytest.approx(count * ms, rel=0.001))
        assert job["gpu.device.name"] == "NVIDIA H100 80GB HBM3"
        assert {"gpu.energy_j", "gpu.device.sm_activity.mean", "gpu.wait.blocker.trace_id"} <= set(job)


def test_whisper_shows_its_kernels_in_jaeger(jaeger):
    jobs = replay(RECORDINGS / "v1-whisper.jsonl.gz", **jaeger.environment)
    assert sorted(job["attributes"]["gpu.kernel.count"] for job in jobs) == [455, 711, 1015, 1293]
    for job in jobs:
        found = jaeger.job(job["trace_id"])
        assert found["tags"]["gpu.time_ms"] == job["attributes"]["gpu.time_ms"]
        assert found["startTime"] == job["start_unix_ns"] // 1000
        assert "kernel vectorized_layer_norm_kernel" in found["names"]
        assert len(found["names"]) < 100


def test_a_replay_gives_the_same_spans_as_the_live_run(rig, doubles):
    live = serve(rig, doubles, "13", ["--record", rig.folder / "run", "--price-per-hour", "2"])
    at_once(live, [("staged", 3, 10), ("plain", 20, 5), ("thread", 5, 20)])
    live.stop()
    sink = rig.sink()
    replay(rig.folder / "run", **sink.environment)
    assert len(sink.spans) > 20
    assert {span.id: span.raw for span in sink.spans} == {span.id: span.raw for span in live.sink.spans}


def test_a_killed_sidecar_leaves_a_usable_recording(rig):
    path = rig.folder / "run"
    app = rig.serve_http(options=["--record", path])
    trace = httpx.get(app.url).headers["x-trace-id"]
    app.wait_until(lambda: trace in gpuspan("replay", path).stdout)
    app.popen.kill()
    done = gpuspan("replay", path)
    assert (done.returncode, trace in done.stdout, "All before that was replayed" in done.stderr) == (
        0,
        True,
        True,
    )


def test_a_recording_that_was_unzipped_and_saved_on_windows(tmp_path):
    text = gzip.decompress(KNOWN.read_bytes()).replace(b"\n", b"\r\n")
    (tmp_path / "saved.txt").write_bytes(b"\xef\xbb\xbf" + text + b"\r\n")
    assert replay(tmp_path / "saved.txt") == replay(KNOWN)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "not a gpuspan recording"),
        ("request,user\n1,2\n", "not a gpuspan recording"),
        (json.dumps({**HEADER, "version": 99}), "format version 99, and this gpuspan reads up to 1. Upgrade"),
        (json.dumps(HEADER) + '\n{"at": 1, "fact": "\\u001b[2J"}\n', "line 2 is damaged"),
    ],
)
def test_other_files_are_refused_with_the_reason(tmp_path, content, message):
    (tmp_path / "file").write_text(content)
    done = gpuspan("replay", tmp_path / "file")
    assert (done.returncode, message in done.stderr, "\x1b" in done.stderr) == (1, True, False)


def test_the_readme_shows_a_real_line():
    shown = re.search(r"```text\ngpuspan: (.*)\n", (ROOT / "README.md").read_text())[1]
    assert shown in gpuspan("replay", KNOWN).stdout.splitlines()


@pytest.mark.parametrize("cause", CULPRITS)
def test_real_ooms_of_an_h200_give_their_cause_and_culprit(cause):
    path = RECORDINGS / f"v1-oom-{cause}.jsonl.gz"
    jobs = {job["trace_id"]: job for job in replay(path)}
    (incident,) = json.loads(gpuspan("replay", "--json", "--incidents", path).stdout)
    (victim,) = [job for job in jobs.values() if job["attributes"]["gpuspan.outcome"] == "error"]
    (innocent,) = [job for job in jobs.values() if job["name"] == "gradio innocent"]
    assert [party["trace_id"] for party in incident["victims"]] == [victim["trace_id"]]
    assert victim["attributes"]["gpu.oom.cause"] == incident["attributes"]["gpu.oom.cause"] == cause
    named = [jobs[culprit["trace_id"]]["name"] for culprit in incident["culprits"] if "trace_id" in culprit]
    assert named == [name for name in [CULPRITS[cause]] if name]
    assert ("gpu.oom.culprit_pid" in victim["attributes"]) == (cause == "other_process")
    assert innocent["trace_id"] in [holder.get("trace_id") for holder in incident["holders"]]
    assert "gpuspan.incident.id" not in innocent["attributes"]


def test_jaeger_finds_an_oom_by_its_error_type_whatever_the_sampler(jaeger):
    path = RECORDINGS / "v1-oom-concurrent_requests.jsonl.gz"
    jobs = {job["name"]: job for job in replay(path, **jaeger.environment, OTEL_TRACES_SAMPLER="always_off")}
    victim = jaeger.job(jobs["gradio take"]["trace_id"])
    start = victim["startTime"]
    query = {
        "service": "gpuspan",
        "tags": '{"error.type": "gpu_out_of_memory"}',
        "start": start,
        "end": start + 10**7,
    }
    (found,) = httpx.get(f"http://127.0.0.1:{jaeger.ports['query']}/api/traces", params=query).json()["data"]
    assert "gpu out of memory" in [span["operationName"] for span in found["spans"]]
    assert jaeger.job(victim["tags"]["gpu.oom.culprit_trace_id"])["operationName"] == "gradio hog"
