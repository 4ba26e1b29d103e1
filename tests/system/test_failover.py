"""Real stages of every family, whose connections are cut at chosen bytes of a reply."""

import asyncio
import collections
import contextlib
import json

import numpy as np
import pytest

from tests.gateway.scripted import HOST, gateway, until
from tests.support import clips
from tests.support.golden import CASE, MINIMIND
from tests.support.mimi import tiny_mimi
from tests.support.processes import ServerProcess, StageProcess
from tests.support.qwen import OMNI_KINDS, tiny
from tests.support.qwen_media import picture
from tests.support.schemas import SCHEMAS, validate
from tutti import tensors
from tutti.v1.gateway_pb2 import ChatRequest, SpeakRequest
from tutti.v1.stage_pb2 import MODALITY_AUDIO, MODALITY_CODES, MODALITY_IMAGE

ROLES = ("thinker", "talker", "code2wav")
# Of 32,768. A click would be thousands.
SAMPLE_ERROR = 8


class Wires:
    """Carries one role's connections, and counts what the stages send."""

    def __init__(self):
        self.count, self.cut_at = 0, None

    async def lead_to(self, address, stack):
        async def connect(reader, writer):
            far_reader, far_writer = await asyncio.open_connection(*address.split(":"))
            await asyncio.gather(self._pass(reader, far_writer, False), self._pass(far_reader, writer, True))

        server = await stack.enter_async_context(await asyncio.start_server(connect, HOST, 0))
        return f"{HOST}:{server.sockets[0].getsockname()[1]}"

    async def _pass(self, reader, writer, counted):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            while data := await reader.read(64 if counted and self.cut_at else 1 << 16):
                self.count += len(data) * counted
                if counted and self.cut_at and self.count >= self.cut_at:
                    self.cut_at = None
                    return
                writer.write(data)


@contextlib.asynccontextmanager
async def cuttable(*servers):
    """A gateway with a replica of each role in each server. Gives `same_when_cut`."""
    wires = {role: Wires() for role in ROLES}

    async def same_when_cut(ask, compare, roles=ROLES, shares=(0.5,)):
        async def run(role=None, cut_at=None):
            await until(lambda: not any(x.problem or x.may_be_down() for x in apis.gateway.stages.replicas))
            before = await apis.metrics()
            for name, own in wires.items():
                own.count, own.cut_at = 0, cut_at if name == role else None
            answer, sizes = await ask(apis), {name: own.count for name, own in wires.items()}
            key = "tutti_retries_total", role or "thinker"
            return answer, sizes, (await apis.metrics())[key] - before[key]

        expected, sizes, _ = await run()
        for role in roles:
            for share in shares:
                # A cut may meet a connection that carries only a poll.
                for _ in range(5):
                    answer, again, moves = await run(role, sizes[role] * share)
                    compare(answer, expected)
                    if moves:
                        break
                    sizes[role] = min(sizes[role], again[role])
                assert moves == 1, (role, share)

    async with contextlib.AsyncExitStack() as stack:
        stages = [server.stages() for server in servers]
        addresses = {
            role: tuple([await wires[role].lead_to(own[role].address, stack) for own in stages])
            for role in ROLES
        }
        apis = await stack.enter_async_context(gateway(**addresses))
        yield same_when_cut


async def collected(call):
    events = collections.defaultdict(list)
    async for event in call:
        events[event.WhichOneof("kind")].append(getattr(event, event.WhichOneof("kind")))
    return events


def chat(**start):
    request = ChatRequest(start={"modalities": [MODALITY_AUDIO, MODALITY_CODES], **start})
    return lambda apis: collected(apis.grpc.Chat(iter([request])))


def speak(text, **sampling):
    request = SpeakRequest(text=text, speech={"talker_sampling": {"seed": 3, **sampling}})
    return lambda apis: collected(apis.grpc.Speak(request))


def same_reply(got, expected):
    for kind in ("accepted", "delta", "notice"):
        assert got[kind] == expected[kind]
    assert [frame.position for frame in got["codes"]] == [frame.position for frame in expected["codes"]]
    for ours, theirs in zip(got["codes"], expected["codes"], strict=True):
        for name, tensor in ours.tensors.items():
            np.testing.assert_allclose(
                tensors.decode(tensor), tensors.decode(theirs.tensors[name]), atol=1e-4
            )
    sound, wanted = (np.frombuffer(b"".join(x["audio"]), "<i2").astype(int) for x in (got, expected))
    assert len(sound) == len(wanted) > 0
    assert np.abs(sound - wanted).max() <= SAMPLE_ERROR
    for field in ("finish_reason", "completion_tokens", "prompt_tokens"):
        assert getattr(got["done"][0], field) == getattr(expected["done"][0], field)


