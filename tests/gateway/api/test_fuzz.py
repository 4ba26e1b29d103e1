"""Whatever is sent, the answer is never a 500. The default runs are short, and on scripted stages."""

import asyncio
import collections
import contextlib
import json
import random

import grpc
import httpx
import hypothesis
import pytest
import schemathesis

from tests.gateway.api import fuzzing
from tests.gateway.api.realtime.test_session import Thinker, socket
from tests.gateway.scripted import Stage, gateway
from tests.support.loopback import only_loopback  # noqa: F401
from tests.support.processes import ServerProcess
from tutti.batch.attach import Attached
from tutti.batch.job import Options
from tutti.batch.rows import read_rows
from tutti.errors import TuttiError
from tutti.v1.gateway_pb2 import ChatRequest, GatewayServiceDrawRequest, SpeakRequest, TranscribeRequest
from tutti.v1.stage_pb2 import MODALITY_AUDIO

pytestmark = pytest.mark.usefixtures("only_loopback")

_SOUND = {"modality": MODALITY_AUDIO, "data": fuzzing.WAV}
_SPEECH = {"voice": "alloy", "format": "wav", "talker_sampling": {"seed": 1}, "code2wav_sampling": {}}


def _chat(part, **fields):
    prompt = {"messages": [{"role": "user", "parts": [part]}]}
    return "Chat", ChatRequest(start={"prompt": prompt, "sampling": {"max_tokens": 2}, **fields})


MESSAGES = [
    _chat({"text": "Hi"}),
    _chat({"text": "Hi"}, modalities=[MODALITY_AUDIO], speech=_SPEECH),
    _chat({"media": _SOUND}),
    ("Speak", SpeakRequest(text="Hi", speech=_SPEECH)),
    ("Transcribe", TranscribeRequest(start={"media": _SOUND, "language": "en"})),
    ("Draw", GatewayServiceDrawRequest(start={"prompt": "A", "steps": 1}, format="jpeg")),
]
_CODES = grpc.StatusCode
_FINE = (_CODES.OK, _CODES.INVALID_ARGUMENT, _CODES.NOT_FOUND, _CODES.OUT_OF_RANGE)


def failed(response):
    return response.status_code >= 500 or b'"server_error"' in response.content


async def bodies(apis, rng, count):
    for _ in range(count):
        path, body = rng.choice(fuzzing.BODIES)
        response = await apis.http.post(path, content=(sent := fuzzing.mutated_json(body, rng)))
        yield response.is_success, failed(response) and (sent[:600], response.text[-300:])


async def forms(apis, rng, count):
    for _ in range(count):
        fields = {
            name: str(fuzzing.mutated(x, rng)) if rng.random() < 0.1 else x
            for name, x in fuzzing.FORM.items()
        }
        fields = {name: x.encode(errors="replace") for name, x in fields.items()}
        file = fuzzing.mutated_bytes(fuzzing.WAV[:60], rng) + fuzzing.WAV[60:]
        charset = rng.choice(["utf-8"] * 9 + ["none", "utf-16", "idna", "hex", "unicode_escape"])
        kind = f"multipart/form-data; charset={charset}; boundary=edge"
        options = {"data": fields, "files": {"file": file}, "headers": {"content-type": kind}}
        sent = httpx.Request("POST", "/", **options).read()
        sent = fuzzing.mutated_bytes(sent, rng) if rng.random() < 0.6 else sent
        response = await apis.http.post("/v1/audio/transcriptions", content=sent, headers=options["headers"])
        yield response.is_success, failed(response) and (kind, sent[:600], response.text[-300:])


