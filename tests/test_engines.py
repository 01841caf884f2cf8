"""The continuous batching of the real transformers: on the CPU with kernels of known length, and on a GPU."""

import itertools
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from support import CACHE, app_command, free_port, is_listening
from support.gpu import REAL, gpu_environment
from support.processes import Rig
from support.recordings import busy_ms

# As the app has them: 2 layers, each with a key and a value of 16 floats for a token.
BLOCK_TOKENS, BLOCK_BYTES = 32, 32 * 2 * 2 * 16 * 4
FIXED_MS, TOKEN_MS, TOKEN_BYTES = 2, 0.1, 4
SEEDS = itertools.count()


# This double is named by its path, and so is chosen over the CUPTI that PyTorch brings.
@pytest.fixture(scope="module", params=["12.4", REAL])
def app(request, doubles):
    is_real, port = request.param == "real", free_port()
    python = sys.executable if is_real else CACHE / "libraries/bin/python"
    command = app_command(
        "libraries/batching_app.py", port, "real" if is_real else "doubles", 224, python=python
    )
    with Rig() as rig:
        environment = gpu_environment(rig, doubles, request.param) | {"OMP_NUM_THREADS": 1}
        options = ["--timing=kernels", "--record", rig.folder / "events"]
        app = rig.gpuspan("run", "--upstream", port, *options, "--", *command, **environment)
        app.wait_until(lambda: is_listening(port), 500)
        app.is_real, app.recording = is_real, options[-1]
        take(app, generate(app, 40, 5))
        yield app
        assert "warning: the hook" not in app.output


def generate(app, prompt, answer, seed=None):
    order = {"prompt": prompt, "answer": answer, "seed": next(SEEDS) if seed is None else seed}
    done = httpx.get(f"{app.url}/generate", params=order, timeout=120)
    assert done.json() == {"tokens": answer, "error": None}
    return done


def take(app, answer):
    return app.sink.take(trace=answer.headers["x-trace-id"])


def spent_ms(app):
    """What the app ordered of the doubles, or on a GPU what all kernels took."""
    ordered = httpx.get(f"{app.url}/spent")
    # By the time that this request is exported, the recording has all that went before it.
    take(app, ordered)
    # It reaches the file within a second.
    time.sleep(1.5 * app.is_real)
    return busy_ms(app.recording) if app.is_real else ordered.json()


def assert_add_up(jobs, busy):
    shares = sum(job["gpu.time_ms"] for job in jobs)
    print(f"shares: {shares:.1f} ms of {busy:.1f} ms")
    assert shares == pytest.approx(busy, rel=0.01)


def test_a_lone_request_gets_all_of_its_steps(app):
    job = take(app, generate(app, 40, 5))
    assert (job["gpu.time.method"], job["gpuspan.engine.batch_size.mean"]) == ("kernels", 1)
    assert job["gpu.time.prefill_ms"] + job["gpu.time.decode_ms"] == pytest.approx(
        job["gpu.time_ms"], rel=0.01
    )
    if not app.is_real:
        assert (job["gpuspan.engine.steps"], job["gpu.kernel.count"]) == (5, 5)
        assert job["gpu.time.prefill_ms"] == pytest.approx(FIXED_MS + 40 * TOKEN_MS, rel=0.01)
        assert job["gpu.time.decode_ms"] == pytest.approx(4 * (FIXED_MS + TOKEN_MS), rel=0.01)
        assert job["gpu.copy.bytes"] == 5 * TOKEN_BYTES
        assert job["gpuspan.engine.kv_cache.peak_bytes"] == 2 * BLOCK_BYTES


def test_a_long_prompt_among_chats_costs_what_it_does_alone_and_they_name_it(app):
    # A step's fixed part is shared evenly, so a prompt that is not long beside it costs less among others.
    tokens = 6000 if app.is_real else 2000
    alone = min(take(app, generate(app, tokens, 1))["gpu.time_ms"] for _ in range(2))
    before = spent_ms(app)
    with ThreadPoolExecutor(3) as users:
        chats = [users.submit(generate, app, prompt, 50 if app.is_real else 150) for prompt in (7, 19, 33)]
        time.sleep(0.15)
        long = take(app, generate(app, tokens, 1))
    chats = [take(app, chat.result()) for chat in chats]
    print(f"a long prompt: {long['gpu.time_ms']:.1f} ms among chats, and {alone:.1f} ms alone")
    assert long["gpu.time_ms"] == pytest.approx(alone, rel=0.1)
    for chat in chats:
        assert (chat["gpu.time.method"], chat["gpu.wait.blocker.trace_id"]) == ("batch_share", long.trace)
        assert chat["gpu.wait_ms"] > 0.7 * alone
        assert 2 < chat["gpuspan.engine.batch_size.mean"] <= 4
    assert_add_up([long, *chats], spent_ms(app) - before)


def test_a_prompt_that_the_cache_has_is_not_charged_again(app):
    first, again = (take(app, generate(app, 330, 2, seed=1_000_000)) for _ in range(2))
    assert [job["gpuspan.engine.cached_tokens"] for job in (first, again)] == [0, 10 * BLOCK_TOKENS]
    assert again["gpu.time.prefill_ms"] < first["gpu.time.prefill_ms"]


def test_a_full_cache_preempts(app):
    before = spent_ms(app)
    with ThreadPoolExecutor(16) as users:
        jobs = [take(app, answer) for answer in users.map(lambda _: generate(app, 340, 130), range(16))]
    assert sorted(job["gpuspan.engine.preemptions"] for job in jobs)[::15] in ([0, 1], [0, 2])
    assert_add_up(jobs, spent_ms(app) - before)


def test_transformers_serve_tells_its_requests_apart_across_its_processes(rig):
    port = free_port()
    command = [
        CACHE / "libraries/bin/transformers",
        "serve",
        "distilbert/distilgpt2",
        "--host",
        "127.0.0.1",
        "--port",
        port,
    ]
    command += [
        "--device",
        "cpu",
        "--continuous-batching",
        "--cb-num-blocks",
        16,
        "--cb-max-batch-tokens",
        512,
    ]
    quiet = {"OMP_NUM_THREADS": 1, "HF_HUB_DISABLE_UPDATE_CHECK": 1}
    app = rig.gpuspan("run", "--upstream", port, "--", *command, **quiet)
    app.wait_until(lambda: is_listening(port), 500)

    def complete(tokens):
        order = {
            "model": "distilbert/distilgpt2",
            "prompt": f"{tokens} " * tokens,
            "max_tokens": tokens,
            "temperature": 0,
        }
        return take(app, httpx.post(f"{app.url}/v1/completions", json=order, timeout=120).raise_for_status())

    with ThreadPoolExecutor(4) as users:
        jobs = list(users.map(complete, [20, 5, 9, 14, 7, 3]))
    assert [job["gpuspan.engine.steps"] for job in jobs] == [
        job["gen_ai.usage.output_tokens"] for job in jobs
    ]
    assert max(job["gpuspan.engine.batch_size.mean"] for job in jobs) > 2
    assert "gpu.time.prefill_ms" not in jobs[0]
