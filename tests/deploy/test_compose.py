"""What compose.yaml says, and that it works. Nothing here needs Docker."""

import dataclasses

import pytest

from tests.deploy.deployment import ROOT, SERVICES, STAGE_SERVICES, STAGES, Deployment, read_compose
from tutti.families import installed
from tutti.flags import variable
from tutti.settings import GatewaySettings, StageSettings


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
    # The ports inside are fixed, only diffusion has a choice of loading late, and the images have no vLLM.
    left_out = {"port", "background", "engine", "engine_args", "tensor_parallel_size"}
    for name, service in read_compose({}).items():
        if name in SERVICES:
            fields = {
                f.name for f in dataclasses.fields(GatewaySettings if name == "gateway" else StageSettings)
            } - {"family_flags"}
            fields |= {flag.name for flag in installed().flags() if name != "gateway"}
            passed = {key for key in service["environment"] if key.startswith("TUTTI_")}
            assert set(map(variable, fields - left_out)) <= passed <= set(map(variable, fields)), name


def test_a_container_is_not_killed_while_it_drains():
    services = read_compose({})
    for name in SERVICES:
        assert int(services[name]["stop_grace_period"].removesuffix("s")) >= StageSettings.drain_seconds + 5


def test_the_stages_dockerfiles_differ_only_in_name_and_port():
    """Else they would not share their layers, and a machine would hold torch four times."""
    services = read_compose({})
    texts = set()
    for name in STAGES:
        port = services["gateway"]["environment"][variable(name)].partition(":")[2]
        text = (ROOT / services[name]["build"]["dockerfile"]).read_text()
        texts.add(text.replace(name, "NAME").replace(port, "PORT"))
    assert len(texts) == 1
