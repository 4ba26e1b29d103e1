"""A voice cascade of the stock libraries in this process: transformers' Whisper and generate, then Piper."""

import re

import torch
import transformers

from benchmarks.client import TOKENS, said, tokenizer
from benchmarks.peers.piper_server import load_voice
from benchmarks.report import timed
from tutti.catalogue import PRESETS
from tutti.settings import ModelSettings
from tutti_runtime.media.audio import decode_audio

_SENTENCE_END = re.compile(r"[^\d][.!?]$|\n")


class Stock:
    """Each model runs in whichever of float32 and bfloat16 is faster for it, on that prompt or sound."""

    def __init__(self, prompt, wav):
        transformers.logging.set_verbosity_error()
        asr_model = ModelSettings().asr_model
        self._processor = transformers.WhisperProcessor.from_pretrained(asr_model)
        kind = transformers.WhisperForConditionalGeneration
        self.whisper = _faster(kind, asr_model, lambda model: self._hear(model, wav))
        kind, name = transformers.AutoModelForCausalLM, PRESETS["compact"].checkpoint
        self.writer = _faster(kind, name, lambda model: self._write(model, [prompt]))
        self._voice = load_voice()

    def first_audio(self, question, by_sentence=False):
        """Returns once Piper has said the first sentence, as a player could start then.

        `by_sentence`, the writer stops at that sentence's end, so Piper has the cores to itself.
        """
        text = self._hear(self.whisper, question) if isinstance(question, bytes) else question
        stops = [_ends_a_sentence] if by_sentence else []
        (reply,) = self._write(self.writer, [text], stopping_criteria=stops)
        next(iter(self._voice.synthesize(reply)))

    def speech_seconds(self, prompts, batch=1):
        """Writes and speaks a whole reply to each."""
        batches = (prompts[first : first + batch] for first in range(0, len(prompts), batch))
        replies = (reply for some in batches for reply in self._write(self.writer, some))
        chunks = (chunk for reply in replies for chunk in self._voice.synthesize(reply))
        return sum(len(chunk.audio_float_array) / chunk.sample_rate for chunk in chunks)

    @torch.inference_mode()
    def _hear(self, model, wav):
        features = self._processor(decode_audio(wav), sampling_rate=16000, return_tensors="pt").input_features
        # Told the language, it runs its encoder once and not twice. Tutti is not told.
        tokens = model.generate(features.to(model.dtype), language="en")
        return self._processor.batch_decode(tokens, skip_special_tokens=True)[0].strip()

    @torch.inference_mode()
    def _write(self, model, prompts, **options):
        inputs = tokenizer().apply_chat_template(
            [[said(prompt)] for prompt in prompts],
            add_generation_prompt=True,
            padding=True,
            return_tensors="pt",
        )
        output = model.generate(
            **inputs, do_sample=False, min_new_tokens=TOKENS, max_new_tokens=TOKENS, **options
        )
        return tokenizer().batch_decode(output[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def _faster(kind, name, work):
    models = [kind.from_pretrained(name, dtype=dtype) for dtype in (torch.float32, torch.bfloat16)]
    return min(models, key=lambda model: min(timed(lambda: work(model)) for _ in range(2)))


def _ends_a_sentence(ids, scores, **_):
    return torch.tensor([bool(_SENTENCE_END.search(tokenizer().decode(ids[0, -2:])))])
