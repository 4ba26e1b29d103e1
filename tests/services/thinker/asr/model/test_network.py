"""Whisper against transformers' own, on the full window."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from transformers import (
    WhisperConfig,
    WhisperFeatureExtractor,
    WhisperForConditionalGeneration,
    WhisperProcessor,
)

from tests.support.clips import encode, question, spoken
from tutti.errors import InvalidRequestError, SetupError
from tutti.hub import ModelFiles
from tutti.settings import ComputeSettings
from tutti_runtime.backends import select_backend
from tutti_runtime.backends.cpu.build import load_kernels
from tutti_runtime.checkpoints.reader import Checkpoint
from tutti_runtime.media.audio import decode_audio
from tutti_thinker.asr.model.decoder import Feed
from tutti_thinker.asr.model.network import WhisperModel
from tutti_thinker.asr.whisper import Whisper
from tutti_thinker.asr.window import DecodingOptions

NAME = "openai/whisper-base"
FULL = 30 * 16000


@pytest.fixture(scope="module")
def reference():
    return WhisperForConditionalGeneration.from_pretrained(NAME, dtype=torch.float32).eval()


@pytest.fixture(scope="module")
def processor():
    return WhisperProcessor.from_pretrained(NAME)


def features_of(processor, samples):
    return processor(samples, sampling_rate=16000, return_tensors="pt").input_features


@torch.no_grad()
def assert_same_numbers(whisper, reference, features, tokens):
    expected = reference(features, decoder_input_ids=torch.tensor([tokens]))
    encoded = whisper._model.encoder(features[0])
    torch.testing.assert_close(encoded, expected.encoder_last_hidden_state[0], atol=5e-3, rtol=1e-3)
    decoder = whisper._model.decoder
    state = decoder.start(encoded)
    for end in [2, 5, *range(6, len(tokens) + 1)]:  # Several tokens, several more on a cache, then steps.
        logits = decoder.feed(state, tokens[state.length : end])
        torch.testing.assert_close(logits, expected.logits[0, end - 1], atol=2e-3, rtol=1e-3)


def test_encoder_output_and_logits(whisper, reference, processor):
    features = features_of(processor, decode_audio(question("Why is the sky blue?")))
    assert_same_numbers(whisper, reference, features, processor.tokenizer.encode(" Why is the sky blue?"))


@pytest.mark.parametrize(
    ("language", "prompt", "translate"),
    [("en", "", False), ("de", "Questions on nature.", False), ("de", "", True)],
)
def test_greedy_tokens(whisper, reference, processor, language, prompt, translate):
    samples = decode_audio(question("The leaves are turning red. Why does that happen every year?"))
    expected = reference.generate(
        features_of(processor, samples),
        language=language,
        task="translate" if translate else "transcribe",
        prompt_ids=processor.get_prompt_ids(prompt, "pt") if prompt else None,
        force_unique_generate_call=True,
        max_new_tokens=30,
    )[0].tolist()
    tokenizer = whisper.tokenizer
    options = DecodingOptions(language, tokenizer.prompt_tokens(prompt), translate)
    tokens = whisper.window(samples, FULL, options).decode(0, None).tokens
    opening = [*options.prompt_tokens, tokenizer.start, *tokenizer.task_tokens(language, translate)]
    assert [*opening, *tokens, tokenizer.end][: len(expected)] == expected


def test_a_language_other_than_english_is_detected(whisper, reference, processor):
    # The voice is English, so its accent decides which language Whisper takes this for.
    text = "Muchas gracias, señor. ¿Cómo está usted? ¿Dónde está la casa?"
    samples = decode_audio(encode(*spoken(text, language="es")))
    expected = processor.tokenizer.decode(reference.detect_language(features_of(processor, samples)))
    window = whisper.window(samples, FULL, DecodingOptions())
    assert f"<|{window.language}|>" == expected != "<|en|>"


def save_tiny(folder, mels, special):
    """A random checkpoint with the older tokenizer files, whose tokens after the text are `special`."""
    files = ModelFiles(NAME)
    vocab = files.read_json("vocab.json")
    vocab.pop("<|endoftext|>", None)
    first = special.pop("<|endoftext|>")
    vocab = {text: token for text, token in vocab.items() if token < first} | {"<|endoftext|>": first}
    (folder / "vocab.json").write_text(json.dumps(vocab))
    (folder / "added_tokens.json").write_text(json.dumps(special))
    merges = files.get("merges.txt").read_text(encoding="utf-8").splitlines()
    kept = [line for line in merges if line.replace(" ", "") in vocab]
    (folder / "merges.txt").write_text("\n".join(kept), encoding="utf-8")
    config = WhisperConfig(
        vocab_size=special["<|notimestamps|>"] + 1502,
        num_mel_bins=mels,
        d_model=32,
        encoder_layers=2,
        decoder_layers=1,
        encoder_attention_heads=2,
        decoder_attention_heads=4,
        encoder_ffn_dim=64,
        decoder_ffn_dim=96,
        init_std=0.2,
    )
    torch.manual_seed(0)
    # Like the published ones, it holds float16 values.
    model = WhisperForConditionalGeneration(config).eval().half().float()
    model.save_pretrained(folder)
    return model


@pytest.fixture
def special(processor):
    added = processor.tokenizer.get_added_vocab()
    return {name: token for name, token in added.items() if token <= added["<|notimestamps|>"]}


def test_large_v3s_layout_with_128_mels_and_one_more_language(backend, special, tmp_path):
    cantonese = special["<|translate|>"]
    special = {name: token + (token >= cantonese) for name, token in special.items()}
    model = save_tiny(tmp_path, 128, special | {"<|yue|>": cantonese})
    whisper = Whisper(str(tmp_path), backend)
    assert_same_numbers(whisper, model, torch.randn(1, 128, 3000), list(range(100, 108)))
    assert whisper.tokenizer.task_tokens(whisper.tokenizer.language_code("Cantonese"), False) == [
        50358,
        50360,
        50364,
    ]


@torch.no_grad()
@pytest.mark.parametrize("device", ["cpu", "torch:cpu"])
def test_beams_and_cross_attention(device, special, tmp_path):
    backend = select_backend(ComputeSettings(device=device))
    model = save_tiny(tmp_path, 80, special)
    model.set_attn_implementation("eager")
    features, texts = torch.randn(1, 80, 3000), torch.tensor([[1, 2, 5, 6], [1, 2, 3, 7], [1, 2, 5, 8]])
    expected = model(features.expand(3, -1, -1), decoder_input_ids=texts, output_attentions=True)
    ours = Whisper(str(tmp_path), backend)._model
    encoded = ours.encoder(features[0])
    state = ours.decoder.start(encoded)
    weights = ours.decoder.attention(state, [1, 2], encoded, [(0, 3), (0, 1)])
    torch.testing.assert_close(weights, expected.cross_attentions[0][0, [3, 1], :2], atol=1e-6, rtol=1e-2)
    state = state.branched(3)
    ours.decoder.step(state, [3, 4, 5])
    state.follow([2, 0, 2])
    torch.testing.assert_close(
        ours.decoder.step(state, [6, 7, 8]), expected.logits[:, -1], atol=2e-3, rtol=1e-3
    )


@torch.no_grad()
@pytest.mark.parametrize("device", ["cpu", "torch:cpu"])
def test_texts_of_several_windows_in_one_step(device, special, tmp_path):
    model = save_tiny(tmp_path, 80, special)
    features, tokens = torch.randn(2, 80, 3000), torch.randint(1000, (2, 70))
    expected = model(features, decoder_input_ids=tokens).logits
    ours = Whisper(str(tmp_path), select_backend(ComputeSettings(device=device)))._model
    states = [ours.decoder.start(ours.encoder(each)) for each in features]
    for ends in [(2, 30), (40, 33), (42, 70)]:  # Each cache must grow on the way.
        feeds = [
            Feed(x, y[x.length : end].tolist(), 2) for x, y, end in zip(states, tokens, ends, strict=True)
        ]
        for found, own, end in zip(ours.decoder.feed_together(feeds), expected, ends, strict=True):
            torch.testing.assert_close(found, own[end - 2 : end], atol=2e-3, rtol=1e-3)


@torch.no_grad()
def test_condensed_silence_is_nearer_to_the_full_window_than_a_cut_one(whisper, reference, processor):
    samples = decode_audio(question("Why is the sky blue?"))
    features, tokens = features_of(processor, samples), processor.tokenizer.encode(" Why is the sky blue?")
    expected = reference(features, decoder_input_ids=torch.tensor([tokens])).logits[0].log_softmax(-1)
    model, short = whisper._model, features[0, :, : whisper.window_sizes(len(samples))[0] // 160]

    def divergence(encoded, counts=None):
        found = model.decoder.feed_each(model.decoder.start(encoded, counts=counts), tokens, len(tokens))
        return (expected.exp() * (expected - found.log_softmax(-1))).sum(-1)[3:-1].mean()

    rows = model.encoder.condensed(short)
    assert len(rows.counts) < 250 and rows.counts.sum() == 1500
    condensed = divergence(model.encoder(short, rows=rows), rows.counts)
    assert condensed < min(0.15, divergence(model.encoder(features[0, :, :800])) / 4)


@pytest.mark.skipif(load_kernels() is None, reason="only our own kernels pack weights")
@pytest.mark.parametrize("quantization", ["none", "int8"])
def test_the_weight_cache_changes_no_number(special, tmp_path, monkeypatch, quantization):
    config = save_tiny(tmp_path, 80, dict(special)).config.to_dict()
    features, taken, take = torch.randn(80, 200), [], Checkpoint.take
    monkeypatch.setattr(Checkpoint, "take", lambda self, *args: taken.append(args[0]) or take(self, *args))

    def logits(cache):
        taken.clear()
        settings = ComputeSettings(device="cpu", quantization=quantization, weight_cache_dir=str(cache))
        model = WhisperModel(config, Checkpoint(ModelFiles(str(tmp_path))), select_backend(settings))
        return model.decoder.feed(model.decoder.start(model.encoder(features)), [5, 6, 7])

    expected = logits("none")
    assert all(torch.equal(logits(tmp_path / "cache"), expected) for _ in range(2))
    assert taken and not [name for name in taken if re.search(r"(proj|fc\d|tokens)\.weight", name)]


def test_an_english_only_checkpoint(backend, special, tmp_path):
    model = save_tiny(tmp_path, 80, {name: token - 1 for name, token in special.items()})
    whisper = Whisper(str(tmp_path), backend)
    samples = decode_audio(question("Hello."))
    window = whisper.window(samples, FULL, DecodingOptions())
    features = WhisperFeatureExtractor()(samples, sampling_rate=16000, return_tensors="pt")
    expected = model(**features, decoder_input_ids=torch.tensor([[50257, 50362]])).logits[0, -1]
    feed = next(window.attempt(0, None, None))
    np.testing.assert_allclose(window._feed(feed.state, feed.tokens), expected.detach(), atol=2e-3)
    assert window.language == "en"
    with pytest.raises(InvalidRequestError, match="cannot hear the language 'de'"):
        whisper.tokenizer.language_code("de")


def test_another_kind_of_model_is_refused(backend, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    with pytest.raises(SetupError, match=r"not a Whisper model.*'llama'.*--asr-model"):
        Whisper(str(tmp_path), backend)


def test_a_folder_without_a_tokenizer_is_refused(backend, tmp_path):
    shutil.copy(ModelFiles(NAME).get("config.json"), tmp_path)
    with pytest.raises(SetupError, match=r"has no vocab\.json"):
        Whisper(str(tmp_path), backend)
