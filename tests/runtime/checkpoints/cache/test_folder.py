import errno
import os
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest
import torch

from tutti_runtime.backends.packed_ops import PackedWeight
from tutti_runtime.checkpoints.cache import folder as folder_module
from tutti_runtime.checkpoints.cache.folder import CacheFolder

A, B, C = ("a" * 32, "b" * 32, "c" * 32)
HOUR, DAY = 3600, 86400


def products(size=100_000):
    generator = torch.Generator().manual_seed(size)
    tensors = {
        "bytes": torch.randint(256, (size,), dtype=torch.uint8, generator=generator),
        "scales": torch.randn(7, 3, generator=generator).bfloat16().T,
        "order": torch.arange(5),
    }
    return [[PackedWeight(3, {"bits": 4}, tensors), PackedWeight(1, {}, {"x": torch.ones(1)})]] * 2


def assert_holds(entry, wanted):
    for found, stored in zip(entry.products, wanted, strict=True):
        for one, other in zip(found, stored, strict=True):
            assert (one.outputs, one.layout) == (other.outputs, other.layout)
            torch.testing.assert_close(one.tensors, other.tensors, rtol=0, atol=0)
            assert all(tensor.data_ptr() % 64 == 0 for tensor in one.tensors.values())


def age(path, seconds):
    os.utime(path, (time.time() - seconds,) * 2)


def keys(folder):
    return {path.stem for path in folder.iterdir()}


@pytest.fixture
def cache(tmp_path):
    return CacheFolder(tmp_path, 1 << 30)


@pytest.mark.parametrize("size", [1, 100_000, (4 << 20) + 3])
def test_another_process_finds_what_was_stored(cache, tmp_path, size):
    assert cache.get(A) is None
    assert_holds(cache.put(A, products(size)), products(size))
    assert_holds(CacheFolder(tmp_path, 1).get(A), products(size))


def flipped(data, at):
    changed = bytearray(data)
    changed[at] ^= 1
    return changed


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-1],
        lambda data: data[: len(data) // 2],
        lambda data: bytes(len(data)),
        lambda data: data + b"\n",
        *(lambda data, at=at: flipped(data, at) for at in (0, 54_321, -30, -12, -1)),
    ],
)
def test_a_damaged_file_is_reported_and_deleted(cache, tmp_path, caplog, damage):
    cache.put(A, products())
    (path,) = tmp_path.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert cache.get(A) is None
    assert f"{path} is damaged" in caplog.text
    assert not path.exists()


def test_a_file_under_another_key_is_not_used(cache, tmp_path):
    cache.put(A, products())
    (tmp_path / f"{A}.packed").rename(tmp_path / f"{B}.packed")
    assert cache.get(B) is None


def test_the_folder_can_be_deleted_while_its_weights_are_in_use(cache, tmp_path):
    entry = cache.put(A, products())
    entry.release()
    shutil.rmtree(tmp_path)
    assert_holds(entry, products())
    assert_holds(cache.put(B, products()), products())


def test_an_entry_keeps_no_file_open(cache):
    entries = [cache.put(A, products())]
    before = psutil.Process().num_fds()
    entries += [cache.get(A) for _ in range(50)]
    assert all(entries) and psutil.Process().num_fds() < before + 25


def test_writers_of_one_key_do_not_disturb_each_other(tmp_path, caplog):
    stored = products(1 << 20)
    with ThreadPoolExecutor(4) as pool:
        for entry in pool.map(lambda _: CacheFolder(tmp_path, 1 << 30).put(A, stored), range(12)):
            assert_holds(entry, stored)
    assert keys(tmp_path) == {A} and "damaged" not in caplog.text


def test_the_least_recently_used_file_makes_room(cache, tmp_path):
    for key, hours in ((A, 3), (B, 2)):
        cache.put(key, products())
        age(tmp_path / f"{key}.packed", hours * HOUR)
    later = CacheFolder(tmp_path, 500_000)
    assert later.get(A) and later.put(C, products())
    assert keys(tmp_path) == {A, C}


