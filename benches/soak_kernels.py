"""Ten million kernels on a real GPU: PYTHONPATH=tests python benches/soak_kernels.py [TIMING]

Prints the memory of the sidecar and of the app, and the time so far, after each tenth.
"""

import sys
import time
from collections import Counter

from support import app_command
from support.gpu import run
from support.gradio import Session
from support.processes import Rig
from support.usage import resident_mib

REQUESTS_IN_A_TENTH = 20
KERNELS_IN_A_REQUEST = 50_000
KERNEL_MS = 0.001


def main() -> None:
    lines = []
    with Rig() as rig:
        options = ["--timing", *(sys.argv[1:] or ["auto"])]
        sidecar = rig.serve(lambda port: app_command("gpu_app.py", port), options=options)
        sidecar.wait_for("Running on")
        pids = (sidecar.popen.pid, int(run(sidecar, "idle", 0, 0).output))
        kernels, incomplete, began = Counter[str](), 0, time.monotonic()
        for _ in range(10):
            session = Session(sidecar.url)
            order = ("plain", KERNELS_IN_A_REQUEST, KERNEL_MS)
            traces = [session.call(*order)[0] for _ in range(REQUESTS_IN_A_TENTH)]
            for job in (sidecar.sink.take(trace=trace) for trace in traces):
                kernels[job["gpu.time.method"]] += job.attributes.get("gpu.kernel.count", 0)
                incomplete += "gpuspan.incomplete" in job
            ours, apps = map(resident_mib, pids)
            lines.append(
                f"{kernels.total():>10,} kernels, {time.monotonic() - began:5.1f} s,"
                f" sidecar {ours:5.1f} MiB, app {apps:6.1f} MiB"
            )
    print(*lines, f"by method: {dict(kernels)}; incomplete jobs: {incomplete}", sep="\n")


if __name__ == "__main__":
    main()
