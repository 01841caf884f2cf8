"""Reads the facts in a recording, also while it is being written."""

import json
import zlib


def events(path):
    """The time in seconds of `time.monotonic`, the kind and the content of each."""
    text = zlib.decompressobj(wbits=31).decompress(path.read_bytes()) if path.exists() else b""
    for line in text.split(b"\n")[1:-1]:
        event = json.loads(line)
        fact = event["fact"]
        kind, content = (fact, None) if isinstance(fact, str) else next(iter(fact.items()))
        if kind == "device":
            kind, content = next(iter(content.items()))
        yield event["at"] / 1e9, kind, content


def facts(path, kind):
    return [content for _, found, content in events(path) if found == kind]


def kinds(path, *wanted):
    """In the order that they came."""
    return [kind for _, kind, _ in events(path) if kind in wanted]
