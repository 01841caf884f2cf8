"""Patches modules right after the app imports them."""

from __future__ import annotations

import importlib
import sys
from _thread import _local, start_new_thread

# Importing typing would slow the start of every Python process.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

# Taken at start-up: gevent later replaces both with forms for greenlets.
ThreadLocal = _local
start_thread = start_new_thread

_warned: set[str] = set()
_preparations: dict[str, str] = {}


def say(news: str) -> None:
    if sys.stderr is not None:
        sys.stderr.write(f"gpuspan: {news}\n")


def say_once(warning: str) -> None:
    if warning not in _warned and len(_warned) < 100:
        _warned.add(warning)
        say(f"warning: {warning}")


def warn_once(subject: str, error: BaseException) -> None:
    say_once(
        f"the hook cannot follow {subject} ({type(error).__name__}: {error}). "
        "The app is not affected. Please report its version."
    )


def _apply(patch: str, module: ModuleType) -> None:
    try:
        file, function = patch.split(".")
        getattr(importlib.import_module(f"{__package__}.{file}"), function)(module)
    except Exception as error:
        warn_once(module.__name__, error)


class _Loader:
    def __init__(self, loader: Any, patches: list[str]) -> None:
        self._loader = loader
        self._patches = patches

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._loader
        if module.__spec__ is not None:
            module.__spec__.loader = self._loader
        if module.__name__ in _preparations:
            _apply(_preparations[module.__name__], module)
        self._loader.exec_module(module)
        for patch in self._patches:
            _apply(patch, module)


class _Finder:
    def __init__(self) -> None:
        self.patches: dict[str, list[str]] = {}
        self._finding: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # Other import hooks also ask the remaining finders, and so come back here.
        if name not in self.patches or name in self._finding:
            return None
        self._finding.add(name)
        try:
            finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        finally:
            self._finding.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader, self.patches[name])  # type: ignore[assignment]
        return spec


_finder = _Finder()


def when_imported(module: str, patch: str) -> None:
    """`patch` names a function of this package, which gets the module."""
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    _finder.patches.setdefault(module, []).append(patch)
    if module in sys.modules:
        _apply(patch, sys.modules[module])


def before_import(module: str, preparation: str) -> None:
    """As `when_imported`, but before the module's code runs. It must follow a call of that."""
    _preparations[module] = preparation
    _finder.patches.setdefault(module, [])
