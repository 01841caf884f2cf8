"""Imports the real Gradio in less than half the time, since the tests start over a hundred apps.

As it is imported, Gradio writes type stubs for editors, and Python keeps searching its growing heap for
garbage. Both are left out here, and so are optional packages, unless the app has imported them first.
The example's test covers a plain `import gradio`.
"""

import functools
import gc
import sys
from importlib.machinery import PathFinder, SourceFileLoader

__all__ = ["gr"]


class WithoutStubs(SourceFileLoader):
    @classmethod
    def find_spec(cls, name, path, target=None):
        if name != "gradio.component_meta":
            return None
        spec = PathFinder.find_spec(name, path)
        spec.loader = cls(name, spec.origin)
        return spec

    def exec_module(self, module):
        super().exec_module(module)
        module.create_or_modify_pyi = lambda *_: None


_hidden = [name for name in ("mcp", "pyarrow") if name not in sys.modules]
sys.modules.update(dict.fromkeys(_hidden))
sys.meta_path.insert(0, WithoutStubs)
gc.disable()
try:
    import gradio as gr
finally:
    gc.freeze()
    gc.enable()
    sys.meta_path.remove(WithoutStubs)
    for _name in _hidden:
        del sys.modules[_name]

# `launch()` ends the app unless its page answers within 3 s, which on a busy machine it may not.
_url_ok = gr.networking.url_ok
gr.networking.url_ok = lambda url: any(_url_ok(url) for _ in range(10))

# Gradio 6 looks at its idle queue a thousand times a second, which takes 7% of a core for each app.
_init_queue = gr.queueing.Queue.__init__


@functools.wraps(_init_queue)
def _init_calmer_queue(queue, *args, **kwargs):
    _init_queue(queue, *args, **kwargs)
    queue.sleep_when_free = max(queue.sleep_when_free, 0.005)


gr.queueing.Queue.__init__ = _init_calmer_queue
