"""What a running process uses, from /proc."""

import os
import re
from pathlib import Path


def _status_mib(process, field):
    """`process` may be a pid."""
    status = Path(f"/proc/{process if isinstance(process, int) else process.popen.pid}/status").read_text()
    return int(re.search(rf"{field}:\s+(\d+)", status)[1]) / 1024


def resident_mib(process):
    return _status_mib(process, "VmRSS")


def peak_mib(process):
    """The most that was ever resident."""
    return _status_mib(process, "VmHWM")


def open_files(process):
    return len(os.listdir(f"/proc/{process.popen.pid}/fd"))
