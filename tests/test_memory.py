"""Each request's memory, and the six causes, with a real PyTorch: on the doubles and on a GPU."""

import pytest
from support import app_command, gpu
from support.processes import Rig
from support.shortages import CULPRITS, exported_incident, holding, provoke, serve, stored_incidents, submit

TORCHES = ["2.5", "newest", gpu.REAL]


@pytest.fixture(scope="module", params=TORCHES)
def app(request, doubles):
    with Rig() as rig:
        yield serve(rig, doubles, request.param)


def job(app, name, share):
    trace, answer = submit(app, name, share)
    span = app.sink.take(trace=trace)
    span.answer = answer
    return span


def size_of(span):
    return int(span.answer["output"]["data"][0])


def test_memory_is_each_requests_own_also_in_a_warm_pool(app):
    submit(app, "reset", 0)
    warm = job(app, "take", 0.6)
    with holding(app, "hog", 0.2) as hog:
        taken, kept = job(app, "take", 0.1), job(app, "keep", 0.05)
    idle = job(app, "release", 0)
    figures = [
        (span["gpu.memory.peak_bytes"], span["gpu.memory.retained_bytes"])
        for span in (warm, taken, kept, idle)
    ]
    print(figures)
    assert figures == [(size_of(warm), 0), (size_of(taken), 0), (size_of(kept), size_of(kept)), (0, 0)]
    assert app.sink.take(trace=hog)["gpu.memory.peak_bytes"] == pytest.approx(size_of(warm) / 3, rel=0.01)
    assert taken["gpu.memory.method"] == "allocator"
    # The driver saw nothing of them.
    assert taken["gpu.memory.pool.reserved_bytes"] == warm["gpu.memory.pool.reserved_bytes"]
    assert taken["gpu.memory.pool.allocated_bytes"] == pytest.approx(size_of(taken) * 3.5, rel=0.01)


def test_an_oom_that_the_app_hides_is_seen_and_marked_handled(app):
    submit(app, "reset", 0)
    span = job(app, "hide", 2)
    assert (span.outcome, span.failed, "error.type" in span) == ("ok", False, False)
    assert (span["gpuspan.incident.handled"], span["gpu.oom.cause"]) == (True, "own_demand")
    incident = exported_incident(app, span.trace)
    assert (incident["error.type"], incident["gpuspan.incident.handled"]) == ("gpu_out_of_memory", True)
    disguised = job(app, "disguise", 2)
    assert (disguised["error.type"], disguised["gpuspan.incident.handled"]) == ("gpu_out_of_memory", False)


def test_a_pool_that_empties_its_cache_and_succeeds_is_no_incident(app):
    submit(app, "reset", 0)
    submit(app, "take", 0.6)
    span = job(app, "take", 0.7)
    assert (span.outcome, "gpuspan.incident.id" in span) == ("ok", False)


def test_the_request_that_loaded_the_model_is_not_blamed(app):
    submit(app, "reset", 0)
    assert job(app, "load_model", 0.6)["gpu.memory.retained_bytes"] > 0
    span = job(app, "take", 0.5)
    assert (span["gpu.oom.cause"], span["gpu.oom.culprit_trace_id"]) == ("own_demand", span.trace)


def test_a_leak_is_warned_of_before_it_kills_and_a_plateau_is_not(app):
    submit(app, "reset", 0)
    assert not any(
        "gpu.memory.leak" in job(app, "cache", share).events for share in (0.1, 0.2, 0.3, 0.4, 0.1)
    )
    submit(app, "reset", 0)
    spans = [job(app, "keep", 0.15) for _ in range(4)]
    (warned,) = [span for span in spans if "gpu.memory.leak" in span.events]
    assert warned["gpu.memory.leak.bytes_per_request"] == size_of(warned)
    assert 2 <= warned["gpu.memory.leak.requests_left"] <= 4
    app.wait_for("keep seems to leak GPU memory")


