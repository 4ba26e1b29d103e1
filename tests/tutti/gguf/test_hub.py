"""GGUF repositories on a mirror. huggingface_hub reads its variables once, so each try is a process."""

import subprocess
import sys

import pytest

from tests.support.gguf_files import blank_model, write
from tests.support.mirror import mirror_of
from tests.support.processes import clean_environment

CODE = """
import sys
from tutti import catalogue
files = catalogue.resolve(sys.argv[1]).files()
print(*files.shards, *(x.stat().st_size for x in (files.download().values() if sys.argv[2:] else ())))
"""


@pytest.fixture
def mirror(tmp_path):
    keys, tensors = blank_model()
    write(tmp_path / "m-q4_k_m.gguf", keys, tensors, split_max_tensors=6)
    write(tmp_path / "m-q8_0.gguf", keys | {"llama.expert_count": 8}, tensors)
    with mirror_of(
        {path.name: path.read_bytes() for path in tmp_path.iterdir()}, tmp_path / "home"
    ) as server:
        yield server


def opened(*arguments, **variables):
    command = [sys.executable, "-c", CODE, *arguments]
    result = subprocess.run(command, env=clean_environment(**variables), capture_output=True, text=True)
    return result.stdout.split() or result.stderr


def test_a_repository_is_judged_before_its_download_and_then_serves_offline(mirror, tmp_path):
    parts = [f"m-q4_k_m-0000{n}-of-00002.gguf" for n in (1, 2)]
    assert "mixture of experts" in opened("org/model:Q8_0", "download", **mirror.variables)
    assert opened("org/model", **mirror.variables) == parts
    assert not list((tmp_path / "home").rglob("*.gguf"))
    whole = [*parts, *(str(len(mirror.files[part])) for part in parts)]
    assert opened("org/model:Q4_K_M", "download", **mirror.variables) == whole
    mirror.paths.clear()
    assert opened("org/model", "download", **mirror.variables) == whole and not mirror.paths


@pytest.mark.slow
def test_files_that_another_program_has_cached_serve_offline(mirror, tmp_path):
    whole = opened("org/model:Q4_K_M", "download", **mirror.variables)
    offline = mirror.variables | {"HF_HUB_OFFLINE": "1", "HF_ASSETS_CACHE": str(tmp_path / "empty")}
    assert opened("org/model", "download", **offline) == whole
    assert "HF_HUB_OFFLINE is set" in opened("org/model:Q8_0", **offline)
    assert "Could not download the model org/typo" in opened("org/typo:Q8_0", **mirror.variables)


@pytest.mark.slow
def test_a_mirror_that_lists_no_files_serves_one_by_its_name(mirror):
    mirror.lists_files, part = False, "m-q4_k_m-00001-of-00002.gguf"
    assert "name a GGUF file as org/model/FILE.gguf" in opened("org/model:Q4_K_M", **mirror.variables)
    whole = opened(f"org/model/{part}", "download", **mirror.variables)
    assert whole[0] == part and opened("org/model:Q4_K_M", "download", **mirror.variables) == whole
    assert "org/model/FILE.gguf" in opened("org/model:Q8_0", **mirror.variables)
