"""The Qwen families through `tutti serve`, against transformers on the same tiny checkpoints."""

import base64
import contextlib
import functools
import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import numpy as np
import pytest
import torch

from tests.support import qwen_reference as reference
from tests.support.live import hear_live
from tests.support.processes import ServerProcess, StageProcess
from tests.support.qwen import KINDS, OMNI_KINDS, tiny
from tests.support.qwen_media import film, picture, sound, video
from tests.support.qwen_reference import File
from tests.support.reference_vocoders import STREAMED_ERROR, reference_waveform, relative_error
from tutti import tensors
from tutti.sound import whole_file
from tutti.v1.gateway_pb2 import SpeakRequest
from tutti.v1.gateway_pb2_grpc import GatewayServiceStub
from tutti.v1.stage_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP, Modality
from tutti_runtime.families.qwen_omni.tiny import stage_of

VL, QWEN2_5, QWEN3 = KINDS
VOICES = {QWEN2_5: ["Chelsie", "Ethan"], QWEN3: ["ethan", "chelsie", "aiden"]}
TOKENS, STEPS, SEED = 10, 30, 7
THINKER_CONTEXT, TALKER_CONTEXT = 2048, 1200
# At the default penalty, a greedy random talker soon repeats one code, whatever it is told.
PENALTY = 2.0
PICTURE, SOUND = File("image", picture()), File("audio", sound())


@pytest.fixture(scope="module")
def serve():
    """Gives each family's one server. Its steps are short, so that they cut through pictures and videos."""
    flags = ["--max-num-batched-tokens", 100, "--limit-mm-per-prompt", "image=2,video=1,audio=2"]
    flags += ["--thinker-max-model-len", THINKER_CONTEXT, "--talker-max-model-len", TALKER_CONTEXT]
    flags += ["--asr-model", "none", "--image-model", "none"]
    with contextlib.ExitStack() as stack:

        @functools.cache
        def start(kind):
            return stack.enter_context(ServerProcess("serve", tiny(kind), *flags))

        yield lambda kind: start(kind).ready()


@functools.cache
def conversations(kind):
    silent, heard = File("video", video(kind)), File("video", video(kind, 1), with_sound=True)
    tall = File("image", picture(1, 150, 61))
    single = {
        "text": ["Why is the sky blue?"],
        "picture": ["What is", PICTURE, "?"],
        "video": [silent, "Who?"],
    }
    first, last = ["Look: ", "here", PICTURE, tall], [silent, "And now?"]
    if kind != VL:
        single |= {"audio": [SOUND], "video with sound": [heard, "Who speaks?"]}
        first, last = [SOUND, *first], [heard, "And now?", File("audio", sound(2, 1.213))]
    mix = [("system", ["Be brief."]), ("user", first), ("assistant", ["Two pictures."]), ("user", last)]
    return {name: [("user", parts)] for name, parts in single.items()} | {"mix": mix}


def cases(*kinds):
    names = ["text", "picture", "video", "mix"]
    pairs = [(kind, name) for kind in kinds for name in names + ["audio", "video with sound"] * (kind != VL)]
    return [pytest.param(*pair, marks=slow_unless(QWEN3 in pair)) for pair in pairs]


def each(*kinds):
    return pytest.mark.parametrize("kind", [pytest.param(x, marks=slow_unless(x == QWEN3)) for x in kinds])


def slow_unless(is_quick):
    return () if is_quick else pytest.mark.slow


def request(conversation, *outputs, voice="", thinker=None, talker=None, **more):
    def part(item):
        if isinstance(item, str):
            return {"text": item}
        modality, options = f"MODALITY_{item.medium.upper()}", {"use_audio_in_video": item.with_sound}
        return {"media": {"modality": modality, "data": item.data, "options": options}}

    messages = [{"role": role, "parts": list(map(part, parts))} for role, parts in conversation]
    talker = {"temperature": 0, "max_tokens": STEPS, "repetition_penalty": PENALTY} | (talker or {})
    return more | {
        "prompt": {"messages": messages},
        "modalities": [Modality.Value(f"MODALITY_{name.upper()}") for name in ("text", *outputs)],
        "sampling": {"temperature": 0, "max_tokens": TOKENS, "seed": SEED, "logprobs": 20} | (thinker or {}),
        "speech": {"voice": voice, "talker_sampling": talker},
    }


