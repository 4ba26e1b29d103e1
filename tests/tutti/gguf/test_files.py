"""Finding a GGUF model, and what its header says."""

import random
import re

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf import GGUFEndian

from tests.support.gguf_files import blank_model, write
from tutti import catalogue
from tutti.errors import SetupError
from tutti.gguf.files import open_gguf
from tutti.gguf.selection import choose

ONES = np.ones((32, 32), np.float32), Type.F32
# As their publishers name them.
QWEN = [
    *("qwen2.5-7b-instruct-fp16-00001-of-00002.gguf", "qwen2.5-7b-instruct-fp16-00002-of-00002.gguf"),
    *("qwen2.5-7b-instruct-q4_k_m-00002-of-00002.gguf", "qwen2.5-7b-instruct-q4_k_m-00001-of-00002.gguf"),
    *("qwen2.5-7b-instruct-q4_0-00001-of-00002.gguf", "qwen2.5-7b-instruct-q4_0.gguf"),
]
OTHERS = [
    *("mmproj-F16.gguf", "imatrix.gguf", "M-Q2_K_L.gguf", "M-Q2_K.gguf", "M-IQ4_XS.gguf", "M-Q4_0_4_4.gguf"),
    *("M-UD-Q4_K_XL.gguf", "M-UD-Q8_0.gguf", "M.Q8_0.gguf", "BF16/M-BF16-00001-of-00003.gguf"),
    *("M-imatrix.gguf", "._M.Q8_0.gguf", "M-UD-Q6_K.gguf", "Q6_K/M-Q6_K-00001-of-00002.gguf"),
]


def saved(path, keys=None, tensors=None, **options):
    own_keys, own_tensors = blank_model()
    kept = {name: value for name, value in (own_tensors | (tensors or {})).items() if value}
    return write(path, own_keys | (keys or {}), kept, **options)


def files_of(name):
    return open_gguf(str(name))


@pytest.mark.parametrize(
    ("names", "tag", "expected"),
    [
        (QWEN, "", QWEN[3]),
        (QWEN, "Q4_0", QWEN[5]),
        (QWEN, "F16", QWEN[0]),
        (OTHERS, "", "M.Q8_0.gguf"),
        (OTHERS, "q2_k", "M-Q2_K.gguf"),
        (OTHERS, "Q4_K_XL", "M-UD-Q4_K_XL.gguf"),
        (OTHERS, "UD-Q8_0", "M-UD-Q8_0.gguf"),
        (OTHERS, "M-IQ4_XS.gguf", "M-IQ4_XS.gguf"),
        (OTHERS, "BF16", "BF16/M-BF16-00001-of-00003.gguf"),
        (OTHERS, "Q6_K", OTHERS[-1]),
        (["imatrix/M-Q4_0.gguf", "imatrix/M.gguf"], "Q4_0", "imatrix/M-Q4_0.gguf"),
        (["Q8_0/model.gguf", "Q4_0/model.gguf"], "", "Q4_0/model.gguf"),
    ],
)
def test_a_tag_chooses_a_file(names, tag, expected):
    assert choose("org/model", names, tag, is_folder=False) == expected


@pytest.mark.parametrize("tag", ["Q4_0", "F16", "Q4_K", "("])
def test_a_tag_that_is_only_part_of_a_type_lists_the_choices(tag):
    with pytest.raises(SetupError, match=r"no GGUF file for the tag.*org/model:TAG.*BF16, IQ4_XS, Q2_K, "):
        choose("org/model", OTHERS, tag, is_folder=False)


@pytest.mark.parametrize("filename", ["model.gguf", "MODEL.GGUF", "model.bin", "model.pth", "sha256-0a:b"])
def test_a_file_under_any_name_and_its_folder(tmp_path, monkeypatch, filename):
    monkeypatch.chdir(tmp_path)
    for name in (filename, saved(tmp_path / filename), tmp_path, "."):
        assert files_of(name).get(filename).samefile(filename)
    model = catalogue.resolve(filename)
    assert (model.model_type, model.needs_tts, model.files().shards) == ("llama", True, [filename])


def test_a_folder_with_several_files(tmp_path):
    for name in ("a-Q8_0.gguf", "a-Q4_K_M.gguf", "mmproj-a-F16.gguf"):
        saved(tmp_path / name)
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    assert files_of(tmp_path).shards == ["a-Q4_K_M.gguf"]
    assert files_of(f"{tmp_path}:q8_0").shards == ["a-Q8_0.gguf"]
    saved(tmp_path / "b-Q8_0.gguf")
    with pytest.raises(SetupError, match=r"several GGUF files.*a-q4_k_m, a-q8_0, b-q8_0"):
        files_of(tmp_path)
    assert files_of(f"{tmp_path}:b-q8_0").shards == ["b-Q8_0.gguf"]
    (tmp_path / "model.safetensors").touch()
    assert not catalogue.resolve(str(tmp_path)).is_gguf


