"""`gpuspan export`: CSV files, and traces for Perfetto."""

import contextlib
import csv
import io
import json
import sqlite3
import subprocess
from collections import defaultdict
from itertools import pairwise

import pytest
from support import GPUSPAN, ROOT, clean_environment, gpu
from support.histories import MS, Run, error_of, json_of, output_of, replayed
from support.recordings import gpuspan


def sheet(folder, *arguments):
    return list(csv.DictReader(io.StringIO(output_of(folder, "export", *arguments))))


class Trace:
    """Holds whatever it loads to the format's rule: a track's slices nest or follow each other."""

    def __init__(self, folder, *arguments):
        done = gpuspan("export", "trace", *arguments, "--data-dir", folder)
        assert done.returncode == 0, done.stderr
        whole = json.loads(done.stdout)
        self.events, self.notes = whole["traceEvents"], whole["otherData"]["notes"]
        assert all(note in done.stderr for note in self.notes)
        named = {(event["pid"], event.get("tid")) for event in self.events if event["ph"] == "M"}
        open_ends = defaultdict(list)
        slices = [event for event in self.events if event["ph"] == "X"]
        for event in sorted(slices, key=lambda event: (event["ts"], -event["dur"])):
            track, end = (event["pid"], event["tid"]), event["ts"] + event["dur"]
            assert {track, (event["pid"], None)} <= named and event["ts"] >= 0
            outer = [other for other in open_ends[track] if other > event["ts"]]
            assert all(end <= other for other in outer) and not (outer and event["cat"] == "kernel"), event
            open_ends[track] = [*outer, end]

    def of(self, category):
        return [event for event in self.events if event.get("cat") == category]


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    return replayed("v1-whisper", tmp_path_factory.mktemp("history"))


@pytest.fixture(scope="module")
def long_run(tmp_path_factory):
    """More requests and readings than one query gives, and than one trace takes."""
    run = Run("long", minutes_ago=60)
    for _ in range(2100):
        run.request("draw", [(0, 400)], utilization_percent=50)
    return run.store(tmp_path_factory.mktemp("history"))


def test_requests_have_the_figures_of_the_history_and_unknowns_are_empty(whisper):
    rows, stored = sheet(whisper, "requests"), json_of(whisper, "requests", "--reverse")
    assert len(rows) == 4
    for row, job in zip(rows, stored, strict=True):
        assert (row["trace_id"], float(row["duration_ms"])) == (job["trace_id"], job["duration_ms"])
        assert float(row["gpu.time_ms"]) == job["attributes"]["gpu.time_ms"]
        assert row["gpu.memory.peak_bytes"] == row["gpu.cost"] == ""


def test_every_column_is_described_in_its_order(whisper):
    manual = (ROOT / "docs/reports.md").read_text()
    for kind in ("requests", "readings"):
        section = manual.split(f"### Columns of {kind}")[1]
        places = [section.index(f"`{column}`") for column in sheet(whisper, kind)[0]]
        assert places == sorted(places)


def test_text_is_not_a_formula(tmp_path):
    run = Run('=SUM(1,"2")')
    run.request('a,"b"\n;=1', [(0, 5)])
    (row,) = sheet(run.store(tmp_path), "requests")
    assert (row["gpuspan.label"], row["name"]) == ('\'=SUM(1,"2")', 'gradio a,"b"\\n;\'=1')


def test_each_row_comes_once_and_in_order(long_run):
    starts = [int(row["start_unix_ns"]) for row in sheet(long_run, "requests", "--label", "long")]
    assert starts == [starts[0] + number * 600 * MS for number in range(2100)]
    readings = sheet(long_run, "readings")
    starts = [int(row["start_unix_ns"]) for row in readings]
    assert starts == [starts[0] + number * 200 * MS for number in range(6299)]
    assert {(row["utilization"], row["power_w"], row["throttle_reasons"]) for row in readings} == {
        ("0.5", "", "")
    }
    assert (
        sheet(long_run, "readings", "--since", readings[10]["start"], "--until", readings[20]["start"])
        == readings[10:20]
    )
    assert sheet(long_run, "requests", "--since", "1m") == []


def test_old_readings_come_in_the_longer_steps_that_are_left(tmp_path):
    run = Run()
    run.wait(60_000, utilization_percent=50)
    middle = int(sheet(run.store(tmp_path), "readings")[150]["start_unix_ns"])
    with contextlib.closing(sqlite3.connect(tmp_path / "history.sqlite")) as history, history:
        history.execute("DELETE FROM readings WHERE step_ns = ? AND start_ns < ?", (200 * MS, middle))
    steps = [(int(row["start_unix_ns"]), int(row["step_ms"])) for row in sheet(tmp_path, "readings")]
    assert {length for _, length in steps} == {2000, 200}
    assert all(0 <= later - at - length * MS < 2000 * MS for (at, length), (later, _) in pairwise(steps))


