"""Kernels of known length, through the CUDA driver alone: the same code runs on a GPU and on the double."""

import contextlib
import ctypes
import functools
import os
from ctypes import byref, c_size_t, c_uint64, c_void_p
from pathlib import Path

SPIN, SPIN_NAME = b"_ZN5tests4spinILi1EEEvm", "tests::spin<1>"


def check(status):
    if status != 0:
        raise RuntimeError(f"CUDA error {status}")


def launcher():
    """The library of launcher.c."""
    return ctypes.CDLL(os.environ["LAUNCHER"])


@functools.lru_cache
def _driver():
    cuda = ctypes.CDLL("libcuda.so.1")
    check(cuda.cuInit(0))
    # ctypes keeps an entry point on the heap, where the probe cannot wrap it.
    if "LAUNCHER" in os.environ:
        cuda.unwrapped_launch, cuda.cuLaunchKernel = cuda.cuLaunchKernel, launcher().launch
        # The probe times these launches, and the double's would seem to cost nothing to watch.
        with contextlib.suppress(ValueError):
            ctypes.c_int.in_dll(cuda, "double_has_slow_launches").value = 1
    return cuda


@functools.lru_cache
def _load(ordinal):
    cuda, context, module, function = _driver(), c_void_p(), c_void_p(), c_void_p()
    check(cuda.cuDevicePrimaryCtxRetain(byref(context), ordinal))
    check(cuda.cuCtxSetCurrent(context))
    check(cuda.cuModuleLoadData(byref(module), Path(__file__).with_name("spin.ptx").read_bytes()))
    check(cuda.cuModuleGetFunction(byref(function), module, SPIN))
    return context, function


def look_up_again():
    """As a library does when it meets a kernel that it has not used yet."""
    _load.__wrapped__(0)


def use(ordinal=0):
    check(_driver().cuCtxSetCurrent(_load(ordinal)[0]))
    return _driver()


def launch(ms, stream=None, ordinal=0, blocks=1):
    nanos = c_uint64(round(ms * 1e6))
    arguments = (c_void_p * 1)(ctypes.addressof(nanos))
    check(use(ordinal).cuLaunchKernel(_load(ordinal)[1], blocks, 1, 1, 1, 1, 1, 0, stream, arguments, None))


def spin(count, ms, ordinal=0):
    """Runs that many kernels of that length on the default stream, and waits for them."""
    for _ in range(count):
        launch(ms, ordinal=ordinal)
    check(use(ordinal).cuStreamSynchronize(None))


def burst(count, ms):
    """As `spin`, with the least Python between launches."""
    nanos = c_uint64(round(ms * 1e6))
    arguments, cuda = (c_void_p * 1)(ctypes.addressof(nanos)), use()
    call = functools.partial(cuda.cuLaunchKernel, _load(0)[1], 1, 1, 1, 1, 1, 1, 0, None, arguments, None)
    check(max(call() for _ in range(count)))
    check(cuda.cuStreamSynchronize(None))


def new_stream():
    stream = c_void_p()
    check(use().cuStreamCreate(byref(stream), 1))
    return stream


def capture(count, ms, while_capturing=lambda: None):
    cuda, stream, graph, executable = use(), new_stream(), c_void_p(), c_void_p()
    # Mode 0 is the strictest: a careless call on any thread invalidates the capture.
    check(cuda.cuStreamBeginCapture_v2(stream, 0))
    for _ in range(count):
        launch(ms, stream)
    while_capturing()
    check(cuda.cuStreamEndCapture(stream, byref(graph)))
    check(cuda.cuGraphInstantiateWithFlags(byref(executable), graph, c_uint64(0)))
    return executable, stream


def replay(executable, stream, replays):
    for _ in range(replays):
        check(use().cuGraphLaunch(executable, stream))
    check(use().cuStreamSynchronize(stream))


def spin_in_graph(count, ms, replays, while_capturing=lambda: None):
    replay(*capture(count, ms, while_capturing), replays)


def copy_to_device(size):
    cuda, address = use(), c_uint64()
    check(cuda.cuMemAlloc_v2(byref(address), c_size_t(size)))
    check(cuda.cuMemcpyHtoD_v2(address, bytes(size), c_size_t(size)))
    check(cuda.cuMemFree_v2(address))


def take_share(share):
    """Allocates that share of the card, for good."""
    cuda, free, total = use(), c_size_t(), c_size_t()
    check(cuda.cuMemGetInfo_v2(byref(free), byref(total)))
    check(cuda.cuMemAlloc_v2(byref(c_uint64()), c_size_t(int(share * total.value))))
