"""Runs three kernels of 10 ms a request, with only the standard library. Usage: spin_app.py PORT"""

import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

import kernels


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        kernels.spin(3, 10)
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()


HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