def test_a_model_that_is_too_large_does_not_evict_itself(tmp_path, caplog):
    cache = CacheFolder(tmp_path, 500_000)
    assert [bool(cache.put(key, products())) for key in (A, B, C, C)] == [True, True, False, False]
    assert keys(tmp_path) == {A, B}
    assert caplog.text.count("it has reached --weight-cache-bytes") == 1


def test_only_its_own_leftovers_are_deleted(cache, tmp_path):
    ages = {f"{A}.packed": 31 * DAY, f"{A}.packed.x1.tmp": 1}
    kept = {f"{B}.packed": 29 * DAY, "mine.packed": 99 * DAY, "a.tmp": 99 * DAY}
    for name, seconds in (ages | kept).items():
        (tmp_path / name).write_text("x")
        age(tmp_path / name, seconds)
    cache.put(C, products())
    assert {path.name for path in tmp_path.iterdir()} == {*kept, f"{C}.packed"}


def test_the_last_of_the_disk_is_left_free(cache, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2 << 30))
    assert cache.put(A, products()) is None
    assert not keys(tmp_path) and "the disk is nearly full" in caplog.text


@pytest.mark.parametrize("is_mapped", [False, True])
def test_an_evicted_file_that_a_server_maps_frees_no_disk(cache, tmp_path, monkeypatch, is_mapped):
    def disk_usage(_):
        return SimpleNamespace(free=(2 << 30) + (0 if is_mapped or A in keys(tmp_path) else 300_000))

    cache.put(A, products(150_000))
    age(tmp_path / f"{A}.packed", HOUR)
    monkeypatch.setattr(shutil, "disk_usage", disk_usage)
    assert (CacheFolder(tmp_path, 1 << 30).put(B, products()) is None) == is_mapped


def test_stages_that_take_turns_share_the_limit(tmp_path):
    stages = [CacheFolder(tmp_path, 1_000_000) for _ in range(3)]
    for number in range(12):
        stages[number % 3].put(f"{number:032x}", products())
    assert 800_000 < sum(path.stat().st_size for path in tmp_path.iterdir()) <= 1_000_000


def test_a_file_that_is_being_written_is_no_leftover(cache, tmp_path, monkeypatch):
    write_entry = folder_module.write_entry

    def interrupted(file, key, *rest):
        write_entry(file, key, *rest)
        if key == A:
            CacheFolder(tmp_path, 1 << 30).put(B, products())

    monkeypatch.setattr(folder_module, "write_entry", interrupted)
    assert cache.put(A, products()) and keys(tmp_path) == {A, B}


def test_a_write_that_fails_leaves_nothing(cache, tmp_path, monkeypatch, caplog):
    def write_entry(file, *_):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(folder_module, "write_entry", write_entry)
    assert cache.put(A, products()) is None
    assert not keys(tmp_path) and "No space left" in caplog.text


def test_a_folder_that_cannot_be_written_is_named(tmp_path, caplog):
    (tmp_path / "file").touch()
    cache = CacheFolder(tmp_path / "file" / "cache", 1 << 30)
    assert cache.get(A) is None and cache.put(A, products()) is None
    assert str(tmp_path / "file" / "cache") in caplog.text and "--weight-cache-dir" in caplog.text


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_a_row_of_an_entry_on_small_pages_takes_little_memory(cache, tmp_path):
    table = PackedWeight(1, {}, {"table": torch.ones(32 << 20, dtype=torch.uint8)})
    entry = cache.put(A, [[table]], huge_pages=False)
    entry.release()
    assert entry.products[0][0].tensors["table"][:: 2 << 20].sum() == 16
    assert sum(x.rss for x in psutil.Process().memory_maps() if x.path.startswith(str(tmp_path))) < 4 << 20
