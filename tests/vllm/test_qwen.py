"""The tiny Qwen omni checkpoints on vLLM, against the native engine."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support.processes import describe
from tests.support.qwen import OMNI_KINDS, tiny
from tests.support.qwen_media import picture, sound, video
from tests.vllm.thinkers import ThinkerPair, assert_same, on_vllm, rows, text, think, tokens, vllm_processes
from tutti.v1.stage_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP

CONTEXT = 1500
GREEDY = {"temperature": 0, "max_tokens": 10, "logprobs": 5}


@pytest.fixture(
    scope="module", params=[(kind, n) for n in (1, 2) for kind in OMNI_KINDS], ids="{0[0]}-{0[1]}".format
)
def pair(request):
    """Steps are short, so that they cut through media, and the cache holds little more than one context."""
    kind, ranks = request.param
    both = ["--max-model-len", CONTEXT, "--max-num-batched-tokens", 200, "--threads", 1]
    flags = [*on_vllm(prefix="--thinker-", num_gpu_blocks_override=110), "--tensor-parallel-size", ranks]
    # One rank runs the traced model, and two run it eagerly.
    with ThinkerPair(tiny(kind), both, flags + ["--thinker-enforce-eager"] * (ranks == 2)) as pair:
        pair.kind, pair.ranks = kind, ranks
        pair.frames = {"tensors": [spec.name for spec in describe(pair.native).info.gives]}
        yield pair


def media_part(modality, data, **options):
    return {"media": {"modality": f"MODALITY_{modality}", "data": data, "options": options}}


def prompt(*parts):
    parts = [{"text": part} if isinstance(part, str) else part for part in parts]
    return {"messages": [{"role": "user", "parts": parts}]}


def parts(kind, name):
    with_audio = media_part("VIDEO", video(kind, 1), use_audio_in_video=True)
    return {
        "text": ["Why is the sky blue?"],
        "picture": ["What is", media_part("IMAGE", picture()), "?"],
        "audio": [media_part("AUDIO", sound())],
        "video": [media_part("VIDEO", video(kind)), "Who?"],
        "video with sound": [with_audio, "Who speaks?"],
        "mix": [media_part("AUDIO", sound(2)), "and", media_part("IMAGE", picture(1)), with_audio, "Now?"],
    }[name]


def test_it_describes_itself_as_the_native_thinker_does(pair):
    own, native = describe(pair.vllm).info, describe(pair.native).info
    own.max_num_seqs = native.max_num_seqs
    assert own == native
    assert len(vllm_processes(pair.server)) == {1: 1, 2: 3}[pair.ranks]


@pytest.mark.parametrize("name", ["text", "picture", "audio", "video", "video with sound", "mix"])
def test_tokens_and_states_are_the_native_ones_and_again_from_the_prefix_cache(pair, name):
    start = {"prompt": prompt(*parts(pair.kind, name)), "sampling": GREEDY, "frames": pair.frames}
    first = pair.agree(**start)
    length = first["accepted"][0].prompt_tokens
    assert {len(tensor) for tensor in rows(first).values()} == {length + 10}
    again = think(pair.vllm, **start)
    assert_same(again, first)
    assert again["done"][0].cached_tokens == (length - 1) // 16 * 16


def test_two_pictures_of_one_size_are_told_apart(pair):
    starts = [{"prompt": prompt(media_part("IMAGE", picture(seed)), "x" * 40)} for seed in (5, 6)]
    one, other = (pair.agree(**start, sampling=GREEDY) for start in starts)
    assert one["delta"][0].logprob != other["delta"][0].logprob


def test_a_resumed_reply_has_the_same_tokens_and_states(pair):
    start = {
        "prompt": prompt(*parts(pair.kind, "video with sound")),
        "sampling": {"temperature": 0.8, "seed": 3, "max_tokens": 12, "frequency_penalty": 1},
        "frames": pair.frames,
    }
    whole = tokens(pair.agree(**start))
    for cut in (5, 12):
        assert tokens(pair.agree(**start, resume_token_ids=whole[:cut])) == whole[cut:]


def test_stop_strings_end_tokens_and_say_give_the_native_rows(pair):
    start = {"prompt": prompt("Go on."), "frames": pair.frames}
    sampled = {"temperature": 1, "seed": 1, "max_tokens": 12, "repetition_penalty": 5}
    whole = pair.agree(**start, sampling=sampled)
    for end in ({"stop": [text(whole)[4:8]]}, {"stop_token_ids": tokens(whole)[6:7]}):
        assert pair.agree(**start, sampling=sampled | end)["done"][0].finish_reason == FINISH_REASON_STOP
    assert rows(pair.agree(say="Good morning.", frames=pair.frames))


def test_a_reply_that_fills_the_context_has_its_last_state(pair):
    start = {"prompt": {"token_ids": [40] * (CONTEXT - 3)}, "frames": pair.frames}
    answer = pair.agree(**start, sampling={"ignore_eos": True})
    assert answer["done"][0].finish_reason == FINISH_REASON_LENGTH
    assert {len(tensor) for tensor in rows(answer).values()} == {CONTEXT}


def test_requests_that_preempt_each_other_keep_their_tokens_and_states(pair):
    starts = [
        {
            "prompt": prompt(str(n) * 100, media_part("IMAGE", picture(n))),
            "sampling": {"temperature": n % 2, "seed": n, "max_tokens": 120, "ignore_eos": True},
            "frames": pair.frames if n else None,
        }
        for n in range(10)
    ]
    before = describe(pair.vllm).load.preemptions
    with ThreadPoolExecutor(len(starts)) as pool:
        list(pool.map(lambda start: pair.agree(**start), starts))
    assert describe(pair.vllm).load.preemptions > before
    pair.server.wait_until_idle()


def test_speech_through_the_whole_chain_is_the_native_chains(pair):
    chat = {
        "prompt": prompt(*parts(pair.kind, "video with sound")),
        "modalities": ["MODALITY_TEXT", "MODALITY_CODES", "MODALITY_AUDIO"],
        "sampling": GREEDY | {"seed": 7},
        "speech": {"talker_sampling": {"temperature": 0, "max_tokens": 30, "repetition_penalty": 2}},
    }
    own, native = pair.server.chat(**chat), pair.native_server.chat(**chat)
    assert (tokens(own), own["codes"]) == (tokens(native), native["codes"])
    samples, expected = (np.frombuffer(b"".join(events["audio"]), "<i2") for events in (own, native))
    assert samples.std() > 300
    np.testing.assert_allclose(samples, expected, atol=8)
