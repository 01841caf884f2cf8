"""Runs `memory_app.py` out of memory in each of six ways, with an innocent request alongside."""

import contextlib
import json
import sys

from . import APPS, CACHE, GPUSPAN, app_command, eventually
from .doubles import IDLE, Nvml
from .gradio import Session
from .recordings import gpuspan

# Real PyTorch, the oldest that is supported and the newest, on the doubles.
PYTHONS = {"2.5": CACHE / "torch25/bin/python", "newest": CACHE / "example/bin/python"}
# Through the driver alone, since importing PyTorch would take seconds each time.
NEIGHBOUR = "import kernels, time; kernels.take_share(0.7); print('ready'); time.sleep(60)"
# The function that is to blame for each.
CULPRITS = {
    "own_demand": "gradio grow",
    "concurrent_requests": "gradio hog",
    "retained_memory": "gradio keep",
    "other_process": None,
    "fragmentation": None,
    "memory_limit": None,
}


def serve(rig, doubles, torch, options=(), name="memory_app.py", apart=False, **environment):
    """`torch` is "real", or a key of PYTHONS. With `apart`, `proxy` and `exec` both get the options."""
    python, preload = sys.executable, []
    if torch != "real":
        rig.nvml = Nvml(rig.folder)
        environment |= doubles.environment(rig.nvml)
        python, preload = PYTHONS[torch], ["env", f"LD_PRELOAD={doubles.runtime}"]
    if torch == "newest":
        # It brings the real CUPTI, which crashes on the double of the driver.
        options = [*options, "--timing", "events"]
    preload = [GPUSPAN, "exec", *options, "--", *preload] if apart else preload
    app = rig.serve(
        lambda port: [*preload, *app_command(name, port, python=python)],
        "proxy" if apart else "run",
        options,
        **environment,
    )
    app.process.wait_for("[Rr]unning on")
    app.rig, app.is_real = rig, torch == "real"
    return app


def submit(app, name, *data):
    """Runs a job to its end, whatever that is. Returns its trace id and Gradio's last message."""
    session = Session(app.url)
    return session.join(name, *data).headers["x-trace-id"], session.finish()


def job(app, name, value):
    trace, answer = submit(app, name, value)
    span = app.sink.take(trace=trace)
    span.answer = answer
    return span


def size_of(span):
    return int(span.answer["output"]["data"][0])


@contextlib.contextmanager
def holding(app, name, share):
    session, before = Session(app.url), app.output.count(f"{name} is holding")
    trace = session.join(name, share).headers["x-trace-id"]
    app.wait_until(lambda: app.output.count(f"{name} is holding") > before)
    yield trace
    submit(app, "release", 0)
    assert session.finish()["success"]


@contextlib.contextmanager
def neighbour(app):
    """Yields its pid."""
    if app.is_real:
        process = app.rig.start([sys.executable, "-c", NEIGHBOUR], PYTHONPATH=APPS)
        process.wait_for("ready")
        pid, leave = process.popen.pid, process.stop
    else:
        # The app itself is listed under the host's pid, as it is in a container.
        listed = {"present0": 4_000_001, "held0": 2 << 30, "present1": 4_000_002, "held1": 17 << 30}
        app.rig.nvml.set({**IDLE, **listed, "memory": 19 << 30})
        pid, leave = 4_000_002, lambda: app.rig.nvml.set(IDLE)
    # A job is exported only once the device has been read past its end.
    app.sink.take(trace=submit(app, "take", 0.001)[0])
    yield pid
    leave()


def provoke(app, cause, scale=1.0):
    """Returns the traces of the victim and of the innocent request, and the culprit's trace or pid.

    `scale` varies the sizes, and may be from 1 to 1.1.
    """
    submit(app, "reset", 0)
    culprit = None
    with contextlib.ExitStack() as meanwhile:
        innocent = meanwhile.enter_context(holding(app, "innocent", 0.01 * scale))
        if cause == "concurrent_requests":
            culprit = meanwhile.enter_context(holding(app, "hog", 0.7 * scale))
        elif cause == "retained_memory":
            culprit, _ = submit(app, "keep", 0.7 * scale)
        elif cause == "other_process":
            culprit = meanwhile.enter_context(neighbour(app))
        elif cause == "fragmentation":
            submit(app, "fragment", 0.8)
        elif cause == "memory_limit":
            submit(app, "limit", 0.2 * scale)
        function, share = ("grow", 0.02) if cause == "own_demand" else ("take", 0.3)
        victim, answer = submit(app, function, share * scale)
        assert not answer["success"]
    return victim, innocent, victim if cause == "own_demand" else culprit


def stored_incidents(rig):
    done = gpuspan("incidents", "--json", "--data-dir", rig.folder / "data")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def exported_incident(app, trace):
    def find():
        return [span for span in app.sink.spans if "gpuspan.incident" in span and trace in (None, span.trace)]

    (incident,) = eventually(find, explain=lambda: app.output)
    return incident
