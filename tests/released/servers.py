"""The routes and the metrics of running servers, as plain data."""

import collections
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.gateway import scripted
from tests.support import stand_ins
from tests.support.processes import HOST, StageProcess
from tutti.rpc import free_port
from tutti.v1.stage_pb2 import StageLoad


def four_stages():
    """Their loads have every field set, since some metrics appear only then."""
    stages = [scripted.Stage(role, max_num_seqs=8) for role in ("thinker", "talker", "code2wav", "diffusion")]
    for stage in stages:
        stage.load = StageLoad(blocks_total=4, memory_total_bytes=1 << 30)
    return stages


async def routes(http):
    """Each documented route, with the names of the fields and parameters that it takes."""
    document = (await http.get("/openapi.json")).json()
    return {
        f"{method.upper()} {path}": sorted(set(_fields(document, operation.get("requestBody"), ())))
        for path, operations in document["paths"].items()
        for method, operation in operations.items()
    }


def _fields(document, node, seen):
    if isinstance(node, list):
        for item in node:
            yield from _fields(document, item, seen)
    elif isinstance(node, dict):
        if isinstance(ref := node.get("$ref"), str) and ref not in seen:
            yield from _fields(document, document["components"]["schemas"][ref.split("/")[-1]], (*seen, ref))
        for name, schema in node.get("properties", {}).items():
            yield name
            yield from (f"{name}.{inner}" for inner in _fields(document, schema, seen))
        others = [value for key, value in node.items() if key not in ("properties", "example", "examples")]
        yield from _fields(document, others, seen)


async def gateway_metrics(http):
    for path, body in (("chat/completions", scripted.SPOKEN), ("images/generations", {"prompt": "A cat"})):
        (await http.post(f"/v1/{path}", json=body)).raise_for_status()
    return _metrics((await http.get("/metrics")).text)


def stage_metrics():
    port, options = free_port(HOST), {"program": stand_ins.PROGRAM, "cwd": Path(__file__).parents[2]}
    with StageProcess("talker", "--metrics-port", port, **options) as stage:
        stage.ready()
        return _metrics(httpx.get(f"http://{HOST}:{port}/metrics", trust_env=False).text)


def _metrics(text):
    """Each metric's type, its set of labels, and the values of those labels that do not name a machine."""
    found = collections.defaultdict(set)
    for family in text_string_to_metric_families(text):
        if family.name.startswith("tutti_"):
            found[family.name].add(family.type)
            for sample in family.samples:
                labels = {name: value for name, value in sample.labels.items() if name != "le"}
                found[family.name].add(f"{{{','.join(sorted(labels))}}}")
                found[family.name] |= {f"{name}={labels[name]}" for name in labels.keys() - {"replica"}}
    return {name: sorted(facts) for name, facts in sorted(found.items())}
