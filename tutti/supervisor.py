"""Runs the gateway and the stages as child processes, and leaves none behind."""

import contextlib
import dataclasses
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any, Self

import httpx

from tutti import lifeline, rpc, stage_tls
from tutti.errors import SetupError
from tutti.flags import to_flags, variable
from tutti.forks import Fork, Launch, command_of, fork_stages
from tutti.repositories.base import MODELSCOPE_NAMES, USE_MODELSCOPE
from tutti.settings import (
    DEFAULT_HOST,
    ComputeSettings,
    DoorSettings,
    GatewaySettings,
    ModelSettings,
    ProcessSettings,
)
from tutti.stage_plan import plan_stages

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_STOP_SECONDS = 5
_LONGEST_PAUSE_SECONDS = 30
_FROZEN_SECONDS = 30
# Silence counts this much while the child is only slow, so one that spins is killed after ten minutes.
_SLOW_WEIGHT = 0.05


def _environment() -> dict[str, str]:
    """A child gets its settings only from us: TUTTI_PORT, for example, is the gateway's and not a stage's."""
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("TUTTI_")}
    inherited |= {key: os.environ[key] for key in (USE_MODELSCOPE, MODELSCOPE_NAMES) if key in os.environ}
    return inherited | {lifeline.SUPERVISED: "1"}


class _Child:
    def __init__(
        self, name: str, arguments: list[str], variables: Mapping[str, str], fork: Fork | None = None
    ) -> None:
        """`fork` already runs that command. A restart is always a new process."""
        self.name = name
        self._command, self._variables = command_of(arguments), {**_environment(), **variables}
        self._pause = 1.0
        if fork:
            self._follow(fork, fork.lifeline)
        else:
            self._start()

    def _start(self) -> None:
        own_socket, child_socket = socket.socketpair()
        # In a session of its own, the child does not see the terminal's Ctrl-C. We stop it.
        with child_socket:
            process = subprocess.Popen(
                self._command,
                stdin=child_socket.fileno(),
                stdout=sys.stderr,
                env=self._variables,
                start_new_session=True,
            )
        self._follow(process, own_socket)

    def _follow(self, process: subprocess.Popen[bytes] | Fork, connection: socket.socket) -> None:
        self.process, self._socket = process, connection
        # Counted in polls, so that system sleep does not look like a freeze. None until the first heartbeat.
        self._silent_polls: float | None = None
        self._started = time.monotonic()
        self._restart_at: float | None = None

    def kill_if_frozen(self) -> None:
        if self.process.poll() is not None:
            return
        try:
            self._socket.recv(4096, socket.MSG_DONTWAIT)
            self._silent_polls = 0
        except OSError:
            if self._silent_polls is not None:
                is_late = self._silent_polls * _POLL_SECONDS > 2 * lifeline.BEAT_SECONDS
                self._silent_polls += _SLOW_WEIGHT if is_late and _wants_to_run(self.process.pid) else 1
        if (self._silent_polls or 0) >= _FROZEN_SECONDS / _POLL_SECONDS:
            self._silent_polls = None
            logger.warning("the %s has been frozen for %d s; killing it", self.name, _FROZEN_SECONDS)
            self.process.kill()

    def restart_if_dead(self) -> None:
        now = time.monotonic()
        if self._restart_at is not None and now >= self._restart_at:
            self._start()
        elif self._restart_at is None and self.process.poll() is not None:
            stayed_up = now - self._started > 2 * _LONGEST_PAUSE_SECONDS
            self._pause = 1 if stayed_up else min(2 * self._pause, _LONGEST_PAUSE_SECONDS)
            self._restart_at = now + self._pause
            reason = self.exit_reason()
            logger.warning("the %s %s; starting it again in %.0f s", self.name, reason, self._pause)
            self.reap()

    def exit_reason(self) -> str:
        status = self.process.wait()
        return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"

    def reap(self) -> None:
        with self._socket:
            try:
                self.process.wait(_STOP_SECONDS)
            except subprocess.TimeoutExpired:
                self.process.kill()
        self.process.wait()


def _wants_to_run(pid: int) -> bool:
    """Whether a thread of the process computes, or waits for a core or a disk.

    Such a process may miss heartbeats while that thread holds the GIL. It is slow, not frozen.
    """
    import psutil  # The gateway's image lacks it, and `tutti --help` imports this module.

    with contextlib.suppress(psutil.Error):
        ids = [thread.id for thread in psutil.Process(pid).threads()] if psutil.LINUX else [pid]
        return any(
            psutil.Process(x).status() in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP) for x in ids
        )
    return False


