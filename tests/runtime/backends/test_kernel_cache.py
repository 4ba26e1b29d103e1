"""The cache of compiled kernels, on a source that compiles at once."""

import os
import pwd
import shutil

import pytest

from tutti_runtime.backends.cpu import build

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")


@pytest.fixture
def load(monkeypatch, tmp_path):
    source = tmp_path / "kernels.c"
    source.write_text("int answer(void) { return 42; }")
    monkeypatch.setattr(build, "_SOURCES", [source])
    monkeypatch.setattr(build, "_SIGNATURES", {})
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return build.load_kernels.__wrapped__


@pytest.mark.parametrize("share", [0, 0.3, 0.99])
def test_a_cut_file_is_built_again(load, monkeypatch, tmp_path, share, caplog):
    load()
    (cached,) = (tmp_path / "tutti").iterdir()
    whole = cached.read_bytes()
    # In another folder, since a path that this process has loaded is not read again.
    cut = tmp_path / "other" / "tutti" / cached.name
    cut.parent.mkdir(parents=True)
    cut.write_bytes(whole[: int(share * len(whole))])
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "other"))
    assert load().answer() == 42
    (mended,) = cut.parent.iterdir()
    before = mended.stat()
    assert before.st_size == len(whole) and "compiler" not in caplog.text
    load()
    assert mended.stat().st_ino == before.st_ino


def test_it_needs_no_home_and_no_cache(load, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)
    assert load().answer() == 42
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.delenv("HOME", raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    monkeypatch.chdir(tmp_path)
    assert load().answer() == 42
    assert os.listdir(tmp_path) == ["kernels.c"]  # noqa: PTH208


def test_only_a_missing_compiler_is_called_missing(load, monkeypatch, tmp_path, caplog):
    (tmp_path / "kernels.c").write_text("#error no such header")
    assert load() is None
    assert "no such header" in caplog.text and "install" not in caplog.text
    monkeypatch.setenv("CC", str(tmp_path / "absent"))
    assert load() is None
    assert "install one" in caplog.text