def test_a_reader_may_leave_early_and_a_full_disk_is_an_error(long_run):
    command = [GPUSPAN, "export", "requests", "--data-dir", long_run]
    options = {"stderr": subprocess.PIPE, "env": clean_environment()}
    with subprocess.Popen(command, stdout=subprocess.PIPE, **options) as export:
        export.stdout.readline()
        export.stdout.close()
        assert (export.wait(60), export.stderr.read()) == (0, b"")
    with open("/dev/full", "w") as full:
        done = subprocess.run(command, stdout=full, check=False, **options)
    assert done.returncode == 1 and b"cannot write the output" in done.stderr


@pytest.mark.parametrize("kind", ["requests", "readings", "trace"])
def test_a_file_is_private_and_never_overwritten(whisper, tmp_path, kind):
    path = tmp_path / "out"
    assert output_of(whisper, "export", kind, "--output", path) == ""
    assert path.read_text() == output_of(whisper, "export", kind) and path.stat().st_mode & 0o077 == 0
    path.write_text("mine")
    assert "exists already" in error_of(whisper, "export", kind, "--output", path)
    assert path.read_text() == "mine"


def test_a_failed_export_leaves_no_file(whisper, tmp_path):
    path = tmp_path / "out"
    assert "`gpuspan requests`" in error_of(whisper, "export", "trace", "nonsense", "--output", path)
    assert "--label NAME" in error_of(whisper, "export", "requests", "--label", "none", "--output", path)
    (tmp_path / "history.sqlite").write_text("not a history " * 100)
    assert "damaged" in error_of(tmp_path, "export", "requests", "--output", path)
    assert not path.exists()


def test_an_h100s_requests_kernel_by_kernel(whisper):
    trace, jobs = Trace(whisper), json_of(whisper, "requests")
    assert len({event["tid"] for event in trace.of("request")}) == 4 and trace.notes == []
    assert {"utilization", "memory", "power"} <= {event["name"] for event in trace.of("reading")}
    for job in jobs:
        own = [event for event in trace.of("kernel") if event["args"]["trace_id"] == job["trace_id"]]
        assert len(own) == job["attributes"]["gpu.kernel.count"]
        assert sum(event["dur"] for event in own) / 1000 == pytest.approx(
            job["attributes"]["gpu.time_ms"], rel=0.01
        )
    alone = Trace(whisper, jobs[0]["trace_id"][:8])
    assert len(alone.of("kernel")) == jobs[0]["attributes"]["gpu.kernel.count"]


def test_an_incident_is_an_instant_within_its_victim(tmp_path):
    trace = Trace(replayed("v1-oom-own_demand", tmp_path))
    (incident,), (victim,) = (
        trace.of("incident"),
        [e for e in trace.of("request") if e["name"] == "gradio grow"],
    )
    assert (incident["ph"], incident["args"]["gpu.oom.cause"]) == ("i", "own_demand")
    assert victim["ts"] <= incident["ts"] <= victim["ts"] + victim["dur"]


def test_stages_streams_devices_and_batches_of_a_live_app(rig, doubles):
    app = gpu.serve(rig, doubles, "13")
    staged, streams = gpu.run(app, "staged", 2, 5), gpu.run(app, "two_streams", 0, 200)
    second = gpu.run(app, "second_device", 1, 5)
    batch = gpu.at_once(app, [("batched", 1, 300)] * 4)
    app.stop()
    trace = Trace(rig.folder / "data")

    def kernels(*jobs):
        return [
            event for event in trace.of("kernel") if event["args"]["trace_id"] in [job.trace for job in jobs]
        ]

    assert {event["name"] for event in trace.of("stage")} == {"asr", "punctuation"}
    assert {"queue", "run"} <= {event["name"] for event in trace.of("phase")}
    assert len(trace.of("copy")) == 1
    assert len({event["tid"] for event in kernels(streams)}) == 2
    assert kernels(second)[0]["pid"] != kernels(staged)[0]["pid"]
    assert len(kernels(*batch)) == round(sum(1 / int(job.output) for job in batch)) < 4


def test_forecast_kernels_have_tracks_of_their_own(tmp_path):
    run = Run()
    run.request("traced", [(0, 5)])
    run.request("counted", [(0, 5)], sampled=True)
    trace = Trace(run.store(tmp_path))
    titles = {event["tid"]: event["args"]["name"] for event in trace.events if event["name"] == "thread_name"}
    placed = {event["args"]["request"]: titles[event["tid"]] for event in trace.of("kernel")}
    assert placed == {"gradio traced": "kernels 1", "gradio counted": "forecast kernels 1"}
    (note,) = trace.notes
    assert "forecasts for 1 request" in note


def test_what_was_not_kept_or_was_cut_is_said(long_run, tmp_path):
    trace = Trace(long_run)
    bare = [event for event in trace.of("request") if event["args"].get("kernel_detail") == "not kept"]
    assert len(trace.of("busy")) == len(bare) == 2000 - len(trace.of("kernel")) > 0
    assert (
        "latest 2000 requests" in trace.notes[0]
        and f"no kernel detail for {len(bare)} requests" in trace.notes[1]
    )

    run = Run()
    run.request("decode", [(step / 100, 0.005) for step in range(100_007)], 1001)
    trace = Trace(run.store(tmp_path))
    assert len(trace.of("kernel")) == 100_000
    assert trace.notes == ["kernel detail was cut: the history had no room for 7 later kernels"]
