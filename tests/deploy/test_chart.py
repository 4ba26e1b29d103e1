"""What the Helm chart makes of its values. test_cluster.py installs it."""

import json
import re

import pytest
import yaml

from deploy.grafana.dashboard import TARGET
from deploy.kubernetes.generate import CHART
from tests.deploy.deployment import ROOT, SERVICES, STAGE_SERVICES
from tests.deploy.rendering import EVERYTHING, ToolError, deployments, helm, output_of, parse_pod, pod_of
from tutti.flags import variable
from tutti.metrics import LoadCollector, Reading
from tutti.settings import ComputeSettings, declared_flags
from tutti.v1.stage_pb2 import StageInfo, StageLoad

pytestmark = [pytest.mark.deploy, pytest.mark.slow]

KEDA = {"prometheusUrl": "http://prometheus:9090"}


@pytest.fixture(scope="module")
def everything():
    return helm(**EVERYTHING)


def specs(objects, kind):
    return {name: item["spec"] for (its_kind, name), item in objects.items() if its_kind == kind}


def test_with_every_option_tutti_reads_every_pods_settings(everything):
    for name in SERVICES:
        pod, container, _ = pod_of(everything, name)
        process = parse_pod(everything, name)
        settings = process.gateway or process.stages[name]
        mounts = {mount["name"]: mount["mountPath"] for mount in container["volumeMounts"]}
        assert mounts.keys() == {volume["name"] for volume in pod["volumes"]}
        assert settings.stage_ssl_keyfile == f"{mounts['stage-tls']}/tls.key"
        assert ("exec" in container["livenessProbe"]) == (name != "gateway")
        assert "replicas" not in everything["Deployment", name]["spec"]


def test_values_reach_tutti_as_they_were_meant():
    own = {
        "TUTTI_KV_CACHE_MEMORY_BYTES": 8 << 30,
        "TUTTI_GPU_MEMORY_UTILIZATION": 0.5,
        "TUTTI_ENFORCE_EAGER": True,
        "TUTTI_ENGINE_ARGS": {"quantization": "fp8"},
        "TUTTI_VOICE": ["a", "b"],
        "TUTTI_DRAIN_SECONDS": 600,
    }
    model = '/models/模型: "x" #1\n{{ y }}'
    objects = helm("ascend910-8npu", model=model, thinker={"settings": own | {"TUTTI_ENGINE": "vllm"}})
    found = parse_pod(objects, "thinker").stages["thinker"]
    assert (found.kv_cache_memory_bytes, found.gpu_memory_utilization) == (8 << 30, 0.5)
    assert (found.model, found.voice, found.enforce_eager) == (model, ("a", "b"), True)
    assert (json.loads(found.engine_args), found.tensor_parallel_size) == ({"quantization": "fp8"}, 2)
    pod, container, _ = pod_of(objects, "thinker")
    assert (container["image"], pod["terminationGracePeriodSeconds"]) == ("tutti-thinker:ascend910-vllm", 615)


def test_shared_settings_spare_the_vision_model_and_the_vocoder():
    settings = {"TUTTI_ENGINE": "vllm", "TUTTI_DTYPE": "bfloat16", "TUTTI_MAX_NUM_SEQS": 256}
    objects = helm("cuda", settings=settings)
    found = {name: parse_pod(objects, name).stages[name] for name in ("thinker", "code2wav", "vision")}
    assert [x.engine for x in found.values()] == ["vllm", "vllm", "native"]
    assert [x.dtype for x in found.values()] == ["bfloat16", "auto", "bfloat16"]
    assert [x.max_num_seqs for x in found.values()] == [256, 256, None]


def test_in_a_single_pod_each_stage_can_have_every_compute_setting():
    own = {variable(flag.name): "" for flag in declared_flags(ComputeSettings)} | {"TUTTI_THREADS": 3}
    objects = helm("cuda-1gpu", talker={"settings": own}, diffusion={"enabled": False})
    stages = parse_pod(objects, "gateway").stages
    assert (stages["talker"].threads, stages["thinker"].threads) == (3, None)
    assert pod_of(objects, "gateway")[2]["TUTTI_IMAGE_MODEL"] == "none"


def test_a_workloads_own_values_override_the_defaults():
    objects = helm(
        defaults={"replicas": 2, "nodeSelector": {"pool": "a"}},
        talker={"replicas": 0, "nodeSelector": {"pool": "b"}, "disruptionBudget": {"enabled": False}},
        diffusion={"enabled": False},
    )
    found = {
        name: (x["replicas"], x["template"]["spec"]["nodeSelector"]["pool"])
        for name, x in specs(objects, "Deployment").items()
    }
    assert (found["thinker"], found["talker"]) == ((2, "a"), (0, "b"))
    assert set(specs(objects, "PodDisruptionBudget")) == set(SERVICES) - {"talker", "diffusion"}
    assert parse_pod(objects, "gateway").gateway.diffusion == ()


def test_a_release_has_names_of_its_own():
    objects = helm(release="2." + "x" * 51, prefixNames=True, **EVERYTHING)
    assert all(re.fullmatch(r"tutti-2-[a-z0-9-]{1,55}", name) for _, name in objects)
    (gateway,) = (name for name in deployments(objects) if name.endswith("gateway"))
    assert ("Service", parse_pod(objects, gateway).gateway.talker[0].partition(":")[0]) in objects


