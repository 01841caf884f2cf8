"""A real gRPC server whose messages are plain bytes."""

import threading
from concurrent.futures import ThreadPoolExecutor

import grpc


class Service:
    def __init__(self, rig, port=0, credentials=None):
        self.was_hung_up_on = threading.Event()
        methods = {
            "Echo": grpc.unary_unary_rpc_method_handler(self._echo),
            "Fail": grpc.unary_unary_rpc_method_handler(self._fail),
            "Wait": grpc.unary_unary_rpc_method_handler(self._wait),
            "Talk": grpc.stream_stream_rpc_method_handler(self._talk),
        }
        handler = grpc.method_handlers_generic_handler("test.Model", methods)
        self.server = grpc.server(ThreadPoolExecutor(32), [handler])
        address = f"127.0.0.1:{port}"
        self.port = (
            self.server.add_secure_port(address, credentials)
            if credentials
            else self.server.add_insecure_port(address)
        )
        self.server.start()
        rig.callback(self.server.stop, None)

    def _echo(self, message, context):
        sent = dict(context.invocation_metadata())
        context.set_trailing_metadata([("seen", sent["traceparent"]), ("raw-bin", b"\0\xff")])
        return message

    def _fail(self, message, context):
        code, _, text = message.decode().partition(" ")
        context.abort(grpc.StatusCode[code], text)

    def _wait(self, message, context):
        context.add_callback(self.was_hung_up_on.set)
        self.was_hung_up_on.wait(20)
        return message

    def _talk(self, messages, context):
        context.add_callback(self.was_hung_up_on.set)
        for message in messages:
            yield message.upper() if message.islower() else self._fail(message, context)


def connect(rig, app):
    address = app.url.removeprefix("http://")
    return rig.enter_context(grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]))
