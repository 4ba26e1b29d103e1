"""compose.yaml without a Docker engine: each replica is a process on a loopback address of its own."""

import base64
import contextlib
import itertools
import os
import re
import subprocess
import sys
from pathlib import Path

import httpx
import numpy as np
import yaml

from tests.support.processes import Process, clean_environment
from tests.support.waiting import wait_while_alive

ROOT = Path(__file__).parents[2]
STAGES = ("thinker", "talker", "code2wav", "diffusion")
# Each has its own Dockerfile and dependency group. The service `vision` is built as the thinker is.
IMAGES = ("gateway", *STAGES)
STAGE_SERVICES = (*STAGES, "vision")
SERVICES = ("gateway", *STAGE_SERVICES)

_INNERMOST = re.compile(r"\$\{(\w+)(:?)-([^${}]*)\}")
# The process's id keeps two test runs on one machine apart.
_ADDRESSES = (f"127.{1 + os.getpid() // 256 % 254}.{os.getpid() % 256}.{n}" for n in itertools.count(2))


def read_compose(variables):
    """The services of compose.yaml, as compose reads them when `variables` are set."""

    def value(match):
        name, empty_is_unset, default = match.groups()
        return (variables.get(name) or default) if empty_is_unset else variables.get(name, default)

    def filled(node):
        if isinstance(node, dict):
            return {key: variables.get(key) if item is None else filled(item) for key, item in node.items()}
        if isinstance(node, list):
            return [filled(item) for item in node]
        while isinstance(node, str) and _INNERMOST.search(node):
            node = _INNERMOST.sub(value, node)
        return node

    return filled(yaml.safe_load((ROOT / "compose.yaml").read_text())["services"])


def in_this_environment(service, variables):
    """The words to put before a service's command, so that it runs with these variables."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return ["env", f"PATH={path}", *(f"{name}={value}" for name, value in variables.items())]


class Deployment(contextlib.ExitStack):
    """Runs Tutti's services until the block ends. Only addresses differ from what compose would run."""

    def __init__(self, variables=None, scale=None, launcher=in_this_environment, has_dns=False):
        super().__init__()
        self._services = read_compose(variables or {})
        self._launcher, self._has_dns = launcher, has_dns
        self.addresses = {
            name: list(itertools.islice(_ADDRESSES, (scale or {}).get(name, 1))) for name in SERVICES
        }
        self.processes = {}
        self.http = self.enter_context(httpx.Client(timeout=300, trust_env=False))
        inner_port = self._services["gateway"]["ports"][0].rpartition(":")[2]
        self.url = f"http://{self.addresses['gateway'][0]}:{inner_port}"

    def start(self, *names):
        for name in names:
            for address in self.addresses[name]:
                command = self._command(name, address, self._services[name]["command"])
                self.processes[address] = self.enter_context(Process(program=command))

    def stop(self, name):
        """Stops one replica, and takes it out of DNS."""
        self.processes.pop(self.addresses[name].pop()).stop()

    def wait_until(self, condition, **limit):
        return wait_while_alive(self.processes.values(), condition, **limit)

    def check_health(self, name, address):
        kind, *test = self._services[name]["healthcheck"]["test"]
        assert kind == "CMD"
        return self.execute(name, address, *test)

    def execute(self, name, address, *words):
        """As `docker compose exec`."""
        command = self._command(name, address, words)
        return subprocess.run(command, env=clean_environment(), capture_output=True, text=True, timeout=120)

    def wait_until_healthy(self, *names):
        for name in names:
            for address in self.addresses[name]:
                self._wait_for(name, address)

    def _wait_for(self, name, address):
        def is_healthy():
            if self.check_health(name, address).returncode == 0:
                return True
            # Each check starts an interpreter, which takes the CPU from the stages that load.
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.processes[address].popen.wait(3)
            return False

        self.wait_until(is_healthy, seconds=1800)  # For a first download.

    def _command(self, name, address, words):
        def placed(text):
            host, colon, port = text.partition(":")
            if host in ("0.0.0.0", "127.0.0.1"):
                return address + colon + port
            if port and host in self.addresses and not self._has_dns:
                return ",".join(f"{each}:{port}" for each in self.addresses[host])
            return text

        given = self._services[name]["environment"]
        variables = {key: placed(value) for key, value in given.items() if value is not None}
        return [*self._launcher(name, variables), *map(placed, words)]

    def post(self, route, **body):
        return self.http.post(f"{self.url}/v1/{route}", json=body)

    def ask_aloud(self, question):
        """The WAV that answers a text or a WAV. It must have words, and be no silence."""
        if isinstance(question, bytes):
            sound = {"data": base64.b64encode(question).decode(), "format": "wav"}
            question = [{"type": "input_audio", "input_audio": sound}]
        response = self.post(
            "chat/completions",
            messages=[{"role": "user", "content": question}],
            modalities=["text", "audio"],
            audio={"voice": "alloy", "format": "wav"},
            max_tokens=20,
            temperature=0,
        )
        assert response.is_success, response.text
        audio = response.json()["choices"][0]["message"]["audio"]
        wav = base64.b64decode(audio["data"])
        samples = np.frombuffer(wav[wav.index(b"data") + 8 :], "<i2")
        assert audio["transcript"].strip() and len(samples) > 12000 and samples.max() > 2000
        return wav

    def ask_by_command(self):
        """What docs/deployment.md has a new operator type first."""
        words = ["tutti", "ask", "Why is the sky blue?", "--url", self.url, "--timings"]
        result = self.execute("gateway", self.addresses["gateway"][0], *words)
        assert result.returncode == 0 and result.stdout.strip(), result.stderr

    def draw(self):
        response = self.post("images/generations", prompt="a cup", size="64x64", num_inference_steps=2)
        assert response.is_success, response.text
        assert base64.b64decode(response.json()["data"][0]["b64_json"]).startswith(b"\x89PNG")
