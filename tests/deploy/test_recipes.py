"""Each recipe uses exactly its cards, with settings that Tutti reads and devices that accept their stages."""

import collections
import functools
import re

import pytest

from deploy.kubernetes.generate import RECIPES
from tests.deploy.deployment import ROOT, STAGES
from tests.deploy.rendering import RESOURCES, compose, deployments, helm, parse, parse_pod, pod_of
from tutti import plugins

pytestmark = pytest.mark.deploy

# For each card of a recipe, the stages that compute on it.
ONE_GPU = [{*STAGES, "vision"}]
TWO_GPUS = [{"thinker"}, {"talker", "code2wav", "diffusion", "vision"}]
ONE_EACH = [{stage} for stage in STAGES]
EIGHT = [{"thinker"}] * 4 + [{"talker"}] * 2 + [{"code2wav"}, {"diffusion"}]
ON_ASCEND = {"ascend910": ONE_EACH, "ascend910-8npu": EIGHT, "ascend310p": [{"thinker"}]}
IN_COMPOSE = {"cuda": ONE_GPU, "cuda-2gpu": TWO_GPUS, **ON_ASCEND}
IN_KUBERNETES = {"cuda": ONE_EACH, "cuda-1gpu": ONE_GPU, "cuda-2gpu": TWO_GPUS, **ON_ASCEND}
DEFAULT_FAMILIES = {
    "thinker": ("thinker", "llama"),
    "talker": ("talker", "piper"),
    "code2wav": ("code2wav", "piper"),
    "diffusion": ("diffusion", "DiffusionPipeline"),
    "vision": ("thinker", "smolvlm"),
}
DRIVER = {
    "/etc/ascend_install.info",
    "/usr/local/Ascend/driver/lib64",
    "/usr/local/Ascend/driver/version.info",
    "/usr/local/bin/npu-smi",
    "/usr/local/dcmi",
}


def card_numbers(role, settings, image):
    """The cards that a stage computes on, as its container numbers them. Their back end must accept it."""
    numbers = []
    for device in settings.device.split(","):
        kind, _, number = device.partition(":")
        if kind in RESOURCES:
            assert image.rpartition(":")[2] == kind
            backend = plugins.load("backends", kind, "device")
            assert backend.refusal(*DEFAULT_FAMILIES[role], settings) is None
            numbers.append(int(number or 0))
        else:
            assert kind == "cpu" or (kind == "auto" and image.endswith(":cpu"))
    return numbers


def in_order(cards):
    return sorted(map(sorted, cards))


@functools.cache
def containers(overlay, **variables):
    services = compose(overlay, **variables)
    return {name: service for name, service in services.items() if "build" in service}


def stages_of(service):
    return parse(service["command"], service["environment"]).stages


def chips_of(service):
    return sorted(x["source"] for x in service.get("devices", ()) if re.search(r"davinci\d", x["source"]))


def test_every_recipe_is_listed_here():
    assert set(IN_KUBERNETES) == set(RECIPES)
    assert {path.stem for path in (ROOT / "deploy" / "compose").iterdir()} == {*IN_COMPOSE, "ascend-driver"}


@pytest.mark.parametrize("overlay", IN_COMPOSE)
def test_a_compose_recipe_uses_its_cards_and_needs_no_other(overlay):
    cards, is_cuda = collections.defaultdict(set), overlay.startswith("cuda")
    services = containers(overlay).values()
    for service in services:
        device = service["build"].get("args", {}).get("DEVICE", "cpu")
        assert service["image"].endswith(f":{device}")
        for role, settings in stages_of(service).items():
            for number in card_numbers(role, settings, service["image"]):
                cards[number if is_cuda else chips_of(service)[number]].add(role)
        if device == "cuda":
            assert service["deploy"]["resources"]["reservations"]["devices"][0]["driver"] == "nvidia"
        elif device != "cpu":
            assert {volume["target"] for volume in service["volumes"]} == {"/models", *DRIVER}
            nodes = {node["source"] for node in service["devices"]}
            assert {"/dev/davinci_manager", "/dev/devmm_svm", "/dev/hisi_hdc"} <= nodes
    assert in_order(cards.values()) == in_order(IN_COMPOSE[overlay])
    # A chip can be in only one container, and must exist even if it is not used.
    mapped = sorted(chip for service in services for chip in chips_of(service))
    assert mapped == ([] if is_cuda else [f"/dev/davinci{number}" for number in range(len(cards))])


