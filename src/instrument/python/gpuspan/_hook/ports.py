"""Moves the app off the port that gpuspan has taken, to a private one on loopback.

Apps hard-code their port, and Gradio's argument beats its environment variable, so the move
is made where every Python server ends up: in `socket.bind`.
"""

from __future__ import annotations

import os
from typing import Any


def patch_socket(socket: Any) -> None:
    public, private = (int(port) for port in os.environ["_GPUSPAN_MOVE_PORT"].split(":"))
    loopback = {socket.AF_INET: "127.0.0.1", socket.AF_INET6: "::1"}
    original = socket.socket.bind

    def bind(self: Any, address: Any) -> None:
        is_tcp = self.family in loopback and self.type == socket.SOCK_STREAM
        if is_tcp and isinstance(address, tuple) and address[1:2] == (public,):
            # The sidecar keeps the port reserved with a socket that allows this.
            self.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            address = (loopback[self.family], private)
        original(self, address)

    socket.socket.bind = bind
