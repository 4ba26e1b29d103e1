"""What compose.yaml says, and that it works. Nothing here needs Docker."""

import dataclasses

import pytest

from tests.deploy.deployment import SERVICES, STAGE_SERVICES, STAGES, Deployment, read_compose
from tutti.families import installed
from tutti.flags import variable
from tutti.settings import ComputeSettings, GatewaySettings, StageSettings, declared_flags

# These have no flag.
HUB_VARIABLES = {"HF_ENDPOINT", "MODELSCOPE_ENDPOINT", "TUTTI_MODELSCOPE_NAMES", "TUTTI_USE_MODELSCOPE"}
TRACING_VARIABLES = {
    f"OTEL_EXPORTER_OTLP_{signal}{name}"
    for signal in ("", "TRACES_")
    for name in ("ENDPOINT", "HEADERS", "PROTOCOL")
} | {"OTEL_RESOURCE_ATTRIBUTES", "OTEL_SDK_DISABLED", "OTEL_SERVICE_NAME", "OTEL_TRACES_SAMPLER"}


@pytest.mark.slow
def test_its_commands_and_variables_give_a_spoken_answer():
    with Deployment() as deployment:
        # The gateway first: nothing orders the services under compose.
        deployment.start("gateway")
        (gateway,) = deployment.addresses["gateway"]
        deployment.wait_until(lambda: "listening" in deployment.processes[gateway].log)
        assert deployment.check_health("gateway", gateway).returncode == 1
        deployment.start(*STAGE_SERVICES)
        deployment.wait_until_healthy(*STAGE_SERVICES, "gateway")
        deployment.ask_aloud("Why is the sky blue?")
        compact = deployment.http.get(f"{deployment.url}/v1/models/compact").json()
        assert "video" in compact["inputs"]
        assert deployment.http.get(f"{deployment.url}/v1/models/{compact['vision_model']}").json()["task"]
        port = read_compose({})["talker"]["environment"]["TUTTI_METRICS_PORT"]
        metrics = deployment.http.get(f"http://{deployment.addresses['talker'][0]}:{port}/metrics")
        assert 'tutti_replica_serving{stage="talker"} 1.0' in metrics.text
    assert [process.popen.returncode for process in deployment.processes.values()] == [0] * len(SERVICES)


def test_only_the_gateway_and_grafana_are_published_and_on_loopback():
    ports = {name: service["ports"] for name, service in read_compose({}).items() if "ports" in service}
    assert ports == {
        "gateway": ["127.0.0.1:8000:8000", "127.0.0.1:50051:50051", "127.0.0.1:8000:8000/udp"],
        "grafana": ["127.0.0.1:3000:3000"],
    }
    assert read_compose({"TUTTI_HOST": "0.0.0.0"})["grafana"]["ports"] == ports["grafana"]


def test_a_stage_takes_its_own_variable_before_the_common_one():
    services = read_compose(
        {"TUTTI_MODEL": "a/b", "TUTTI_TALKER_MODEL": "c/d", "TUTTI_THINKER_DEVICE": "cuda"}
    )
    found = [
        [services[name]["environment"][key] for key in ("TUTTI_MODEL", "TUTTI_DEVICE")] for name in STAGES
    ]
    assert found == [["a/b", "cuda"], ["c/d", "cpu"], ["a/b", "cpu"], ["a/b", "cpu"]]


def test_every_setting_reaches_its_container_and_no_variable_is_misspelt():
    # The ports inside are fixed, and only diffusion has a choice of loading late.
    left_out = {"port", "background"}
    for name, service in read_compose({}).items():
        if name in SERVICES:
            fields = {
                f.name for f in dataclasses.fields(GatewaySettings if name == "gateway" else StageSettings)
            } - {"family_flags", "layout"}
            fields |= {flag.name for flag in installed().flags() if name != "gateway"}
            passed = {key for key in service["environment"] if key.startswith("TUTTI_")} - HUB_VARIABLES
            assert set(map(variable, fields - left_out)) <= passed <= set(map(variable, fields)), name


def test_the_users_value_of_every_variable_is_the_one_that_arrives():
    fixed = {"TUTTI_HOST", "TUTTI_GRPC_PORT", "TUTTI_METRICS_PORT"}
    compute = {variable(flag.name) for flag in declared_flags(ComputeSettings)}
    shared_with_vision = {"TUTTI_DTYPE", "TUTTI_ENFORCE_EAGER", "TUTTI_QUANTIZATION", "TUTTI_THREADS"}
    shared_with_vision |= {"TUTTI_WEIGHT_CACHE_BYTES", "TUTTI_WEIGHT_CACHE_DIR"}
    only_their_own = {"code2wav": {"TUTTI_DTYPE"}, "vision": compute - shared_with_vision}
    services = read_compose({})
    common = {key: "common" for name in SERVICES for key in services[name]["environment"]}
    own = {key.replace("_", f"_{name.upper()}_", 1): name for key in compute for name in STAGE_SERVICES}
    with_common, with_both = read_compose(common), read_compose(common | own)
    for name in SERVICES:
        lost = {key for key, value in with_common[name]["environment"].items() if value != "common"}
        assert lost - fixed == only_their_own.get(name, set()), name
        assert services[name]["environment"].keys() >= HUB_VARIABLES | TRACING_VARIABLES, name
    for name in STAGE_SERVICES:
        assert {with_both[name]["environment"][key] for key in compute} == {name}


def test_a_container_is_not_killed_while_it_drains():
    services = read_compose({})
    for name in SERVICES:
        assert int(services[name]["stop_grace_period"].removesuffix("s")) >= StageSettings.drain_seconds + 5
