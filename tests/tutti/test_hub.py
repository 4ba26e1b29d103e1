"""Downloads from a loopback mirror. huggingface_hub reads its variables once, so each try is a process."""

import os
import socket
import subprocess
import sys

import pytest

from tests.support.mirror import mirror_of
from tests.support.processes import HOST, clean_environment, run_tutti
from tutti import catalogue
from tutti.errors import SetupError
from tutti.hub import ModelFiles
from tutti.rpc import free_port

FILES = {"config.json": b'{"model_type": "llama"}', "extra.json": b'{"a": 1}'}


@pytest.fixture
def mirror(tmp_path):
    with mirror_of(FILES, tmp_path) as server:
        yield server


def read(names, **variables):
    found = f"[ModelFiles('org/model').read_json(name, optional=True) for name in {names}]"
    code = f"from tutti.hub import ModelFiles; print({found})"
    result = subprocess.run(
        [sys.executable, "-c", code], env=clean_environment(**variables), capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


@pytest.mark.parametrize("names_errors", [True, False])
def test_a_mirror_is_asked_once_and_then_the_cache_serves_offline(mirror, names_errors):
    mirror.names_errors = names_errors
    names, expected = ["config.json", "extra.json", "absent.json"], "[{'model_type': 'llama'}, {'a': 1}, {}]"
    assert read(names, **mirror.variables) == expected
    assert f"/org/model/resolve/{'a' * 40}/extra.json" in mirror.paths
    mirror.paths.clear()
    assert read(names, **mirror.variables) == expected
    assert read([*names[:2], "never-asked.json"], **mirror.variables, HF_HUB_OFFLINE="1") == expected
    assert not mirror.paths


def test_a_mirror_is_asked_again_once_a_start_has_failed_for_a_file_that_it_lacked(mirror):
    mirror.names_errors, mirror.files = False, {"config.json": FILES["config.json"]}
    code = "from tutti.hub import ModelFiles; f = ModelFiles('org/model')"
    code += "; f.get('config.json'); f.find('extra.json'); raise f.lacks('extra.json')"
    failed = subprocess.run(
        [sys.executable, "-c", code], env=clean_environment(**mirror.variables), capture_output=True
    )
    assert b"org/model has no extra.json" in failed.stderr
    mirror.files = FILES
    assert read(["extra.json"], **mirror.variables) == "[{'a': 1}]"


def test_a_mirror_is_asked_again_after_a_day_for_a_file_that_it_lacked(mirror, tmp_path):
    mirror.names_errors, mirror.files = False, {"config.json": FILES["config.json"]}
    read(["config.json", "extra.json"], **mirror.variables)
    mirror.files = FILES
    assert read(["extra.json"], **mirror.variables) == "[{}]"
    for note in tmp_path.rglob("*.absent"):
        os.utime(note, (0, note.stat().st_mtime - 25 * 3600))
    assert read(["extra.json"], **mirror.variables) == "[{'a': 1}]"


def test_a_mirrors_plain_404_for_the_first_file_means_only_that_file(mirror):
    mirror.names_errors = False
    assert read(["absent.json", "extra.json"], **mirror.variables) == "[{}, {'a': 1}]"


@pytest.mark.parametrize("offline", ["0", "1"])
def test_a_failed_download_names_the_model_and_the_remedy(mirror, offline):
    result = run_tutti(
        "serve", "org/typo", "--port", free_port(HOST), env=mirror.variables | {"HF_HUB_OFFLINE": offline}
    )
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert "Could not download the model org/typo" in line
    assert "give --model a folder" in line


@pytest.mark.slow
def test_a_file_that_could_not_be_fetched_is_not_taken_for_absent(mirror):
    read(["config.json"], **mirror.variables)
    unreachable = mirror.variables | {
        "HF_ENDPOINT": f"http://{HOST}:{free_port(HOST)}",
        "HF_HUB_ETAG_TIMEOUT": "5",
    }
    with pytest.raises(AssertionError, match=r"Could not download the model org/model.*HF_ENDPOINT"):
        read(["extra.json"], **unreachable)


@pytest.mark.parametrize("fault", ["closed", "failing", pytest.param("silent", marks=pytest.mark.slow)])
def test_a_model_that_was_loaded_before_starts_without_the_hub(mirror, fault):
    names = ["config.json", "extra.json", "absent.json", "also-absent.json"]
    read(names[:2], **mirror.variables)  # So the cache does not know what is absent.
    expected, mirror.status = "[{'model_type': 'llama'}, {'a': 1}, {}, {}]", 503
    mirror.paths.clear()
    with socket.create_server((HOST, 0)) as silent:
        port = {"closed": free_port(HOST), "silent": silent.getsockname()[1], "failing": mirror.server_port}
        assert read(names, **mirror.variables | {"HF_ENDPOINT": f"http://{HOST}:{port[fault]}"}) == expected
    assert sum("/resolve/" in path for path in mirror.paths) == (fault == "failing")


def test_a_cache_that_cannot_be_written_is_not_blamed_on_the_network(mirror, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(AssertionError, match="Set HF_HOME to a folder"):
        read(["extra.json"], **mirror.variables | {"HF_HOME": str(tmp_path / "file")})


@pytest.mark.slow
def test_a_rate_limit_is_not_blamed_on_the_name(mirror):
    mirror.status = 429
    with pytest.raises(AssertionError, match="Wait some minutes"):
        read(["extra.json"], **mirror.variables)


def test_an_impossible_name_is_not_blamed_on_the_network():
    with pytest.raises(SetupError, match="cannot be a name on the hub"):
        ModelFiles("my org/model").find("config.json")


def test_a_mistyped_preset_lists_the_presets():
    with pytest.raises(SetupError, match=r"not a preset \(compact, "):
        catalogue.resolve("compcat")


def test_a_folder_that_is_absent_or_broken(tmp_path):
    with pytest.raises(SetupError, match="is not a folder"):
        ModelFiles(str(tmp_path / "absent"))
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(SetupError, match="not valid JSON"):
        ModelFiles(str(tmp_path)).read_json("config.json")