async def events(apis, rng, count):
    """Sessions of 25 events. After each comes one that is always refused, to mark its end."""
    for _ in range(count // 25):
        async with socket(apis, max_queue=None) as client:
            for _ in range(25):
                event = rng.choice(fuzzing.EVENTS)
                sent = fuzzing.mutated_json(event, rng) if rng.random() < 0.7 else json.dumps(event)
                await client.send(sent)
                await client.send('{"event_id": "mark"}')
                answers = []
                while '"event_id":"mark"' not in (answer := await client.recv()):
                    answers.append(answer)
                faults = [x for x in answers if '"server_error"' in x]
                yield not any('"type":"error"' in x for x in answers), faults and (sent[:600], faults)


async def messages(apis, rng, count):
    for _ in range(count):
        method, message = rng.choice(MESSAGES)
        sent = fuzzing.mutated_message(message, rng).SerializeToString()
        sent = fuzzing.mutated_bytes(sent, rng) if rng.random() < 0.25 else sent
        call = apis.channel.unary_stream(f"/tutti.v1.GatewayService/{method}")(sent, timeout=120)
        with contextlib.suppress(grpc.aio.AioRpcError):
            async for _ in call:
                pass
        code = await call.code()
        yield code == _CODES.OK, code not in _FINE and (method, sent[:300], await call.details())


async def fuzz(apis, kind, count, seed=0):
    outcomes = [outcome async for outcome in kind(apis, random.Random(seed), count)]
    assert [fault for _, fault in outcomes if fault] == []
    # Otherwise it would test only the first check, or none.
    taken = collections.Counter(is_taken for is_taken, _ in outcomes)
    assert min(taken[True], taken[False]) > count // 50, taken


def run_schemathesis(apis, examples):
    schema = schemathesis.openapi.from_url(f"{apis.gateway.settings.url}/openapi.json")
    for result in schema.get_all_operations():
        modes = [result.ok().as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode]

        @hypothesis.settings(
            max_examples=examples,
            suppress_health_check=list(hypothesis.HealthCheck),
            phases=[hypothesis.Phase.generate],
        )
        @hypothesis.given(hypothesis.strategies.one_of(modes))
        def never_500(case):
            assert not failed(case.call(timeout=120))

        never_500()


def scripted():
    return gateway(Thinker(), Stage("talker"), Stage("code2wav"), Stage("diffusion"))


@pytest.mark.parametrize(("kind", "count"), [(bodies, 300), (forms, 100), (events, 200), (messages, 150)])
async def test_our_parsers(kind, count):
    async with scripted() as apis:
        await fuzz(apis, kind, count)


async def test_what_schemathesis_makes_of_our_openapi():
    async with scripted() as apis:
        await asyncio.to_thread(run_schemathesis, apis, 8)


def test_a_batch_line_is_sent_or_has_a_reason(tmp_path):
    rng, path, outcomes = random.Random(0), tmp_path / "input", collections.Counter()
    lines = [fuzzing.mutated_json(rng.choice(fuzzing.ROWS), rng) for _ in range(1500)]
    path.write_bytes(b"\n".join([b'{"prompt": "Hi"}'] * 20 + lines))
    options = Options({"max_tokens": 2}, speaks=True)
    for row in read_rows(path):
        with contextlib.suppress(TuttiError):
            assert options.fingerprint(row, "model", tmp_path)
            outcomes[bool(row.problem or Attached(options.body(row), tmp_path).encode() is None)] += 1
    assert min(outcomes[True], outcomes[False]) > 100


@pytest.fixture(scope="module")
def real_stages():
    """Their context is short, so that a reply whose `max_tokens` was lost is too."""
    flags = "--thinker-max-model-len", 96, "--image-model", "none", "--asr-model", "openai/whisper-tiny"
    with ServerProcess("serve", *flags, "--vision-model", "none") as server:
        yield {role: (stage.address,) for role, stage in server.ready().stages().items()}


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("kind", "count"), [(bodies, 1500), (forms, 100), (events, 750), (messages, 300), (run_schemathesis, 50)]
)
async def test_on_the_real_stages(real_stages, kind, count):
    """The gateway is in this process, so that the URLs that it is given lead nowhere."""
    async with gateway(**real_stages) as apis:
        await (
            asyncio.to_thread(kind, apis, count) if kind is run_schemathesis else fuzz(apis, kind, count, 1)
        )
