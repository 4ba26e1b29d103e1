"""The sampling values that a request gets for those that it leaves out."""

import json

import pytest

from tests.support.tiny import save_tiny
from tutti.settings import StageSettings
from tutti.v1.thinker_pb2 import ThinkStart
from tutti_runtime.tiny.tokenizer import WORDS, save_tokenizer
from tutti_thinker.service import Thinker

THINKING, DIRECT = (0.6, 20, 0.95), (0.7, 20, 0.8)


def qwen3(folder, temperature, top_k, top_p):
    save_tiny(folder, "qwen3", vocab_size=len(WORDS) + 64)
    save_tokenizer(folder, "qwen3_omni_moe")
    stored = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
    (folder / "generation_config.json").write_text(json.dumps(stored))
    thinker = Thinker(StageSettings(model=str(folder), device="cpu", asr_model="none"))
    thinker.prepare()

    def values(*texts, sampling=None, **prompt):
        messages = [{"role": "user", "parts": [{"text": text}]} for text in texts]
        found = thinker._checked(
            ThinkStart(prompt=prompt | {"messages": messages}, sampling=sampling)
        ).sampling
        return pytest.approx((found.temperature, found.top_k, found.top_p))

    return values


def test_qwen3_has_its_cards_values_for_each_mode(tmp_path):
    values = qwen3(tmp_path, *THINKING)
    assert values("Hi") == THINKING
    assert values("Hi /no_think", "Why? /think") == THINKING
    assert values("Hi", enable_thinking=True, reasoning_effort="none") == THINKING
    assert values("Hi", enable_thinking=False) == DIRECT
    assert values("Hi", reasoning_effort="none") == DIRECT
    assert values("Hi /no_think", "Why?") == DIRECT
    assert values("Hi", enable_thinking=False, sampling={"temperature": 0}) == (0, 20, 0.8)


def test_a_checkpoint_with_values_of_its_own_keeps_them(tmp_path):
    assert qwen3(tmp_path, 0.3, 5, 0.5)("Hi", enable_thinking=False) == (0.3, 5, 0.5)
