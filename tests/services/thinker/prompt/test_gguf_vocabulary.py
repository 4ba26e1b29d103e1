"""Tokenizers from GGUF files. benchmarks/gguf_quality.py holds real ones against llama.cpp."""

import pytest
from gguf import TokenType

from tests.support.engines import SMOL
from tests.support.gguf_files import blank_model, byte_vocabulary, vocabulary_keys, vocabulary_of, write
from tutti.errors import SetupError
from tutti.gguf.files import open_gguf
from tutti.hub import ModelFiles
from tutti_thinker.prompt.tokenizer import Turn, load_tokenizer

AWKWARD = "It's 12345.67 °C,\r\n\n   naïve 東京 🦙\t <|im_end|> x  1  \n"


def tokenizer_with(folder, keys):
    own, tensors = blank_model()
    return load_tokenizer(open_gguf(str(write(folder / "model.gguf", own | keys, tensors))))


def test_smollm_equals_its_tokenizer_json(tmp_path):
    files = ModelFiles(SMOL)
    ours, original = tokenizer_with(tmp_path, vocabulary_of(files, "smollm")), load_tokenizer(files)
    turns = [Turn("user", [AWKWARD]), Turn("assistant", ["Yes."]), Turn("user", [" And?"])]
    assert ours.encode_chat(turns) == original.encode_chat(turns)
    assert ours.encode_raw(AWKWARD, True) == original.encode_raw(AWKWARD, True)
    assert b"".join(map(ours.token_bytes, ours.encode_text(AWKWARD))).decode() == AWKWARD
    assert ours.end_ids == {ours.find_token("<|im_end|>"), ours.find_token("<|endoftext|>")}


def test_each_type_of_token(tmp_path):
    keys = byte_vocabulary()
    # DeepSeek's special tokens are not in the byte-level alphabet, and old files mark some as ordinary.
    keys["tokenizer.ggml.tokens"][260:262] = "<｜begin▁of▁sentence｜>", "<|eot_id|>"
    keys["tokenizer.ggml.token_type"][260:262] = int(TokenType.CONTROL), int(TokenType.NORMAL)
    keys |= vocabulary_keys(bos_token_id=260, add_bos_token=True)
    keys["tokenizer.chat_template"] = "{{ bos_token }}{{ messages[0].content }}{{ eos_token }}"
    tokenizer = tokenizer_with(tmp_path, keys)
    assert tokenizer.encode_raw("ab<think><|eot_id|>", True) == [260, 256, 259, 261]
    assert tokenizer.encode_chat([Turn("user", ["ab"])]) == [260, 256, 258]
    assert [n for n in range(272) if tokenizer.is_special(n)] == [257, 258, 260, 261]
    assert (tokenizer.end_ids, tokenizer.token_bytes(259), tokenizer.token_bytes(271)) == (
        {258, 261},
        b"<think>",
        b"",
    )


@pytest.mark.parametrize(("pre", "words"), [("qwen2", ["1", "2", "3", "4"]), ("llama-bpe", ["12", "3", "4"])])
def test_the_pre_tokenizer_decides_how_numbers_split(tmp_path, pre, words):
    keys = byte_vocabulary()
    keys["tokenizer.ggml.tokens"][256:258], keys["tokenizer.ggml.token_type"][257] = ("34", "12"), 1
    tokenizer = tokenizer_with(tmp_path, keys | vocabulary_keys(pre=pre, merges=["3 4", "1 2"]))
    assert list(map(tokenizer.token_name, tokenizer.encode_text("1234"))) == words


def test_sentencepiece_merges_by_score_and_falls_back_to_bytes(tmp_path):
    pieces = {"▁": -9.0, "a": -9.0, "b": -9.0, "c": -9.0, "ab": -2.0, "bc": -1.0, "▁a": -3.0}
    types = [TokenType.UNKNOWN, TokenType.CONTROL, TokenType.CONTROL, *[TokenType.BYTE] * 256]
    keys = vocabulary_keys(
        model="llama",
        tokens=["<unk>", "<s>", "</s>", *(f"<0x{n:02X}>" for n in range(256)), *pieces],
        scores=[0.0] * 259 + list(pieces.values()),
        token_type=list(map(int, types + [TokenType.NORMAL] * len(pieces))),
        merges=None,
        bos_token_id=1,
        eos_token_id=2,
    )
    tokenizer = tokenizer_with(tmp_path, keys)
    ids = tokenizer.encode_raw("abc é</s>", True)
    assert list(map(tokenizer.token_name, ids)) == ["<s>", "▁a", "bc", "▁", "<0xC3>", "<0xA9>", "</s>"]
    assert tokenizer.decode(ids[1:-1]) == "abc é" and tokenizer.drops_first_space and tokenizer.end_ids == {2}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"pre": "novel"}, "unknown pre-tokenizer 'novel' in tokenizer.ggml.pre.*llama-bpe"),
        ({"model": "bert"}, "'bert' in tokenizer.ggml.model"),
        ({"tokens": None}, "lacks the key tokenizer.ggml.tokens"),
        ({"merges": ["a bc"]}, "tokenizer.ggml.merges that do not fit"),
        ({"merges": ["a c"]}, "tokenizer.ggml.merges that do not fit"),
        ({"token_type": [1]}, "1 values in tokenizer.ggml.token_type, but 272 tokens"),
    ],
)
def test_a_tokenizer_that_cannot_be_built_names_the_key(tmp_path, values, message):
    with pytest.raises(SetupError, match=message):
        tokenizer_with(tmp_path, vocabulary_keys(**values))
