"""The package in docs/extending.md, from its code blocks as they are written."""

import functools
import re
import tomllib
from pathlib import Path

import pytest

from tests.support.engines import LocalThinker, assert_same, reference_reply
from tests.support.plugins import installed_plugin
from tests.support.processes import ServerProcess, run_tutti
from tests.support.tiny import random_prompt, save_tiny
from tests.support.tool_templates import PLAIN, save_tokenizer
from tutti import catalogue
from tutti.client import serve
from tutti_runtime.backends import Backend

DOCS = Path(__file__).parents[2] / "docs"
PAGE = (DOCS / "extending.md").read_text()
RELEASED_EXAMPLE = (Path(__file__).parents[1] / "data" / "released_plugin.md").read_text()


def install(page, folder):
    files = dict(re.findall(r"^`([\w.]+)`:\n\n```\w+\n(.*?)```", page, re.S | re.M))
    project = tomllib.loads(files.pop("pyproject.toml"))
    assert [f"{name}.py" for name in project["tool"]["setuptools"]["py-modules"]] == list(files)
    return installed_plugin(folder, files, project["project"]["entry-points"])


@pytest.fixture
def package(tmp_path):
    with install(PAGE, tmp_path):
        yield


@pytest.mark.parametrize("page", [PAGE, RELEASED_EXAMPLE], ids=["current", "released"])
@pytest.mark.parametrize(("window", "context"), [(None, 256), (64, 64)])
def test_the_family_on_the_back_end_equals_transformers(tmp_path, page, window, context):
    model, prompt = save_tiny(tmp_path / "model", "mistral", sliding_window=window), random_prompt(20)
    with install(page, tmp_path):
        thinker = LocalThinker(tmp_path / "model", device="mine")
        assert_same(thinker.answer(prompt, max_tokens=8), reference_reply(model, prompt, 8))
        assert (type(thinker.backend).__name__, thinker.engine.max_model_len) == ("MyBackend", context)
        assert catalogue.resolve(str(tmp_path / "model")).families()["talker"] == "piper"


def test_its_preset_and_memory_share(package):
    model = catalogue.resolve("mistral")
    assert (model.checkpoint, model.model_type) == ("mistralai/Mistral-7B-Instruct-v0.3", "mistral")
    assert model.memory_weights() == {"thinker": 1}


def test_its_flag_reaches_the_thinkers_process(package, tmp_path):
    (folder := tmp_path / "model").mkdir()
    save_tokenizer(folder, PLAIN)
    save_tiny(folder, "mistral", vocab_size=300)
    with serve(str(folder), device="mine", text_only=True, asr_model="none", mistral_window=48) as client:
        (thinker,) = client.describe().stages
    assert thinker.info.max_model_len == 48


def test_the_files_and_methods_that_the_page_names_exist():
    links = re.findall(r"\]\((\.\./[^)]+)\)", PAGE)
    assert links and [link for link in links if not (DOCS / link).is_file()] == []
    methods = re.findall(r"`(\w+)`", "".join(re.findall(r"^\|.*", PAGE.partition("## Backends")[2], re.M)))
    assert methods and all(map(functools.partial(hasattr, Backend), methods))


@pytest.mark.slow
def test_its_commands(package, tmp_path):
    checked = run_tutti("doctor", "--check", "--device", "mine")
    assert checked.returncode == 0, checked.stdout + checked.stderr
    (folder := tmp_path / "model").mkdir()
    save_tokenizer(folder, PLAIN)
    save_tiny(folder, "mistral", vocab_size=300)
    with ServerProcess("serve", folder, "--device", "mine") as server:
        client = server.ready().client()
        (model, *_), messages = client.models.list(), [{"role": "user", "content": "Hello"}]
        reply = client.chat.completions.create(
            model=model.id, messages=messages, max_tokens=5, extra_body={"ignore_eos": True}
        )
        assert reply.usage.completion_tokens == 5
        assert len(client.audio.speech.create(model=model.id, voice="alloy", input="Hello.").content) > 1000
