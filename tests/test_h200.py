"""Attribution against an H200's own records, turned into recordings and replayed."""

import csv
import lzma
import random
import re

import pytest
from support import TESTS
from support.recordings import gpuspan, replay, write_recording

MS = 1_000_000
DEVICE = "GPU-h200"


def rows(name):
    path = TESTS / "fixtures/h200" / name
    with (lzma.open if path.suffix == ".xz" else open)(path, "rt") as file:
        return [
            {key: int(value) for key, value in row.items() if key != "kind"} for row in csv.DictReader(file)
        ]


def exchange(request):
    span = f"{request['request']:016x}"
    opened = {"context": {"trace": span, "span": span}, "expect": "work", "method": "POST", "scheme": "http"}
    opened |= {"version": "1.1", "path": "/", "client": "127.0.0.1", "peer": "127.0.0.1", "peer_port": 1}
    closed = {
        "id": span,
        "status": 200,
        "end": "complete",
        "role": "plain",
        "request_bytes": 0,
        "response_bytes": 0,
    }
    return [(request["start_unix_ns"], {"opened": opened}), (request["end_unix_ns"], {"closed": closed})]


def replay_with_ticks(tmp_path, events):
    start, end = min(at for at, _ in events), max(at for at, _ in events)
    events = sorted(events + [(at, "tick") for at in range(start, end, 50 * MS)], key=lambda event: event[0])
    jobs = replay(write_recording(tmp_path / "h200.jsonl", events))
    return {int(job["span_id"], 16): job["attributes"] for job in jobs}


def device_events(readings, poll_ms):
    info = {"index": 0, "utilization_window": 200 * MS, "power_window": 100 * MS}
    events, due = [(readings[0]["unix_ns"], {"device": {"found": info}})], 0
    for row in readings:
        if row["unix_ns"] >= due:
            due = max(due + poll_ms * MS, row["unix_ns"])
            reading = {"utilization_percent": row["util_pct"], "power_mw": row["power_instant_mw"]}
            events.append((row["unix_ns"], {"device": {"read": {"index": 0, "reading": reading}}}))
    return events


@pytest.mark.parametrize("poll_ms", [20, 50])
def test_the_nvml_estimate_for_one_user_is_within_15_percent(tmp_path, poll_ms):
    requests, readings = rows("one-user-requests.csv"), rows("one-user-nvml.csv.xz")
    events = device_events(readings, poll_ms)
    jobs = replay_with_ticks(
        tmp_path, events + [event for request in requests for event in exchange(request)]
    )

    assert {job["gpu.time.method"] for job in jobs.values()} == {"estimate"}
    error = sum(
        abs(jobs[request["request"]]["gpu.time_ms"] * MS - request["kernel_ns"]) for request in requests
    )
    error /= sum(request["kernel_ns"] for request in requests)
    print(f"polled every {poll_ms} ms: off by {error:.1%}")
    assert error <= 0.15


def test_the_shares_of_energy_add_up_to_the_counter(tmp_path):
    requests, readings = rows("one-user-requests.csv"), rows("one-user-nvml.csv.xz")
    samples = readings[::28]
    events = device_events(readings, 50) + [event for request in requests for event in exchange(request)]
    for row in samples:
        events.append(
            (
                row["unix_ns"] + 1,
                {"device": {"sampled": {"index": 0, "sample": {"energy_mj": row["energy_mj"]}}}},
            )
        )
    jobs = replay_with_ticks(tmp_path, events)
    background = float(re.search(r"([\d.]+) J", gpuspan("replay", tmp_path / "h200.jsonl").stderr)[1])
    charged = sum(job["gpu.energy_j"] + job["gpu.energy.idle_j"] for job in jobs.values())
    assert charged + background == pytest.approx(
        (samples[-1]["energy_mj"] - samples[0]["energy_mj"]) / 1000, abs=0.1
    )
    # Request 5 kept the card busy for 2 s, and request 1 hardly touched it for 18.
    assert jobs[5]["gpu.energy_j"] > 3 * jobs[5]["gpu.energy.idle_j"]
    assert jobs[1]["gpu.energy_j"] < 0.1 * jobs[1]["gpu.energy.idle_j"]


def probe(event):
    return {"probe": {"probe": 1, "event": event}}


@pytest.fixture(scope="module")
def four_users(tmp_path_factory):
    """Kernels arrive as CUPTI sends them: late, in batches, and out of order."""
    requests = rows("four-users-requests.csv")
    first = requests[0]["start_unix_ns"] - 100 * MS
    last = max(request["end_unix_ns"] for request in requests) + 1000 * MS
    events = [(first, probe({"connected": {"pid": 1}})), (first, probe({"tracing": "on"}))]
    for request in requests:
        span, tag = f"{request['request']:016x}", request["request"] << 8
        member = {"traceparent": {"trace": span, "span": span, "sampled": True}}
        began = {"tag": tag, "name": "work", "kind": "direct", "members": [member]}
        events += exchange(request)
        events.append((request["start_unix_ns"], probe({"began": began})))
        events.append((request["end_unix_ns"], probe({"ended": {"tag": tag, "outcome": "ok"}})))

    shuffler, batches, launched = random.Random(7), {}, 0
    for row in rows("four-users-kernels.csv.xz"):
        launched += row["since_previous_launch_ns"]
        delay = row["launch_to_start_ns"]
        batch = (launched + delay + row["duration_ns"] - first) // (50 * MS) + shuffler.randint(1, 4)
        batches.setdefault(batch, []).append([row["request"] << 8, 0, launched, delay, row["duration_ns"]])
    undelivered = last
    for batch in reversed(range((last - first) // (50 * MS))):
        at, kernels = first + batch * 50 * MS, batches.get(batch, [])
        shuffler.shuffle(kernels)
        events.append((at, probe({"activity": {"device": DEVICE, "kernels": kernels}})))
        events.append((at, probe({"watermark": {"until": min(at, undelivered)}})))
        undelivered = min([undelivered, *(kernel[2] for kernel in kernels)])
    return requests, replay_with_ticks(tmp_path_factory.mktemp("h200"), events)


def worst_error(four_users, attribute, truth):
    requests, jobs = four_users
    pairs = [(jobs[request["request"]][attribute] * MS, request[truth]) for request in requests]
    assert all(ours == 0 for ours, true in pairs if true == 0)
    worst = max(abs(ours / true - 1) for ours, true in pairs if true)
    print(f"{attribute} is off by at most {worst:.4%}")
    return worst


def test_four_users_kernel_time_is_within_a_thousandth(four_users):
    assert worst_error(four_users, "gpu.time_ms", "kernel_ns") <= 0.001
    requests, jobs = four_users
    assert all(
        jobs[request["request"]]["gpu.kernel.count"] == request["kernel_count"] for request in requests
    )
    assert not any("gpuspan.incomplete" in job for job in jobs.values())


def test_four_users_waiting_is_within_a_hundredth(four_users):
    assert worst_error(four_users, "gpu.wait_ms", "blocked_ns") <= 0.01
