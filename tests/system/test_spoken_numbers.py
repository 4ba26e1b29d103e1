"""What the default voice really says. wav2vec2 spells out what it hears; Whisper would write digits again."""

import json
from pathlib import Path

import av
import jiwer
import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download

LISTENER = "facebook/wav2vec2-base-960h"
SAID = {
    "The total is $12.50.": "the total is twelve dollars and fifty cents",
    "She won a $20 voucher.": "she won a twenty dollar voucher",
    "It raised $5.3 billion.": "it raised five point three billion dollars",
    "Call 415-555-0132 today.": "call four one five five five five zero one three two today",
    "In an emergency, dial 911.": "in an emergency dial nine one one",
    "The bridge opened in 1937.": "the bridge opened in nineteen thirty seven",
    "Henry VIII died before World War II.": "henry the eighth died before world war two",
    "We meet on 2025-03-14.": "we meet on march fourteenth twenty twenty five",
    "The limit is 60 mph.": "the limit is sixty miles per hour",
    "Add 1/2 cup of milk.": "add half a cup of milk",
    "Bake for 10-15 minutes.": "bake for ten to fifteen minutes",
    "It takes ~5 minutes.": "it takes about five minutes",
    "Upgrade to v3.12.1.": "upgrade to version three point twelve point one",
}


@pytest.mark.slow
def test_numbers_are_heard_as_a_person_says_them(compact):
    from transformers import Wav2Vec2ForCTC

    model = Wav2Vec2ForCTC.from_pretrained(LISTENER).eval()
    vocabulary = json.loads(Path(hf_hub_download(LISTENER, "vocab.json")).read_text())
    letters = {number: letter for letter, number in vocabulary.items() if len(letter) == 1}
    speech, errors = compact.client().audio.speech, {}
    for written, said in SAID.items():
        ask = {"model": "tts-1", "voice": "alloy", "response_format": "pcm", "extra_body": {"seed": 0}}
        pcm = np.frombuffer(speech.create(input=written, **ask).content, "<i2")
        frame = av.AudioFrame.from_ndarray(np.pad(pcm, 4800)[None], "s16", "mono")
        frame.sample_rate = 24_000
        samples = torch.tensor(av.AudioResampler("flt", "mono", 16_000).resample(frame)[0].to_ndarray()[0])
        with torch.inference_mode():
            ids = model((samples / samples.std())[None]).logits[0].argmax(-1).unique_consecutive()
        heard = "".join(letters.get(number, "") for number in ids.tolist()).replace("|", " ").lower().strip()
        errors[heard] = jiwer.cer(said, heard)
    print(errors)
    assert max(errors.values()) < 0.15, errors
