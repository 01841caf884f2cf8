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
# Their tasks end with the request that made them.
_FRAMEWORKS = ("anyio", "fastapi", "gradio", "starlette")


def patch_anyio(to_thread: Any) -> None:
    """Gradio and Starlette run sync code this way, and the context goes along to the worker."""
    original = to_thread.run_sync

    @functools.wraps(original)
    async def run_sync(func: Callable[..., Any], *args: Any, **options: Any) -> Any:
        scopes = [live_scope()]
        if scopes[0] is None:
            return await original(func, *args, **options)

        @functools.wraps(func, updated=())
        def tagged(*given: Any) -> Any:
            try:
                return call(func, *given)
            finally:
                scopes.append(current.get())

        try:
            return await original(tagged, *args, **options)
        finally:
            # A step of a streamed body may leave a stage open for the next, or close one.
            if scopes[-1] is not scopes[0]:
                enter(scopes[-1])

    to_thread.run_sync = run_sync


def patch_threading(threading: Any) -> None:
    original = threading.Thread.start

    @functools.wraps(original)
    def start(self: Any) -> None:
        scope = live_scope()
        # AnyIO's workers serve whoever comes next, and take each item's tag from its context.
        if scope is None or type(self).__module__.startswith("anyio") or self.ident is not None:
            return original(self)  # type: ignore[no-any-return]
        inherited, own_run = scope._replace(heir=id(self)), vars(self).get("run")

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


def follow_pool(pool_class: Any, method: str, carrier: Callable[[Any, Scope], Callable[..., Any]]) -> None:
    """`method` takes a function to run. Within a job, what `carrier(pool, scope)` gives runs it."""
    original = getattr(pool_class, method)

    @functools.wraps(original)
    def submit(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        scope = live_scope()
        if scope is None:
            return original(self, *args, **kwargs)
        if args:
            args = (functools.partial(carrier(self, scope), args[0]), *args[1:])
        elif "func" in kwargs:
            kwargs["func"] = functools.partial(carrier(self, scope), kwargs["func"])
        # Outside the scope, or a worker that the pool starts now would inherit it.
        return call_in(None, original, self, *args, **kwargs)

    setattr(pool_class, method, submit)


def patch_executor(module: Any) -> None:
    """This also covers `asyncio.to_thread` and `run_in_executor`."""
    follow_pool(module.ThreadPoolExecutor, "submit", lambda _, scope: functools.partial(as_helper, scope))


class _Inheriting(Bound):
    """A task that a job has started."""

    _has_started = False

    def send(self, value: Any) -> Any:
        if not self._has_started and (scope := live_scope()):
            home = self._inner.cr_frame.f_globals.get("__name__", "") if self._inner.cr_frame else ""
            task = sys.modules["asyncio"].current_task()
            current.set(scope._replace(heir=None if home.startswith(_FRAMEWORKS) else id(task)))
        self._has_started = True
        return super().send(value)


def _for_task(coroutine: Any) -> Any:
    return (
        _Inheriting(coroutine) if live_scope() is not None and inspect.iscoroutine(coroutine) else coroutine
    )


def patch_event_loop(base_events: Any) -> None:
    """Covers every loop of asyncio's own, such as one on a background thread."""
    original = base_events.BaseEventLoop.create_task

    @functools.wraps(original)
    def create_task(self: Any, coro: Any, **options: Any) -> Any:
        return original(self, _for_task(coro), **options)

    base_events.BaseEventLoop.create_task = create_task


class _TaskFactory:
    def __init__(self, previous: Any) -> None:
        self._previous = previous

    def __call__(self, loop: Any, coroutine: Any, **options: Any) -> Any:
        if self._previous is not None:
            return self._previous(loop, _for_task(coroutine), **options)
        return sys.modules["asyncio"].Task(_for_task(coroutine), loop=loop, **options)


def follow_tasks() -> None:
    """uvloop's class cannot be patched, so the loop that serves the job gets a task factory."""
    asyncio = sys.modules.get("asyncio")
    loop = asyncio._get_running_loop() if asyncio else None
    if asyncio is None or loop is None or isinstance(loop, asyncio.BaseEventLoop):
        return
    if not isinstance(loop.get_task_factory(), _TaskFactory):
        loop.set_task_factory(_TaskFactory(loop.get_task_factory()))


def _follow_queue(module: Any, put_name: str, get_name: str, taker: Callable[[], object]) -> None:
    """A thread or task that takes items from another job is a shared worker, such as a batcher,
    and stops being charged to the job that started it. A LIFO queue is a pool of connections."""
    original_put, original_get = getattr(module.Queue, put_name), getattr(module.Queue, get_name)

    @functools.wraps(original_put)
    def put(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (scope := live_scope()) and not isinstance(self, module.LifoQueue):
            fed_by = getattr(self, "_gpuspan_fed_by", scope.work.tag)
            self._gpuspan_fed_by = fed_by if fed_by == scope.work.tag else _SEVERAL_JOBS
        return original_put(self, *args, **kwargs)

    @functools.wraps(original_get)
    def get(self: Any, *args: Any, **kwargs: Any) -> Any:
        item = original_get(self, *args, **kwargs)
        scope = live_scope()
        is_anothers = scope and getattr(self, "_gpuspan_fed_by", scope.work.tag) != scope.work.tag
        if scope and is_anothers and scope.heir == id(taker()):
            enter(None)
            scope.work.release(scope.heir)
        return item

    setattr(module.Queue, put_name, put)
    setattr(module.Queue, get_name, get)


def patch_queue(queue: Any) -> None:
    # gevent puts its own class there.
    if queue.Queue.__module__ == queue.__name__:
        _follow_queue(queue, "put", "get", sys.modules["threading"].current_thread)


def patch_asyncio_queue(queues: Any) -> None:
    asyncio = sys.modules["asyncio"]
    _follow_queue(
        queues, "put_nowait", "get_nowait", lambda: asyncio._get_running_loop() and asyncio.current_task()
    )
