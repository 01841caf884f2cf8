"""Carries a job's tag to the threads, pools and tasks that work for it."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from .binding import Bound, call, call_in, enter
from .work import Scope, current, live_scope

_SEVERAL_JOBS = -1


def patch_anyio(to_thread: Any) -> None:
    """Gradio and Starlette run sync code this way, and the context goes along to the worker."""
    original = to_thread.run_sync

    @functools.wraps(original)
    async def run_sync(func: Callable[..., Any], *args: Any, **options: Any) -> Any:
        if live_scope() is not None:
            func = functools.partial(call, func)
        return await original(func, *args, **options)

    to_thread.run_sync = run_sync


def patch_threading(threading: Any) -> None:
    original = threading.Thread.start

    @functools.wraps(original)
    def start(self: Any) -> None:
        scope = live_scope()
        # AnyIO's workers serve whoever comes next, and take each item's tag from its context.
        if scope is None or type(self).__module__.startswith("anyio") or self.ident is not None:
            return original(self)  # type: ignore[no-any-return]
        inherited, own_run = scope._replace(inherited=True), vars(self).get("run")

        def run() -> None:
            del self.run
            if own_run is not None:
                self.run = own_run
            try:
                call_in(inherited, self.run)
            finally:
                inherited.work.release(id(self))

        self.run = run
        scope.work.add_helper(id(self))
        original(self)

    threading.Thread.start = start


def as_helper(scope: Scope, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Runs a pool's item for the job that submitted it."""
    item = object()
    scope.work.add_helper(item)
    try:
        return call_in(scope, function, *args, **kwargs)
    finally:
        scope.work.release(item)


def patch_executor(module: Any) -> None:
    """This also covers `asyncio.to_thread` and `run_in_executor`."""
    original = module.ThreadPoolExecutor.submit

    @functools.wraps(original)
    def submit(self: Any, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        scope = live_scope()
        if scope is None:
            return original(self, fn, *args, **kwargs)
        # Outside the scope, or a thread that the pool starts now would inherit it.
        return call_in(None, original, self, functools.partial(as_helper, scope, fn), *args, **kwargs)

    module.ThreadPoolExecutor.submit = submit


class _TaskFactory:
    def __init__(self, previous: Any) -> None:
        self._previous = previous

    def __call__(self, loop: Any, coroutine: Any, **options: Any) -> Any:
        if live_scope() is not None and inspect.iscoroutine(coroutine):
            coroutine = _Inheriting(coroutine)
        if self._previous is not None:
            return self._previous(loop, coroutine, **options)
        return sys.modules["asyncio"].Task(coroutine, loop=loop, **options)


class _Inheriting(Bound):
    """A task that a job has started."""

    _has_started = False

    def send(self, value: Any) -> Any:
        if not self._has_started and (scope := live_scope()):
            current.set(scope._replace(inherited=True))
        self._has_started = True
        return super().send(value)


def follow_tasks() -> None:
    """A task factory works on uvloop too, whose internals cannot be patched."""
    asyncio = sys.modules.get("asyncio")
    loop = asyncio._get_running_loop() if asyncio else None
    if loop is not None and not isinstance(loop.get_task_factory(), _TaskFactory):
        loop.set_task_factory(_TaskFactory(loop.get_task_factory()))


def _follow_queue(queue_class: Any, put_name: str, get_name: str) -> None:
    """A thread or task that takes items from another job is a shared worker, such as a batcher,
    and stops being charged to the job that started it."""
    original_put, original_get = getattr(queue_class, put_name), getattr(queue_class, get_name)

    @functools.wraps(original_put)
    def put(self: Any, *args: Any, **kwargs: Any) -> Any:
        if scope := live_scope():
            fed_by = getattr(self, "_gpuspan_fed_by", scope.work.tag)
            self._gpuspan_fed_by = fed_by if fed_by == scope.work.tag else _SEVERAL_JOBS
        return original_put(self, *args, **kwargs)

    @functools.wraps(original_get)
    def get(self: Any, *args: Any, **kwargs: Any) -> Any:
        item = original_get(self, *args, **kwargs)
        scope = current.get()
        if scope and scope.inherited and getattr(self, "_gpuspan_fed_by", scope.work.tag) != scope.work.tag:
            enter(None)
            scope.work.release(id(sys.modules["threading"].current_thread()))
        return item

    setattr(queue_class, put_name, put)
    setattr(queue_class, get_name, get)


def patch_queue(queue: Any) -> None:
    _follow_queue(queue.Queue, "put", "get")


def patch_asyncio_queue(queues: Any) -> None:
    _follow_queue(queues.Queue, "put_nowait", "get_nowait")
