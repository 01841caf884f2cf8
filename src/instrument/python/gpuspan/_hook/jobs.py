"""The life of a job inside the app, whichever framework it came through."""

from __future__ import annotations

import contextlib
import functools
import sys
import time
from collections.abc import Iterator
from typing import Any

from . import PATCHES_FOR_JOBS, probe, targets, threads
from .patching import when_imported
from .work import Scope, Work, current, live_scope


@functools.cache
def _follow_helpers() -> None:
    for module, patch in PATCHES_FOR_JOBS.items():
        when_imported(module, patch)


def begin(name: str, kind: str, members: list[dict[str, Any]]) -> Work:
    _follow_helpers()
    threads.follow_tasks()
    targets.patch_script()
    return Work(name, kind, members)


def _adopt_app_spans(work: Work) -> Any:
    """Makes the job's span the parent of the app's own spans. Returns a token, if it did."""
    modules = sys.modules
    instrumented = any(f"opentelemetry.instrumentation.{kind}" in modules for kind in ("asgi", "wsgi"))
    # The app's HTTP instrumentation continues the trace by itself, but not into Gradio's queue.
    if (
        not work.traceparent
        or "opentelemetry.trace" not in modules
        or (instrumented and work.kind != "queued")
    ):
        return None
    with contextlib.suppress(Exception):
        module = __import__("opentelemetry.trace.propagation.tracecontext", fromlist=["_"])
        parent = module.TraceContextTextMapPropagator().extract({"traceparent": work.traceparent})
        return modules["opentelemetry.context"].attach(parent)
    return None


@contextlib.contextmanager
def carry_out(work: Work) -> Iterator[None]:
    """For the task or thread that carries the work out, from its start to its end."""
    previous, token = current.get(), _adopt_app_spans(work)
    current.set(Scope(work, work.tag))
    try:
        yield
    except BaseException as error:
        work.failed(error)
        raise
    finally:
        current.set(previous)
        if token is not None:
            sys.modules["opentelemetry.context"].detach(token)
        work.release(work)
        targets.warn_of_unused()


class Phase:
    """Reports one pass through a phase. The function's own is also timed with CUDA events."""

    def __init__(self, work: Work, name: str) -> None:
        self._work = work
        self._name = name

    def __enter__(self) -> None:
        self._work.hold(self)
        self._start = time.monotonic_ns()
        self._timer = probe.start_timer() if self._name == "run" else None

    def __exit__(self, *_: object) -> None:
        probe.stop_timer(self._timer, self._work.tag)
        probe.send("phase", tag=self._work.tag, phase=self._name, start=self._start)
        self._work.release(self)


def phase(name: str) -> contextlib.AbstractContextManager[None]:
    scope = live_scope()
    return contextlib.nullcontext() if scope is None else Phase(scope.work, name)
