"""Prometheus's files under promtool, and the dashboard's queries against a deployment that it scrapes."""

import contextlib
import json
import math
import os
import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from deploy.grafana.dashboard import BOTTLENECK, TARGET, dashboard, reply_time
from tests.deploy.deployment import ROOT, SERVICES, STAGES, Deployment, in_this_environment
from tests.deploy.resolver import resolver
from tests.support.processes import Process

PROMETHEUS = ROOT / "deploy" / "prometheus"


def promtool(*words):
    result = subprocess.run(["promtool", *words], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def assert_results(folder, series, expected):
    """`expected` maps each query to its samples, two minutes into `series`."""
    checks = [
        {"expr": query.replace("$__rate_interval", "1m"), "eval_time": "2m", "exp_samples": samples}
        for query, samples in expected.items()
    ]
    test = {"interval": "5s", "input_series": series, "promql_expr_test": checks}
    (folder / "test.yml").write_text(json.dumps({"tests": [test]}))
    promtool("test", "rules", folder / "test.yml")


def test_the_dashboard_is_that_of_its_source():
    assert json.loads(TARGET.read_text()) == dashboard(), "Run `python deploy/grafana/dashboard.py`."


@pytest.mark.deploy
def test_promtool_passes_the_config_and_the_rule_tests():
    promtool("check", "config", PROMETHEUS / "prometheus.yml")
    promtool("test", "rules", PROMETHEUS / "alerts_test.yml")


@pytest.mark.deploy
@pytest.mark.parametrize("prefix", ["replica", "stage"], ids=["stages scraped", "only the gateway scraped"])
@pytest.mark.parametrize(
    ("replicas", "stage", "value"),
    [
        ([("thinker", 0.25, 0), ("talker", 0.25, 0)], "none", 0),
        ([("thinker", 0.75, 0), ("talker", 0.25, 0)], "thinker", 0.75),
        ([("thinker", 1, 0), ("talker", 0.75, 2)], "talker", 2.75),
        ([("thinker", 0.75, 0), ("talker", 0.5, 0), ("talker", 0.5, 0)], "thinker", 0.75),
    ],
)
def test_the_first_panel_names_the_bottleneck(tmp_path, prefix, replicas, stage, value):
    series = []
    for number, (name, busy, waiting) in enumerate(replicas):
        labels = f'{{stage="{name}", instance="{number}"}}'
        series.append({"series": f"tutti_{prefix}_busy_seconds_total{labels}", "values": f"0+{busy * 5}x30"})
        series.append({"series": f"tutti_{prefix}_requests_waiting{labels}", "values": f"{waiting}x30"})
    samples = [{"labels": f'{{stage="{stage}"}}', "value": value}]
    assert_results(tmp_path, series, {BOTTLENECK: samples})


@pytest.mark.deploy
@pytest.mark.parametrize(("are_stages_scraped", "instance"), [(True, "talker"), (False, "gateway")])
def test_a_replicas_panel_has_the_stages_figure_or_else_the_gateways(tmp_path, are_stages_scraped, instance):
    names = {"tutti_stage_batch_size_sum": "gateway", "tutti_stage_batch_size_count": "gateway"}
    if are_stages_scraped:
        names |= {f"tutti_replica_{x}": "talker" for x in ("batch_size_sum", "batch_size_count", "serving")}
    series = [
        {"series": f'{name}{{stage="talker", instance="{source}"}}', "values": "0+1x30"}
        for name, source in names.items()
    ]
    (panel,) = (panel for panel in dashboard()["panels"] if panel["title"] == "Batch size")
    samples = [{"labels": f'{{stage="talker", instance="{instance}"}}', "value": 1}]
    assert_results(tmp_path, series, {panel["targets"][0]["expr"]: samples})


@pytest.mark.deploy
def test_the_work_panel_leaves_out_waiting_and_shows_hearing_apart(tmp_path):
    # One call every 5 s, with these seconds in each.
    calls = {"thinker": {"hearing": 1, "work": 2}, "code2wav": {"hearing": 0, "work": 0.5, "input_wait": 4}}
    series = []
    for stage, spent in calls.items():
        series.append({"series": f'tutti_stage_latency_seconds_count{{stage="{stage}"}}', "values": "0+1x30"})
        for activity, seconds in spent.items():
            labels = f'{{stage="{stage}", activity="{activity}"}}'
            series.append({"series": f"tutti_stage_time_seconds_total{labels}", "values": f"0+{seconds}x30"})
    (panel,) = (panel for panel in reply_time() if panel["title"] == "Work")
    expected = {}
    for target, values in zip(
        panel["targets"], ({"thinker": 1}, {"thinker": 2, "code2wav": 0.5}), strict=True
    ):
        samples = [{"labels": f'{{stage="{stage}"}}', "value": value} for stage, value in values.items()]
        expected[target["expr"]] = samples
    assert_results(tmp_path, series, expected)


class Prometheus(Process):
    def __init__(self, prefix, address, folder, http):
        self._http = http
        self._url = f"http://{address}:9090/api/v1"
        flags = [f"--config.file={PROMETHEUS / 'prometheus.yml'}", f"--storage.tsdb.path={folder}"]
        super().__init__(*flags, f"--web.listen-address={address}:9090", program=[*prefix, "prometheus"])

    def ask(self, route, **parameters):
        """The answer's data, or None until Prometheus is ready."""
        with contextlib.suppress(httpx.TransportError):
            response = self._http.get(f"{self._url}/{route}", params=parameters)
            if response.status_code != 503:
                assert response.is_success, response.text
                return response.json()["data"]
        return None

    def series(self, query):
        """The labels of each series that has had a real number in the last five minutes."""
        query, now = query.replace("$__rate_interval", "20s"), time.time()
        found = self.ask("query_range", query=query, start=now - 300, end=now, step=5)["result"]
        return [x["metric"] for x in found if any(math.isfinite(float(value)) for _, value in x["values"])]

    def alerts(self):
        """Those that fire, without those that are only pending."""
        firing = [x["labels"] for x in self.ask("alerts")["alerts"] if x["state"] == "firing"]
        return {(labels["alertname"], labels.get("stage")) for labels in firing}


@pytest.fixture
def scraped(tmp_path):
    """A deployment with two talkers, which the gateway and Prometheus both find by DNS."""
    from tests.support.pipelines import tiny_lcm

    if os.geteuid() != 0:
        pytest.skip("only root can give a process a DNS server of its own")

    def launcher(name, variables):
        return [*(asking_dns if name == "gateway" else []), *in_this_environment(name, variables)]

    deployment = Deployment({"TUTTI_IMAGE_MODEL": str(tiny_lcm())}, {"talker": 2}, launcher, has_dns=True)
    (address,) = deployment.addresses["gateway"]
    with resolver(address, deployment.addresses, tmp_path) as asking_dns, deployment:
        deployment.start(*SERVICES)
        prometheus = Prometheus(asking_dns, address, tmp_path / "data", deployment.http)
        deployment.processes["prometheus"] = deployment.enter_context(prometheus)
        deployment.wait_until_healthy(*STAGES, "gateway")
        deployment.wait_until(lambda: prometheus.ask("alerts"))
        yield deployment, prometheus


def load(deployment):
    """One round of everything that the dashboard shows."""
    sound = deployment.ask_aloud("Why is the sky blue?")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(deployment.ask_aloud, [sound, "What is a river?", "What is music?", "Describe a cat."]))
    deployment.draw()
    assert deployment.post("chat/completions", messages=[]).status_code == 400