def post(server, *parts, **body):
    """A question over REST."""

    def part(item):
        if isinstance(item, str):
            return {"type": "text", "text": item}
        url = f"data:application/octet-stream;base64,{base64.b64encode(item.data).decode()}"
        return {"type": f"{item.medium}_url", f"{item.medium}_url": {"url": url}}

    messages = [{"role": "user", "content": list(map(part, parts))}]
    body = {"messages": messages, "temperature": 0, "max_tokens": TOKENS} | body
    return httpx.post(f"{server.url}/v1/chat/completions", json=body, timeout=300)


def families(server):
    return [stage.info.family for role, stage in server.stages().items() if role != "diffusion"]


def tokens_of(events):
    return [delta.token_id for delta in events["delta"]]


def codes_of(events):
    values = (value for frame in events["codes"] for value in frame.tensors.values())
    return [row for value in values for row in tensors.decode(value).tolist()]


def samples_of(pcm):
    return np.frombuffer(pcm, "<i2") / 32768


def expected_codes(kind, conversation, tokens=TOKENS, voice=None):
    arguments = reference.inputs(kind, conversation, speech=True)
    return reference.speak(kind, arguments, tokens, STEPS, voice, talker_repetition_penalty=PENALTY)


def expected_text(kind, *parts):
    tokens, _ = reference.write(kind, reference.inputs(kind, [("user", parts)]), TOKENS)
    return reference.processor(kind).tokenizer.decode(tokens)


def assert_written_as_in_transformers(events, kind, conversation, speech):
    arguments = reference.inputs(kind, conversation, speech)
    tokens, logits = reference.write(kind, arguments, TOKENS)
    assert events["accepted"][0].prompt_tokens == arguments["input_ids"].shape[1]
    assert tokens_of(events) == tokens
    for delta, expected in zip(events["delta"], logits.log_softmax(-1), strict=True):
        ids, values = zip(*((top.token_id, top.logprob) for top in delta.top_logprobs), strict=True)
        torch.testing.assert_close(torch.tensor(values), expected[list(ids)], atol=2e-4, rtol=0)


def assert_sounds_as_in_transformers(events, kind, codes, voice="Chelsie"):
    expected = reference_waveform(kind, codes, voice, SEED)
    error = relative_error(samples_of(b"".join(events["audio"])), expected)
    # Qwen3-Omni's whole error is the rounding to 16 bits.
    assert error < (STREAMED_ERROR if kind == QWEN2_5 else 5e-4)


@pytest.mark.parametrize(("kind", "name"), cases(*KINDS))
def test_text_is_transformers(serve, kind, name):
    conversation = conversations(kind)[name]
    assert_written_as_in_transformers(serve(kind).chat(**request(conversation)), kind, conversation, False)


@pytest.mark.parametrize(("kind", "name"), cases(*OMNI_KINDS))
def test_speech_is_transformers(serve, kind, name):
    conversation = conversations(kind)[name]
    events = serve(kind).chat(**request(conversation, "codes", "audio"))
    assert_written_as_in_transformers(events, kind, conversation, True)
    codes = expected_codes(kind, conversation)
    assert len(set(map(tuple, codes))) > 3
    assert codes_of(events) == codes
    assert_sounds_as_in_transformers(events, kind, codes)


@each(*OMNI_KINDS)
def test_a_voice_belongs_to_its_request(serve, kind):
    def tells_voices_apart(conversation):
        first, second = (expected_codes(kind, conversation, voice=voice) for voice in VOICES[kind][:2])
        return first != second

    conversation = next(filter(tells_voices_apart, conversations(kind).values()))
    for voice in [*reversed(VOICES[kind]), ""]:
        events = serve(kind).chat(**request(conversation, "codes", "audio", voice=voice))
        codes = expected_codes(kind, conversation, voice=voice)
        assert codes_of(events) == codes
        assert_sounds_as_in_transformers(events, kind, codes, voice or VOICES[kind][0])


