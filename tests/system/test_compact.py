"""The main job, on real weights, through `tutti serve` and the stock `openai` SDK."""

import base64
import functools
import re
import socket
import urllib.parse
from concurrent.futures import ThreadPoolExecutor

import httpx
import jiwer
import numpy as np
import openai
import pytest
import torch
from transformers import WhisperForConditionalGeneration, WhisperProcessor

from tests.support.clips import encode, question
from tutti.settings import ComputeSettings
from tutti_runtime.backends import found_cards, select_backend
from tutti_runtime.media.audio import decode_audio

SPEECH = {"modalities": ["text", "audio"], "audio": {"voice": "alloy", "format": "wav"}}
QUESTIONS = [
    "Why is the sky blue?",
    "What is a black hole?",
    "How do I make a good cup of coffee?",
    "Please tell me a story about a little cat.",
    "What do dogs like to eat?",
    "Why do we sleep at night, and what happens if we stay awake for several days in a row?",
    "Describe a river.",
    "What is music?",
]


@pytest.fixture(scope="module")
def client(compact):
    return compact.client()


@pytest.fixture(scope="module")
def whisper():
    """transformers' own Whisper: the normalized words of a sound file, and of a text."""
    processor = WhisperProcessor.from_pretrained("openai/whisper-base")
    model = WhisperForConditionalGeneration.from_pretrained("openai/whisper-base")

    @torch.inference_mode()
    def read_back(text, sound):
        features = processor(decode_audio(sound), sampling_rate=16000, return_tensors="pt").input_features
        heard = processor.batch_decode(model.generate(features, language="en"), skip_special_tokens=True)[0]
        return processor.tokenizer.normalize(text), processor.tokenizer.normalize(heard)

    return read_back


def typed(text):
    return [{"role": "user", "content": text}]


@functools.cache
def spoken(text):
    sound = {"data": base64.b64encode(question(text)).decode(), "format": "wav"}
    return typed([{"type": "input_audio", "input_audio": sound}])


def ask(client, messages, **options):
    return client.chat.completions.create(model="compact", messages=messages, **SPEECH | options)


def said(reply):
    message = reply.choices[0].message
    return message.content, base64.b64decode(message.audio.data)


def audio_of(chunk):
    audio = chunk.model_dump()["choices"][0]["delta"].get("audio") if chunk.choices else None
    return base64.b64decode((audio or {}).get("data") or "")


def test_a_spoken_question_is_answered_aloud_before_the_text_ends(client):
    chunks = list(ask(client, spoken(QUESTIONS[0]), stream=True, temperature=0, max_tokens=100))
    with_text = [i for i, chunk in enumerate(chunks) if chunk.choices[0].delta.content]
    with_sound = [i for i, chunk in enumerate(chunks) if len(audio_of(chunk)) > 1000]
    assert with_sound[0] < with_text[-1]
    assert "scatter" in "".join(chunks[i].choices[0].delta.content for i in with_text)


@pytest.mark.slow
def test_eight_at_once_each_get_their_own_text_and_intelligible_speech(client, whisper):
    def answer(index):
        return said(ask(client, spoken(QUESTIONS[index]), seed=index, max_tokens=20 + 2 * index))

    for text in QUESTIONS:
        spoken(text)
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(answer, range(8)))
    assert len({text for text, _ in together}) == 8
    assert together == [answer(index) for index in range(8)]
    written, heard = zip(*(whisper(*reply) for reply in together), strict=True)
    assert jiwer.wer(list(written), list(heard)) < 0.1


def test_the_same_seed_gives_the_same_bytes(client):
    first, same, other = (said(ask(client, typed("Tell a story."), seed=s, max_tokens=12)) for s in (1, 1, 2))
    assert first == same
    assert first[1] != other[1]


@pytest.mark.parametrize("max_tokens", [1, 5])
def test_a_cut_reply_is_spoken_to_its_last_word_and_then_finishes_once(client, whisper, max_tokens):
    options = {"max_tokens": max_tokens, "temperature": 0, "seed": 0}
    messages = typed("Say: Welcome to the beautiful garden of my old house")
    *chunks, last = ask(client, messages, stream=True, stream_options={"include_usage": True}, **options)
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    written, heard = whisper(text, b"".join(map(audio_of, chunks)))
    assert heard.split()[-1] == written.split()[-1]
    whole = ask(client, messages, **options)
    assert (whole.choices[0].message.content, whole.usage) == (text, last.usage)
    assert last.usage.completion_tokens == max_tokens


def test_a_reply_with_nothing_to_say_harms_no_stage(compact, client):
    full_stop = 30
    events = compact.chat(
        prompt={"messages": [{"role": "user", "parts": [{"text": "Hi"}]}]},
        modalities=["MODALITY_AUDIO"],
        sampling={"max_tokens": 1},
        resume_token_ids=[full_stop],
    )
    hops = {(hop.source, hop.target): hop.messages for hop in events["done"][0].hops}
    assert (hops["thinker", "talker"], b"".join(events["audio"])) == (1, b"")
    assert (
        client.audio.speech.create(model="compact", voice="alloy", input=".", response_format="pcm").content
        == b""
    )
    assert np.abs(decode_audio(said(ask(client, typed("Hi"), max_tokens=5))[1])).max() > 0.05


