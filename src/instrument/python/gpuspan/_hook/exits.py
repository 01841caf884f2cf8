"""The two ways out of a process that skip its exit handlers."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

_FOLDER = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))


def _ours_first(environment: Any) -> None:
    """Launchers such as opentelemetry-instrument put their own sitecustomize before ours and
    then exec. Theirs would hide ours, whereas ours goes on to load theirs."""
    folders = os.fsdecode(environment.get("PYTHONPATH", "")).split(os.pathsep)
    if _FOLDER in folders[1:]:
        environment["PYTHONPATH"] = os.pathsep.join([_FOLDER, *(path for path in folders if path != _FOLDER)])


def patch_os() -> None:
    original_execv, original_execve, original_exit = os.execv, os.execve, os._exit

    def execv(path: Any, argv: Any, /) -> NoReturn:
        _ours_first(os.environ)
        original_execv(path, argv)

    def execve(path: Any, argv: Any, env: Any) -> NoReturn:
        environment = dict(env)
        _ours_first(environment)
        original_execve(path, argv, environment)

    def _exit(status: int) -> NoReturn:
        """multiprocessing ends its forked children this way, with their last kernels unsent."""
        try:
            from . import probe

            probe.finish()
        finally:
            original_exit(status)

    if original_execve in os.supports_fd:
        os.supports_fd.add(execve)
    vars(os).update(execv=execv, execve=execve, _exit=_exit)
