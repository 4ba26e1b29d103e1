"""MiniMind-O as it is published, dense and MoE, from messages to sound."""

import base64
import io
import itertools
import wave
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import numpy as np
import openai
import pytest
import torch

from tests.support import golden, qwen_media
from tests.support.collector import PARENT, TRACEPARENT, Collector
from tests.support.mimi import reference_waveform, tiny_mimi
from tests.support.processes import ServerProcess, wait_for
from tutti import tensors


@pytest.fixture(scope="module", params=["dense", pytest.param("moe", marks=pytest.mark.slow)])
def server(request, tmp_path_factory):
    model, encoders = (
        golden.save_as_published(tmp_path_factory.mktemp("model"), request.param),
        tmp_path_factory.mktemp("encoders"),
    )
    flags = ["--codec-model", tiny_mimi(), "--audio-encoder", encoders, "--vision-encoder", encoders]
    with (
        Collector("http/protobuf") as collector,
        ServerProcess("serve", model, "--image-model", "none", *flags, env=collector.variables) as server,
    ):
        server.cases, server.encoders, server.collector = golden.CASES[request.param], encoders, collector
        yield server.ready()


def answer(server, name):
    case = server.cases[name]
    greedy = {"temperature": 0, "max_tokens": case["max_new_tokens"]}
    return server.chat(
        prompt={"token_ids": case["prompt_ids"]},
        resume_token_ids=case.get("forced_text"),
        sampling=greedy,
        speech={"voice": name if "voice" in name else "", "talker_sampling": greedy},
        modalities=["MODALITY_CODES", "MODALITY_AUDIO"],
    )


@pytest.mark.parametrize("at_once", [1, 4])
def test_recorded_text_and_codes_and_their_sound(server, at_once):
    names = ["text", "voice", "voice_long", "thinking"]
    with ThreadPoolExecutor(at_once) as pool:
        answers = list(pool.map(lambda name: answer(server, name), names))
    for name, events in zip(names, answers, strict=True):
        case = server.cases[name]
        assert case.get("forced_text", []) + [delta.token_id for delta in events["delta"]] == case["text_ids"]
        assert [tensors.decode(frame.tensors["mimi.codes"])[0].tolist() for frame in events["codes"]] == case[
            "frames"
        ]
        sound = np.frombuffer(b"".join(events["audio"]), "<i2") / 32768
        whole = np.asarray(reference_waveform(torch.tensor(case["frames"]))).clip(-1, 1)
        assert len(sound) == 1920 * len(case["frames"])
        assert np.abs(whole).max() > 0.01
        np.testing.assert_allclose(sound, whole, atol=1e-4)
    server.wait_until_idle()


def test_speed_stretches_the_sound_and_is_refused_for_codes_alone(server):
    def ask(speed, modality="MODALITY_AUDIO"):
        codes = {"temperature": 0, "max_tokens": 30, "ignore_eos": True}
        return server.chat(
            prompt={"token_ids": server.cases["text"]["prompt_ids"]},
            sampling={"temperature": 0, "max_tokens": 8},
            speech={"speed": speed, "talker_sampling": codes},
            modalities=[modality],
        )

    usual, slow = (len(b"".join(ask(speed)["audio"])) for speed in (1, 0.5))
    assert slow / usual == pytest.approx(2, rel=0.05)
    with pytest.raises(grpc.RpcError, match="cannot change the speed of its codes"):
        ask(0.5, "MODALITY_CODES")


def test_speech_and_a_picture_go_in_and_a_chosen_voice_comes_out(server):
    assert httpx.get(f"{server.url}/v1/audio/voices").json()["voices"] == ["plain", "voice", "voice_long"]

    def ask(seed, voice):
        sound, picture = (
            base64.b64encode(make(seed)).decode() for make in (qwen_media.sound, qwen_media.picture)
        )
        parts = [
            {"type": "input_audio", "input_audio": {"data": sound, "format": "wav"}},
            {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{picture}"}},
        ]
        stages = [
            {"temperature": 0, "max_tokens": 8},
            {"temperature": 0, "max_tokens": 12, "ignore_eos": True},
        ]
        reply = server.client().chat.completions.create(
            model=server.stages()["thinker"].info.model,
            messages=[{"role": "user", "content": parts}],
            modalities=["text", "audio"],
            audio={"voice": voice, "format": "wav"},
            logprobs=True,
            extra_body={"sampling_params_list": stages},
        )
        return reply.choices[0].logprobs.content[0].logprob, base64.b64decode(
            reply.choices[0].message.audio.data
        )

    with pytest.raises(openai.InternalServerError, match="give --audio-encoder a folder") as failure:
        ask(0, "alloy")
    assert failure.value.code == "encoder_unavailable"
    golden.save_sensevoice(server.encoders), golden.save_siglip(server.encoders)
    first, other_voice, other_files = ask(0, "alloy"), ask(0, "voice"), ask(1, "alloy")
    assert first[0] == pytest.approx(other_voice[0], abs=1e-4)
    assert first[0] != pytest.approx(other_files[0], abs=1e-4)
    assert first[1] != other_voice[1]
    with wave.open(io.BytesIO(first[1])) as file:
        assert (file.getframerate(), file.getnframes()) == (24000, 4 * 1920)


def test_the_talker_reads_the_thinking_in_silence(server):
    prompt = {"messages": [{"role": "user", "parts": [{"text": "Hi"}]}], "enable_thinking": True}
    thought = [300, 301, 234, 26, 234, 234]
    events = server.chat(
        prompt=prompt,
        resume_token_ids=thought,
        sampling={"max_tokens": 9, "ignore_eos": True},
        speech={"talker_sampling": {"max_tokens": 20, "ignore_eos": True}},
        modalities=["MODALITY_CODES"],
    )
    assert len(events["codes"]) == 20 - len(thought) - 8


def test_one_trace_runs_from_the_client_through_every_phase_of_every_stage(server):
    reply = server.client().chat.completions.create(
        model=server.client().models.list().data[0].id,
        messages=[{"role": "user", "content": "Say xylophone"}],
        modalities=["text", "audio"],
        audio={"voice": "plain", "format": "wav"},
        max_tokens=12,
        temperature=0,
        # A random talker may end before its first frame, and would then have no `decode`.
        extra_body={"sampling_params_list": [{}, {"max_tokens": 20, "ignore_eos": True}]},
        extra_headers=TRACEPARENT,
    )
    roles = ["thinker", "talker", "code2wav"]
    wait_for(lambda: {"rest chat", *roles} <= server.collector.named().keys(), 30)
    spans = server.collector.named()
    whole = spans["rest chat"]
    assert whole.parent == PARENT
    assert whole.attributes["gen_ai.usage.output_tokens"] == reply.usage.completion_tokens
    for role in roles:
        assert (spans[role].parent, spans[role].attributes["service.name"]) == (whole.id, f"tutti-{role}")
        names = ["encode"] * (role == "thinker") + ["queue", "prefill", "decode"]
        phases = [spans[f"{role} {name}"] for name in names]
        assert {phase.parent for phase in phases} == {spans[role].id}
        assert whole.start < phases[0].start < phases[-1].end < spans[role].end + 0.05
        assert all(
            a.start <= a.end == pytest.approx(b.start, abs=0.05) for a, b in itertools.pairwise(phases)
        )
    assert b"xylophone" not in server.collector.received