@each(*OMNI_KINDS)
def test_the_end_token_is_not_spoken(serve, kind):
    conversation = conversations(kind)["picture"]
    tokens, _ = reference.write(kind, reference.inputs(kind, conversation, speech=True), 5)
    assert tokens[4] not in tokens[:4]
    events = serve(kind).chat(**request(conversation, "codes", thinker={"stop_token_ids": tokens[4:]}))
    assert codes_of(events) == expected_codes(kind, conversation, tokens=4)


@each(*OMNI_KINDS)
def test_a_reply_under_a_grammar_is_spoken_as_a_free_one_with_the_same_tokens(serve, kind):
    server, conversation = serve(kind), conversations(kind)["text"]
    job = request(conversation, "codes")
    job["prompt"]["output_format"] = {"regex": "[a-z]{6}"}
    held = server.chat(**job)
    assert re.fullmatch("[a-z]{6}", "".join(delta.text for delta in held["delta"]))
    tokens = tokens_of(held)
    free = request(conversation, "codes", thinker={"max_tokens": len(tokens)}, resume_token_ids=tokens)
    assert (
        codes_of(held)
        == codes_of(server.chat(**free))
        != codes_of(server.chat(**request(conversation, "codes")))
    )


@each(QWEN3)
def test_the_talker_refuses_logit_bias(serve, kind):
    with pytest.raises(grpc.RpcError, match="talker cannot honour logit_bias"):
        serve(kind).chat(**request(conversations(kind)["text"], "codes", talker={"logit_bias": {1: 5}}))


@each(*OMNI_KINDS)
def test_a_reply_of_one_token_is_spoken(serve, kind):
    conversation = conversations(kind)["text"]
    events = serve(kind).chat(**request(conversation, "codes", "audio", thinker={"max_tokens": 1}))
    assert len(events["delta"]) == 1
    assert codes_of(events) == expected_codes(kind, conversation, tokens=1)
    assert_sounds_as_in_transformers(events, kind, codes_of(events))


@each(*OMNI_KINDS)
def test_a_request_among_eight_gives_what_it_gives_alone(serve, kind):
    server, known, voices = serve(kind), list(conversations(kind).values()), VOICES[kind]
    drawn = {"temperature": 0.9, "ignore_eos": True}
    jobs = [
        request(
            [("system", [f"Request {n}."]), *known[n % len(known)][-1:]],
            *("codes", "audio"),
            voice=voices[n % len(voices)],
            thinker={"max_tokens": TOKENS + n, "seed": n},
            talker=drawn | {"max_tokens": STEPS + n},
        )
        for n in range(8)
    ]

    def run(ask):
        before = server.loads()["talker"].steps
        return list(ask(lambda job: server.chat(**job), jobs)), server.loads()["talker"].steps - before

    with ThreadPoolExecutor(8) as pool:
        together, shared_steps = run(pool.map)
    alone, own_steps = run(map)
    assert shared_steps < own_steps + sum(events["accepted"][0].prompt_tokens for events in alone) // 100
    for one, other in zip(together, alone, strict=True):
        assert (tokens_of(one), codes_of(one)) == (tokens_of(other), codes_of(other))
        np.testing.assert_allclose(*(samples_of(b"".join(x["audio"])) for x in (one, other)), atol=2e-4)
    server.wait_until_idle()


@each(*OMNI_KINDS)
@pytest.mark.parametrize(("tokens", "frames"), [(4, 0), (6, 3), (TOKENS, 17)])
def test_a_resumed_reply_goes_on_as_it_would_have(serve, kind, tokens, frames):
    drawn = {"temperature": 0.9, "ignore_eos": True}
    job = request(conversations(kind)["mix"], "codes", thinker={"temperature": 0.5}, talker=drawn)
    whole = serve(kind).chat(**job)
    assert len(whole["codes"]) == STEPS
    resume = {"position": frames, "frames": whole["codes"][:frames]}
    rest = serve(kind).chat(**job, resume_token_ids=tokens_of(whole)[:tokens], resume_codes=resume)
    assert (tokens_of(rest), codes_of(rest)) == (tokens_of(whole)[tokens:], codes_of(whole)[frames:])


