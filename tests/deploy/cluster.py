"""Kubernetes' control plane on loopback. Its nodes have no kubelet, so pods are scheduled but never start."""

import contextlib
import json
import secrets
import ssl

import httpx
import trustme

from deploy.kubernetes.generate import CHART
from tests.deploy.rendering import output_of, recipe_flags
from tests.support.processes import HOST, Process
from tests.support.waiting import wait_while_alive
from tutti.rpc import free_port

# Without the controller that would notice the silent nodes.
_CONTROLLERS = "deployment,replicaset,serviceaccount,disruption"


class Cluster(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self._folder, self._processes = folder, []
        self._kubeconfig = folder / "kubeconfig"

    def start(self):
        store, peers = (f"http://{HOST}:{free_port(HOST, 0)}" for _ in range(2))
        self._run(
            "etcd",
            f"--data-dir={self._folder / 'etcd'}",
            f"--listen-client-urls={store}",
            f"--advertise-client-urls={store}",
            f"--listen-peer-urls={peers}",
        )
        self._start_api_server(store)
        common = [f"--kubeconfig={self._kubeconfig}", "--leader-elect=false", "--secure-port=0"]
        self._run("kube-controller-manager", *common, f"--controllers={_CONTROLLERS}", "--kube-api-qps=500")
        self._run("kube-scheduler", *common)

    def _start_api_server(self, store):
        authority, token, port = trustme.CA(), secrets.token_hex(), free_port(HOST, 0)
        ca, key, tokens = (self._folder / name for name in ("ca.pem", "key.pem", "tokens.csv"))
        authority.cert_pem.write_to_path(ca)
        authority.issue_cert(HOST).private_key_and_cert_chain_pem.write_to_path(key)
        tokens.write_text(f"{token},admin,1,system:masters\n")
        self._run(
            "kube-apiserver",
            f"--etcd-servers={store}",
            f"--bind-address={HOST}",
            f"--advertise-address={HOST}",
            "--endpoint-reconciler-type=none",
            f"--secure-port={port}",
            f"--tls-cert-file={key}",
            f"--tls-private-key-file={key}",
            f"--token-auth-file={tokens}",
            "--authorization-mode=RBAC",
            "--service-account-issuer=tutti",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            "--service-cluster-ip-range=10.96.0.0/16",
            "--disable-admission-plugins=TaintNodesByCondition",
        )
        url = f"https://{HOST}:{port}"
        config = {
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": {"server": url, "certificate-authority": str(ca)}}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        }
        self._kubeconfig.write_text(json.dumps(config))
        self._kubeconfig.chmod(0o600)
        options = {"headers": {"authorization": f"Bearer {token}"}, "timeout": 60, "trust_env": False}
        self.api = self.enter_context(
            httpx.Client(base_url=url, verify=ssl.create_default_context(cafile=ca), **options)
        )
        self.wait_until(self._is_ready)

    def _is_ready(self):
        with contextlib.suppress(httpx.TransportError):
            return self.api.get("/readyz").is_success

    def _run(self, *command):
        process = self.enter_context(Process(program=command))
        self.callback(process.popen.kill)  # The API server takes long to shut down, and has nothing to save.
        self._processes.append(process)

    def wait_until(self, condition):
        return wait_while_alive(self._processes, condition, seconds=40)

    def tool(self, *command, stdin=""):
        """Runs kubectl or helm. A warning from the server is an error too."""
        return output_of(*command, stdin=stdin, KUBECONFIG=str(self._kubeconfig), HOME=str(self._folder))

    def install(self, namespace, recipe=None, *flags, release="tutti", **values):
        command = ["helm", "upgrade", "--install", release, CHART, f"--namespace={namespace}", *flags]
        return self.tool(*command, *recipe_flags(recipe), "--values=-", stdin=json.dumps(values))

    def create(self, path, name, labels=None, **fields):
        self.api.post(path, json={"metadata": {"name": name, "labels": labels}, **fields}).raise_for_status()

    def add_node(self, name, resource, cards):
        """A node with these cards, tainted as such nodes usually are, and one without any."""
        for node, own in ((name, {resource: cards}), (f"{name}-cpu", {})):
            taints = [{"key": key, "effect": "NoSchedule"} for key in own]
            status = {"capacity": {"cpu": 16, "memory": "64Gi", "pods": 110, **own}}
            labels = {"kubernetes.io/hostname": node, "pool": name}
            self.create("/api/v1/nodes", node, labels, spec={"taints": taints}, status=status)

    def items(self, namespace, kind, group="api/v1"):
        return self.api.get(f"/{group}/namespaces/{namespace}/{kind}").raise_for_status().json()["items"]

    def scheduled_pods(self, namespace):
        """Waits until each Deployment has all of its pods, and each of them a node."""
        wanted = sum(
            item["spec"]["replicas"] for item in self.items(namespace, "deployments", "apis/apps/v1")
        )

        def all_scheduled():
            pods = [pod for pod in self.items(namespace, "pods") if pod["spec"].get("nodeName")]
            return pods if len(pods) == wanted else None

        return self.wait_until(all_scheduled)
