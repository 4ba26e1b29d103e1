"""The compose files and the Kubernetes manifests, as their own tools read them."""

import json
import os
import subprocess

import pytest
import yaml

from tests.deploy.deployment import IMAGES, ROOT, SERVICES, STAGE_SERVICES, STAGES, read_compose
from tutti import plugins

pytestmark = pytest.mark.deploy

KUBERNETES = ROOT / "deploy" / "kubernetes"
ON_DEVICE = {"cuda": STAGES, "ascend910": STAGES, "ascend310p": ("thinker", "diffusion")}
RESOURCES = {
    "cuda": "nvidia.com/gpu",
    "ascend910": "huawei.com/Ascend910",
    "ascend310p": "huawei.com/Ascend310P",
}
DRIVER = {
    "/etc/ascend_install.info",
    "/usr/local/Ascend/driver/lib64",
    "/usr/local/Ascend/driver/version.info",
    "/usr/local/bin/npu-smi",
    "/usr/local/dcmi",
}


def output_of(*command, **variables):
    environment = {"PATH": os.environ["PATH"], **variables}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def compose(*overlays, **variables):
    files = [f"--file={name}" for name in ("compose.yaml", *(f"deploy/compose/{x}.yaml" for x in overlays))]
    command = ["docker-compose", f"--env-file={os.devnull}", *files, "config", "--format=json"]
    return json.loads(output_of(*command, **variables))["services"]


def kustomize(folder):
    documents = yaml.safe_load_all(output_of("kubectl", "kustomize", folder))
    return {(document["kind"], document["metadata"]["name"]): document for document in documents}


