"""No library reports on Tutti's users, though nothing in the environment says so."""

import os
import subprocess
import sys

import pytest
from huggingface_hub import constants

from tests.support.mirror import MODEL, mirror_of
from tests.support.processes import HOST, Process, StageProcess
from tutti import telemetry
from tutti.rpc import free_port

# The tests' own process has opted out, and its children must not inherit that.
PYTHON = ("env", *(f"-u{name}" for name in (*telemetry._OPT_OUTS, "XDG_CACHE_HOME", "CI")), sys.executable)


def test_importing_tutti_leaves_the_environment_alone():
    code = "import os; before = dict(os.environ); import tutti.client; assert os.environ == before"
    subprocess.run([*PYTHON, "-c", code], check=True)


@pytest.mark.parametrize(
    "program",
    [
        ("-m", "tutti", "serve", MODEL, "--port", "{port}"),
        (
            "-c",
            "from tutti.settings import StageSettings; from tutti_runtime.stage.host import run_stage;"
            f"run_stage('thinker', StageSettings(model='{MODEL}', port={{port}}))",
        ),
    ],
)
def test_the_hub_is_asked_for_files_and_told_nothing(tmp_path, program):
    words = [word.format(port=free_port(HOST)) for word in program]
    with (
        mirror_of({"config.json": b'{"model_type": "unknown"}'}, tmp_path) as mirror,
        Process(*words, program=PYTHON, env=mirror.variables) as process,
    ):
        process.popen.wait()
    assert mirror.paths and all(path.startswith(f"/{MODEL}/resolve/") for path in mirror.paths)
    assert not any("torch" in agent or "agent/" in agent for agent in mirror.user_agents)


def test_a_stage_on_onnx_runtime_writes_no_id_to_an_empty_home(tmp_path):
    # With no compiler, so that it does not build the kernels for its new cache.
    variables = {"HOME": str(tmp_path), "HF_HOME": constants.HF_HOME, "CC": os.devnull}
    with StageProcess("talker", "--threads", 1, program=(*PYTHON, "-m", "tutti"), env=variables) as stage:
        assert stage.ready().describe().info.family == "piper"
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []
