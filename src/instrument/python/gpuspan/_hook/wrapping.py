"""Wraps a function of any kind in one of the same kind: frameworks tell kinds by inspection."""

from __future__ import annotations

import functools
import inspect
from collections.abc import AsyncGenerator, Callable, Generator, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from .binding import call, enter
from .work import Scope, current, live_scope

Function = Callable[..., Any]
Guard = Callable[[], AbstractContextManager[Any]]


class _Steps:
    """Each step of a generator may run on another thread, in a fresh context. A stage that is
    open at a `yield` must be open again at the next step, and only there."""

    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._open_stage: Scope | None = None

    @contextmanager
    def step(self) -> Iterator[None]:
        with self._guard():
            outer = live_scope()
            if outer is None:
                yield
                return
            if self._open_stage is not None:
                enter(self._open_stage)
            outer.work.is_midway = True
            try:
                yield
            finally:
                inner = current.get()
                self._open_stage = inner if inner is not None and inner.tag != outer.tag else None
                if inner is not outer:
                    enter(outer)

    @staticmethod
    def finish() -> None:
        if scope := live_scope():
            scope.work.is_midway = False


def around(guard: Guard, function: Function) -> Function:
    """Each call, or each step of a generator, runs inside a fresh `guard()`."""

    def plain(*args: Any, **kwargs: Any) -> Any:
        with guard():
            return call(function, *args, **kwargs)

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        with guard():
            return await function(*args, **kwargs)

    # Values go through a list, so that no local keeps one alive while the generator is paused.
    def generator(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        inner, steps = function(*args, **kwargs), _Steps(guard)
        del args, kwargs
        resume, values = inner.send, [None]
        while True:
            with steps.step():
                try:
                    values.append(call(resume, values.pop()))
                except StopIteration as stop:
                    steps.finish()
                    return stop.value
            try:
                resume, values = inner.send, [(yield values.pop())]
            except GeneratorExit:
                inner.close()
                raise
            except BaseException as error:
                resume, values = inner.throw, [error]  # type: ignore[list-item]

    async def async_generator(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        inner, steps = function(*args, **kwargs), _Steps(guard)
        del args, kwargs
        resume, values = inner.asend, [None]
        while True:
            with steps.step():
                try:
                    values.append(await resume(values.pop()))
                except StopAsyncIteration:
                    steps.finish()
                    return
            try:
                resume, values = inner.asend, [(yield values.pop())]
            except GeneratorExit:
                await inner.aclose()
                raise
            except BaseException as error:
                resume, values = inner.athrow, [error]  # type: ignore[list-item]

    wrapper: Function = plain
    if inspect.isasyncgenfunction(function):
        wrapper = async_generator
    elif inspect.iscoroutinefunction(function):
        wrapper = coroutine
    elif inspect.isgeneratorfunction(function):
        wrapper = generator
    return functools.wraps(function)(wrapper)
