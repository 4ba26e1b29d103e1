import dataclasses
import os
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.engines import LocalThinker
from tests.support.qwen import tiny
from tests.support.tiny import random_prompt, save_tiny
from tutti.hub import ModelFiles
from tutti.settings import ComputeSettings
from tutti_runtime.backends import select_backend
from tutti_runtime.backends.cpu.build import load_kernels
from tutti_runtime.backends.cpu.native_backend import NativeCpuBackend
from tutti_runtime.checkpoints import source_file
from tutti_runtime.checkpoints.cache import weights
from tutti_runtime.checkpoints.reader import Checkpoint
from tutti_runtime.layers.linear import embedding, fused_linear
from tutti_runtime.tiny.quantized import THINKER, save_quantized

pytestmark = pytest.mark.skipif(load_kernels() is None, reason="only our own kernels pack weights")


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dense")
    save_tiny(folder, "qwen2", hidden_size=64, intermediate_size=96, tie_word_embeddings=True)
    return folder


@pytest.fixture
def weights_read(monkeypatch):
    """The layers whose weights were read from a checkpoint."""
    layers, take_weight = [], Checkpoint.take_weight

    def watched(self, layer, *shape):
        layers.append(layer)
        return take_weight(self, layer, *shape)

    monkeypatch.setattr(Checkpoint, "take_weight", watched)
    return layers


def logits(model, cache, **settings):
    thinker = LocalThinker(model, weight_cache_dir=cache and str(cache), **settings)
    return torch.stack(thinker.answer(random_prompt(9), max_tokens=3, ignore_eos=True).logits)


def assert_cached_exactly(model, cache, weights_read, **settings):
    wanted = logits(model, "none", **settings)
    weights_read.clear()
    assert torch.equal(logits(model, cache, **settings), wanted) and weights_read
    weights_read.clear()
    assert torch.equal(logits(model, cache, **settings), wanted) and not weights_read
    return wanted


@pytest.mark.parametrize("mapped_from", [0, 1 << 30], ids=["mapped", "copied"])
def test_each_precision_has_its_own_entries(dense, tmp_path, weights_read, monkeypatch, mapped_from):
    monkeypatch.setattr(weights, "_MIN_MAPPED_BYTES", mapped_from)
    monkeypatch.setattr(weights, "_maps_small_pages", lambda: False)
    precisions = [{"dtype": "bfloat16"}, *({"quantization": name} for name in ("none", "int8", "int4"))]
    results = [assert_cached_exactly(dense, tmp_path, weights_read, **each) for each in precisions]
    assert len({result.sum().item() for result in results}) == len(precisions)


@pytest.mark.parametrize(
    ("layout", "layers"),
    [("gptq", r".*(q|k|gate|down)_proj"), ("w4a16", rf"{THINKER}|.*embed_tokens"), ("fp8", r".*")],
)
def test_quantized_layers_and_embeddings(dense, tmp_path, weights_read, layout, layers):
    model = save_quantized(dense, tmp_path / "model", layout, layers)
    assert_cached_exactly(model, tmp_path / "cache", weights_read)


@pytest.mark.parametrize(
    "layers", [THINKER, r"thinker.*experts\.([01]\..*|2\.gate)_proj"], ids=["all", "some"]
)
def test_experts_and_encoders(tmp_path, weights_read, layers):
    model, twin = (
        save_quantized(tiny("qwen3_omni_moe"), tmp_path / name, "w4a16", layers, dequantized=name == "twin")
        for name in ("model", "twin")
    )
    found = assert_cached_exactly(model, tmp_path / "cache", weights_read, quantization="none")
    torch.testing.assert_close(found, logits(twin, "none", quantization="none"), atol=1e-4, rtol=0)


def overwrite_in_disguise(path):
    """Other weights, in a file of the same name, size and time of modification."""
    before, other = path.stat(), path.with_suffix(".new")
    save_file({name: x.flip(0) for name, x in load_file(path).items()}, other, {"format": "pt"})
    os.utime(other, ns=(before.st_atime_ns, before.st_mtime_ns))
    other.replace(path)
    assert path.stat().st_size == before.st_size


@pytest.mark.parametrize("keeps_ctime", [True, False])
def test_a_changed_checkpoint_is_read_again(dense, tmp_path, monkeypatch, keeps_ctime):
    if not keeps_ctime:
        status = source_file._status
        monkeypatch.setattr(source_file, "_status", lambda path: (*status(path)[:3], 0))
    model = shutil.copytree(dense, tmp_path / "model")
    old = logits(model, tmp_path / "cache")
    overwrite_in_disguise(model / "model.safetensors")
    new = logits(model, tmp_path / "cache")
    assert torch.equal(new, logits(model, "none")) and not torch.equal(new, old)


def backend_for(cache):
    return select_backend(ComputeSettings(device="cpu", weight_cache_dir=str(cache)))


