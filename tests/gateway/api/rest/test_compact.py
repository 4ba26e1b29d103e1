"""The REST API of the real `compact` model, through the stock SDK."""

import base64
import contextlib
import io
import json
import wave
from http.client import HTTPConnection
from typing import Literal

import av
import httpx
import openai
import pydantic
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support import clips

MESSAGES = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": "What is a cat?"}]
ASK = {"model": "compact", "messages": MESSAGES, "max_tokens": 8, "seed": -7}
CAPITAL = "What is the capital of France?"


def aloud(audio_format="pcm16"):
    return {**ASK, "modalities": ["text", "audio"], "audio": {"voice": "alloy", "format": audio_format}}


def seconds(file):
    with av.open(io.BytesIO(file)) as container:
        return sum(frame.samples / frame.sample_rate for frame in container.decode(audio=0))


def frames(file):
    with wave.open(io.BytesIO(file)) as reader:
        assert (reader.getframerate(), reader.getnchannels(), reader.getsampwidth()) == (24_000, 1, 2)
        pcm = reader.readframes(reader.getnframes())
        assert len(pcm) == 2 * reader.getnframes()
    return pcm


def sse(response):
    return [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")]


@pytest.fixture(scope="module")
def client(compact):
    return compact.client()


@pytest.fixture(scope="module")
def http(compact):
    with httpx.Client(base_url=compact.url, timeout=240) as opened:
        yield opened


@pytest.fixture(scope="module")
def whole(client):
    client.chat.completions.create(**ASK)  # From here on, every run finds the same prefix cached.
    return client.chat.completions.create(**aloud())


@pytest.fixture(scope="module")
def pcm(whole):
    return base64.b64decode(whole.choices[0].message.audio.data)


def test_the_stream_helper_gathers_the_whole_reply(client, whole, pcm):
    with client.chat.completions.stream(**aloud(), stream_options={"include_usage": True}) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        gathered = stream.current_completion_snapshot
    message, expected = gathered.choices[0].message, whole.choices[0].message
    assert message.role == "assistant"
    assert message.content == message.audio.transcript == expected.content == expected.audio.transcript != ""
    assert base64.b64decode(message.audio.data) == pcm != b""
    assert len(message.audio.id) == len(expected.audio.id)
    assert abs(message.audio.expires_at - expected.audio.expires_at) < 3600
    assert gathered.usage == whole.usage
    assert whole.usage.completion_tokens == 8
    assert [chunk.choices[0].finish_reason for chunk in chunks[:-1]] == [None] * (len(chunks) - 2) + [
        "length"
    ]
    assert chunks[-1].choices == []


def test_a_whole_wav_has_its_true_size(client, pcm):
    assert (
        frames(base64.b64decode(client.chat.completions.create(**aloud("wav")).choices[0].message.audio.data))
        == pcm
    )


@pytest.mark.parametrize("audio_format", ["wav", "opus"])
def test_a_streamed_format_is_one_file(http, pcm, audio_format):
    chunks = sse(http.post("/v1/chat/completions", json={**aloud(audio_format), "stream": True}))
    text = "".join(chunk["choices"][0]["delta"].get("audio", {}).get("data", "") for chunk in chunks)
    assert seconds(base64.b64decode(text)) == pytest.approx(len(pcm) / 48_000, abs=0.001)


def test_vllm_omnis_shape(http, whole, pcm):
    body = {"messages": MESSAGES, "stream": True, "modalities": ["audio"]}
    body["extra_body"] = {"sampling_params_list": [{"max_tokens": 8, "seed": -7, "detokenize": True}]}
    chunks = sse(http.post("/v1/chat/completions", json=body))
    text, audio = (
        [chunk["choices"][0]["delta"]["content"] for chunk in chunks if chunk["modality"] == modality]
        for modality in ("text", "audio")
    )
    assert "".join(text) == whole.choices[0].message.content
    assert b"".join(frames(base64.b64decode(file)) for file in audio) == pcm


def test_a_later_turn_may_point_at_a_spoken_reply(client, whole):
    message = whole.choices[0].message

    def go_on(turn):
        reply = client.chat.completions.create(
            **{**ASK, "messages": [*MESSAGES, turn, MESSAGES[1]], "max_tokens": 1}
        )
        return reply.usage.prompt_tokens

    by_id = go_on({"role": "assistant", "content": None, "audio": {"id": message.audio.id}})
    assert by_id == go_on(message) == go_on({"role": "assistant", "content": message.content})
    assert by_id > go_on({"role": "assistant", "content": ""})


def test_stop_and_logprobs(client, whole):
    text = whole.choices[0].message.content
    stop = text[len(text) // 2 :][:4]
    choice = client.chat.completions.create(**ASK, stop=stop).choices[0]
    assert (choice.message.content, choice.finish_reason) == (text[: text.index(stop)], "stop")
    tokens = client.chat.completions.create(**ASK, logprobs=True, top_logprobs=2).choices[0].logprobs.content
    assert b"".join(bytes(token.bytes) for token in tokens).decode() == text
    assert all(
        len(token.top_logprobs) == 2 and token.logprob <= token.top_logprobs[0].logprob for token in tokens
    )
    chunks = client.chat.completions.create(**ASK, logprobs=True, top_logprobs=2, stream=True)
    assert [chunk.choices[0].logprobs.content[0] for chunk in chunks if chunk.choices[0].logprobs] == tokens


def test_named_tokens_are_reported_however_unlikely(client):
    def first(**fields):
        reply = client.chat.completions.create(**ASK | {"max_tokens": 1}, logprobs=True, extra_body=fields)
        return {entry.token: entry.logprob for entry in reply.choices[0].logprobs.content[0].top_logprobs}

    likeliest = first(top_logprobs=20)
    word = list(likeliest)[1]
    named = first(logprob_tokens=[word, "Z"], logprob_token_ids=[2])
    assert named.keys() >= {word, "Z", " Z", "<|im_end|>"}
    assert named[word] == pytest.approx(likeliest[word], abs=0.05)
    assert named[" Z"] < min(likeliest.values())
    for name, value in [("logprob_tokens", "two words"), ("logprob_token_ids", 10**6)]:
        with pytest.raises(openai.BadRequestError, match=name):
            first(**{name: [value]})


def test_both_kinds_of_audio_part_are_heard_and_timed(client):
    data = base64.b64encode(clips.question(CAPITAL)).decode()
    parts = [
        {"type": "input_audio", "input_audio": {"data": data, "format": "wav"}},
        {"type": "audio_url", "audio_url": {"url": f"data:audio/wav;base64,{data}"}},
    ]
    reply = client.chat.completions.create(
        **{**aloud(), "messages": [{"role": "user", "content": parts}]}, extra_body={"include_timings": True}
    )
    assert ["france" in text.lower() for text in reply.transcripts] == [True, True]
    assert [stage["role"] for stage in reply.timings["stages"]] == ["thinker", "talker", "code2wav"]
    hops = {(hop["source"], hop["target"]): int(hop["bytes"]) for hop in reply.timings["hops"]}
    assert hops["gateway", "thinker"] > len(data)
    assert hops["talker", "code2wav"] > hops["thinker", "talker"] > 0


def picture():
    part = {"type": "image_url", "image_url": {"url": "file:///no/such/picture.png"}}
    return [{"role": "user", "content": [part]}]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("change", "status", "words"),
    [
        ({"messages": []}, 400, "messages is empty"),
        ({"messages": picture()}, 400, "--allowed-media-dir"),
        ({"messages": [{"role": "user", "content": "a" * (5 << 20)}]}, 400, "prompt is too long"),
        ({"model": "gpt-0"}, 404, "gpt-0"),
        ({"audio": {"voice": {"id": "nobody"}}}, 400, "nobody"),
        ({"temperature": 3}, 400, "temperature"),
    ],
)
def test_refusals_come_before_the_200(client, stream, change, status, words):
    with pytest.raises(openai.APIStatusError) as caught:
        client.chat.completions.create(**aloud() | change, stream=stream)
    assert (caught.value.status_code, caught.value.type) == (status, "invalid_request_error")
    assert words in caught.value.body["message"]
    assert caught.value.request_id


@pytest.mark.parametrize(
    ("method", "path", "options", "status"),
    [
        ("GET", "/v1/nothing", {}, 404),
        ("GET", "/v1/models/gpt-0", {}, 404),
        ("GET", "/v1/chat/completions", {}, 405),
        ("POST", "/v1/chat/completions", {"content": b"{"}, 400),
        ("POST", "/v1/audio/speech", {"json": {"input": "Hi.", "response_format": "midi"}}, 400),
        ("POST", "/v1/audio/speech", {"json": {"input": "Hi.", "speed": 9}}, 400),
        ("POST", "/v1/audio/speech", {"json": {"input": " "}}, 400),
        ("POST", "/v1/audio/transcriptions", {"json": {}}, 400),
        ("POST", "/v1/audio/transcriptions", {"files": {"file": b"not a sound"}}, 400),
        ("POST", "/v1/audio/transcriptions", {"files": {"other": b"a"}}, 400),
        (
            "POST",
            "/v1/audio/transcriptions",
            {"content": b"junk", "headers": {"content-type": "multipart/form-data; boundary=b"}},
            400,
        ),
    ],
)
def test_errors_have_openais_shape(http, method, path, options, status):
    response = http.request(method, path, **options)
    assert response.status_code == status
    assert set(response.json()["error"]) == {"message", "type", "param", "code"}


def test_a_body_past_the_limit_is_refused_unread(http):
    connection = HTTPConnection(http.base_url.host, http.base_url.port, timeout=60)
    with contextlib.closing(connection):
        connection.request("POST", "/v1/chat/completions", headers={"content-length": str(1 << 30)})
        assert connection.getresponse().status == 413


def test_speech_in_each_shape(client, http):
    ask = {"model": "tts-1", "voice": "nova", "input": "Good morning.", "extra_body": {"seed": 1}}
    pcm = client.audio.speech.create(**ask, response_format="pcm").content
    assert frames(client.audio.speech.create(**ask, response_format="wav").content) == pcm
    assert seconds(client.audio.speech.create(**ask).content) == pytest.approx(len(pcm) / 48_000, abs=0.1)
    assert (
        len(client.audio.speech.create(**ask, response_format="pcm", speed=0.5).content) > 1.3 * len(pcm) > 0
    )
    *deltas, done = sse(
        http.post("/v1/audio/speech", json={**ask, "response_format": "pcm16", "stream_format": "sse"})
    )
    assert b"".join(base64.b64decode(delta["audio"]) for delta in deltas) == pcm
    assert done["type"] == "speech.audio.done"


def test_speech_that_cannot_be_spoken(http):
    def speak(text):
        return http.post("/v1/audio/speech", json={"input": text})

    assert speak("你好，世界。").json()["error"]["code"] == "unspeakable_script"
    assert json.loads(speak("Hello 你好.").headers["x-tutti-warnings"])[0]["code"] == "unspeakable_script"
    assert seconds(speak(".").content) < 0.5


@pytest.mark.parametrize("options", [{}, {"stream_format": "audio"}, {"stream_format": "sse"}])
def test_speech_with_nothing_to_say_has_a_warning(http, options):
    response = http.post("/v1/audio/speech", json={"input": "😀👍", **options})
    assert [x["code"] for x in json.loads(response.headers["x-tutti-warnings"])] == ["nothing_to_say"]


def test_a_reply_that_loops_is_ended(http):
    messages = [{"role": "user", "content": "Write a pop song. Repeat the chorus."}]
    # A negative penalty rewards repetition, so that the loop does not depend on the CPU's rounding.
    ask = {"messages": messages, "temperature": 0, "frequency_penalty": -2}
    reply = http.post("/v1/chat/completions", json=ask).json()
    assert reply["choices"][0]["finish_reason"] == "length"
    assert [warning["code"] for warning in reply["warnings"]] == ["repetition_loop"]
    assert reply["usage"]["completion_tokens"] < 800


def test_transcriptions(client):
    def transcribe(**options):
        return client.audio.transcriptions.create(model="whisper-1", file=clips.question(CAPITAL), **options)

    text = transcribe(language="en", temperature=0).text
    assert "france" in text.lower()
    assert transcribe(response_format="text") == f"{text}\n"
    assert transcribe(response_format="srt").startswith("1\n00:00:0")
    verbose = transcribe(response_format="verbose_json", timestamp_granularities=["segment"])
    assert (verbose.language, verbose.duration) == (
        "en",
        pytest.approx(seconds(clips.question(CAPITAL)), abs=0.05),
    )
    assert "".join(segment.text for segment in verbose.segments).strip() == verbose.text
    *deltas, done = transcribe(stream=True)
    assert "".join(event.delta for event in deltas) == done.text == text
    words = transcribe(response_format="verbose_json", timestamp_granularities=["word", "segment"]).words
    assert [word.word for word in words] == verbose.text.split()


def test_every_route_reads_joined_and_truncated_recordings_alike(client):
    samples, rate = clips.spoken(CAPITAL)
    joined = b"".join(clips.encode(part, rate) for part in (samples[: rate // 2], samples[rate // 2 :]))
    truncated = clips.encode([*samples, *[0] * rate], rate)[:-rate]
    for file, codes in ((joined, []), (truncated, ["media_truncated"])):
        part = {
            "type": "input_audio",
            "input_audio": {"data": base64.b64encode(file).decode(), "format": "wav"},
        }
        chat = client.chat.completions.create(
            model="compact",
            messages=[{"role": "user", "content": [part]}],
            max_tokens=1,
            extra_body={"include_timings": True},
        )
        heard = client.audio.transcriptions.create(model="whisper-1", file=file)
        for text, answer in ((chat.transcripts[0], chat), (heard.text, heard)):
            assert "france" in text.lower()
            assert [warning["code"] for warning in getattr(answer, "warnings", [])] == codes


def test_listings_and_health(client, http):
    # The image model follows it, once that stage has answered.
    assert client.models.list().data[0].id == client.models.retrieve("compact").id == "compact"
    assert http.get("/v1/audio/voices").json()["voices"] == ["en_US-ljspeech-medium"]
    assert http.get("/health").json()["stages"][0]["load"]["blocks_total"] > 0


def test_metrics_count_a_reply(client, http):
    def read():
        families = text_string_to_metric_families(http.get("/metrics").text)
        return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}

    before = read()
    client.chat.completions.create(**aloud())
    grown = {key: value - before.get(key, 0) for key, value in read().items()}
    assert grown["tutti_stage_tokens_total", "thinker"] == 8
    assert (
        grown["tutti_requests_total", "rest", "ok", "chat"]
        == grown["tutti_time_to_first_audio_seconds_count",]
        == 1
    )
    for name in ("latency", "first_output", "queue"):
        assert grown[f"tutti_stage_{name}_seconds_count", "code2wav"] == 1
    for name in ("bytes_total", "seconds_sum"):
        assert grown[f"tutti_transfer_{name}", "talker_to_code2wav"] > 0


def test_choices_read_the_prompt_from_the_cache_and_each_can_be_had_alone(client):
    story = [{"role": "user", "content": "Tell me a story of the sea. " * 8}]
    ask = {"model": "gpt-4o-mini", "messages": story, "max_tokens": 8, "temperature": 1}
    chunks = list(
        client.chat.completions.create(**ask, n=3, seed=5, stream=True, extra_body={"include_timings": True})
    )
    texts = [
        "".join(x.choices[0].delta.content or "" for x in chunks if x.choices[0].index == n) for n in range(3)
    ]
    timings = {x.choices[0].index: x.timings for x in chunks if x.choices[0].finish_reason}
    computed = [timings[n]["prompt_tokens"] - timings[n]["stages"][0]["cached_tokens"] for n in range(3)]
    assert max(computed[1:]) <= 32 < computed[0]
    assert len(set(texts)) > 1
    assert client.chat.completions.create(**ask, seed=7).choices[0].message.content == texts[2]


def test_a_chats_tokens_as_a_completion_give_the_chats_reply(compact):
    ask = {"temperature": 0, "max_tokens": 8}
    question = {"messages": [{"role": "user", "content": CAPITAL}]}
    with httpx.Client(base_url=compact.url, timeout=240) as http:
        reply = http.post("/v1/chat/completions", json=question | ask).json()["choices"][0]["message"][
            "content"
        ]
        tokens = http.post("/tokenize", json=question).json()["tokens"]
        text = http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]
        for prompt in (tokens, text):
            completion = http.post("/v1/completions", json={"prompt": prompt, **ask}).json()
            assert (completion["choices"][0]["text"], completion["usage"]["prompt_tokens"]) == (
                reply,
                len(tokens),
            )
    assert "Paris" in reply


def test_responses_parse_and_continue(client):
    class Answer(pydantic.BaseModel):
        city: Literal["Rome", "Paris"]

    ask = {"model": "compact", "temperature": 0, "max_output_tokens": 20}
    first = client.responses.parse(**ask, input=CAPITAL, text_format=Answer)
    assert isinstance(first.output_parsed, Answer)
    second = client.responses.create(
        **ask, input="Why?", previous_response_id=first.id, reasoning={"effort": "high"}
    )
    assert second.output_text and CAPITAL in client.responses.input_items.list(second.id).to_json()
    assert [warning["code"] for warning in second.warnings] == ["parameter_ignored"]
