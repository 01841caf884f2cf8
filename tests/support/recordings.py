"""Writes and replays recordings."""

import json
import subprocess
import zlib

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


def busy_ms(path):
    """How long any kernel of a recording ran. It may still be growing."""
    lines = zlib.decompressobj(wbits=31).decompress(path.read_bytes()).split(b"\n")[:-1]
    batches = (json.loads(line)["fact"]["probe"]["event"] for line in lines if b'"activity"' in line)
    kernels = (kernel[2:] for batch in batches for kernel in batch["activity"]["kernels"])
    busy = until = 0
    for start, length in sorted((launched + delay, length) for launched, delay, length in kernels):
        busy += max(0, start + length - max(start, until))
        until = max(until, start + length)
    return busy / 1e6