def about(*parts):
    return {"messages": [{"role": "user", "parts": parts}]}


async def test_compact(compact):
    sampling = {"seed": 1, "temperature": 0.8, "max_tokens": 24, "ignore_eos": True}
    async with cuttable(compact, compact) as same_when_cut:
        await same_when_cut(chat(prompt=about({"text": "Describe the sea."}), sampling=sampling), same_reply)


@pytest.mark.slow
async def test_compact_reads_aloud_and_transcribes(compact):
    sound = clips.encode(
        *clips.spoken("The river is wide. " * 3 + "We will cross it at dawn, by the old bridge.")
    )

    async def transcribe(apis):
        options = {"files": {"file": sound}, "data": {"response_format": "srt"}}
        return (await apis.http.post("/v1/audio/transcriptions", **options)).raise_for_status().text

    def equal(got, expected):
        assert got == expected

    async with cuttable(compact, compact) as same_when_cut:
        text = speak("One, two. Привет. Three and four. Five, six and seven.")
        await same_when_cut(text, same_reply, ROLES[1:], (0.2, 0.5, 0.9))
        await same_when_cut(transcribe, equal, ["thinker"], (0.9,))


@pytest.mark.slow
async def test_a_schema_holds_when_its_thinker_is_killed():
    schema = {"type": "array", "items": SCHEMAS["number"][0], "minItems": 200, "maxItems": 200}
    prompt = about({"text": "Count."}) | {"output_format": {"json_schema": json.dumps(schema)}}
    request = ChatRequest(start={"prompt": prompt, "sampling": {"seed": 1, "temperature": 1}})
    flags = ["--model", tiny(OMNI_KINDS[0]), "--asr-model", "none", "--max-model-len", 2048, "--threads", 1]
    with StageProcess("thinker", *flags) as one, StageProcess("thinker", *flags) as other:
        async with gateway(thinker=(one.ready().address, other.ready().address)) as apis:
            await until(lambda: not any(x.problem for x in apis.gateway.stages.replicas))
            steps, text = one.describe().load.steps, ""
            async for event in apis.grpc.Chat(iter([request])):
                if event.delta.text and not text:
                    (one if one.describe().load.steps > steps else other).popen.kill()
                text += event.delta.text
            assert (await apis.metrics())["tutti_retries_total", "thinker"] == 1
            undisturbed = await collected(apis.grpc.Chat(iter([request])))
    validate(text, schema)
    assert text == "".join(delta.text for delta in undisturbed["delta"])


@contextlib.contextmanager
def two_servers(*flags):
    """So that a reply is taken up by a process that did not begin it."""
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(ServerProcess("serve", *flags, "--image-model", "none")) for _ in "ab"]
        yield [server.ready() for server in servers]
        for server in servers:
            server.wait_until_idle()


@pytest.mark.slow
async def test_minimind_o_with_its_credit():
    speech = {"talker_sampling": {"ignore_eos": True, "max_tokens": 90}}
    ask = chat(
        prompt={"token_ids": CASE["prompt_ids"]}, sampling={"seed": 5, "max_tokens": 20}, speech=speech
    )
    with two_servers(MINIMIND, "--codec-model", tiny_mimi()) as servers:
        async with cuttable(*servers) as same_when_cut:
            await same_when_cut(ask, same_reply, shares=(0.5, 0.1, 0.3, 0.7, 0.9))


@pytest.mark.slow
@pytest.mark.parametrize("kind", OMNI_KINDS)
async def test_qwen_omni(kind):
    prompt = about({"media": {"modality": MODALITY_IMAGE, "data": picture()}}, {"text": "What is this?"})
    steps = {"ignore_eos": True, "max_tokens": 80}
    sampling = {"seed": 7, "max_tokens": 40, "ignore_eos": True}
    ask = chat(prompt=prompt, sampling=sampling, speech={"talker_sampling": steps})
    with two_servers(tiny(kind), "--asr-model", "none", "--max-model-len", 1024) as servers:
        async with cuttable(*servers) as same_when_cut:
            await same_when_cut(ask, same_reply, shares=(0.8, 0.3))
            await same_when_cut(speak("Good morning to you all.", **steps), same_reply)