def test_models_with_one_file_name_are_told_apart_by_their_folders():
    names = ["a/ggml-model-Q4_0.gguf", "b/ggml-model-Q4_0.gguf"]
    for tag in ("", "Q4_0"):
        with pytest.raises(SetupError, match=r"several GGUF files.*a/ggml-model-q4_0, b/ggml-model-q4_0"):
            choose("models", names, tag, is_folder=True)
    assert choose("models", names, "b/ggml-model-q4_0", is_folder=True) == names[1]


def test_a_split_model_opens_by_any_part_and_needs_them_all(tmp_path):
    saved(tmp_path / "m.gguf", split_max_tensors=6, small_first_shard=True)
    parts = sorted(tmp_path.iterdir())
    assert len(parts) == 3 and files_of(parts[1]).shards == files_of(tmp_path).shards == [
        x.name for x in parts
    ]
    parts[2].unlink()
    with pytest.raises(SetupError, match=f"has no {parts[2].name}"):
        files_of(parts[0])
    with pytest.raises(SetupError, match=r"one of 3 parts.*-00001-of-00003.gguf"):
        files_of(parts[0].rename(tmp_path / "renamed.gguf"))


def test_sampling_defaults_are_the_files_or_else_llama_cpps(tmp_path):
    given = {"general.sampling.temp": 0.6, "general.sampling.top_k": 20}
    for keys, expected in (
        (given, {"temperature": 0.6, "top_k": 20}),
        ({}, {"temperature": 0.8, "top_k": 40, "top_p": 0.95}),
    ):
        assert files_of(saved(tmp_path / "m.gguf", keys)).read_json("generation_config.json") == expected


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"general.architecture": "gemma3"}, {}, "general.architecture 'gemma3'.*llama, qwen2, qwen3"),
        ({"general.architecture": "qwen3moe", "qwen3moe.expert_count": 128}, {}, "mixture of experts"),
        ({"llama.expert_count": 8}, {}, "mixture of experts.*llama.expert_count"),
        ({"general.architecture": "qwen3vlmoe"}, {}, "omni model.*no encoders, talker or vocoder.*AWQ"),
        ({"general.architecture": "clip"}, {}, "mmproj"),
        ({"general.type": "adapter"}, {}, "an adapter.*merged"),
        ({"llama.pooling_type": 3}, {}, "embedding model"),
        ({"llama.block_count": None}, {}, "lacks the key llama.block_count"),
        ({"llama.attention.head_count": 0}, {}, "0 in the key llama.attention.head_count"),
        ({"llama.attention.head_count_kv": [2, 1]}, {}, "wrong type.*llama.attention.head_count_kv"),
        ({"llama.rope.dimension_count": 8}, {}, "llama.rope.dimension_count"),
        ({"llama.rope.scaling.type": "longrope"}, {}, "'longrope' in llama.rope.scaling.type"),
        ({"llama.block_count": 4_000_000_000}, {}, "lacks the tensor blk.1.attn_norm.weight"),
        ({}, {"token_embd.weight": None}, "lacks the tensor token_embd.weight"),
        ({}, {"output_norm.weight": ONES}, r"output_norm.weight in the shape \[32, 32\].*\[32\]"),
        ({}, {"blk.0.ffn_gate_inp.weight": ONES}, "the tensor 'blk.0.ffn_gate_inp.weight'"),
    ],
)
def test_a_model_that_cannot_run_is_refused_from_its_header(tmp_path, keys, tensors, message):
    with pytest.raises(SetupError, match=message):
        files_of(saved(tmp_path / "m.gguf", keys, tensors))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\n<!doctype html>", "web page"),
        (b"tjgg\3\0\0\0", "GGML, the format before GGUF"),
        (b"GGUF\1" + bytes(40), "of version 1"),
    ],
)
def test_a_file_that_is_something_else(tmp_path, content, message):
    (tmp_path / "m.gguf").write_bytes(content)
    with pytest.raises(SetupError, match=f"m.gguf.*{message}"):
        files_of(tmp_path / "m.gguf")


def test_a_file_that_is_absent_or_big_endian(tmp_path):
    for name in ("absent.gguf", tmp_path / "absent.gguf", "my models/new/m.gguf", tmp_path / "v1: a/m.gguf"):
        with pytest.raises(SetupError, match=f"There is no file {re.escape(str(name))}"):
            files_of(name)
    with pytest.raises(SetupError, match="big-endian"):
        files_of(saved(tmp_path / "m.gguf", endianess=GGUFEndian.BIG))


def test_a_cut_or_damaged_header_is_always_a_setup_error(tmp_path):
    path, rng = saved(tmp_path / "m.gguf"), random.Random(0)
    whole = path.read_bytes()
    header = whole[: whole.index(b"output_norm")]
    path.write_bytes(header[: header.index(b"<|im_start|>")])
    with pytest.raises(SetupError, match=r"cut short or damaged.*tokenizer.ggml.tokens"):
        files_of(path)
    refused = 0
    for _ in range(150):
        at = rng.randrange(len(header))
        path.write_bytes(whole[:at] + rng.randbytes(2) + whole[at + 2 :])
        try:
            files_of(path)
        except SetupError:
            refused += 1
    assert refused > 50
