"""The library, through `examples/axum-cudarc`."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from support import RUST_EXAMPLE, free_port, is_listening
from support.gpu import REAL, gpu_environment
from support.gradio import traceparent
from support.processes import Rig


@pytest.fixture(scope="module", params=["13", REAL])
def service(request, doubles):
    with Rig() as rig:
        sink, port = rig.sink(), free_port()
        process = rig.start(
            [RUST_EXAMPLE, port], **sink.environment, **gpu_environment(rig, doubles, request.param)
        )
        process.wait_until(lambda: is_listening(port))

        def get(**order):
            trace, headers = traceparent()
            answer = httpx.get(f"http://127.0.0.1:{port}/spin", params=order, headers=headers)
            job = sink.take("GET /spin", trace)
            assert (answer.headers["x-trace-id"], job.parent) == (trace, headers["traceparent"].split("-")[2])
            return job

        get(count=1, ms=1)
        get.is_real = request.param == "real"
        yield get


@pytest.mark.alone
def test_each_launch_is_timed_under_the_services_own_span(service):
    orders = [{"count": 10, "ms": ms} for ms in (3, 5, 20, 50)]
    # The double runs one kernel at a time, so there a pair would enclose the others' kernels.
    with ThreadPoolExecutor(4 if service.is_real else 1) as users:
        rounds = [
            list(users.map(lambda order: service(**order), orders)) for _ in range(1 + 2 * service.is_real)
        ]
    for order, *tries in zip(orders, *rounds, strict=True):
        # On an idle stream, a pair also counts a pause of the thread before its launch. A pause only adds.
        job = min(tries, key=lambda job: job["gpu.time_ms"])
        times = sorted(kernel["gpu.time_ms"] for kernel in job.child("inference").children)
        print(f"{order['ms']} ms kernels: {times[0]:.4f} to {times[-1]:.4f} ms")
        # On the double, events read the host's clock, which counts a pause of the thread too.
        assert (times if service.is_real else times[:5]) == pytest.approx(
            [order["ms"]] * (10 if service.is_real else 5), rel=0.02
        )
        assert (job.outcome, job["gpu.kernel.count"], job["gpu.time.method"]) == ("ok", 10, "events")
        assert job["gpu.time_ms"] == pytest.approx(sum(times))


def test_a_capture_is_left_alone_and_its_replay_is_timed(service):
    # On the double, a pause of the thread between its event and its launch is counted. A pause only
    # adds, so there the shortest of five is the replay's own time.
    jobs = [service(count=5, ms=20, graph="true") for _ in range(1 if service.is_real else 5)]
    for job in jobs:
        assert [kernel.name for kernel in job.child("inference").children] == ["kernel graph"]
        assert job["gpu.time_ms"] <= job.ms
        assert "gpuspan.incomplete" not in job
    assert 99.9 <= min(job["gpu.time_ms"] for job in jobs) <= 105


def test_many_launches_are_all_counted_in_few_spans(service):
    job = service(count=200, ms=1)
    assert (job["gpu.kernel.count"], len(job.child("inference").children)) == (200, 64)


def test_a_refused_request_has_no_gpu_figures(service):
    job = service(count="many")
    assert (job.outcome, job["http.response.status_code"], "gpu.time_ms" in job) == ("rejected", 400, False)
