"""Says in which libraries this process's threads have spent their CPU time, from the samples of stacks.c."""

import bisect
import ctypes
import os
from collections import Counter
from pathlib import Path

DEPTH, MAX_SAMPLES = 12, 1 << 17
# The signal's handler, and the kernel's way back from it.
OWN_FRAMES = 2
PARTS = {"gpuspan": "probe", "libcupti": "CUPTI", "libcuda.so": "driver"}
# Time in these is their caller's.
SERVANTS = ("libc.so", "libstdc++", "ld-linux", "[vdso]")


class Stacks:
    def __init__(self, library):
        self._library, self._followed = ctypes.CDLL(library), set()

    def _new_samples(self):
        taken = ctypes.c_int.in_dll(self._library, "taken")
        samples = (ctypes.c_size_t * DEPTH * MAX_SAMPLES).in_dll(self._library, "samples")
        new = [sample[OWN_FRAMES:] for sample in samples[: taken.value]]
        ctypes.memset(samples, 0, len(new) * ctypes.sizeof(samples[0]))
        taken.value = 0
        return new

    def take(self):
        """The samples of each part since the last call. A thread gives none until a call has found it."""
        for thread in set(os.listdir("/proc/self/task")) - self._followed:
            self._followed.add(thread)
            self._library.follow(int(thread))
        rows = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
        starts = [int(row[0].split("-")[0], 16) for row in rows]

        def part_of(sample):
            files = (Path(rows[bisect.bisect(starts, at) - 1][-1]).name for at in sample if at)
            file = next((file for file in files if not file.startswith(SERVANTS)), "")
            return next((part for mark, part in PARTS.items() if mark in file), "app")

        return Counter(map(part_of, self._new_samples()))
