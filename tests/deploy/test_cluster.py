"""The chart and the kustomize folders against a real API server, its controllers and its scheduler."""

import pytest

from tests.deploy.cluster import Cluster
from tests.deploy.deployment import SERVICES
from tests.deploy.rendering import EVERYTHING, KUBERNETES, RELEASED, RESOURCES

pytestmark = [pytest.mark.deploy, pytest.mark.slow]

CARDS = {"cuda-1gpu": 1, "cuda-2gpu": 2, "cuda": 4, "ascend310p": 1, "ascend910": 4, "ascend910-8npu": 8}
NAMESPACES = "/api/v1/namespaces"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.start()
        yield cluster


def cards_of(pods, resource):
    return sum(
        int(pod["spec"]["containers"][0]["resources"].get("limits", {}).get(resource, 0)) for pod in pods
    )


@pytest.mark.parametrize("recipe", CARDS)
def test_a_recipe_installs_and_fills_its_node(cluster, recipe):
    resource = RESOURCES[recipe.partition("-")[0]]
    # Ascend's driver is mounted from the host, which only this level allows.
    level = "privileged" if "ascend" in recipe else "restricted"
    cluster.create(NAMESPACES, recipe, {"pod-security.kubernetes.io/enforce": level})
    cluster.add_node(recipe, resource, CARDS[recipe])
    cluster.install(recipe, recipe, defaults={"nodeSelector": {"pool": recipe}})
    assert cards_of(cluster.scheduled_pods(recipe), resource) == CARDS[recipe]


def test_an_update_on_a_full_node_does_not_wait_for_a_spare_card(cluster):
    cluster.create(NAMESPACES, "full")
    cluster.add_node("full", RESOURCES["cuda"], 1)
    values = {"defaults": {"nodeSelector": {"pool": "full"}}}
    cluster.install("full", "cuda-1gpu", **values)
    (old,) = cluster.scheduled_pods("full")
    # What a kubelet would do: report the pod ready, and later that it has stopped.
    path = f"{NAMESPACES}/full/pods/{old['metadata']['name']}"
    ready = {"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}}
    merge = {"content-type": "application/merge-patch+json"}
    cluster.api.patch(f"{path}/status", json=ready, headers=merge).raise_for_status()
    cluster.install("full", "cuda-1gpu", model="a/b", **values)
    cluster.wait_until(lambda: cluster.api.get(path).json()["metadata"].get("deletionTimestamp"))
    cluster.api.delete(path, params={"gracePeriodSeconds": 0}).raise_for_status()
    (new,) = cluster.scheduled_pods("full")
    assert new["metadata"]["uid"] != old["metadata"]["uid"]


def test_every_option_is_accepted_and_two_releases_share_a_namespace(cluster):
    cluster.create(NAMESPACES, "options")
    # The Prometheus Operator's kinds are not installed here.
    values = EVERYTHING | {"monitoring": {"dashboard": True}}
    assert "tutti.example/v1" in cluster.install("options", **values)
    cluster.install("options", release="other")

    def budgets():
        found = cluster.items("options", "poddisruptionbudgets", "apis/policy/v1")
        return [budget["status"]["expectedPods"] for budget in found]

    cluster.wait_until(lambda: budgets() == [1] * 2 * len(SERVICES))
    cluster.tool("helm", "uninstall", "tutti", "--namespace=options")
    (claim,) = cluster.items("options", "persistentvolumeclaims")
    assert "deletionTimestamp" not in claim["metadata"]


def test_the_releases_manifests_upgrade_in_place_to_every_folder_and_then_to_the_chart(cluster):
    def identities():
        items = cluster.items("tutti", "deployments", "apis/apps/v1") + cluster.items("tutti", "services")
        return {item["metadata"]["uid"] for item in items}

    cluster.tool("kubectl", "apply", "--filename", RELEASED)
    released = identities()
    for folder in ("base", "monitoring", *CARDS):
        cluster.tool(
            "kubectl",
            "apply",
            "--dry-run=server",
            "--openapi-patch=false",
            "--kustomize",
            KUBERNETES / folder,
        )
    cluster.tool("kubectl", "apply", "--kustomize", KUBERNETES / "cuda")
    assert released <= identities()
    adopt = {"prefixNames": False, "secrets": {"existingSecret": "secrets"}}
    cluster.install("tutti", "cuda", "--take-ownership", "--force-conflicts", **adopt)
    assert released <= identities()
    for item in cluster.items("tutti", "deployments", "apis/apps/v1"):
        (container,) = item["spec"]["template"]["spec"]["containers"]
        assert container["envFrom"] == [{"configMapRef": {"name": "settings"}}]
