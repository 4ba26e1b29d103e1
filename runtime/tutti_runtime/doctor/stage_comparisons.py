"""Sends the same requests to a stage on the device and to one on the CPU, and compares the outputs.

Each function returns the difference as a share of the dtype's tolerance. Rounding can flip a near tie between
two tokens, and the replies then diverge. So after a different token, the device resumes from the CPU's reply.
"""

import asyncio
import statistics
from collections.abc import Sequence

import torch

from tutti.v1.code2wav_pb2 import VocodeRequest, VocodeStart
from tutti.v1.diffusion_pb2 import DrawRequest, DrawStart
from tutti.v1.prompt_pb2 import Prompt
from tutti.v1.stage_pb2 import Credit, Sampling
from tutti.v1.talker_pb2 import TalkRequest, TalkResume, TalkStart
from tutti.v1.tensor_pb2 import Frame
from tutti.v1.thinker_pb2 import FrameRequest, TextDelta, ThinkRequest, ThinkStart
from tutti_runtime.doctor.conformance import Mismatch
from tutti_runtime.doctor.local_stage import StageClient, join_tensor
from tutti_runtime.stage.frames import from_wire, to_wire

_TOKENS, _STEPS = 16, 24
# Enough credit for a thinker that keeps feeding the talker after its text ends.
_CREDIT = 128
# Each measure's message, and its tolerance in each dtype. A faulty stage is far above all of these.
_LOGPROBS = "log-probabilities are off by {:.3g}", {"float32": 1e-3, "float16": 0.05, "bfloat16": 0.25}
_CODES = "a share of {:.3g} of the codes differ", {"float32": 0.05, "float16": 0.15, "bfloat16": 0.4}
_SAMPLES = (
    "the sound's relative error is {:.3g}",
    {"float32": 1e-3, "tf32": 5e-3, "float16": 0.05, "bfloat16": 0.3},
)
_PIXELS = "pixels are off by {:.3g} levels of 255", {"float32": 0.1, "float16": 2.0, "bfloat16": 8.0}


def _error(measure: tuple[str, dict[str, float]], difference: float, device: StageClient) -> float:
    words, allowed = measure[0], measure[1][device.info.dtype]
    if not difference <= allowed:
        raise Mismatch(f"{words.format(difference)}, where {device.info.dtype} allows {allowed:g}")
    return difference / allowed


def _greedy(most: int) -> Sampling:
    return Sampling(temperature=0, max_tokens=most, ignore_eos=True, seed=0)


async def think(device: StageClient, cpu: StageClient, prompts: Sequence[Prompt]) -> float:
    async def reply(stage: StageClient, prompt: Prompt, forced: Sequence[TextDelta]) -> list[TextDelta]:
        tokens = [delta.token_id for delta in forced]
        start = ThinkStart(prompt=prompt, sampling=_greedy(_TOKENS), resume_token_ids=tokens)
        start.sampling.logprobs = 20
        return await stage([ThinkRequest(start=start)], "delta")

    async def difference(prompt: Prompt) -> float:
        expected = await reply(cpu, prompt, [])
        gaps: list[float] = []
        while len(gaps) < len(expected):
            deltas = await reply(device, prompt, expected[: len(gaps)])
            for found, wanted in zip(deltas, expected[len(gaps) :], strict=True):
                gaps.append(_logprob_gap(found, wanted))
                if found.token_id != wanted.token_id:
                    break
        return statistics.fmean(gaps)

    return max(_error(_LOGPROBS, each, device) for each in await asyncio.gather(*map(difference, prompts)))


def _logprob_gap(found: TextDelta, wanted: TextDelta) -> float:
    """The mean over the device's top 5 tokens. A token that the CPU does not list counts as its last one."""
    listed, last = {x.token_id: x.logprob for x in wanted.top_logprobs}, wanted.top_logprobs[-1].logprob
    return statistics.fmean(abs(x.logprob - listed.get(x.token_id, last)) for x in found.top_logprobs[:5])


async def talk(
    device: StageClient, cpu: StageClient, thinker: StageClient, prompts: Sequence[Prompt]
) -> float:
    name = cpu.info.gives[0].name
    wanted = FrameRequest(tensors=[x.name for x in cpu.info.takes], lead_token_ids=cpu.info.lead_token_ids)

    async def speech(stage: StageClient, states: list[Frame], forced: torch.Tensor) -> torch.Tensor:
        frames = [Frame(tensors={name: to_wire(forced)})] if len(forced) else []
        start = TalkStart(sampling=_greedy(_STEPS), resume=TalkResume(position=len(forced), frames=frames))
        requests = [TalkRequest(start=start), *(TalkRequest(frame=frame) for frame in states)]
        return join_tensor(await stage(requests, "frame"), name)

    async def difference(prompt: Prompt) -> float:
        start = ThinkRequest(start=ThinkStart(prompt=prompt, sampling=_greedy(_TOKENS), frames=wanted))
        states = await thinker([start, ThinkRequest(credit=Credit(rows=_CREDIT))], "frame")
        expected = await speech(cpu, states, torch.empty(0))
        wrong: list[float] = []
        while len(wrong) < len(expected):
            codes = await speech(device, states, expected[: len(wrong)])
            for found, right in zip(codes, expected[len(wrong) :], strict=True):
                wrong.append(float((found != right).float().mean()))
                if wrong[-1]:
                    break
        return statistics.fmean(wrong)

    return _error(_CODES, statistics.fmean(await asyncio.gather(*map(difference, prompts))), device)


async def vocode(device: StageClient, cpu: StageClient, lengths: Sequence[int]) -> float:
    spec = cpu.info.takes[0]

    async def difference(length: int) -> float:
        codes = torch.randint(64, (length, spec.width), generator=torch.Generator().manual_seed(length))
        frame = Frame(tensors={spec.name: to_wire(codes.int())})
        requests = [VocodeRequest(start=VocodeStart(sampling=Sampling(seed=0))), VocodeRequest(frame=frame)]
        found, expected = [
            torch.cat([from_wire(audio.samples) for audio in await stage(requests, "audio")])
            for stage in (device, cpu)
        ]
        return float((found - expected).norm() / expected.norm())

    return max(_error(_SAMPLES, each, device) for each in await asyncio.gather(*map(difference, lengths)))


async def generate_image(device: StageClient, cpu: StageClient) -> float:
    start = DrawStart(prompt="a red door", negative_prompt=" ", width=64, height=48, steps=3, seed=0)
    found, expected = [
        join_tensor(await stage([DrawRequest(start=start)], "frame"), "pixels").float()
        for stage in (device, cpu)
    ]
    return _error(_PIXELS, float((found - expected).abs().mean()), device)
