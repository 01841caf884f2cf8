"""Device readings, through the double of NVML."""

import socket

import httpx
import pytest
from support import eventually
from support.doubles import IDLE, Nvml

BUSY = {
    "utilization": 60,
    "memory": 5 << 30,
    "power": 250_000,
    "temperature": 71,
    "clock": 1200,
    "throttle": 0x25,
}
GPU_IS_LOST, DRIVER_NOT_LOADED = 15, 9


def serve(rig, doubles, nvml):
    return rig.serve_http(**doubles.environment(nvml))


def request(app, seconds=0.5):
    answer = httpx.get(f"{app.url}/work?sleep={seconds}")
    assert answer.status_code == 200
    return app.sink.take(trace=answer.headers["x-trace-id"])


def gpu_figures(span):
    return {key for key in span.attributes if key.startswith("gpu.") and key != "gpu.concurrent_requests"}


def test_the_busiest_device_is_on_the_job_and_each_has_a_child(rig, doubles):
    app = serve(rig, doubles, Nvml(rig.folder, IDLE, BUSY))
    app.wait_for("GPU 1: Double 1")
    job = request(app, seconds=2)
    assert {key[11:]: value for key, value in job.attributes.items() if key.startswith("gpu.device.")} == {
        "index": 1,
        "uuid": "GPU-a1a1a1a1-a1a1-a1a1-a1a1-a1a1a1a1a1a1",
        "name": "Double 1",
        "utilization.mean": 0.6,
        "utilization.max": 0.6,
        "memory.peak_bytes": 5 << 30,
        "memory.total_bytes": 24 << 30,
        "power.mean_w": 250,
        "temperature.max_c": 71,
        "sm_clock.min_mhz": 1200,
        "throttle_reasons": ["sw_power_cap", "sw_thermal"],
    }
    assert (job["gpu.time.method"], job["gpu.time_ms"]) == ("estimate", pytest.approx(0.6 * job.ms, rel=0.05))
    assert job.events["gpu.throttled"]["gpu.device.throttle_reasons"] == ["sw_power_cap", "sw_thermal"]
    assert job.child("gpu 0")["gpu.device.utilization.mean"] == 0


def test_an_idle_device_gives_zero(rig, doubles):
    app = serve(rig, doubles, Nvml(rig.folder))
    app.wait_for("GPU 0")
    job = request(app)
    assert (job["gpu.time_ms"], job["gpu.time.method"], job["gpu.device.throttle_reasons"]) == (
        0,
        "estimate",
        [],
    )
    assert (job.children, job.events, "gpu.energy_j" in job) == ([], {}, False)


def test_idle_draw_is_kept_apart_from_the_jobs_energy(rig, doubles):
    nvml = Nvml(rig.folder, {**IDLE, "energy": 70_000})
    app = serve(rig, doubles, nvml)
    app.wait_for("GPU 0")
    request(app, seconds=1.5)
    nvml.set({**BUSY, "energy": 270_000})
    request(app)
    job = request(app, seconds=3)
    assert job["gpu.energy.idle_j"] == pytest.approx(70 * job.ms / 1000, rel=0.05)
    # The counter is read every half second, and the job takes all that was drawn around its ends.
    assert 200 * 2.9 < job["gpu.energy_j"] < 200 * (job.ms / 1000 + 1.2)


def test_energy_is_absent_until_the_device_has_been_seen_idle(rig, doubles):
    app = serve(rig, doubles, Nvml(rig.folder, {**BUSY, "energy": 270_000}))
    app.wait_for("GPU 0")
    assert not any("energy" in key for key in request(app).attributes)


def test_an_idle_websocket_takes_no_share(rig, doubles):
    app = serve(rig, doubles, Nvml(rig.folder, BUSY))
    with socket.create_connection(("127.0.0.1", httpx.URL(app.url).port)) as idle:
        idle.sendall(b"GET /socket HTTP/1.1\r\nHost: a\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n")
        assert idle.recv(12) == b"HTTP/1.1 101"
        request(app, seconds=1)
        job = request(app, seconds=1)
        assert (job["gpu.concurrent_requests"], job["gpu.time_ms"]) == (
            0,
            pytest.approx(0.6 * job.ms, rel=0.1),
        )
        idle.sendall(b"traffic")
        assert request(app, seconds=0.5)["gpu.concurrent_requests"] == 1


def test_unsupported_figures_are_absent_and_named_once(rig, doubles):
    app = serve(rig, doubles, Nvml(rig.folder, {"temperature": 50}))
    app.wait_for("GPU 0")
    assert gpu_figures(request(app)) == {
        f"gpu.device.{key}" for key in ("index", "uuid", "name", "temperature.max_c")
    }
    assert app.output.count("spans leave out: utilization, memory, power, clock, throttling") == 1


def test_nvml_comes_late_is_lost_and_returns(rig, doubles):
    nvml = Nvml(rig.folder)
    nvml.set(BUSY, error=DRIVER_NOT_LOADED)
    app = serve(rig, doubles, nvml)
    for outage, error in enumerate([DRIVER_NOT_LOADED, GPU_IS_LOST], 1):
        nvml.set(BUSY, error=error)
        eventually(lambda outage=outage: app.output.count("no GPU readings") == outage)
        assert gpu_figures(request(app, seconds=1.2)) == set()
        nvml.set(BUSY)
        eventually(lambda outage=outage: app.output.count("available now") == outage)
        assert request(app)["gpu.time.method"] == "estimate"
        assert app.output.count("no GPU readings") == outage


@pytest.mark.gpu
def test_a_real_device_reports_every_figure(rig):
    app = rig.serve_http()
    app.wait_for("GPU 0")
    request(app, seconds=2)
    job = request(app, seconds=2)
    print(job.attributes)
    assert len([key for key in gpu_figures(job) if key.startswith("gpu.device.")]) >= 11
    drawn = job["gpu.device.power.mean_w"] * job.ms / 1000
    assert (job["gpu.energy.idle_j"], job["gpu.energy_j"] < 0.25 * drawn) == (
        pytest.approx(drawn, rel=0.15),
        True,
    )
    assert 5 < job["gpu.device.power.mean_w"] < 1500