def test_only_the_gateway_may_call_a_stage():
    objects = helm(networkPolicy={"metricsFrom": []})
    policies = specs(objects, "NetworkPolicy")
    assert set(policies) == set(STAGE_SERVICES)
    gateway = objects["Deployment", "gateway"]["spec"]["selector"]
    for name, policy in policies.items():
        assert policy["podSelector"] == objects["Deployment", name]["spec"]["selector"]
        port = parse_pod(objects, name).stages[name].port
        assert policy["ingress"] == [{"from": [{"podSelector": gateway}], "ports": [{"port": port}]}]


def test_behind_an_ingress_the_gateway_cannot_start_without_its_key(everything):
    (key,) = (x for x in pod_of(everything, "gateway")[1]["env"] if x["name"] == "TUTTI_API_KEY")
    source = key["valueFrom"]["secretKeyRef"]
    assert source["key"] in everything["Secret", source["name"]]["data"] and source["optional"] is False
    assert not any("TUTTI_API_KEY" in pod_of(everything, name)[2] for name in STAGE_SERVICES)


def test_monitoring_has_the_same_alerts_and_dashboard_as_compose(everything):
    alerts = yaml.safe_load((ROOT / "deploy" / "prometheus" / "alerts.yml").read_text())
    assert everything["PrometheusRule", "alerts"]["spec"] == alerts
    assert everything["ConfigMap", "dashboard"]["data"]["tutti.json"] == TARGET.read_text()


@pytest.mark.parametrize(
    ("recipe", "name", "prefix"), [(None, "talker", "replica"), ("cuda-1gpu", "gateway", "stage")]
)
def test_autoscaling_reads_metrics_that_the_pod_exports(tmp_path, recipe, name, prefix):
    scaled = {name: {"autoscaling": {"enabled": True, "running": 8}}}
    reading = Reading({}, StageInfo(), StageLoad(waiting=3, running=5))
    exported = {
        x.name: x.value
        for family in LoadCollector(prefix, lambda: [reading]).collect()
        for x in family.samples
    }
    targets = helm(recipe, **scaled)["HorizontalPodAutoscaler", name]["spec"]["metrics"]
    metrics = [target["pods"]["metric"]["name"] for target in targets]
    assert [exported[metric] for metric in metrics] == [5, 3]

    # Two of its pods, and two that it must not count.
    pods = [
        ("tutti", f"{name}-1-a"),
        ("tutti", f"{name}-1-b"),
        ("tutti", f"{name}-x-{name}-1-a"),
        ("other", f"{name}-1-a"),
    ]
    series = [
        {"series": f'{metric}{{namespace="{space}",pod="{pod}"}}', "values": f"{exported[metric]}x9"}
        for metric in metrics
        for space, pod in pods
    ]
    triggers = helm(recipe, keda=KEDA, **scaled)["ScaledObject", name]["spec"]["triggers"]
    expected = {x["metadata"]["query"]: 2 * value for x, value in zip(triggers, (5, 3), strict=True)}
    (rule,) = yaml.safe_load((CHART.parent / "prometheus-adapter.yaml").read_text())["rules"]["custom"]
    expected[f"sum({rule['seriesQuery']})"] = len(pods) * (5 + 3)
    checks = [
        {"expr": query, "eval_time": "2m", "exp_samples": [{"labels": "{}", "value": value}]}
        for query, value in expected.items()
    ]
    test = {"interval": "15s", "input_series": series, "promql_expr_test": checks}
    (tmp_path / "test.yml").write_text(json.dumps({"tests": [test]}))
    output_of("promtool", "test", "rules", tmp_path / "test.yml")


@pytest.mark.parametrize(
    ("recipe", "values", "message"),
    [
        (None, {"thinker": {"replica": 2}}, "replica"),
        (None, {"device": "gpu"}, "ascend310p"),
        (None, {"talker": {"cards": 2}}, "talker.cards"),
        (None, {"device": "ascend310p"}, "diffusion.cards=0"),
        (None, {"settings": {"TUTTI_TALKER_DTYPE": "float32"}}, "talker.settings.TUTTI_DTYPE"),
        (None, {"settings": {"TUTTI_API_KEY": "key"}}, "secrets.apiKey"),
        (None, {"settings": {"TUTTI_TEXT_ONLY": True}}, "enabled=false"),
        (None, {"settings": {"TUTTI_IMAGE_MODEL": "none"}}, "diffusion.enabled=false"),
        (None, {"settings": {"TUTTI_VISION_MODEL": "none"}}, "vision.enabled=false"),
        (None, {"ingress": {"enabled": True}}, "allowAnonymous"),
        (None, {"modelCache": {"create": True, "hostPath": "/x"}}, "only one"),
        ("cuda-1gpu", {"talker": {"replicas": 2}}, "gateway.replicas"),
        ("cuda-1gpu", {"talker": {"settings": {"TUTTI_VOICE": "a"}}}, "to settings"),
    ],
)
def test_values_that_could_not_work_are_refused_with_the_remedy(recipe, values, message):
    with pytest.raises(ToolError, match=message):
        helm(recipe, **values)
