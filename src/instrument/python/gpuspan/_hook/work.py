"""A piece of work: one call of the app's function, for one job or a batch of them."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from . import probe

current: ContextVar[Work | None] = ContextVar("gpuspan_work", default=None)


def _error_type(error: BaseException) -> str:
    """The class alone: the message may quote the user's input."""
    kind = type(error)
    if kind.__name__ == "OutOfMemoryError" and kind.__module__.startswith(("torch", "cupy")):
        return "gpu_out_of_memory"
    return kind.__qualname__ if kind.__module__ == "builtins" else f"{kind.__module__}.{kind.__qualname__}"


class Work:
    def __init__(self, name: str, kind: str, members: list[dict[str, Any]]) -> None:
        # Not from `random`, which the app may have seeded. JSON readers keep 53 bits exactly.
        self.tag = (int.from_bytes(os.urandom(5), "big") | 1 << 40) << 8
        self.outcome = "ok"
        self.error_type: str | None = None
        # A set needs no lock: adding and discarding are atomic.
        self._holders: set[object] = {self}
        self._unreported = [True]
        probe.send("began", tag=self.tag, name=name, kind=kind, members=members)

    @property
    def is_over(self) -> bool:
        return not self._unreported

    def failed(self, error: BaseException) -> None:
        name = type(error).__name__
        # Gradio's cache raises CacheMissError to look a result up without computing it.
        if self.outcome != "ok" or name == "CacheMissError":
            return
        if name in ("CancelledError", "GeneratorExit"):
            self.outcome = "cancelled"
        else:
            self.outcome, self.error_type = "error", _error_type(error)

    def hold(self, holder: object) -> None:
        """Keeps the work open: a cancel ends its task, but not the thread that runs the function."""
        self._holders.add(holder)

    def release(self, holder: object) -> None:
        self._holders.discard(holder)
        if not self._holders:
            with contextlib.suppress(IndexError):
                self._unreported.pop()
                probe.send("ended", tag=self.tag, outcome=self.outcome, error_type=self.error_type)

    @contextlib.contextmanager
    def as_current(self) -> Iterator[None]:
        """For the task that carries the work out, from its start to its end."""
        previous = current.get()
        current.set(self)
        try:
            yield
        except BaseException as error:
            self.failed(error)
            raise
        finally:
            current.set(previous)
            self.release(self)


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
