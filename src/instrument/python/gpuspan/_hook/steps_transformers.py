"""Follows the continuous batching of transformers, whose engine is a thread of the app's own process."""

from __future__ import annotations

import contextlib
import functools
import sys
from typing import Any

from . import origins, steps
from .binding import call_in
from .steps import UNKNOWN_SHAPE, Sequence, wrap

_PACKAGE = "transformers.generation.continuous_batching"


def _cache_bytes(cache: Any, request_id: str) -> int | None:
    """Older versions keep their blocks in another way."""
    with contextlib.suppress(AttributeError):
        allocators = cache.cache_allocators.values()
        return sum(len(each.block_table.get(request_id, ())) * each.bytes_per_block for each in allocators)
    return None


def _begin_step(inputs: Any, requests: list[Any]) -> None:
    tags, sequences = [], []
    for request in requests:
        state = request.state
        tag, entry = getattr(state, "_gpuspan", (0, None))
        if entry:
            state._gpuspan = (tag, None)
        past = state.position_offset
        is_prefill = past < len(state.initial_tokens)
        tags.append(tag)
        held = _cache_bytes(inputs.cache, state.request_id)
        sequences.append(Sequence(request.query_length, past, is_prefill, entry, held))
    steps.begin(inputs.cache, tags, sequences)


def _note_job(original: Any, state: Any) -> None:
    original(state)
    if tag := steps.job_tag():
        state._gpuspan = (tag, "first")


def _keep_job(original: Any, state: Any) -> Any:
    fresh = original(state)
    fresh._gpuspan = getattr(state, "_gpuspan", (0, None))
    return fresh


def _note_preemptions(original: Any, manager: Any) -> Any:
    were_active = set(manager.scheduler.active_requests)
    result = original(manager)
    for request_id in were_active.intersection(manager.scheduler.waiting_requests):
        state = manager.scheduler.waiting_requests[request_id]
        state._gpuspan = (getattr(state, "_gpuspan", (0,))[0], "resumed")
    return result


def _prepare(original: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    steps.end()
    try:
        _begin_step(inputs, args[0] if args else kwargs["requests_in_batch"])
    except UNKNOWN_SHAPE as error:
        steps.warn("transformers", error)
    return original(inputs, *args, **kwargs)


def _end_on_failure(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return original(*args, **kwargs)
    except BaseException:
        steps.end()
        raise


def patch_engine(module: Any) -> None:
    """All or nothing: without these, the engine's queue is followed as any other is."""
    try:
        state = sys.modules[f"{_PACKAGE}.requests"].RequestState
        offloading = sys.modules[f"{_PACKAGE}.offloading_manager"].OffloadingManager
        inputs = sys.modules[f"{_PACKAGE}.input_outputs"].ContinuousBatchingIOs
        patches = [
            wrap(state, "__post_init__", _note_job),
            wrap(state, "create_equivalent_initial_request", _keep_job),
            wrap(inputs, "prepare_batch_tensors", _prepare),
            wrap(module.ContinuousBatchProcessor, "_generation_step", _end_on_failure),
            # The step lasts until its tokens are copied back: an untagged copy keeps CUPTI running.
            wrap(inputs, "prepare_batch_update", steps.end_after),
            # Outside the scope, or the engine's thread would be the first request's.
            wrap(module.ContinuousBatchingManager, "start", functools.partial(call_in, None)),
        ]
    except (AttributeError, KeyError) as error:
        return steps.warn("transformers", error)
    with contextlib.suppress(AttributeError):
        patches.append(wrap(offloading, "offload_requests", _note_preemptions))
    for put_in_place in patches:
        put_in_place()
    origins.adapted.add(module.__name__)
