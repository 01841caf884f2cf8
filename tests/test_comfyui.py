"""A job of ComfyUI lasts until its prompt has run.

Its makers publish no package of it, so the app is a stand-in, and the real one's traffic is replayed.
"""

import contextlib
import json
import random
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from support import APPS, TESTS, app_command, eventually
from support.gpu import assert_exact, gpu_environment
from support.processes import Rig
from support.recordings import replay
from websockets.sync.client import connect

OOM = (
    "CUDA out of memory. Tried to allocate 90.00 GiB. "
    "GPU 0 has a total capacity of 79.19 GiB of which 70.00 GiB is free."
)


def start(rig, doubles, **environment):
    environment |= gpu_environment(rig, doubles, "13") | {"PYTHONPATH": APPS}
    return rig.serve(lambda port: app_command("comfyui/main.py", port), **environment)


@pytest.fixture(scope="module")
def app(doubles):
    with Rig() as rig:
        app = start(rig, doubles)
        yield app
        assert "warning: the hook" not in app.output


def node(kind, **inputs):
    return {"class_type": kind, "inputs": inputs}


def workflow(steps, ms=20, **decoding):
    return {
        "3": node("KSampler", steps=steps, ms=ms),
        "8": node("VAEDecode", ms=ms, **decoding),
        "9": node("SaveImage"),
    }


def submit(app, prompt, client="tab-1"):
    return httpx.post(f"{app.url}/prompt", json={"prompt": prompt, "client_id": client})


def take(app, answer):
    return app.sink.take(trace=answer.headers["x-trace-id"])


def stages(job):
    return {child.name: child for child in job.child("run").children}


def wait_until_running(app):
    eventually(lambda: httpx.get(f"{app.url}/queue").json()["queue_running"])


def test_a_job_lasts_until_its_prompt_ends_with_a_stage_for_each_node(app):
    job = take(app, submit(app, workflow(10)))
    assert (job.name, job.outcome, job["http.response.status_code"]) == ("comfyui prompt", "ok", 200)
    assert_exact(job, 11, 20)
    counts = {name: stage["gpu.kernel.count"] for name, stage in stages(job).items()}
    assert counts == {"KSampler #3": 10, "VAEDecode #8": 1, "SaveImage #9": 0}
    assert "tab-1" not in job["session.id"]


def test_a_prompt_names_the_one_that_it_queued_behind(app):
    first, second = submit(app, workflow(25)), submit(app, workflow(2), "tab-2")
    first, second = take(app, first), take(app, second)
    assert second["gradio.queue.blocker.trace_id"] == first.trace
    assert second["gradio.queue_ms"] > 300 > first["gradio.queue_ms"]
    assert second["session.id"] != first["session.id"]


def test_four_users_who_poll_and_listen_get_their_own_kernels_and_no_other_jobs(app):
    def use(seed):
        rng, done = random.Random(seed), []
        with connect(f"{app.url}/ws".replace("http", "ws"), proxy=None) as socket:
            for _ in range(5):
                steps = rng.randrange(1, 9)
                answer = submit(app, workflow(steps, 5), f"tab-{seed}")
                socket.send("ping")
                result = f"{app.url}/history/{answer.json()['prompt_id']}"
                eventually(lambda result=result: httpx.get(result).json())
                done.append((answer, steps))
        return done

    with ThreadPoolExecutor(4) as users:
        done = [each for some in users.map(use, range(4)) for each in some]
    for answer, steps in done:
        assert_exact(take(app, answer), steps + 1, 5)
    take(app, submit(app, workflow(10)))
    assert [span.name for span in app.sink.spans if span.name.startswith("GET")] == []


def test_many_trivial_nodes_leave_room_for_those_that_work(app):
    trivial = {str(number): node("PrimitiveInt") for number in range(100, 300)}
    job = take(app, submit(app, trivial | workflow(2)))
    assert stages(job)["KSampler #3"]["gpu.kernel.count"] == 2


