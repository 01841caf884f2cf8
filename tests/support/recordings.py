"""Writes and replays recordings."""

import json
import subprocess

from . import GPUSPAN, clean_environment

HEADER = {"format": "gpuspan-recording", "version": 1}


def write_recording(path, events):
    lines = [HEADER, *({"at": at, "fact": fact} for at, fact in events)]
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def gpuspan(*arguments, stdin="", **environment):
    """Runs a command that ends by itself."""
    command = [GPUSPAN, *map(str, arguments)]
    options = {"capture_output": True, "text": True, "timeout": 120}
    return subprocess.run(command, input=stdin, env=clean_environment(**environment), check=False, **options)


def replay(path, **environment):
    done = gpuspan("replay", "--json", path, **environment)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)
