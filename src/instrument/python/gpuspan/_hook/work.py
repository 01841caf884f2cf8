"""A piece of work: one call of the app's function, for one job or a batch of them."""

from __future__ import annotations

import contextlib
import os
import threading
from contextvars import Context, ContextVar
from typing import Any, NamedTuple

from . import probe

MAX_STAGES = 32
MAX_CAUSES = 4
MESSAGE_END_CHARS = 4096
# How long the threads of a job that was cut short are still charged to it.
HELPER_SECONDS = 60
HOST_FIGURES = (
    "cpu_ns",
    "voluntary_switches",
    "involuntary_switches",
    "minor_faults",
    "major_faults",
    "read_bytes",
    "written_bytes",
)


class Scope(NamedTuple):
    """What a thread or a task is doing."""

    work: Work
    # The work's tag, with the number of the stage in its low byte.
    tag: int
    # The thread or task that has this only because the job started it, and may be a shared worker.
    heir: int | None = None


current: ContextVar[Scope | None] = ContextVar("gpuspan_scope", default=None)


def live_scope() -> Scope | None:
    """A thread or a task can outlive the job that started it."""
    scope = current.get()
    return None if scope is None or scope.work.is_over else scope


def _error_type(error: BaseException) -> str:
    """The class alone: the message may quote the user's input."""
    kind = type(error)
    return kind.__qualname__ if kind.__module__ == "builtins" else f"{kind.__module__}.{kind.__qualname__}"


def _messages(error: BaseException | None) -> list[str]:
    """Of the exception and those that led to it, for the sidecar to read a failure from and drop."""
    messages: list[str] = []
    while error is not None and len(messages) < MAX_CAUSES:
        text = ""
        with contextlib.suppress(Exception):
            text = str(error)
        # Some libraries put the cause first and a long trace after it, and others the reverse.
        if len(text) > 2 * MESSAGE_END_CHARS:
            text = f"{text[:MESSAGE_END_CHARS]}\n{text[-MESSAGE_END_CHARS:]}"
        messages.append(f"{_error_type(error)}: {text}")
        error = error.__cause__ or error.__context__
    return messages


class Work:
    """Shared by threads without a lock, which a fork could leave held: each change is atomic."""

    def __init__(self, name: str, kind: str, members: list[dict[str, Any]]) -> None:
        # Not from `random`, which the app may have seeded. JSON readers keep 53 bits exactly.
        self.tag = (int.from_bytes(os.urandom(5), "big") | 1 << 40) << 8
        self.kind = kind
        self.traceparent: str | None = members[0].get("traceparent")
        self.route: str | None = None
        # Whether it is a generator that has more to give.
        self.is_midway = False
        self._outcome = "ok"
        self._error_type: str | None = None
        self._pid = os.getpid()
        self._holders: set[object] = {self}
        self._helpers: set[object] = set()
        self._deadline: threading.Timer | None = None
        self._unreported = [True]
        self._stages: dict[tuple[int, str], int] = {}
        self._free_stages = list(range(MAX_STAGES, 0, -1))
        self._host: dict[int, list[int]] = {}
        probe.send("began", tag=self.tag, name=name, kind=kind, members=members)

    @property
    def is_over(self) -> bool:
        return not self._unreported

    def failed(self, error: BaseException) -> None:
        name = type(error).__name__
        # Gradio's cache raises CacheMissError to look a result up without computing it.
        if self._outcome != "ok" or name == "CacheMissError":
            return
        if name in ("CancelledError", "GeneratorExit"):
            self._outcome = "cancelled"
        else:
            self._outcome, self._error_type = "error", _error_type(error)
            probe.send("raised", tag=self.tag, messages=_messages(error))

    def stage_tag(self, parent: int, name: str) -> int | None:
        """`None` past the limit, and for a stage that is entered again from within itself."""
        if any(tag == parent and known == name for (_, known), tag in list(self._stages.items())):
            return None
        with contextlib.suppress(IndexError):
            key = (parent, name)
            return self._stages.get(key) or self._stages.setdefault(key, self.tag | self._free_stages.pop())
        return None

    def add_host_use(self, before: tuple[int, ...], after: tuple[int, ...]) -> None:
        totals = self._host.setdefault(threading.get_ident(), [0] * len(HOST_FIGURES))
        totals[:] = [total + new - old for total, old, new in zip(totals, before, after)]

    def add_helper(self, helper: object) -> None:
        """A thread, or a pool's item. It keeps the work open only if that is cut short: after a
        normal end, what still runs is a long-lived worker that the job happened to start."""
        self._helpers.add(helper)

    def hold(self, holder: object) -> None:
        """Keeps the work open: a cancel ends its task, but not the thread that runs the function."""
        self._holders.add(holder)

    def release(self, holder: object) -> None:
        self._holders.discard(holder)
        self._helpers.discard(holder)
        if self._holders or self._pid != os.getpid():
            return
        if not (self._helpers and (self._outcome == "cancelled" or self.is_midway)):
            self._report()
        elif self._deadline is None:
            self._deadline = threading.Timer(HELPER_SECONDS, self._report)
            self._deadline.daemon = True
            # In an empty context, or the timer's thread would be a helper itself.
            Context().run(self._deadline.start)

    def _report(self) -> None:
        with contextlib.suppress(IndexError):
            self._unreported.pop()
            if self._deadline is not None:
                self._deadline.cancel()
            host = dict(zip(HOST_FIGURES, map(sum, zip(*list(self._host.values())))))
            ending = {"outcome": self._outcome, "error_type": self._error_type, "route": self.route}
            probe.send("ended", tag=self.tag, host=host or None, **ending)