def pod_of(objects, name):
    """A Deployment's pod, its one container, and that container's plain variables."""
    pod = objects["Deployment", name]["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    return pod, container, {item["name"]: item.get("value") for item in container.get("env", ())}


@pytest.mark.parametrize(
    "variables",
    [{}, {"TUTTI_DIFFUSION": "", "TUTTI_MODEL": "", "TUTTI_TALKER_THREADS": "2", "HF_TOKEN": "x"}],
)
def test_compose_reads_the_file_as_the_other_tests_do(variables):
    theirs, ours = compose(**variables), read_compose(variables)
    assert set(theirs) == {*SERVICES, "prometheus", "grafana"}
    for name in SERVICES:
        assert theirs[name]["environment"] == ours[name]["environment"]
        assert theirs[name]["command"] == ours[name]["command"]
        assert theirs[name]["healthcheck"]["test"] == ours[name]["healthcheck"]["test"]
    for service in theirs.values():
        assert all(os.path.lexists(v["source"]) for v in service.get("volumes", ()) if v["type"] == "bind")


@pytest.mark.parametrize("device", ON_DEVICE)
def test_a_compose_overlay_gives_the_stages_their_device(device):
    services = compose(device)
    assert device in plugins.names("backends")
    assert services["gateway"] == compose()["gateway"]
    for name in STAGES:
        stage = services[name]
        assert (stage["image"], stage["build"]["args"]["DEVICE"]) == (f"tutti-{name}:{device}", device)
        assert stage["environment"]["TUTTI_DEVICE"] == (device if name in ON_DEVICE[device] else "cpu")
        if device == "cuda":
            assert stage["deploy"]["resources"]["reservations"]["devices"][0]["driver"] == "nvidia"
        else:
            assert {volume["target"] for volume in stage["volumes"]} == {"/models", *DRIVER}
            assert {"/dev/davinci_manager", "/dev/devmm_svm", "/dev/hisi_hdc"} < nodes_of(stage)


def nodes_of(stage):
    return {device["source"] for device in stage["devices"]}


@pytest.mark.parametrize("device", ["ascend910", "ascend310p"])
def test_no_two_stages_compute_on_one_ascend_chip(device):
    services = compose(device, TUTTI_THINKER_CHIP="7")
    assert "/dev/davinci7" in nodes_of(services["thinker"])
    assert len({frozenset(nodes_of(services[name])) for name in ON_DEVICE[device]}) == len(ON_DEVICE[device])


@pytest.mark.parametrize("overlay", ["base", *ON_DEVICE])
def test_in_kubernetes_the_gateway_finds_each_stage_on_its_device(overlay):
    objects = kustomize(KUBERNETES / overlay)
    addresses = pod_of(objects, "gateway")[2]
    for name in STAGE_SERVICES:
        pod, container, variables = pod_of(objects, name)
        service, port = objects["Service", name]["spec"], int(variables["TUTTI_PORT"])
        assert addresses[f"TUTTI_{name.upper()}"] == f"{name}:{port}"
        assert service["clusterIP"] == "None"
        assert service["selector"] == objects["Deployment", name]["spec"]["template"]["metadata"]["labels"]
        assert container["readinessProbe"]["grpc"] == {"port": port}
        assert container["livenessProbe"]["grpc"] == {"port": port, "service": "liveness"}
        assert ("ConfigMap", container["envFrom"][0]["configMapRef"]["name"]) in objects
        assert {x["name"] for x in container["volumeMounts"]} == {x["name"] for x in pod["volumes"]}
        image, no_device = ("thinker", "cpu") if name == "vision" else (name, None)
        has_device, has_libraries = (x in ON_DEVICE.get(overlay, ()) for x in (name, image))
        assert container["image"] == f"tutti-{image}:{overlay if has_libraries else 'cpu'}"
        assert variables.get("TUTTI_DEVICE") == (overlay if has_device else no_device)
        assert container["resources"].get("limits") == ({RESOURCES[overlay]: 1} if has_device else None)
        mounted = {volume["hostPath"]["path"] for volume in pod["volumes"] if "hostPath" in volume}
        assert mounted == (DRIVER if has_libraries and overlay != "cuda" else set())


def test_an_overlay_that_names_the_five_images_moves_every_pod_to_its_registry(tmp_path):
    images = [{"name": f"tutti-{name}", "newName": f"mine/{name}"} for name in IMAGES]
    own = {"resources": [f"{os.path.relpath(KUBERNETES, tmp_path)}/cuda"], "images": images}
    (tmp_path / "kustomization.yaml").write_text(json.dumps(own))
    objects = kustomize(tmp_path)
    assert {pod_of(objects, name)[1]["image"].split("/")[0] for name in SERVICES} == {"mine"}


def test_an_overlay_of_ones_own_adds_monitoring_and_a_shared_volume(tmp_path):
    home = os.path.relpath(KUBERNETES, tmp_path)
    own = {"resources": [f"{home}/cuda", f"{home}/monitoring"], "components": [f"{home}/shared-models"]}
    (tmp_path / "kustomization.yaml").write_text(json.dumps(own))
    objects = kustomize(tmp_path)
    assert {x["metadata"].get("namespace") for (kind, _), x in objects.items() if kind != "Namespace"} == {
        "tutti"
    }
    for name in STAGE_SERVICES:
        volumes = pod_of(objects, name)[0]["volumes"]
        assert volumes == [{"name": "models", "persistentVolumeClaim": {"claimName": "models"}}]
    for name in ("prometheus", "grafana"):
        pod, container, _ = pod_of(objects, name)
        assert container["image"] == read_compose({})[name]["image"]
        assert all(
            ("ConfigMap", v["configMap"]["name"]) in objects for v in pod["volumes"] if "configMap" in v
        )


def test_with_the_webrtc_component_a_gateway_names_the_port_that_its_node_forwards(tmp_path):
    home = os.path.relpath(KUBERNETES, tmp_path)
    own = {"resources": [f"{home}/base"], "components": [f"{home}/webrtc"]}
    (tmp_path / "kustomization.yaml").write_text(json.dumps(own))
    _, container, variables = pod_of(kustomize(tmp_path), "gateway")
    ports = {port["name"]: port for port in container["ports"]}
    assert ports.keys() == {"http", "grpc", "media"}
    assert (
        ports["media"]["hostPort"] == ports["media"]["containerPort"] == int(variables["TUTTI_WEBRTC_PORTS"])
    )
    assert {"TUTTI_WEBRTC_ADDRESS", "TUTTI_THINKER"} < variables.keys()