@each(*OMNI_KINDS)
def test_speech_that_outruns_the_talkers_context_ends_with_length(serve, kind):
    fixed = len(reference.SPEECH_PROMPT) if kind == QWEN2_5 else 0  # Qwen3-Omni's talker skips system turns.
    conversation = [("system", ["Speak."]), ("user", ["x" * (TALKER_CONTEXT - 60 - fixed)])]
    tokens, _ = reference.write(kind, reference.inputs(kind, conversation, speech=True), 2)
    ends = {"stop_token_ids": tokens[1:], "min_tokens": 1}
    job = request(conversation, "codes", thinker=ends, talker={"ignore_eos": True, "max_tokens": 500})
    events = serve(kind).chat(**job)
    reasons = {stage.role: stage.done.finish_reason for stage in events["done"][0].stages}
    assert reasons["thinker"] == FINISH_REASON_STOP
    assert 30 < len(codes_of(events)) < 60
    assert events["done"][0].finish_reason == FINISH_REASON_LENGTH


@each(*OMNI_KINDS)
def test_a_text_is_read_aloud_as_if_the_thinker_had_written_it(serve, kind):
    text, voice = "Good morning.", VOICES[kind][1]
    arguments = reference.inputs(kind, [("user", [f"Read this aloud, word for word:\n{text}"])], speech=True)
    said, start = reference.processor(kind).tokenizer.encode(text), arguments["input_ids"].shape[1]
    options = {
        "thinker_prefix_allowed_tokens_fn": lambda _, ids: [[*said, 0][len(ids) - start]],
        "talker_repetition_penalty": PENALTY,
    }
    codes = reference.speak(kind, arguments, len(said), STEPS, voice, **options)
    speech = request([], voice=voice, talker={"seed": SEED})["speech"]
    with grpc.insecure_channel(serve(kind).grpc_address) as channel:
        audio = [
            event.audio for event in GatewayServiceStub(channel).Speak(SpeakRequest(text=text, speech=speech))
        ]
    assert_sounds_as_in_transformers({"audio": audio}, kind, codes, voice)


@each(*OMNI_KINDS)
def test_the_speech_route_has_the_models_own_voices(serve, kind):
    def read(voice):
        body = {
            "input": "Hello.",
            "voice": voice,
            "response_format": "pcm",
            "max_new_tokens": STEPS,
            "seed": 1,
        }
        return (
            httpx.post(f"{serve(kind).url}/v1/audio/speech", json=body, timeout=300)
            .raise_for_status()
            .content
        )

    first, second = map(read, VOICES[kind][:2])
    assert samples_of(first).std() > 0.01
    assert read("alloy") == first != second


@each(*OMNI_KINDS)
def test_the_model_itself_transcribes(serve, kind):
    conversation = [
        ("system", ["You are a speech recognition model."]),
        ("user", [SOUND, "Transcribe the audio into text."]),
    ]
    tokens, _ = reference.write(kind, reference.inputs(kind, conversation), TOKENS)
    heard = serve(kind).client().audio.transcriptions.create(model="whisper-1", file=("a.wav", SOUND.data))
    assert heard.text.startswith(reference.processor(kind).tokenizer.decode(tokens).strip())


@pytest.mark.slow
def test_a_transcript_that_the_context_cuts_off_is_an_error(serve):
    files = {"file": sound(seconds=(THINKER_CONTEXT - 100) / 25)}
    response = httpx.post(f"{serve(QWEN2_5).url}/v1/audio/transcriptions", files=files, timeout=300)
    assert response.status_code == 400
    assert "and its transcript do not fit" in response.json()["error"]["message"]


