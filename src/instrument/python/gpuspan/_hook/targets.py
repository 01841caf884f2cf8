"""Makes stages of the functions that `--stage NAME=module:Qual.name` names."""

from __future__ import annotations

import os
import sys

from .patching import say_once

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType

# Name, module and attribute of each stage that is not patched yet.
_waiting = [tuple(line.split(" ")) for line in os.environ.get("_GPUSPAN_STAGES", "").splitlines()]


def modules() -> set[str]:
    return {module for _, module, _ in _waiting}


def patch_module(module: ModuleType, *aliases: str) -> None:
    for target in [target for target in _waiting if target[1] in (module.__name__, *aliases)]:
        name, module_name, attribute = target
        _waiting.remove(target)
        try:
            _patch(module, name, attribute)
        except Exception as error:
            say_once(f"stage {name}: cannot wrap {module_name}:{attribute} ({error}). Check --stage")


def patch_script() -> None:
    """The script that Python was started with is never imported, and is complete at the first job."""
    if _waiting and (script := sys.modules.get("__main__")):
        stem = os.path.splitext(os.path.basename(getattr(script, "__file__", "")))[0]
        patch_module(script, stem, getattr(script.__spec__, "name", ""))


def warn_of_unused() -> None:
    for name, module, _ in _waiting:
        say_once(f"stage {name}: the app has served a job without importing {module}. Check --stage")


def _patch(module: ModuleType, name: str, attribute: str) -> None:
    import functools
    import inspect

    from .stages import Stage

    *path, last = attribute.split(".")
    owner = functools.reduce(getattr, path, module)
    # The script's own functions have been handed to Gradio or a pool before they can be wrapped.
    is_own = owner is module and module.__name__ == "__main__" and last in vars(module)
    if is_own and sys.getrefcount(vars(module)[last]) > 2:
        raise TypeError(
            "the script has passed it on already; name a function that it calls, or use @gpuspan.stage"
        )
    found = inspect.getattr_static(owner, last) if inspect.isclass(owner) else getattr(owner, last)
    if isinstance(found, (staticmethod, classmethod)):
        setattr(owner, last, type(found)(Stage(name)(found.__func__)))
    elif inspect.isfunction(found) or inspect.ismethod(found):
        setattr(owner, last, Stage(name)(found))
    else:
        # A wrapper would hide the attributes of a class, a model or a cache.
        raise TypeError("it is not a plain function or method; for a model, name its forward")
