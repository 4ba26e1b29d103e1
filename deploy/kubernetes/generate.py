"""Writes the kustomize folders from the Helm chart: `python deploy/kubernetes/generate.py`. It needs helm.

`base` gets the chart's Deployments and Services. Each recipe's folder gets its differences from them, so a
change to `base/kustomization.yaml` reaches every folder.
"""

import subprocess
from pathlib import Path
from typing import Any

import yaml

HERE = Path(__file__).parent
CHART = HERE.parent / "helm" / "tutti"
RECIPES = sorted(path.stem for path in (CHART / "recipes").glob("*.yaml"))
# These keep the released names: the objects', and that of the optional Secret.
RELEASED_NAMES = ("--set=prefixNames=false", "--set=secrets.existingSecret=secrets")

_HEADER = "# Written by deploy/kubernetes/generate.py from the Helm chart. Change the chart, or patch this.\n"
# A strategic merge patch matches the items of these lists by a key. It replaces any other list whole.
_MERGE_KEYS = {"containers": "name", "env": "name", "volumes": "name", "volumeMounts": "mountPath"}

Objects = dict[tuple[str, str], dict[str, Any]]


def workloads(*flags: str) -> Objects:
    """The chart's Deployments and Services, without what only Helm needs."""
    command = ["helm", "template", "tutti", str(CHART), *RELEASED_NAMES, *flags]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise SystemExit(result.stderr)
    objects = {}
    for item in yaml.safe_load_all(result.stdout):
        if item and item["kind"] in ("Deployment", "Service"):
            del item["metadata"]["namespace"]
            _keep_own_labels(item["metadata"])
            if template := item["spec"].get("template"):
                _keep_own_labels(template["metadata"])
                del template["metadata"]["annotations"]
            objects[item["kind"], item["metadata"]["name"]] = item
    return objects


def _keep_own_labels(metadata: dict[str, Any]) -> None:
    if labels := {name: text for name, text in metadata.pop("labels").items() if "/" not in name}:
        metadata["labels"] = labels


def _difference(old: Any, new: Any, field: str = "") -> Any:
    """The strategic merge patch that turns `old` into `new`."""
    if isinstance(old, dict) and isinstance(new, dict):
        changed = [name for name in new | old if old.get(name) != new.get(name)]
        return {name: _difference(old.get(name), new.get(name), name) for name in changed}
    if not (old and new and (key := _MERGE_KEYS.get(field))):
        return new
    changes = _difference({item[key]: item for item in old}, {item[key]: item for item in new})
    return [{key: name, **(change or {"$patch": "delete"})} for name, change in changes.items()]


def _patches(base: Objects, objects: Objects) -> list[dict[str, Any]]:
    patches = []
    for (kind, name), old in base.items():
        new = objects.get((kind, name))
        if change := _difference(old, new) if new else {"$patch": "delete"}:
            target = {"apiVersion": old["apiVersion"], "kind": kind, "metadata": {"name": name}}
            patches.append(target | change)
    return patches


def _text(*documents: Any) -> str:
    return _HEADER + yaml.safe_dump_all(documents, default_flow_style=None, sort_keys=False, width=120)


def files() -> dict[Path, str]:
    base = workloads()
    texts = {HERE / "base" / "workloads.yaml": _text(*base.values())}
    for recipe in RECIPES:
        patches = _patches(base, workloads(f"--values={CHART / 'recipes' / recipe}.yaml"))
        texts[HERE / recipe / "patches.yaml"] = _text(*patches)
        texts[HERE / recipe / "kustomization.yaml"] = _text(
            {
                "apiVersion": "kustomize.config.k8s.io/v1beta1",
                "kind": "Kustomization",
                "resources": ["../base"],
                "patches": [{"path": "patches.yaml"}],
            }
        )
    return texts


if __name__ == "__main__":
    for path, text in files().items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
