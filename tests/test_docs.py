"""The manual names everything that the product exports and accepts."""

import re

import pytest
from support import ROOT
from support.recordings import gpuspan


def test_every_attribute_is_described():
    names = re.findall(r'"(.+)"', (ROOT / "src/model/attr.rs").read_text())
    manual = (ROOT / "docs/attributes.md").read_text()
    assert len(names) > 50
    assert [name for name in names if f"`{name}`" not in manual] == []


@pytest.mark.parametrize("command", ["run", "proxy", "exec", "replay"])
def test_every_option_is_described(command):
    options = set(re.findall(r"^ +(--[a-z-]+)", gpuspan(command, "--help").stdout, re.MULTILINE))
    manual = (ROOT / "docs/commands.md").read_text()
    assert options
    assert [option for option in options if option not in manual] == []


def test_the_hooks_files_are_all_in_the_binary():
    folder = ROOT / "src/instrument"
    embedded = set(re.findall(r'"(python/.+\.py)"', (folder / "assets.rs").read_text()))
    assert embedded == {str(path.relative_to(folder)) for path in folder.glob("python/**/*.py")}
