"""Transcriptions and translations through OpenAI's SDK, with a scripted thinker."""

import contextlib
import json
import tempfile

import openai
import pytest
from openai.types.audio import TranscriptionVerbose, TranslationVerbose

from tests.gateway.scripted import DONE, Stage, gateway
from tutti.client import AsyncClient
from tutti.v1.prompt_pb2 import Segment, TranscriptDone, Word
from tutti.v1.stage_pb2 import MODALITY_AUDIO, MODALITY_TEXT, Notice
from tutti.v1.thinker_pb2 import HearResponse

FORM = {"model": "whisper-1", "file": b"sound"}
SCORES = {
    "seek": 100,
    "temperature": 0.2,
    "avg_logprob": -0.3,
    "compression_ratio": 1.1,
    "no_speech_prob": 0.1,
}


async def hear(requests, write):
    words = [Word(word=x, start_seconds=at, end_seconds=at + 1) for x, at in ((" Good", 1), (" day.", 2))]
    times = {"start_seconds": 1, "end_seconds": 3}
    await write(
        HearResponse(segment=Segment(text=" Good day.", words=words, token_ids=[7], **times, **SCORES))
    )
    notices = [Notice(code="media_truncated", message="Cut.")]
    done = TranscriptDone(language="es", duration_seconds=4, stage=DONE, notices=notices)
    await write(HearResponse(done=done))


@contextlib.asynccontextmanager
async def served():
    thinker = Stage("thinker", hear, inputs=[MODALITY_TEXT, MODALITY_AUDIO])
    async with gateway(thinker) as apis:
        options = {"api_key": "none", "http_client": openai.DefaultAsyncHttpxClient(verify=False)}
        async with openai.AsyncOpenAI(base_url=f"{apis.gateway.settings.url}/v1", **options) as sdk:
            yield sdk.audio, thinker.starts, apis.gateway.settings


def codes(warnings):
    return [warning["code"] for warning in warnings]


async def test_verbose_json_has_every_field_of_the_sdks_types():
    async with served() as (audio, starts, _):
        verbose = {**FORM, "response_format": "verbose_json"}
        raw = await audio.transcriptions.with_raw_response.create(**verbose, timestamp_granularities=["word"])
        answer = TranscriptionVerbose.model_validate_json(raw.text, strict=True)
        assert [(x.word, x.start, x.end) for x in answer.words] == [("Good", 1, 2), ("day.", 2, 3)]
        assert answer.segments[0].model_dump().items() >= {**SCORES, "tokens": [7]}.items()
        assert (await audio.transcriptions.create(**verbose)).words is None
        raw = await audio.translations.with_raw_response.create(**verbose)
        assert TranslationVerbose.model_validate_json(raw.text, strict=True).language == "english"
        assert (await audio.translations.create(**FORM)).text == "Good day."
        asked = [(start.word_timestamps, start.translate) for start in starts]
        assert asked == [(True, False), (False, False), (False, True), (False, True)]
        for shape, unit in (("json", "word"), ("verbose_json", "letter")):
            with pytest.raises(openai.BadRequestError, match="timestamp_granularities"):
                await audio.transcriptions.create(
                    **FORM, response_format=shape, timestamp_granularities=[unit]
                )


async def test_a_usual_recording_needs_no_temporary_file(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    async with served() as (audio, starts, _):
        await audio.transcriptions.create(model="whisper-1", file=bytes(3 << 20))
        assert starts[-1].media.size == 3 << 20


async def test_every_format_and_the_python_client_carry_the_warnings():
    hinted = {**FORM, "chunking_strategy": {"type": "server_vad", "threshold": 0.5}, "include": ["logprobs"]}
    expected = ["parameter_ignored", "parameter_ignored", "media_truncated"]
    async with served() as (audio, starts, settings):
        for shape in ("json", "text", "verbose_json", "vtt", "srt"):
            raw = await audio.transcriptions.with_raw_response.create(**hinted, response_format=shape)
            assert codes(json.loads(raw.headers["x-tutti-warnings"])) == expected
        assert raw.text == "1\n00:00:01,000 --> 00:00:03,000\nGood day.\n\n" and starts[-1].word_timestamps
        assert codes((await audio.transcriptions.create(**hinted)).warnings) == expected
        *_, done = [event async for event in await audio.transcriptions.create(**hinted, stream=True)]
        assert codes(done.warnings) == expected
        async with AsyncClient(f"{settings.host}:{settings.grpc_port}") as client:
            transcript = await client.transcribe(b"sound", translate=True, word_timestamps=True)
        assert transcript.warnings[0].code == "media_truncated" and starts[-1].translate


async def test_keywords_go_before_the_prompt_as_far_as_they_fit():
    async with served() as (audio, starts, _):
        heard = await audio.transcriptions.create(**FORM, keywords=["Tutti", "Qwen"], prompt="So far.")
        assert (starts[-1].prompt, codes(heard.warnings)) == ("Tutti, Qwen. So far.", ["media_truncated"])
        heard = await audio.transcriptions.create(**FORM, keywords=[f"word{n:04}" for n in range(100)])
        assert starts[-1].prompt.endswith("word0059.") and "'word0060'" in heard.warnings[0]["message"]
