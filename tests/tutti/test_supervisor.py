import os
import signal
import sys

import openai
import psutil
import pytest

from tests.support.golden import MINIMIND
from tests.support.mimi import tiny_mimi
from tests.support.processes import HOST, ServerProcess, run_tutti, wait_for
from tutti import forks, probe, rpc, supervisor
from tutti.settings import ModelSettings


def serve_tiny():
    return "serve", MINIMIND, "--codec-model", tiny_mimi()


def children_of(server):
    return psutil.Process(server.popen.pid).children(recursive=True)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("number", "while_loading"), [(signal.SIGINT, False), (signal.SIGKILL, True), (signal.SIGTERM, True)]
)
def test_no_child_is_left_behind(number, while_loading):
    with ServerProcess(*serve_tiny()) as server:
        server.wait_until(lambda: len(children_of(server)) >= 3) if while_loading else server.ready()
        children = children_of(server)
        assert len(children) >= 3
        server.popen.send_signal(number)
        assert server.popen.wait(60) == (-number if number == signal.SIGKILL else 0)
        wait_for(lambda: all(map(is_gone, children)), 60)
        assert "Traceback" not in server.log


def test_a_stage_that_dies_is_started_again_and_the_key_is_on_no_command_line():
    with ServerProcess(*serve_tiny(), "--text-only", env={"TUTTI_API_KEY": "sesame"}) as server:
        server.wait_until(lambda: "ready at" in server.log)
        children = children_of(server)
        assert not any("sesame" in " ".join(child.cmdline()) for child in children)
        next(child for child in children if "thinker" in child.cmdline()).kill()
        server.ready(503).ready()
        assert server.client("sesame").models.list().data[0].id == str(MINIMIND)
        with pytest.raises(openai.AuthenticationError):
            server.client("other").models.list()


def test_a_frozen_child_is_replaced_and_no_other(monkeypatch, caplog):
    monkeypatch.setattr(supervisor, "_FROZEN_SECONDS", 4)
    before = set(psutil.Process().children())
    with supervisor.Supervisor(ModelSettings(model=str(MINIMIND), text_only=True)) as served:
        children = set(psutil.Process().children()) - before
        (gateway,) = (child for child in children if "gateway" in child.cmdline())
        # It beats from the moment that its gRPC health serves.
        wait_for(lambda: not probe.problem(f"{HOST}:{served.door.grpc_port}"))
        gateway.suspend()
        wait_for(lambda: is_gone(gateway), 60)
        wait_for(lambda: not probe.problem(f"{HOST}:{served.door.grpc_port}"))
        assert [child for child in children if is_gone(child)] == [gateway]
    assert "the gateway has been frozen" in caplog.text


@pytest.mark.parametrize(("code", "is_killed"), [("while True: pass", False), ("time.sleep(600)", True)])
def test_a_silent_child_is_killed_unless_it_is_computing(monkeypatch, tmp_path, code, is_killed):
    script = tmp_path / "python"
    script.write_text(f"#!{sys.executable}\nimport os, time\nos.write(0, b'.')\n{code}")
    script.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(script))
    child = supervisor._Child("thinker", [], {})
    try:
        wait_for(lambda: child.kill_if_frozen() or child._silent_polls is not None)
        wait_for(lambda: supervisor._wants_to_run(child.process.pid) != is_killed)
        for _ in range(round(2 * supervisor._FROZEN_SECONDS / supervisor._POLL_SECONDS)):
            child.kill_if_frozen()
    finally:
        child.process.terminate()
        child.reap()
    assert child.process.returncode == -(signal.SIGKILL if is_killed else signal.SIGTERM)


@pytest.mark.parametrize(
    "command", [["serve", "--port"], ["serve", "--port", 0, "--grpc-port"], ["stage", "talker", "--port"]]
)
def test_a_busy_port_is_one_line(command):
    with rpc.listen(HOST, 0) as taken:
        port = taken.getsockname()[1]
        result = run_tutti(*(word or rpc.free_port(HOST) for word in command), port)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert f"{HOST}:{port}: Address already in use. Choose another {command[-1]}" in line


@pytest.mark.slow
def test_a_stage_that_cannot_start_stops_the_server_with_its_reason():
    result = run_tutti(*serve_tiny(), "--port", rpc.free_port(HOST), "--talker-max-model-len", 9999)
    assert result.returncode == 1
    assert "tutti talker: error: --max-model-len is 9999, but the model reads 512" in result.stderr
    assert "Traceback" not in result.stderr


def stages_of(server):
    return {x.cmdline()[5]: x for x in children_of(server) if "stage" in x.cmdline()}


@pytest.mark.skipif(sys.platform != "linux", reason="Elsewhere each stage is a new process.")
def test_the_default_stages_share_one_import_of_torch_and_a_dead_one_is_replaced():
    with ServerProcess("serve", "--device", "cpu", env={"PYTHONPROFILEIMPORTTIME": "1"}) as server:
        server.wait_until(lambda: "ready at" in server.log)
        imported = [line.rpartition("|")[2].strip() for line in server.log.splitlines()]
        assert imported.count("torch") == 1
        assert not {"transformers", "onnx", "ml_dtypes", "sympy", "aiortc"} & {*imported}
        stages = stages_of(server)
        assert {x.ppid() for x in children_of(server)} == {server.popen.pid}
        assert not any("libtorch" in x.path for x in stages["vision"].memory_maps())
        stages["code2wav"].kill()
        server.wait_until(lambda: "the code2wav was killed by signal 9" in server.log)
        server.ready(503).ready()


def test_a_process_that_has_threads_is_not_forked(tmp_path):
    thread = "threading.Thread(target=time.sleep, args=[600], daemon=True).start()"
    (tmp_path / "sitecustomize.py").write_text(f"import threading, time\n{thread}")
    launches = dict.fromkeys("ab", forks.Launch(["--version"], {}, needs_torch=True))
    path = os.pathsep.join([str(tmp_path), *sys.path])
    assert forks.fork_stages(launches, os.environ | {"PYTHONPATH": path}) == {}
