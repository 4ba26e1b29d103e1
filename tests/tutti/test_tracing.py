"""test_minimind_o_speech.py follows a trace through real stages."""

import os
import subprocess
import sys

import httpx
import pytest

from tests.support.collector import PARENT, TRACE, TRACEPARENT, Collector
from tests.support.processes import HOST, ServerProcess, clean_environment
from tutti import tracing
from tutti.errors import SetupError
from tutti.rpc import free_port

ON = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{HOST}:1"}


@pytest.fixture
def variables(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    return os.environ


def test_a_gateway_exports_over_grpc_what_it_has_left_as_it_stops():
    with Collector("grpc") as collector:
        variables = collector.variables | {"OTEL_BSP_SCHEDULE_DELAY": "600000", "OTEL_SERVICE_NAME": "ours"}
        variables["OTEL_EXPORTER_OTLP_COMPRESSION"] = "none"
        variables["OTEL_EXPORTER_OTLP_HEADERS"] = "Authorization=Basic YQ==, x-team = a%20b,\n"
        flags = "--thinker", f"{HOST}:{free_port(HOST)}"
        with ServerProcess("gateway", *flags, env=variables | {"OTEL_TRACES_SAMPLER": ""}) as gateway:
            body = {"messages": [{"role": "user", "content": "secret"}]}
            httpx.post(f"{gateway.ready(503).url}/v1/chat/completions", json=body, headers=TRACEPARENT)
            httpx.get(f"{gateway.url}/secret?secret", headers={"traceparent": "nonsense"})
            httpx.get(f"{gateway.url}/v1/models", headers={"traceparent": f"00-{TRACE}-{PARENT}-00"})
    chat, unknown = collector.spans
    assert (chat.name, chat.trace, chat.parent) == ("rest chat", TRACE, PARENT)
    expected = {"service.name": "ours", "http.response.status_code": 503, "tutti.outcome": "error"}
    assert chat.failed
    assert expected.items() <= chat.attributes.items()
    assert (unknown.name, unknown.parent, unknown.failed) == ("rest unknown", "", False)
    assert b"secret" not in collector.received


@pytest.mark.parametrize(
    "given",
    [
        {},
        {"OTEL_SERVICE_NAME": "ours", "OTEL_EXPORTER_OTLP_ENDPOINT": "", "OTEL_TRACES_EXPORTER": ""},
        {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{HOST}:1", "OTEL_TRACES_EXPORTER": "none"},
        {"OTEL_TRACES_EXPORTER": "console", "OTEL_SDK_DISABLED": "True"},
    ],
)
def test_it_is_off_unless_it_is_asked_for(variables, given):
    variables.update(given)
    with tracing.exporting("gateway"):
        assert tracing.Span(TRACEPARENT).headers() == {}


def test_only_the_trace_goes_on_to_the_stages(variables, caplog):
    variables["OTEL_TRACES_EXPORTER"] = "console"
    long_state = ",".join(f"vendor{n}={'x' * 200}" for n in range(30))
    with tracing.exporting("gateway"):
        assert (
            tracing.Span(TRACEPARENT | {"baggage": "a=b", "tracestate": long_state}).headers() == TRACEPARENT
        )
        assert tracing.Span(TRACEPARENT | {"tracestate": "a=b"}).headers()["tracestate"] == "a=b"
        assert (
            tracing.Span(TRACEPARENT | {"tracestate": "secret", "baggage": "secret"}).headers() == TRACEPARENT
        )
    assert "secret" not in caplog.text


@pytest.mark.parametrize(
    ("given", "remedy"),
    [
        ({"OTEL_TRACES_EXPORTER": "zipkin"}, "Choose otlp, console or none"),
        (
            {"OTEL_TRACES_EXPORTER": "otlp", "OTEL_EXPORTER_OTLP_PROTOCOL": "http/json"},
            "grpc or http/protobuf",
        ),
        ({"OTEL_EXPORTER_OTLP_ENDPOINT": f"{HOST}:4318"}, "must begin with http://"),
        (ON | {"OTEL_EXPORTER_OTLP_HEADERS": "a=b,Authorization: Bearer secret=="}, "Write name=value pairs"),
        (ON | {"OTEL_EXPORTER_OTLP_TRACES_HEADERS": '"api-key=secret"'}, "Write name=value pairs"),
        (ON | {"OTEL_EXPORTER_OTLP_CLIENT_KEY": "no.pem"}, "CLIENT_KEY is .*no.pem.*, which is missing"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(variables, given, remedy):
    variables.update(given)
    with pytest.raises(SetupError, match=remedy) as refusal, tracing.exporting("gateway"):
        pass
    assert "secret" not in str(refusal.value)


def test_a_propagator_that_is_not_installed_stops_a_stages_start():
    """In a process of its own, since OpenTelemetry reads the variable as it is imported."""
    command = [sys.executable, "-c", "from tutti import tracing\nwith tracing.exporting('thinker'): pass"]
    given = clean_environment(OTEL_TRACES_EXPORTER="console", OTEL_PROPAGATORS="b4")
    result = subprocess.run(command, env=given, capture_output=True, text=True, timeout=60)
    assert "SetupError: Tracing cannot start (Propagator b4 not found" in result.stderr
