"""How large a Gradio job's input is. Its content is never read, only shapes and file headers."""

from __future__ import annotations

import contextlib
import sys
import wave
from collections.abc import Iterable
from typing import Any


def _audio_seconds(value: Any) -> float:
    if isinstance(value, tuple):
        rate, samples = value
        return float(len(samples) / rate)
    if "soundfile" in sys.modules:
        return float(sys.modules["soundfile"].info(value).duration)
    with wave.open(value) as file:
        return float(file.getnframes() / file.getframerate())


def _image_size(value: Any) -> tuple[int, int]:
    if hasattr(value, "shape"):
        return int(value.shape[1]), int(value.shape[0])
    if not isinstance(value, str):
        return int(value.width), int(value.height)
    with sys.modules["PIL.Image"].open(value) as image:
        return int(image.width), int(image.height)


def describe(components: Iterable[Any], values: Iterable[Any]) -> dict[str, Any]:
    """The length of all audio, and the size of the largest image."""
    lengths, sizes = [], []
    for component, value in zip(components, values):
        kinds = {kind.__name__ for kind in type(component).__mro__}
        # A value that is missing or of another form has no known size.
        with contextlib.suppress(Exception):
            if "Audio" in kinds:
                lengths.append(_audio_seconds(value))
            elif "Image" in kinds:
                sizes.append(_image_size(value))
    found = {
        "audio_seconds": sum(lengths) if lengths else None,
        "image": max(sizes, key=lambda size: size[0] * size[1], default=None),
    }
    return {name: size for name, size in found.items() if size is not None}
