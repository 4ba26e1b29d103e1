"""An OpenTelemetry collector on loopback, over gRPC or HTTP."""

import contextlib
import http.server
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service

from tests.support.processes import HOST

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
TRACEPARENT = {"traceparent": f"00-{TRACE}-{PARENT}-01"}


class Collector(contextlib.ExitStack, service.TraceServiceServicer):
    def __init__(self, protocol):
        super().__init__()
        self.spans, self.received = [], b""
        port = self._serve_grpc() if protocol == "grpc" else self._serve_http()
        self.variables = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{HOST}:{port}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
            "OTEL_BSP_SCHEDULE_DELAY": "50",
        }

    def named(self, trace=TRACE):
        return {span.name: span for span in self.spans if span.trace == trace}

    def Export(self, request, context):
        self.received += request.SerializeToString()
        for group in request.resource_spans:
            for span in (span for scope in group.scope_spans for span in scope.spans):
                found = types.SimpleNamespace(
                    name=span.name,
                    trace=span.trace_id.hex(),
                    id=span.span_id.hex(),
                    parent=span.parent_span_id.hex(),
                    start=span.start_time_unix_nano / 1e9,
                    end=span.end_time_unix_nano / 1e9,
                    failed=span.status.code == span.status.STATUS_CODE_ERROR,
                    attributes=_values(span.attributes) | _values(group.resource.attributes),
                )
                self.spans.append(found)
        return messages.ExportTraceServiceResponse()

    def _serve_grpc(self):
        server = grpc.server(ThreadPoolExecutor(1))
        service.add_TraceServiceServicer_to_server(self, server)
        port = server.add_insecure_port(f"{HOST}:0")
        server.start()
        self.callback(server.stop, 0)
        return port

    def _serve_http(self):
        export = self.Export

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                assert self.path == "/v1/traces"
                body = self.rfile.read(int(self.headers["content-length"]))
                export(messages.ExportTraceServiceRequest.FromString(body), None)
                self.send_response_only(200)
                self.end_headers()

        server = self.enter_context(http.server.HTTPServer((HOST, 0), Handler))
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        self.callback(server.shutdown)
        return server.server_port


def _values(attributes):
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in attributes}