def up_projection(checkpoint, backend):
    return fused_linear(checkpoint, backend, {"model.layers.0.mlp.up_proj": 96}, 64)(torch.ones(1, 64))


@pytest.mark.parametrize("change", ["overwritten", "swapped", "deleted"])
def test_a_checkpoint_that_changes_during_the_load_is_not_cached(dense, tmp_path, change):
    model, other = (shutil.copytree(dense, tmp_path / name) for name in ("model", "other"))
    overwrite_in_disguise(other / "model.safetensors")
    checkpoint = Checkpoint(ModelFiles(str(model)))
    if change == "overwritten":
        overwrite_in_disguise(model / "model.safetensors")
    else:
        shutil.rmtree(model)
    if change == "swapped":  # Renaming a folder leaves the times of its files as they were.
        other.rename(model)
    found = up_projection(checkpoint, backend_for(tmp_path / "cache"))
    assert torch.equal(found, up_projection(Checkpoint(ModelFiles(str(dense))), backend_for("none")))
    assert not (tmp_path / "cache").exists()


def test_the_same_tensors_in_another_format_are_read_again(dense, tmp_path):
    files = ModelFiles(str(save_quantized(dense, tmp_path / "model", "gptq", r".*up_proj")))
    backend, checkpoint = backend_for(tmp_path / "cache"), Checkpoint(files)
    up_projection(checkpoint, backend)
    checkpoint.quantization = dataclasses.replace(checkpoint.quantization, format="gptq_v2")
    up_projection(checkpoint, backend)
    assert len(list((tmp_path / "cache").iterdir())) == 2


@pytest.mark.parametrize("is_downloaded", [True, False])
def test_room_is_left_for_the_shards_that_are_still_to_come(tmp_path, monkeypatch, is_downloaded):
    class OnHub(ModelFiles):
        is_local = False

        def get(self, filename):
            return self.find(filename)

        def at_hand(self, filename):
            return self.find(filename) if is_downloaded else None

    checkpoint = Checkpoint(OnHub(str(tiny("qwen3_omni_moe"))))
    layer = "thinker.model.layers.0.self_attn.q_proj"
    outputs, inputs = checkpoint.take(f"{layer}.weight", None, None).shape
    free = (2 << 30) + checkpoint.sources(layer)[0].size
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free))
    fused_linear(checkpoint, backend_for(tmp_path), {layer: outputs}, inputs)
    assert any(tmp_path.iterdir()) == is_downloaded


def test_a_family_that_changes_weights_neither_reads_nor_fills_the_cache(dense, tmp_path):
    class Negated(Checkpoint):
        def take(self, name, *shape):
            return super().take(name, *shape).neg_()

    files, backend = ModelFiles(str(dense)), backend_for(tmp_path)
    first, plain, second = (up_projection(kind(files), backend) for kind in (Negated, Checkpoint, Negated))
    assert plain.any() and torch.equal(first, -plain) and torch.equal(second, first)


@pytest.mark.parametrize("method", ["linear", "grouped_linear", "experts", "embedding"])
def test_the_cache_does_not_bypass_a_subclass_of_the_back_end(tmp_path, method):
    calls = []

    def own(self, weight, *rest):
        calls.append(weight)
        return getattr(NativeCpuBackend, method)(self, weight, *rest)

    def count(cache):
        calls.clear()
        settings = ComputeSettings(device="cpu", weight_cache_dir=str(cache))
        kind = type("Own", (NativeCpuBackend,), {method: own})
        LocalThinker(tiny("qwen3_omni_moe"), kind("cpu", settings, 1.0, load_kernels()))
        return len(calls)

    assert count(tmp_path) == count("none") > 0


def test_a_subclass_is_not_asked_to_fuse_experts():
    class Own(NativeCpuBackend):
        def fuse(self, blocks):
            raise AssertionError("It knows only dense blocks.")

    LocalThinker(tiny("qwen3_omni_moe"), Own("cpu", ComputeSettings(device="cpu"), 1.0, load_kernels()))


def test_a_table_in_float16_is_used_where_it_lies():
    table = torch.ones(4, 8, dtype=torch.float16)
    look_up = embedding(backend_for("none"), table)
    table[2] = 3
    assert look_up(torch.tensor([2])).tolist() == [[3] * 8]


def test_a_cache_that_holds_only_a_part_gives_the_same_logits(dense, tmp_path, caplog):
    found = logits(dense, tmp_path, weight_cache_bytes=100_000)
    assert torch.equal(found, logits(dense, "none"))
    assert 0 < sum(path.stat().st_size for path in tmp_path.iterdir()) <= 100_000
    assert "no more weights are cached" in caplog.text


def test_by_default_only_a_large_model_is_cached(dense, tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(weights, "_folder", weights._folder.__wrapped__)
    logits(dense, None)
    assert not any(tmp_path.iterdir())
    monkeypatch.setattr(weights, "_MIN_MODEL_BYTES", 1000)
    logits(dense, None)
    assert any((tmp_path / "weights").iterdir())
