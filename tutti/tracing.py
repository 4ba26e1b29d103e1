"""OpenTelemetry traces, set by the standard OTEL_* variables. Like the logs, they hold no prompt or reply.

The tracer is Tutti's own and not the global one. With a global one, FastAPI would record URLs, which a client
chooses.
"""

import contextlib
import importlib
import logging
import os
import re
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from tutti import __version__, logs
from tutti.errors import SetupError, outcome_of, quoted

if TYPE_CHECKING:
    from opentelemetry.context import Context
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SpanExporter
    from opentelemetry.trace import Span as SdkSpan
    from opentelemetry.trace import Tracer

Headers = Mapping[str, str]

# How long an exit waits for a collector that does not answer.
_FLUSH_SECONDS = 2
# W3C's limit for a tracestate. A much longer one would not fit in gRPC's metadata.
_MAX_HEADER_LENGTH = 512
# One entry of OTEL_EXPORTER_OTLP_HEADERS, or none.
_EXPORT_HEADER = re.compile(r'([^\s:=]+\s*=[^;"\\]*)?')
# The fields of a log line that OpenTelemetry's conventions have a name for.
_CONVENTIONAL = {
    "cause": "error.type",
    "status": "http.response.status_code",
    "model": "gen_ai.request.model",
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "thinker.tokens": "gen_ai.usage.output_tokens",
}

_tracer: "Tracer | None" = None


class Span:
    """One request in one process. It does nothing if tracing is off."""

    def __init__(self, headers: Headers | None = None) -> None:
        """`headers` are the caller's, and may name a parent."""
        self._own: SdkSpan | None = None
        self._parent: SdkSpan | None = None
        if _tracer:
            from opentelemetry import context, propagate, trace

            self._parent = trace.get_current_span(propagate.extract(headers or {}, context.Context()))

    def begin(self, name: str) -> None:
        if _tracer:
            from opentelemetry.trace import SpanKind

            self._own = _tracer.start_span(name, self._context(), SpanKind.SERVER)

    def headers(self) -> dict[str, str]:
        """For a call that is part of this one."""
        found: dict[str, str] = {}
        if _tracer:
            from opentelemetry import propagate

            propagate.inject(found, self._context())
        return {name.lower(): value for name, value in found.items() if len(value) <= _MAX_HEADER_LENGTH}

    def add(self, name: str, start: float, stop: float) -> None:
        """Records a part that is over. The times are those of `time.monotonic`."""
        if _tracer and self._own:
            offset = time.time_ns() - time.monotonic_ns()
            part = _tracer.start_span(name, self._context(), start_time=int(start * 1e9) + offset)
            part.end(int(stop * 1e9) + offset)

    def end(self, request_id: str, error: BaseException | None, fields: logs.Fields) -> None:
        """Takes what `logs.request` takes."""
        if self._own:
            from opentelemetry.trace import StatusCode

            for name, value in logs.flattened(logs.request_fields(request_id, error, fields)):
                self._own.set_attribute(_CONVENTIONAL.get(name, f"tutti.{name}"), value)
            if outcome_of(error) == "error":
                self._own.set_status(StatusCode.ERROR)
            self._own.end()

    def _context(self) -> "Context":
        """It has the span alone, so that a client's baggage goes no further."""
        from opentelemetry import context, trace

        return trace.set_span_in_context(self._own or self._parent or trace.INVALID_SPAN, context.Context())


@contextlib.contextmanager
def exporting(process: str) -> Iterator[None]:
    """Wraps a server's life. Without an endpoint or an exporter, it imports and starts nothing."""
    global _tracer
    # The standard counts an empty variable as unset, and the SDK does not always.
    for name in [name for name, value in os.environ.items() if name.startswith("OTEL_") and not value]:
        del os.environ[name]
    if not (exporters := _exporter_names()):
        yield
        return
    try:
        provider = _provider(process, exporters)
    except SetupError:
        raise
    except Exception as error:  # The SDK's refusals have no class in common.
        raise SetupError(f"Tracing cannot start ({error}). Correct that OTEL_* variable.") from error
    _tracer = provider.get_tracer("tutti", __version__)
    try:
        yield
    finally:
        _tracer = None
        flushing = threading.Thread(target=provider.shutdown, daemon=True)
        flushing.start()
        flushing.join(_FLUSH_SECONDS)


def _provider(process: str, exporters: list[str]) -> "TracerProvider":
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    # This loads OTEL_PROPAGATORS. One that is missing must stop the start, and not fail every request.
    importlib.import_module("opentelemetry.propagate")
    for parser in ("opentelemetry.trace.span", "opentelemetry.baggage.propagation"):
        logging.getLogger(parser).setLevel(logging.ERROR)  # Their warnings quote a client's headers.
    own = {"service.name": f"tutti-{process}", "service.version": __version__}
    resource = Resource.create(own).merge(OTELResourceDetector().detect())
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    for name in exporters:
        provider.add_span_processor(BatchSpanProcessor(_exporter(name)))
    return provider


def _exporter_names() -> list[str]:
    if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return []
    names = os.environ.get("OTEL_TRACES_EXPORTER", "otlp" if _otlp_setting("ENDPOINT") else "none")
    return [name for name in names.lower().replace(",", " ").split() if name != "none"]


def _otlp_setting(name: str) -> str:
    return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.getenv(f"OTEL_EXPORTER_OTLP_{name}", "")


def _check_credentials() -> None:
    """The SDK would write a malformed header to the log, with its secret, and export without it."""
    if not all(_EXPORT_HEADER.fullmatch(entry.strip()) for entry in _otlp_setting("HEADERS").split(",")):
        raise SetupError(
            "OTEL_EXPORTER_OTLP_HEADERS is malformed. Write name=value pairs with commas between them, and "
            "URL-encode the values, as in authorization=Bearer%20TOKEN."
        )
    for name in ("CERTIFICATE", "CLIENT_CERTIFICATE", "CLIENT_KEY"):
        if (path := _otlp_setting(name)) and not Path(path).exists():
            raise SetupError(
                f"OTEL_EXPORTER_OTLP_{name} is {quoted(path)}, which is missing. Name a PEM file."
            )


def _exporter(name: str) -> "SpanExporter":
    if name == "console":
        from opentelemetry.sdk.trace.export import ConsoleSpanExporter

        return ConsoleSpanExporter()
    if name != "otlp":
        raise SetupError(f"OTEL_TRACES_EXPORTER has {quoted(name)}. Choose otlp, console or none.")
    _check_credentials()
    is_grpc_port = _otlp_setting("ENDPOINT").rstrip("/").endswith(":4317")
    protocol = _otlp_setting("PROTOCOL").strip().lower() or ("grpc" if is_grpc_port else "http/protobuf")
    if protocol == "grpc":
        from grpc import Compression
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        is_plain = _otlp_setting("COMPRESSION").strip().lower() == "none"  # Standard, but the SDK refuses it.
        return over_grpc.OTLPSpanExporter(compression=Compression.NoCompression if is_plain else None)
    if protocol != "http/protobuf":
        raise SetupError(f"OTEL_EXPORTER_OTLP_PROTOCOL is {quoted(protocol)}. Choose grpc or http/protobuf.")
    if (endpoint := _otlp_setting("ENDPOINT")) and not endpoint.startswith(("http://", "https://")):
        raise SetupError("OTEL_EXPORTER_OTLP_ENDPOINT must begin with http:// or https://. Add that.")
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

    return over_http.OTLPSpanExporter()
