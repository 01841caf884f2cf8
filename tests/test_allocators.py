"""Memory and failures beyond PyTorch's default allocator. Each test has the card to itself."""

import gzip
import sys

import pytest
from support import GPUSPAN, app_command, gpu
from support.doubles import Nvml
from support.shortages import (
    PYTHONS,
    exported_incident,
    job,
    neighbour,
    provoke,
    serve,
    size_of,
    stored_incidents,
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


@pytest.mark.gpu
def test_an_app_that_cannot_load_its_model_names_the_process_in_its_way(rig, doubles):
    with neighbour(serve(rig, doubles, "real")) as pid:
        code = "import torch; torch.empty(torch.cuda.mem_get_info()[1] // 2, dtype=torch.uint8, device=0)"
        assert rig.gpuspan("run", "--upstream", 1, "--", sys.executable, "-c", code).popen.wait(60) == 1
    (incident,) = stored_incidents(rig)
    assert (
        incident["attributes"]["gpu.oom.culprit_pid"],
        incident["attributes"]["gpuspan.incident.fatal"],
    ) == (pid, True)


TIED = """
import torch
class Tied(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
    def forward(self, x):
        self.second.weight = self.first.weight
        return self.second(x)
print("compiled", len(torch.compile(Tied(), backend="eager", fullgraph=True)(torch.ones(4))))
"""


@pytest.mark.parametrize("torch", PYTHONS)
def test_a_model_that_sets_a_parameter_still_compiles_whole(rig, torch):
    app = rig.start([GPUSPAN, "exec", "--", PYTHONS[torch], "-c", TIED])
    assert (app.popen.wait(120), "compiled 4" in app.output) == (0, True), app.output


FORKS = """
import os, time, torch
model, spare = (torch.empty(size << 30, dtype=torch.uint8, device=0) for size in (10, 1))
if os.fork() == 0:
    del spare
    time.sleep(30)
time.sleep(0.5)
torch.empty(20 << 30, dtype=torch.uint8, device=0)
"""


def test_a_forked_child_that_drops_a_tensor_is_not_charged_its_parents_pool(rig, doubles):
    command = ["env", f"LD_PRELOAD={doubles.runtime}", PYTHONS["2.5"], "-c", FORKS]
    app = rig.gpuspan("run", "--upstream", 1, "--", *command, **doubles.environment(Nvml(rig.folder)))
    assert app.popen.wait(60) == 1
    (incident,) = stored_incidents(rig)
    assert [holder["kind"] for holder in incident["holders"] if holder["bytes"] > 2 << 30] == ["baseline"]


def test_an_app_that_retries_in_a_loop_does_not_flood_the_probes_queue(rig, doubles):
    app = serve(rig, doubles, "2.5", options=["--record", rig.folder / "events"])
    span = job(app, "insist", 2)
    app.stop()
    reports = gzip.decompress((rig.folder / "events").read_bytes()).count(b'"shortage"')
    assert (span["gpuspan.incident.handled"], len(stored_incidents(rig))) == (True, 1)
    assert 0 < reports <= 48 < size_of(span)