def test_a_recording_with_no_speech_is_reported(client):
    silence = base64.b64encode(encode(np.zeros(32000, np.float32), 16000)).decode()
    reply = client.chat.completions.create(model="compact", messages=sound_part(silence), max_tokens=1)
    assert [warning["code"] for warning in reply.warnings] == ["no_speech"]


def test_a_system_prompt_and_earlier_turns_count_and_are_not_paid_for_twice(client):
    messages = [{"role": "system", "content": "You are a helpful assistant with a good memory."}]
    messages += [*spoken("My name is Margaret."), {"role": "assistant", "content": "Nice to meet you!"}]
    options = {
        "model": "compact",
        "temperature": 0,
        "max_tokens": 20,
        "extra_body": {"include_timings": True},
    }
    client.chat.completions.create(messages=messages[:2], **options)
    reply = client.chat.completions.create(messages=[*messages, *typed("What is my name?")], **options)
    assert "Margaret" in reply.choices[0].message.content
    assert reply.timings["stages"][0]["cached_tokens"] >= 16


def test_sampling_params_list_reaches_each_stage(client):
    def answer(*later):
        stages = [{"temperature": 0, "max_tokens": 8}, *later]
        return said(ask(client, typed(QUESTIONS[0]), extra_body={"sampling_params_list": stages}))

    quiet = answer({"temperature": 0, "seed": 1})
    assert quiet == answer({"temperature": 0, "seed": 2})
    text, noisy = answer({"temperature": 1, "seed": 1})
    assert (text, noisy != quiet[1]) == (quiet[0], True)
    assert len(answer({"temperature": 0}, {"max_tokens": 20})[1]) < len(quiet[1]) / 2


@pytest.mark.parametrize("stream", [True, False])
def test_after_a_disconnect_no_stage_works_on_and_the_blocks_are_free(compact, stream):
    body = {"messages": typed("Tell a long story."), "stream": stream, "ignore_eos": True, "max_tokens": 4000}
    request = httpx.Request("POST", compact.url, json=body | SPEECH)
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(request.content)}\r\n\r\n"
    compact.wait_until_idle()
    before = compact.loads()
    with socket.create_connection(("127.0.0.1", urllib.parse.urlsplit(compact.url).port)) as connection:
        connection.sendall(head.encode() + request.content)
        compact.wait_until(lambda: compact.loads()["code2wav"].steps > before["code2wav"].steps)
        assert compact.loads()["thinker"].blocks_used > 0
    compact.wait_until_idle()
    first, last = before["thinker"], compact.loads()["thinker"]
    assert last.steps + last.accepted_tokens - first.steps - first.accepted_tokens < 1000


def sound_part(data):
    return typed([{"type": "input_audio", "input_audio": {"data": data, "format": "wav"}}])


@pytest.mark.parametrize(
    ("options", "status", "cause"),
    [
        ({"messages": []}, 400, "messages"),
        ({"messages": sound_part("@@ not base64 @@")}, 400, "base64"),
        ({"messages": sound_part(base64.b64encode(b"Dear reader," * 99).decode())}, 400, "audio"),
        (
            {"messages": typed([{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}])},
            400,
            "messages[0].content[0]: The file is not a picture",
        ),
        ({"audio": {"voice": "nobody", "format": "wav"}}, 400, "no voice 'nobody'"),
        ({"model": "gpt-9"}, 404, "gpt-9"),
        ({"messages": typed("word " * 9000)}, 400, "context holds 8192"),
        ({"messages": typed("word " * 400_000)}, 400, "context holds 8192"),
        ({"extra_body": {"stop_token_ids": [10**6]}}, 400, "stop_token_ids"),
    ],
)
def test_bad_input_gets_a_4xx_that_names_the_cause(compact, client, options, status, cause):
    with pytest.raises(openai.APIStatusError) as caught:
        client.chat.completions.create(**{"model": "compact", "messages": typed("Hi")} | SPEECH | options)
    assert caught.value.status_code == status
    assert set(caught.value.body) == {"message", "type", "param", "code"}
    assert cause in caught.value.body["message"]
    assert compact.stages()["vision"].info.unloaded
    compact.wait_until_idle()


def test_the_default_is_int8_where_that_is_faster(compact):
    fast = select_backend(ComputeSettings(device="cpu"), may_round=True)
    dtypes = {role: stage.info.dtype for role, stage in compact.stages().items()}
    if not found_cards():
        assert (dtypes["thinker"], dtypes["code2wav"]) == (fast.precision, fast.convolution_precision)
    # The log names a precision once for each stage, and it is the one in use.
    logged = re.findall(r"(?m)^\S+ (thinker|talker|code2wav) .*\b(int8|int16|b?float\d\d)\b", compact.log)
    assert set(logged) == {(role, dtypes[role]) for role in ("thinker", "talker", "code2wav")}
    assert fast.precision == ("int8" if fast.prefers_int8 else "float32")
