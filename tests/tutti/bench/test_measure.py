import base64
import io
import json
import wave

import httpx
import pytest

from tutti.bench.load import summarize
from tutti.bench.measure import Measurement, measure

END = {"choices": [{"delta": {}, "finish_reason": "stop"}]}


def chunk(delta, **more):
    return {"choices": [{"delta": delta, "finish_reason": None}], **more}


def wav(seconds, rate):
    file = io.BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setparams((1, 2, rate, 0, "NONE", ""))
        sound.writeframes(bytes(int(2 * rate * seconds)))
    return base64.b64encode(file.getvalue()).decode()


async def measured(*events, status=200):
    lines = (event if isinstance(event, str) else json.dumps(event, ensure_ascii=False) for event in events)
    response = httpx.Response(status, text="".join(f"data: {line}\r\n\r\n" for line in lines))
    async with httpx.AsyncClient(
        transport=httpx.MockTransport(lambda _: response), base_url="http://x"
    ) as client:
        return await measure(client, b"{}")


async def test_openais_shape():
    pcm = base64.b64encode(bytes(24_000)).decode()
    chunks = [chunk({"role": "assistant", "content": ""}), chunk({"audio": {"transcript": "a\u2028b"}})]
    usage = {"choices": [], "usage": {"completion_tokens": 9}}
    result = await measured(*chunks, chunk({"audio": {"data": pcm}}), END, usage, "[DONE]")
    assert (result.error, result.tokens, result.audio_seconds) == (None, 9, 0.5)
    assert 0 < result.first_token < result.first_audio < result.total


async def test_vllm_omnis_shape():
    sound = chunk({"content": wav(0.25, 16_000)}, modality="audio", usage={"completion_tokens": 0})
    result = await measured(chunk({"content": "Hi"}, modality="text"), sound, sound, END, "[DONE]")
    assert (result.error, result.tokens, result.audio_seconds) == (None, 1, 0.5)


@pytest.mark.parametrize(
    ("rest", "words"),
    [
        ([{"error": {"message": "The talker went down."}}, END, "[DONE]"], "The talker went down."),
        ([END], "before it was complete"),
        (["[DONE]"], "without a finish_reason"),
        (["<html>"], "Check --url"),
        ([{"choices": ["x"]}, END, "[DONE]"], "shape"),
    ],
)
async def test_a_200_can_be_a_failure(rest, words):
    assert words in (await measured(chunk({"content": "Hi"}), *rest)).error


def test_an_underrun_is_counted_only_when_all_audio_has_been_played():
    result = Measurement()
    for seconds, now in [(1, 2), (1, 2.5), (1, 4.5), (1, 5.4), (1, 7)]:
        result.hear(seconds, now)
    assert (result.first_audio, result.underruns, result.underrun_seconds) == (2, 2, 1)


def test_failures_are_in_no_figure():
    good = [Measurement(first_token=n, total=2 * n, tokens=10, audio_seconds=4) for n in (1, 2, 3)]
    summary = summarize([*good, Measurement(first_token=99, tokens=99, error="No.")], 6)
    assert (summary["failed"], summary["errors"], summary["first_audio_seconds"]) == (1, {"No.": 1}, None)
    assert summary["first_token_seconds"] == pytest.approx(
        {"mean": 2, "p50": 2, "p90": 2.8, "p99": 2.98, "max": 3}
    )
    assert (summary["real_time_factor"]["p50"], summary["tokens_per_second"]) == (1, 5)
    assert (summary["audio_seconds_per_second"], summary["requests_per_second"]) == (2, 0.5)
