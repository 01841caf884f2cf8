"""A double of torch.profiler. As the real one does, it subscribes to CUPTI and never lets go."""

import ctypes
import functools

_CALLBACK = ctypes.CFUNCTYPE(None)(lambda: None)


@functools.cache
def _prepare_profiler():
    return ctypes.CDLL("libcupti.so.13").cuptiSubscribe(ctypes.byref(ctypes.c_void_p()), _CALLBACK, None)


def _disable_profiler():
    return "recorded" if _prepare_profiler() == 0 else "refused"