def test_qwen3_omnis_talker_is_given_neither_thinking_nor_tool_calls(serve):
    def spoken(reply):
        job = request(conversations(QWEN3)["text"], "codes", thinker={"max_tokens": 100})
        job["prompt"]["tools"] = [json.dumps({"type": "function", "function": {"name": "now"}})]
        forced = reference.processor(QWEN3).tokenizer.encode(f"{reply}<|im_end|>")
        return codes_of(serve(QWEN3).chat(**job, resume_token_ids=forced))

    whole = '<think>\nHm.\n</think>\n\nWait.\n<tool_call>\n{"name": "now"}\n</tool_call>'
    assert spoken(whole) == spoken("Wait.") != spoken("Hm.Wait.")


@pytest.mark.slow
def test_qwen2_5_vl_speaks_with_pipers_voice(serve):
    server, audio = serve(VL), {"voice": "alloy", "format": "pcm16"}
    message = post(server, PICTURE, modalities=["text", "audio"], audio=audio).json()["choices"][0]["message"]
    assert families(server) == [VL, "piper", "piper"]
    assert message["content"] == expected_text(VL, PICTURE)
    assert samples_of(base64.b64decode(message["audio"]["data"])).std() > 0.01


@each(*OMNI_KINDS)
def test_a_second_question_about_a_video_and_its_sound(serve, kind):
    clip = File("video", video(kind, 5), with_sound=True)
    for question in ("What happens?", "And what is said?"):
        reply = post(serve(kind), clip, question, use_audio_in_video=True, logprobs=True).json()
        arguments = reference.inputs(kind, [("user", [clip, question])])
        best = reference.write(kind, arguments, TOKENS)[1].log_softmax(-1).amax(-1)
        logprobs = [token["logprob"] for token in reply["choices"][0]["logprobs"]["content"]]
        assert logprobs == pytest.approx(best.tolist(), abs=2e-4)


@pytest.mark.parametrize(("medium", "limit"), [("image", 2), ("video", 1), ("audio", 2)])
def test_too_many_items_are_refused_by_name(serve, medium, limit):
    file = {"image": PICTURE, "audio": SOUND, "video": File("video", video(QWEN3))}[medium]
    response = post(serve(QWEN3), "Look.", *[file] * (limit + 1))
    assert response.status_code == 400
    for words in (f"messages[0].content[{limit + 1}]", medium, "--limit-mm-per-prompt"):
        assert words in response.json()["error"]["message"]


