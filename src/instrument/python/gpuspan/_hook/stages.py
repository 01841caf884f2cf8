"""Named stages of a request."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

from . import probe
from .binding import enter
from .work import Scope, Work, current, live_scope
from .wrapping import around

_Function = TypeVar("_Function", bound=Callable[..., Any])


class _Pass(NamedTuple):
    outer: Scope
    tag: int
    start: int
    timer: int | None


class Stage:
    """A context manager and a decorator. One instance may serve many requests at once."""

    def __init__(self, name: str) -> None:
        self._name = str(name)[:128]
        # By work, as a generator may leave on another thread, in another context.
        self._open: dict[Work, list[_Pass | None]] = {}

    def __call__(self, function: _Function) -> _Function:
        if not os.environ.get("_GPUSPAN_SOCKET"):
            return function
        return cast("_Function", around(lambda: Stage(self._name), function))

    def __enter__(self) -> None:
        outer = live_scope()
        if outer is None:
            return
        for work in [work for work in list(self._open) if work.is_over]:
            self._open.pop(work, None)
        tag = outer.work.stage_tag(outer.tag, self._name)
        entered = None if tag is None else _Pass(outer, tag, time.monotonic_ns(), probe.start_timer())
        self._open.setdefault(outer.work, []).append(entered)
        if tag is not None:
            enter(outer._replace(tag=tag))

    def __exit__(self, *_: object) -> None:
        scope = current.get()
        passes = self._open.get(scope.work) if scope else None
        if scope is None or not passes:
            return
        left = passes.pop()
        if not passes:
            self._open.pop(scope.work, None)
        if left is not None:
            enter(left.outer)
            probe.stop_timer(left.timer, left.tag)
            probe.send("stage", tag=left.tag, parent=left.outer.tag, name=self._name, start=left.start)