@pytest.mark.parametrize("recipe", IN_KUBERNETES)
def test_a_kubernetes_recipe_uses_every_card_that_it_asks_for(recipe):
    objects, cards = helm(recipe), []
    for name in deployments(objects):
        pod, container, _ = pod_of(objects, name)
        used = collections.defaultdict(set)
        for role, settings in parse_pod(objects, name).stages.items():
            for number in card_numbers(role, settings, container["image"]):
                used[number].add(role)
        asked = container["resources"].get("limits", {}).get(RESOURCES[recipe.partition("-")[0]], 0)
        assert sorted(used) == list(range(asked))
        cards += [*used.values()] * objects["Deployment", name]["spec"].get("replicas", 1)
        mounted = {volume["hostPath"]["path"] for volume in pod.get("volumes", ()) if "hostPath" in volume}
        assert mounted == (DRIVER if ":ascend" in container["image"] else set())
    assert in_order(cards) == in_order(IN_KUBERNETES[recipe])


@pytest.mark.parametrize(
    ("name", "chosen", "chip"), [("talker", "", 1), ("code2wav", "", 1), ("talker", "3", 3)]
)
def test_on_a_310p_only_its_own_device_gives_a_speech_stage_a_chip(name, chosen, chip):
    own = {f"TUTTI_{name.upper()}_DEVICE": "ascend310p", f"TUTTI_{name.upper()}_CHIP": chosen}
    services = containers("ascend310p", TUTTI_DEVICE="ascend310p", **own)
    found = {x: (stages_of(services[x])[x].device, chips_of(services[x])) for x in STAGES}
    on_chips = {"thinker": ("ascend310p", ["/dev/davinci0"]), name: ("ascend310p", [f"/dev/davinci{chip}"])}
    assert found == dict.fromkeys(STAGES, ("cpu", [])) | on_chips
    assert stages_of(services[name])[name].shares_card_with == ("none",)
    assert len(services[name]["devices"]) == len(services["thinker"]["devices"])
    assert services[name]["volumes"] == services["thinker"]["volumes"]


def test_the_second_replicas_of_eight_910s_differ_only_in_their_chips():
    services = containers("ascend910-8npu", TUTTI_ENGINE="vllm", TUTTI_TENSOR_PARALLEL_SIZE="2")
    for name in ("thinker", "talker"):
        first, second = services[name], services[f"{name}-2"]
        assert {key for key in first | second if first[key] != second[key]} == {
            "image",
            "devices",
            "networks",
        }
        assert second["networks"]["default"]["aliases"] == [name]
    thinker = services["thinker"]
    assert (thinker["image"], thinker["build"]["args"]["ENGINE"]) == ("tutti-thinker:ascend910-vllm", "vllm")
    assert stages_of(thinker)["thinker"].tensor_parallel_size == 2
    assert stages_of(services["vision"])["vision"].engine == "native"


@pytest.mark.parametrize("overlay", ["cuda", "cuda-2gpu"])
def test_a_gpu_is_divided_as_the_user_says(overlay):
    def shares(**variables):
        services = containers(overlay, **variables)
        found = [stages_of(services[name])[name] for name in ("talker", "code2wav", "vision")]
        return [(x.gpu_memory_utilization, "none" in x.shares_card_with) for x in found]

    assert shares() == [(None, False)] * 3
    assert stages_of(containers(overlay)["talker"])["talker"].shares_card_with
    given = shares(TUTTI_GPU_MEMORY_UTILIZATION="0.5", TUTTI_TALKER_GPU_MEMORY_UTILIZATION="0.1")
    assert given == [(0.1, True), (0.5, False), (0.5, False)]
