"""Marks the stages of a request. Without the gpuspan sidecar, this does nothing."""

from __future__ import annotations

# Every Python process under gpuspan imports this package, so it imports nothing at first.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from ._hook.stages import Stage

__all__ = ["stage"]


def stage(name: str) -> Stage:
    """Gives a block or a function its own span in the request's trace, with its GPU time.

    with gpuspan.stage("asr"):
        ...

    @gpuspan.stage("punctuation")
    def punctuate(text): ...
    """
    from ._hook.stages import Stage

    return Stage(name)
