"""The compose files, the kustomize folders and the chart, as their own tools read them."""

import argparse
import json
import os
import subprocess
from typing import NamedTuple
from unittest import mock

import yaml

from deploy.kubernetes.generate import CHART
from tests.deploy.deployment import ROOT
from tutti.cli import gateway, serve, stage
from tutti.cli.server import stage_overrides
from tutti.families import stage_names
from tutti.flags import read_flags
from tutti.settings import ComputeSettings, DoorSettings, GatewaySettings, ModelSettings, StageSettings

KUBERNETES = ROOT / "deploy" / "kubernetes"
RELEASED = ROOT / "tests" / "data" / "kubernetes" / "released_cuda.yaml"
RESOURCES = {
    "cuda": "nvidia.com/gpu",
    "ascend910": "huawei.com/Ascend910",
    "ascend310p": "huawei.com/Ascend310P",
}
# Every option that adds an object, or changes a pod.
EVERYTHING = {
    "secrets": {"apiKey": "key", "hfToken": "token", "stageTls": "certificates"},
    "modelCache": {"create": True},
    "defaults": {"autoscaling": {"enabled": True, "running": 8}},
    "ingress": {"enabled": True, "host": "tutti.example", "grpcHost": "grpc.tutti.example"},
    "monitoring": {"podMonitor": True, "prometheusRule": True, "dashboard": True},
    "webrtc": {"enabled": True},
}


class ToolError(Exception):
    pass


def output_of(*command, stdin="", **variables):
    environment = {"PATH": os.environ["PATH"], **variables}
    result = subprocess.run(
        list(map(str, command)), cwd=ROOT, env=environment, input=stdin, capture_output=True, text=True
    )
    # helm mentions each link that it follows, and the chart links to the alerts and the dashboard.
    complaints = [line for line in result.stderr.splitlines() if "symbolic link" not in line]
    if result.returncode or complaints:
        raise ToolError("\n".join(complaints))
    return result.stdout


def compose(*overlays, **variables):
    files = [f"--file={name}" for name in ("compose.yaml", *(f"deploy/compose/{x}.yaml" for x in overlays))]
    command = ["docker-compose", f"--env-file={os.devnull}", *files, "config", "--format=json"]
    return json.loads(output_of(*command, **variables))["services"]


def by_name(text):
    documents = filter(None, yaml.load_all(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)))
    return {(document["kind"], document["metadata"]["name"]): document for document in documents}


def kustomize(folder):
    return by_name(output_of("kubectl", "kustomize", folder))


def own_overlay(folder, resources, components=(), **more):
    """Writes a user's kustomization into `folder`."""
    home = os.path.relpath(KUBERNETES, folder)
    paths = {"resources": resources, "components": components}
    own = {key: [f"{home}/{name}" for name in names] for key, names in paths.items()}
    (folder / "kustomization.yaml").write_text(json.dumps(own | more))
    return folder


def recipe_flags(recipe):
    return [f"--values={CHART / 'recipes' / recipe}.yaml"] if recipe else []


def helm(recipe=None, release="tutti", **values):
    command = ["helm", "template", release, CHART, "--namespace=tutti", *recipe_flags(recipe), "--values=-"]
    return by_name(output_of(*command, stdin=json.dumps({"prefixNames": False} | values)))


def pod_of(objects, name):
    """A Deployment's pod, its one container, and that container's plain variables."""
    pod = objects["Deployment", name]["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    variables = {}
    for source in container.get("envFrom", ()):
        variables |= objects["ConfigMap", source["configMapRef"]["name"]]["data"]
    return pod, container, variables | {item["name"]: item.get("value") for item in container.get("env", ())}


def deployments(objects):
    return [name for kind, name in objects if kind == "Deployment"]


class Process(NamedTuple):
    gateway: DoorSettings | None
    stages: dict[str, ComputeSettings]


def parse(command, variables):
    """The settings that Tutti takes from a container's command and variables. It must read every TUTTI_*."""
    program, name, *arguments = command
    assert program == "tutti"
    parser = argparse.ArgumentParser()
    {"gateway": gateway, "serve": serve, "stage": stage}[name].add_arguments(parser)
    args = parser.parse_args(arguments)
    unread = {key for key, value in variables.items() if key.startswith("TUTTI_") and value}

    def read(key, default=None):
        unread.discard(key)
        return variables.get(key) or default

    with mock.patch("tutti.flags.os") as system:
        system.environ.get = read
        if name == "stage":
            process = Process(None, {args.role: StageSettings(**read_flags(args, StageSettings))})
        elif name == "gateway":
            process = Process(GatewaySettings(**read_flags(args, GatewaySettings)), {})
            unread.discard("TUTTI_MODEL")  # In Kubernetes, all pods get the shared settings.
        else:
            ModelSettings(**read_flags(args, ModelSettings))
            common, own = read_flags(args, ComputeSettings), stage_overrides(args)
            stages = {role: ComputeSettings(**common | own[role]) for role in stage_names()}
            process = Process(DoorSettings(**read_flags(args, DoorSettings)), stages)
    assert not unread, f"Tutti does not read {unread}."
    return process


def parse_pod(objects, name):
    _, container, variables = pod_of(objects, name)
    return parse(container["args"], variables)
