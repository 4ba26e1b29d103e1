"""A reply of over ten minutes, from the default model."""

import base64
import re

import jiwer
import numpy as np
import pytest

from tests.support.clips import encode

RATE, TOKENS, LAST_WORDS = 24_000, 3000, 12


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_a_ten_minute_reply_is_spoken_to_its_last_word(compact):
    client, text, sound = compact.client().with_options(timeout=1800), "", bytearray()
    for chunk in client.chat.completions.create(
        model="compact",
        messages=[{"role": "user", "content": "Tell me a very long story about a fox and her friends."}],
        modalities=["text", "audio"],
        audio={"voice": "alloy", "format": "pcm16"},
        stream=True,
        seed=2,
        temperature=0.7,
        max_tokens=TOKENS,
        extra_body={"min_tokens": TOKENS, "repetition_penalty": 1.1},
    ):
        audio = chunk.choices[0].delta.model_dump().get("audio") or {}
        text += audio.get("transcript") or ""
        sound += base64.b64decode(audio.get("data") or "")
    samples = np.frombuffer(sound, "<i2")
    assert len(samples) > 600 * RATE
    end = encode(samples[-20 * RATE :] / 32768, RATE)
    heard = client.audio.transcriptions.create(model="compact", file=("end.wav", end), language="en").text
    written, heard = (re.findall(r"\w+", words.lower()) for words in (text, heard))
    last = " ".join(written[-LAST_WORDS:])
    seconds = len(samples) / RATE
    print(f"{len(written)} words in {seconds:.0f} s; written: {last}; heard: {' '.join(heard[-LAST_WORDS:])}")
    assert seconds > 0.25 * len(written)  # Nobody speaks faster, so no long part was left out.
    # Otherwise speech that stopped early could end in the same words.
    assert " ".join(written).count(last) == 1
    assert jiwer.wer(last, " ".join(heard[-LAST_WORDS:])) <= 0.35
    assert jiwer.cer(" ".join(written[-3:]), " ".join(heard[-3:])) <= 0.35
    compact.wait_until_idle()