@pytest.mark.deploy
@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_under_load_every_query_has_data_and_a_lost_stage_alerts(scraped):
    deployment, prometheus = scraped
    panels = json.loads(TARGET.read_text())["panels"]
    targets = [target for panel in panels for target in panel.get("targets", ())]
    replicas = {(name, f"{address}:9400") for name in STAGES for address in deployment.addresses[name]}

    def lacking():
        """The queries with no data, or without a label that their legend names, and the idle replicas."""
        working = prometheus.series("rate(tutti_replica_busy_seconds_total[20s]) > 0")
        idle = replicas - {(labels["stage"], labels["instance"]) for labels in working}
        return [*idle, *(x["expr"] for x in targets if not fills(x, prometheus.series(x["expr"])))]

    deadline = time.monotonic() + 300
    while (missing := lacking()) and time.monotonic() < deadline:
        load(deployment)
    assert not missing
    # A rule on a misspelt name would pass promtool, and never fire.
    rules = [rule["query"] for group in prometheus.ask("rules")["groups"] for rule in group["rules"]]
    for selector in {x for rule in rules for x in re.findall(r"(?:stage:)?tutti_[\w:]+(?:\{.*?\})?", rule)}:
        assert prometheus.series(selector), selector

    outages = {"TuttiStageDown", "TuttiGatewayDown"}
    deployment.wait_until(lambda: not outages & {name for name, _ in prometheus.alerts()})
    deployment.stop("code2wav")
    deployment.wait_until(lambda: ("TuttiStageDown", "code2wav") in prometheus.alerts())


def fills(target, series):
    wanted = set(re.findall(r"\{\{(\w+)\}\}", target["legendFormat"]))
    return series and all(wanted <= set(labels) for labels in series)
