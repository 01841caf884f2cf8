"""What a running process uses, from /proc."""

import os
import re
from pathlib import Path


def _folder(process):
    """`process` may be a pid."""
    return Path(f"/proc/{process if isinstance(process, int) else process.popen.pid}")


def _status_mib(process, field):
    status = (_folder(process) / "status").read_text()
    return int(re.search(rf"{field}:\s+(\d+)", status)[1]) / 1024


def resident_mib(process):
    return _status_mib(process, "VmRSS")


def peak_mib(process):
    """The most that was ever resident."""
    return _status_mib(process, "VmHWM")


def private_mib(process):
    """Without the program's own files, whose pages come and go with the machine's cache."""
    return _status_mib(process, "RssAnon")


def cpu_seconds(process):
    user, system = (_folder(process) / "stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def open_files(process):
    return len(os.listdir(_folder(process) / "fd"))
