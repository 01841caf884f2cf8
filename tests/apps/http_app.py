"""A service that is not Gradio. `?status=`, `?sleep=` and `?text=` steer it. Usage: http_app.py PORT"""

import json
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    # On a connection that is used again, the body would wait 40 ms for the head to be acknowledged.
    disable_nagle_algorithm = True

    def answer(self):
        if self.headers["Upgrade"]:
            self.wfile.write(
                b"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n"
            )
            self.rfile.read()
            return
        query = dict(parse_qsl(urlsplit(self.path).query))
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        time.sleep(float(query.get("sleep", 0)))
        body = query.get("text") or json.dumps(
            {"traceparent": self.headers.get("traceparent"), "bound": server.socket.getsockname()}
        )
        self.send_response(int(query.get("status", 200)))
        self.send_header("Content-Length", str(len(body) + ("cut" in query)))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body.encode())
        self.close_connection = "cut" in query

    do_GET = do_HEAD = do_POST = do_BREW = answer

    def log_message(self, *_):
        pass


server = ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler)
server.serve_forever()