def test_requests_that_fail_for_one_culprit_are_one_incident(app):
    submit(app, "reset", 0)
    with holding(app, "hog", 0.8) as hog:
        victims = [job(app, "take", share) for share in (0.3, 0.4, 0.2)]
    assert len({span["gpuspan.incident.id"] for span in victims}) == 1
    assert len({span["gpu.oom.requested_bytes"] for span in victims}) == 3
    (stored,) = app.wait_until(
        lambda: [
            row
            for row in stored_incidents(app.rig)
            if row["attributes"].get("gpu.oom.culprit_trace_id") == hog and len(row["victims"]) == 3
        ]
    )
    assert [victim["trace_id"] for victim in stored["victims"]] == [span.trace for span in victims]


# Gradio keeps a failed job's tensors, so the one that fills the card comes last.
@pytest.mark.parametrize("cause", sorted(CULPRITS, key=lambda cause: cause == "own_demand"))
def test_each_cause_and_its_culprit(app, cause):
    victim, innocent, culprit = provoke(app, cause)
    span, incident = app.sink.take(trace=victim), exported_incident(app, victim)
    print(incident.attributes)
    for told in (span, incident):
        assert (told["error.type"], told["gpu.oom.cause"], told.failed) == ("gpu_out_of_memory", cause, True)
        assert (
            told.attributes.get("gpu.oom.culprit_trace_id", told.attributes.get("gpu.oom.culprit_pid"))
            == culprit
        )
        assert innocent[:8] not in told["gpuspan.incident.explanation"]
    assert {"allocator", "exception", "output"} <= set(incident["gpuspan.incident.sources"])
    links = {(trace, link["gpuspan.link.kind"]) for trace, link in incident.links}
    assert links == {(victim, "victim"), *([(culprit, "culprit")] if isinstance(culprit, str) else [])}
    assert any(innocent[:8] in holder for holder in incident["gpu.oom.holders"])
    assert "gpuspan.incident.id" not in app.sink.take(trace=innocent)
    assert span["gpuspan.incident.explanation"] in app.output
    (stored,) = [row for row in stored_incidents(app.rig) if row["trace_id"] == victim]
    assert stored["attributes"] == incident.attributes
    assert all(
        len(series["bytes"]) == len(stored["curve"]["ms_before"]) for series in stored["curve"]["series"]
    )


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("setting", "method"), [("expandable_segments:True", "allocator"), ("backend:cudaMallocAsync", "driver")]
)
def test_pytorchs_other_allocators(rig, doubles, setting, method):
    app = serve(rig, doubles, "real", PYTORCH_CUDA_ALLOC_CONF=setting)
    span = job(app, "take", 0.3)
    assert (span["gpu.memory.peak_bytes"], span["gpu.memory.method"]) == (size_of(span), method)
    victim, _, culprit = provoke(app, "concurrent_requests")
    assert exported_incident(app, victim)["gpu.oom.culprit_trace_id"] == culprit


@pytest.mark.gpu
def test_a_device_side_assert_is_one_fault_however_many_requests_it_fails(rig, doubles):
    app = serve(rig, doubles, "real")
    spans = [job(app, "bad_index", 0) for _ in range(2)]
    assert [span["error.type"] for span in spans] == ["gpu_fault"] * 2
    print(exported_incident(app, None).attributes)


@pytest.mark.parametrize("device", ["13", gpu.REAL])
def test_other_frameworks_get_what_the_driver_shows(rig, doubles, device):
    environment = gpu.gpu_environment(rig, doubles, device)
    app = rig.serve(lambda port: app_command("failing_app.py", port), **environment)
    app.wait_for("Running on")
    passing, kept = job(app, "allocate", "2 0"), job(app, "allocate", "1")
    figures = [(span["gpu.memory.peak_bytes"], span["gpu.memory.retained_bytes"]) for span in (passing, kept)]
    assert (figures, kept["gpu.memory.method"]) == ([(2 << 30, 0), (1 << 30, 1 << 30)], "driver")
    card = kept["gpu.device.memory.total_bytes"] / 2**30
    session = gpu.Session(app.url)
    hog = session.join("allocate_too", f"{card * 0.7} 3").headers["x-trace-id"]
    app.wait_until(lambda: app.output.count("napping") == 2)
    # Its exception says nothing of memory: only the driver's refusal does.
    victim = job(app, "allocate", f"{card * 0.4} 0")
    assert (victim["error.type"], victim["gpu.oom.culprit_trace_id"]) == ("gpu_out_of_memory", hog)
    assert victim["gpuspan.incident.confidence"] == "probable"
