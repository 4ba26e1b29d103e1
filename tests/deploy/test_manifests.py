"""compose.yaml and the kustomize folders, as their own tools read them."""

import json
import os

import pytest

from deploy.kubernetes import generate
from tests.deploy.deployment import IMAGES, SERVICES, STAGE_SERVICES, read_compose
from tests.deploy.rendering import (
    KUBERNETES,
    RELEASED,
    by_name,
    compose,
    deployments,
    kustomize,
    own_overlay,
    parse_pod,
    pod_of,
)

pytestmark = pytest.mark.deploy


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


def facts(node, path=""):
    """Every value with its path. The items of a list are known by their names, and not by their order."""
    if isinstance(node, list) and all(isinstance(item, dict) and "name" in item for item in node):
        node = {item["name"]: item for item in node}
    if not (isinstance(node, dict) and node):
        return {(path, json.dumps(node, sort_keys=True))}
    return {fact for key, value in node.items() for fact in facts(value, f"{path}/{key}")}


def workload_facts(objects):
    """Without the namespace, and the hash that kustomize adds to the ConfigMap's name."""
    found = facts({" ".join(key): x for key, x in objects.items() if key[0] in ("Deployment", "Service")})
    return {fact for fact in found if not fact[0].endswith(("/namespace", "/envFrom"))}


def test_the_kustomize_folders_are_those_of_the_chart():
    stale = [path for path, text in generate.files().items() if path.read_text() != text]
    assert not stale, "Run `python deploy/kubernetes/generate.py`."


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "folder", "components", "values"),
    [
        *((recipe, recipe, [], "") for recipe in generate.RECIPES),
        (None, "base", ["shared-models", "webrtc"], "modelCache.create=true,webrtc.enabled=true"),
        ("cuda-1gpu", "cuda-1gpu", ["shared-models"], "modelCache.create=true"),
    ],
)
def test_kustomize_gives_the_same_pods_as_the_chart(tmp_path, recipe, folder, components, values):
    flags = [f"--values={generate.CHART}/recipes/{recipe}.yaml"] if recipe else []
    expected = generate.workloads(*flags, f"--set={values}")
    assert workload_facts(kustomize(own_overlay(tmp_path, [folder], components))) == workload_facts(expected)


@pytest.mark.slow
def test_the_ascend_component_mounts_what_the_chart_does(tmp_path):
    def mounts(objects):
        return {fact for fact in workload_facts(objects) if "/volume" in fact[0]}

    own = kustomize(own_overlay(tmp_path, ["base"], ["ascend"]))
    assert mounts(own) == mounts(kustomize(KUBERNETES / "ascend910"))


def test_all_that_a_released_users_patch_could_name_is_still_there():
    assert workload_facts(by_name(RELEASED.read_text())) <= workload_facts(kustomize(KUBERNETES / "cuda"))


def test_the_gateway_finds_each_stage():
    objects = kustomize(KUBERNETES / "base")
    gateway = parse_pod(objects, "gateway").gateway
    for name in STAGE_SERVICES:
        container, port = pod_of(objects, name)[1], parse_pod(objects, name).stages[name].port
        service = objects["Service", name]["spec"]
        assert getattr(gateway, name) == (f"{name}:{port}",)
        assert service["clusterIP"] == "None"
        assert service["selector"] == objects["Deployment", name]["spec"]["template"]["metadata"]["labels"]
        assert container["readinessProbe"]["grpc"] == {"port": port}
        assert container["livenessProbe"]["grpc"] == {"port": port, "service": "liveness"}


def test_an_overlay_of_ones_own_changes_images_settings_replicas_and_pods(tmp_path):
    patch = [{"op": "add", "path": "/spec/template/spec/containers/0/args/-", "value": "--enforce-eager"}]
    own_overlay(
        tmp_path,
        ["cuda", "monitoring"],
        ["shared-models"],
        namespace="mine",
        images=[{"name": f"tutti-{name}", "newName": f"mine/{name}"} for name in IMAGES],
        replicas=[{"name": "talker", "count": 3}],
        configMapGenerator=[{"name": "settings", "behavior": "merge", "literals": ["TUTTI_MODEL=a/b"]}],
        patches=[
            {"target": {"kind": "Deployment", "labelSelector": "tier=stage"}, "patch": json.dumps(patch)}
        ],
    )
    objects = kustomize(tmp_path)
    assert {x["metadata"]["namespace"] for (kind, _), x in objects.items() if kind != "Namespace"} == {"mine"}
    assert objects["Deployment", "talker"]["spec"]["replicas"] == 3
    for name in STAGE_SERVICES:
        settings = parse_pod(objects, name).stages[name]
        assert (settings.model, settings.enforce_eager) == ("a/b", name != "vision")
    for name in deployments(objects):
        pod, container, _ = pod_of(objects, name)
        if name in SERVICES:
            assert container["image"].startswith("mine/")
            assert pod["volumes"] == [{"name": "models", "persistentVolumeClaim": {"claimName": "models"}}]
        else:
            assert container["image"] == read_compose({})[name]["image"]
            maps = [volume["configMap"]["name"] for volume in pod["volumes"] if "configMap" in volume]
            assert all(("ConfigMap", each) in objects for each in maps)