class Supervisor:
    """Entering starts every process and waits until the gateway is healthy. Leaving stops them.

    In between, a process that dies or freezes is restarted. `served` is one model, or several with the
    default first. `door` holds the gateway's ports and limits. Without it, the gateway takes free ports on
    loopback.
    """

    def __init__(
        self,
        served: ModelSettings | Sequence[ModelSettings],
        door: DoorSettings | None = None,
        compute: ComputeSettings | None = None,
        overrides: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> None:
        door = door or _loopback_settings()
        # Report a busy port before anything is downloaded.
        rpc.free_port(door.host, door.port)
        if door.grpc_port:
            rpc.free_port(door.host, door.grpc_port, "--grpc-port")
        if identity := stage_tls.identity(door):
            identity.check_for_both_ends(DEFAULT_HOST)
        self.url = door.url
        self.door = door
        common = {field.name: getattr(door, field.name) for field in dataclasses.fields(ProcessSettings)}
        planned = plan_stages(served, compute or ComputeSettings(), overrides or {})
        self._stages = {name: dataclasses.replace(stage, **common) for name, stage in planned.items()}
        models = [served] if isinstance(served, ModelSettings) else served
        # Otherwise the gateway would be healthy, with the wrong default, once any of them had loaded.
        self._required_models = tuple(model.names[0] for model in models) if len(models) > 1 else ()
        self._children: list[_Child] = []
        self._stopping = threading.Event()
        self._monitor = threading.Thread(target=self._keep_running, name="supervisor", daemon=True)

    def __enter__(self) -> Self:
        try:
            self._start()
            self._wait_until_healthy()
            self._monitor.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_restarting()
        for child in self._children:
            # SIGTERM quietly ends a child that is starting. SIGINT tells a serving child not to drain.
            child.process.terminate()
            child.process.send_signal(signal.SIGINT)
        for child in self._children:
            child.reap()

    def drain(self) -> None:
        """Lets the replies in flight finish. Only the gateway is told, since they need every stage."""
        self._stop_restarting()
        gateway = self._children[0].process
        gateway.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            gateway.wait(self.door.drain_seconds + _STOP_SECONDS)

    def _stop_restarting(self) -> None:
        self._stopping.set()
        if self._monitor.is_alive():
            self._monitor.join()

    def _keep_running(self) -> None:
        while not self._stopping.wait(_POLL_SECONDS):
            for child in self._children:
                child.kill_if_frozen()
                child.restart_if_dead()

    def _start(self) -> None:
        fields = dataclasses.asdict(self.door)
        # Other users of the machine can read a command line, so the key goes in a variable.
        secrets = {variable("api_key"): key} if (key := fields.pop("api_key")) else {}
        fields["required_models"] = self._required_models
        launches = {}
        for name, stage in self._stages.items():
            role = name.split()[0]
            layout = {variable("layout"): stage.layout}
            launches[name] = Launch(["stage", role, *to_flags(stage)], layout, not stage.background)
            fields[role] = (*fields.get(role, ()), f"{stage.host}:{stage.port}")
        self._children.append(_Child("gateway", ["gateway", *to_flags(GatewaySettings(**fields))], secrets))
        forks = fork_stages(launches, _environment())
        for name, launch in launches.items():
            self._children.append(_Child(name, launch.arguments, launch.variables, forks.get(name)))

    def _wait_until_healthy(self) -> None:
        # The gateway is our own child, and its certificate need not name this machine's loopback.
        with httpx.Client(trust_env=False, verify=False) as client:
            while True:
                time.sleep(_POLL_SECONDS)
                for child in self._children:
                    if child.process.poll() is not None:
                        raise SetupError(f"The {child.name} {child.exit_reason()} before it was ready.")
                with contextlib.suppress(httpx.TransportError):
                    if client.get(f"{self.url}/health").is_success:
                        return


def _loopback_settings() -> DoorSettings:
    with rpc.listen(DEFAULT_HOST, 0) as http, rpc.listen(DEFAULT_HOST, 0) as grpc:
        port, grpc_port = http.getsockname()[1], grpc.getsockname()[1]
    return DoorSettings(port=port, grpc_port=grpc_port, disable_log_requests=True)