@pytest.mark.parametrize("medium", ["image", "video", "audio"])
def test_a_truncated_file_is_named(serve, medium):
    data = {"image": PICTURE.data, "audio": SOUND.data, "video": video(QWEN3)}[medium]
    response = post(serve(QWEN3), PICTURE, "and", File(medium, data[: len(data) // 2]))
    # Half of a picture, or of an mp4 whose index is at its end, cannot be read.
    assert response.status_code == (200 if medium == "audio" else 400)
    told = response.json()["warnings"][0] if medium == "audio" else response.json()["error"]
    assert "messages[0].content[2]" in told["message"]
    serve(QWEN3).wait_until_idle()


@each(*KINDS)
def test_a_video_too_large_for_the_context_is_reduced_unless_the_request_forbids_it(serve, kind):
    clip = File("video", video(kind, frames=40, rate=2))
    reply = post(serve(kind), clip, "What happens?").json()
    assert THINKER_CONTEXT // 2 < reply["usage"]["prompt_tokens"] < THINKER_CONTEXT
    assert reply["usage"]["completion_tokens"] == TOKENS
    (warning,) = reply["warnings"]
    assert "messages[0].content[0]" in warning["message"] and "reduced" in warning["message"]
    refusal = post(serve(kind), clip, mm_processor_kwargs={"fps": 2, "max_pixels": 10**6})
    assert (refusal.status_code, refusal.json()["error"]["code"]) == (400, "context_length_exceeded")


@pytest.mark.slow
def test_five_minutes_of_1080p_with_sound_are_answered_and_others_are_served_meanwhile():
    context, clip = 32768, File("video", film(300, 1080))
    sizes = {"max_position_embeddings": context}
    folder = tiny(QWEN2_5, thinker_config={"text_config": sizes}, talker_config=sizes)
    speech = {"modalities": ["text", "audio"], "audio": {"voice": "alloy", "format": "pcm16"}}
    speech["sampling_params_list"] = [{}, {"max_tokens": STEPS, "ignore_eos": True}]
    with ServerProcess("serve", folder, "--image-model", "none") as server, ThreadPoolExecutor(1) as pool:
        asked = pool.submit(post, server.ready(), clip, "What happens?", use_audio_in_video=True, **speech)
        # Its header, its sound, and then its frames.
        server.wait_until(lambda: server.loads()["thinker"].media_queries == 3 or asked.done())
        assert post(server, PICTURE, "What is this?").status_code == 200
        assert not asked.done()
        reply = asked.result().raise_for_status().json()
    assert context // 2 < reply["usage"]["prompt_tokens"] < context
    assert [warning["code"] for warning in reply["warnings"]] == ["media_reduced"]
    assert len(samples_of(base64.b64decode(reply["choices"][0]["message"]["audio"]["data"]))) == STEPS * 480


def with_only_the_shards_of(role, kind, root):
    folder = shutil.copytree(tiny(kind), root / role)
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    for shard in {shard for name, shard in index["weight_map"].items() if stage_of(name) != role}:
        (folder / shard).unlink()
    assert len(list(folder.glob("*.safetensors"))) == 1
    return folder


@pytest.mark.slow
@each(*OMNI_KINDS)
def test_each_stage_needs_only_its_own_shards_and_text_only_starts_no_talker(kind, tmp_path):
    folder = functools.partial(with_only_the_shards_of, kind=kind, root=tmp_path)
    with (
        ServerProcess("serve", folder("thinker"), "--text-only") as server,
        StageProcess("talker", "--model", folder("talker")) as talker,
        StageProcess("code2wav", "--model", folder("code2wav")) as code2wav,
    ):
        assert talker.ready().describe().info.gives == code2wav.ready().describe().info.takes
        assert families(server.ready()) == [kind]
        reply = post(server, SOUND, PICTURE).json()
        assert reply["choices"][0]["message"]["content"] == expected_text(kind, SOUND, PICTURE)
        assert post(server, "Hi", modalities=["text", "audio"]).status_code == 400


@pytest.mark.slow
def test_a_qwen3_omni_without_a_talker_borrows_pipers_voice():
    with ServerProcess("serve", tiny(QWEN3, enable_audio_output=False)) as server:
        audio = {"voice": "alloy", "format": "pcm16"}
        reply = post(server.ready(), SOUND, modalities=["text", "audio"], audio=audio).json()
        assert families(server) == [QWEN3, "piper", "piper"]
    assert reply["choices"][0]["message"]["content"] == expected_text(QWEN3, SOUND)
    assert samples_of(base64.b64decode(reply["choices"][0]["message"]["audio"]["data"])).std() > 0.01


@each(*OMNI_KINDS)
def test_a_live_turn_is_prefilled_window_by_window_and_gives_the_logits_of_the_whole_clip(serve, kind):
    # Two of Qwen3-Omni's windows, or eight of Qwen2.5-Omni's, and a short end.
    pcm = np.random.default_rng(3).integers(-3000, 3000, 393_600).astype("<i2").tobytes()
    history = [("system", ["Be brief."]), ("user", ["Listen."]), ("assistant", ["I will."])]
    hear_live(serve(kind), pcm[:-9600], context=request(history)["prompt"], speaks=True)
    conversation = [*history, ("user", [File("audio", whole_file(pcm, "wav"))])]
    events = serve(kind).chat(**request(conversation, "codes"))
    assert_written_as_in_transformers(events, kind, conversation, speech=True)
    assert events["accepted"][0].prompt_tokens - events["done"][0].stages[0].done.cached_tokens < 48
