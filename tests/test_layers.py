"""The command's modules import one way. Their tests may import anything."""

import re
from graphlib import TopologicalSorter

from support import ROOT

SOURCE = ROOT / "src"
# A module may import from its own layer and from those before it.
LAYERS = [
    "model",
    "protocol",
    "attribution findings",
    "allocator bus clock repeats timed",
    "device export host instrument proxy store",
    "dashboard doctor top",
    "pipeline",
    "cli",
]
LAYER_OF = {module: place for place, layer in enumerate(LAYERS) for module in layer.split()}
OTHER_CRATES = [SOURCE / "instrument/probe", SOURCE / "instrument/service"]


def files_of(module):
    for path in [*SOURCE.glob(f"{module}.rs"), *SOURCE.glob(f"{module}/**/*.rs")]:
        is_test = {"tests", "fuzz"} & set(path.relative_to(SOURCE).with_suffix("").parts)
        if not is_test and not any(map(path.is_relative_to, OTHER_CRATES)):
            yield path


def imports_in(path):
    code = re.sub(r"//.*", "", path.read_text()).partition("#[cfg(test)]\nmod tests {")[0]
    groups = re.findall(r"\bcrate::\{(.*?)\};", code, re.DOTALL)
    grouped = {name for group in groups for name in re.findall(r"(?:^|,)\s*(\w+)", group)}
    return set(re.findall(r"\bcrate::(\w+)", code)) | (grouped & LAYER_OF.keys())


def test_every_module_has_a_layer():
    declared = re.findall(r"(?<!#\[cfg\(test\)\])\nmod (\w+);", (SOURCE / "main.rs").read_text())
    assert sorted(declared) == sorted(LAYER_OF)


def test_no_module_imports_from_a_later_layer():
    wrong = [
        f"{path.relative_to(ROOT)} imports {imported}"
        for module, layer in LAYER_OF.items()
        for path in files_of(module)
        for imported in imports_in(path)
        if LAYER_OF[imported] > layer
    ]
    assert wrong == []


def test_imports_form_no_cycle():
    graph = {module: set().union(*map(imports_in, files_of(module))) - {module} for module in LAYER_OF}
    assert {"attribution", "model"} <= graph["pipeline"]
    # Its CycleError names the modules.
    TopologicalSorter(graph).prepare()
