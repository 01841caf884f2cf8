"""Many requests leave nothing behind. `benches/soak_requests.py` sends a million."""

from support.gpu import gpu_environment
from support.histories import json_of
from support.soak import cpu_ratio, growth_mib, soak_app, soak_sidecar


def test_the_sidecars_memory_stays_flat_and_nothing_is_lost(rig):
    tenths = soak_sidecar(rig, 200_000)
    # 120,000 requests lie between the two measurements, so this catches a leak of 35 bytes each.
    assert growth_mib(tenths) < 4
    # Loose, for a busy machine. A cost that grows with the requests so far would give up to 100.
    assert cpu_ratio(tenths) < 25


def test_the_apps_memory_stays_flat_with_the_hook_and_the_probe(rig, doubles):
    tenths = soak_app(rig, 30_000, **gpu_environment(rig, doubles, "13"))
    # The probe's tables follow the peak rate of launches, by about 1 MiB here. 18,000 requests lie
    # between the two measurements, so this catches a leak of 175 bytes each.
    assert growth_mib(tenths) < 3
    latest = [job["attributes"] for job in json_of(rig.folder / "data", "requests", "--outcome", "ok")]
    # The hook and the probe were at work to the end.
    assert {("gpuspan.host.cpu_ms" in job, job["gpu.kernel.count"]) for job in latest} == {(True, 2)}