def test_an_id_that_is_text_stays_out_of_the_stages_name(app):
    job = take(app, submit(app, {"a picture of Ann": node("KSampler", steps=1, ms=5)}))
    assert list(stages(job)) == ["KSampler"]


def test_a_node_that_runs_out_of_memory_fails_the_job_and_makes_an_incident(app):
    job = take(app, submit(app, workflow(1, error=OOM)))
    assert (job.outcome, job["error.type"]) == ("error", "gpu_out_of_memory")
    assert "gpuspan.incident.id" in job
    assert {name: "error.type" in stage for name, stage in stages(job).items()} == {
        "KSampler #3": False,
        "VAEDecode #8": True,
    }


def test_prompts_that_are_interrupted_deleted_or_cleared_are_cancelled(app):
    running, deleted, kept = (submit(app, workflow(steps)) for steps in (1000, 1, 1))
    wait_until_running(app)
    httpx.post(f"{app.url}/queue", json={"delete": [deleted.json()["prompt_id"]]})
    deleted = take(app, deleted)
    assert (deleted.outcome, "gpu.time_ms" in deleted) == ("cancelled", False)
    httpx.post(f"{app.url}/interrupt")
    assert [take(app, answer).outcome for answer in (running, kept)] == ["cancelled", "ok"]

    running, cleared = submit(app, workflow(30)), submit(app, workflow(1))
    eventually(lambda: running.json()["prompt_id"] in httpx.get(f"{app.url}/queue").text)
    httpx.post(f"{app.url}/queue", json={"clear": True})
    assert [take(app, answer).outcome for answer in (running, cleared)] == ["ok", "cancelled"]


def test_a_prompt_that_is_refused_is_a_plain_request(app):
    job = take(app, submit(app, {}))
    assert (job.name, job.outcome) == ("POST /prompt", "rejected")


def test_a_restart_in_place_ends_the_jobs_of_the_queue_that_it_loses(rig, doubles):
    app = start(rig, doubles)
    answers = [submit(app, workflow(1000)) for _ in range(2)]
    wait_until_running(app)
    with contextlib.suppress(httpx.TransportError):
        httpx.get(f"{app.url}/manager/reboot")
    for answer in answers:
        job = take(app, answer)
        assert job["gpuspan.incomplete"] and "gpuspan.outcome" not in job


def test_before_async_nodes_a_stage_is_named_by_its_class_alone(rig, doubles):
    app = start(rig, doubles, TEST_BEFORE_ASYNC_NODES=1)
    assert set(stages(take(app, submit(app, workflow(2))))) == {"KSampler", "VAEDecode", "SaveImage"}


def test_a_real_comfyuis_traffic_gives_what_its_own_history_says(rig):
    folder, sink = TESTS / "fixtures/comfyui", rig.sink()
    history = json.loads((folder / "history.json").read_text())
    rows = replay(folder / "four-users.jsonl.gz", **sink.environment)
    assert {row["trace_id"] for row in rows if not row["name"].startswith("POST /")} == history.keys()
    endings = {"execution_success": [], "execution_error": [], "execution_interrupted": [], "deleted": []}
    for trace, told in history.items():
        job = sink.take("comfyui prompt", trace)
        endings[told["ending"]].append(job)
        if "ms" in told:
            # ComfyUI's messages have whole milliseconds, and it works a little before and after them.
            assert told["ms"] - 2 < job.child("run").ms < told["ms"] + 50
    done, (failed,), (interrupted,), (deleted,) = endings.values()
    assert (failed["error.type"], "gpuspan.incident.id" in failed) == ("host_out_of_memory", True)
    assert [job.outcome for job in (*done, interrupted, deleted)] == ["ok"] * 12 + ["cancelled"] * 2
    assert len({job["session.id"] for job in done}) == 4
    blocked = 0
    for job in done:
        assert stages(job).keys() - {"EmptyImage #1"} == {"Blur #2", "PreviewImage #3"}
        queue = job.child("queue")
        if ahead := {other.trace for other in done if queue.start < other.child("run").end <= queue.end}:
            blocked += 1
            assert job["gradio.queue.blocker.trace_id"] in ahead
    assert blocked >= 8
