"""The part of gpuspan that runs inside a Python app."""
