"""The package in docs/extending.md, from its code blocks as they are written."""

import functools
import os
import re
import sys
import tomllib
from pathlib import Path

import pytest

from tests.support.engines import LocalThinker, assert_same, reference_reply
from tests.support.processes import ServerProcess, run_tutti
from tests.support.tiny import random_prompt, save_tiny
from tests.support.tool_templates import PLAIN, save_tokenizer
from tutti import catalogue
from tutti_runtime.backends import Backend

DOCS = Path(__file__).parents[2] / "docs"
PAGE = (DOCS / "extending.md").read_text()


@pytest.fixture
def package(tmp_path, monkeypatch):
    """The files, and the metadata that an installer would write for them."""
    files = dict(re.findall(r"^`([\w.]+)`:\n\n```\w+\n(.*?)```", PAGE, re.S | re.M))
    (metadata := tmp_path / "my_tutti-0.1.dist-info").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    project = tomllib.loads(files["pyproject.toml"])
    (metadata / "METADATA").write_text("Name: my-tutti\nVersion: 0.1\n")
    with (metadata / "entry_points.txt").open("w") as file:
        for group, points in project["project"]["entry-points"].items():
            print(
                f"[{group}]", *(f"{name} = {target}" for name, target in points.items()), sep="\n", file=file
            )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    yield
    for module in project["tool"]["setuptools"]["py-modules"]:
        sys.modules.pop(module, None)


@pytest.mark.parametrize(("window", "context"), [(None, 256), (64, 64)])
def test_the_family_on_the_back_end_equals_transformers(package, tmp_path, window, context):
    model, prompt = save_tiny(tmp_path / "model", "mistral", sliding_window=window), random_prompt(20)
    thinker = LocalThinker(tmp_path / "model", device="mine")
    assert_same(thinker.answer(prompt, max_tokens=8), reference_reply(model, prompt, 8))
    assert (type(thinker.backend).__name__, thinker.engine.max_model_len) == ("MyBackend", context)
    assert catalogue.resolve(str(tmp_path / "model")).families()["talker"] == "piper"


def test_the_files_and_methods_that_the_page_names_exist():
    links = re.findall(r"\]\((\.\./[^)]+)\)", PAGE)
    assert links and [link for link in links if not (DOCS / link).is_file()] == []
    methods = re.findall(r"`(\w+)`", "".join(re.findall(r"^\|.*", PAGE.partition("## Back ends")[2], re.M)))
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
