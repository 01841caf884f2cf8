"""An https upstream."""

import datetime
import json
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
import httpx
import pytest
import trustme
from support import app_command, free_port, is_listening, rpc
from support.recordings import gpuspan

AUTHORITY = trustme.CA()
LONG_AGO = datetime.datetime(2020, 1, 1, tzinfo=datetime.timezone.utc)


@pytest.fixture
def ca_file(tmp_path):
    AUTHORITY.cert_pem.write_to_path(tmp_path / "ca.pem")
    return tmp_path / "ca.pem"


def issue(rig, name="localhost", **options):
    AUTHORITY.issue_cert(name, **options).private_key_and_cert_chain_pem.write_to_path(rig.folder / "app.pem")
    return rig.folder / "app.pem"


def self_sign(path, name="localhost"):
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", "-"]
    names = ["-subj", f"/CN={name}", "-addext", f"subjectAltName=DNS:{name}"]
    path.write_bytes(subprocess.check_output(["openssl", "req", "-x509", *key, *names]))
    return path


def serve(rig, pem):
    """Answers with what the handshake said, and ends that by closing with no TLS goodbye."""
    names = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(f"{names[-1]} {self.connection.selected_alpn_protocol()}".encode())

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem)
    context.set_alpn_protocols(["h2", "http/1.1"])
    context.sni_callback = lambda _socket, name, _context: names.append(name)
    server = rig.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
    server.socket = context.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    rig.callback(server.shutdown)
    return f"https://localhost:{server.server_port}"


@pytest.mark.parametrize("variable", ["GPUSPAN_UPSTREAM_CA", "SSL_CERT_FILE"])
def test_a_given_or_a_system_authority_with_sni_and_alpn(rig, ca_file, variable):
    app = rig.gpuspan("proxy", "--upstream", serve(rig, issue(rig)), **{variable: ca_file})
    assert httpx.get(app.url).text == "localhost http/1.1"
    assert app.sink.take("GET /").outcome == "ok"


def test_uploads_and_streams_to_uvicorn(rig, ca_file):
    port = free_port()
    server = rig.start(app_command("inference_app.py", port, issue(rig, "127.0.0.1")))
    app = rig.gpuspan("proxy", "--upstream", f"https://127.0.0.1:{port}", "--upstream-ca", ca_file)
    server.wait_until(lambda: is_listening(port))
    assert httpx.post(f"{app.url}/echo", content=b"x" * 5_000_000, timeout=60).json()["bytes"] == 5_000_000
    assert httpx.post(f"{app.url}/v1/chat/completions", json={"model": "m"}).text.endswith("[DONE]\n\n")
    assert app.sink.take("POST /v1/chat/completions")["gen_ai.usage.output_tokens"] == 8


def test_grpc_over_tls(rig, ca_file):
    pem = issue(rig).read_bytes()
    service = rpc.Service(rig, credentials=grpc.ssl_server_credentials([(pem, pem)]))
    app = rig.gpuspan("proxy", "--upstream", f"https://localhost:{service.port}", "--upstream-ca", ca_file)
    assert rpc.connect(rig, app).unary_unary("/test.Model/Echo")(b"hello", timeout=20) == b"hello"


def test_a_self_signed_certificate_that_is_trusted(rig):
    pem = self_sign(rig.folder / "app.pem")
    app = rig.gpuspan("proxy", "--upstream", serve(rig, pem), "--upstream-ca", pem)
    assert httpx.get(app.url).status_code == 200


@pytest.mark.parametrize(
    ("make", "remedy"),
    [
        (lambda rig, ca: (issue(rig), self_sign(ca, "other")), "Give --upstream-ca"),
        (lambda rig, ca: (self_sign(rig.folder / "app.pem"), self_sign(ca)), "Give --upstream-ca"),
        (lambda rig, ca: (issue(rig, "other.test"), ca), "Give --upstream a name"),
        (lambda rig, ca: (self_sign(ca, "other.test"), ca), "Give --upstream a name"),
        (lambda rig, ca: (issue(rig, not_after=LONG_AGO), ca), "Renew"),
    ],
    ids=["unknown authority", "another self-signed", "wrong name", "self-signed wrong name", "expired"],
)
def test_a_bad_certificate_is_refused_and_explained_once(rig, ca_file, make, remedy):
    pem, trusted = make(rig, ca_file)
    app = rig.gpuspan("proxy", "--upstream", serve(rig, pem), "--upstream-ca", trusted)
    for _ in range(3):
        answer = httpx.get(app.url)
        assert (answer.status_code, "no secure connection" in answer.text) == (502, True)
        assert app.sink.take()["error.type"] == "upstream_unreachable"
    app.stop()
    assert app.output.count(remedy) == 1


def test_an_app_that_does_not_speak_tls(rig, ca_file):
    plain = rig.serve_http().url.replace("http:", "https:")
    app = rig.gpuspan(
        "proxy", "--upstream", plain, "--upstream-ca", ca_file, GPUSPAN_DATA_DIR=rig.folder / "other"
    )
    assert httpx.get(app.url, timeout=30).status_code == 502
    app.wait_for("or use http://")


def test_doctor_judges_the_upstream_as_the_proxy_does(rig, ca_file):
    def verdict(upstream, *options):
        done = gpuspan(
            "doctor", "--json", "--data-dir", rig.folder / "data", "--upstream", upstream, *options
        )
        return next(check for check in json.loads(done.stdout)["checks"] if check["name"] == "upstream")

    url = serve(rig, issue(rig))
    assert verdict(url, "--upstream-ca", ca_file)["status"] == "ok"
    untrusted = verdict(url)
    assert (untrusted["status"], "--upstream-ca" in untrusted["remedy"]) == ("fault", True)
    assert verdict(rpc.Service(rig).port)["status"] == "ok"
