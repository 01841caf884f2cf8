"""The hook leaves what it patches as it was, for the app."""

import subprocess
import sys

import pytest
from support import ROOT, clean_environment

HOOK = ROOT / "src/instrument/python"


@pytest.mark.parametrize("kind", ["str", "os.fsencode", "pathlib.Path"])
def test_an_exec_keeps_the_hook_first_whatever_type_its_path_has(kind):
    code = f"""
import os, pathlib
path = {kind}("/theirs:" + os.environ["PYTHONPATH"])
os.execve("/bin/sh", ["sh", "-c", "printf %s $PYTHONPATH"], {{"PYTHONPATH": path}})
"""
    environment = clean_environment(PYTHONPATH=HOOK, PYTHONDONTWRITEBYTECODE=1, _GPUSPAN_SOCKET="unused")
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == (f"{HOOK}:/theirs", "")
