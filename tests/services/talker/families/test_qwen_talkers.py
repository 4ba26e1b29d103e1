import dataclasses
import json
import shutil

import pytest
import torch

from tests.support.engines import run_to_rest
from tests.support.qwen import tiny
from tests.support.talkers import (
    FAMILIES,
    QWEN2_5,
    QWEN3,
    STEPS,
    LocalTalker,
    assert_as_the_reference,
    case,
    thinker_rows,
)
from tutti import catalogue
from tutti.errors import InvalidRequestError, SetupError
from tutti.settings import StageSettings
from tutti.v1.stage_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP, Sampling
from tutti.v1.talker_pb2 import TalkStart
from tutti.v1.tensor_pb2 import Frame
from tutti_runtime.backends import select_backend
from tutti_runtime.engine.sample_spec import Noise, SampleSpec
from tutti_runtime.families.qwen_omni.tiny import save_checkpoint
from tutti_runtime.stage.frames import to_wire

both = pytest.mark.parametrize("kind", [QWEN2_5, QWEN3])


def mixed_cases(kind):
    return [case(kind), case(kind, voice="chelsie", tokens=12), case(kind, "blink")]


def load_family(kind, folder=None, **options):
    settings = StageSettings(device="cpu", **options)
    return FAMILIES[kind](catalogue.resolve(str(folder or tiny(kind))), select_backend(settings), settings)


@both
@pytest.mark.parametrize("name", ["text", "media", "video with sound", "blink"])
def test_inputs_positions_logits_and_codes_equal_the_reference(kind, name):
    talker, expected = LocalTalker(kind), case(kind, name)
    speech = talker.say(expected)
    inputs = speech.inputs(0, len(expected.talker_inputs))
    torch.testing.assert_close(inputs["positions"], expected.talker_positions, atol=1e-4, rtol=0)
    torch.testing.assert_close(talker.network.embed(inputs), expected.talker_inputs, atol=1e-4, rtol=0)
    assert_as_the_reference(speech, expected)
    assert (speech.done.finish_reason, speech.done.tokens) == (FINISH_REASON_LENGTH, STEPS)
    assert not speech.messages("credit")


@pytest.mark.parametrize("is_fused", [True, False], ids=["in one call", "pass by pass"])
def test_the_predictor_takes_a_whole_step_at_once_and_equals_the_reference(is_fused):
    talker, cases, seen = LocalTalker(QWEN3), mixed_cases(QWEN3), []
    predictor = talker.network.predictor
    heads, fused = predictor._heads, predictor._fused

    def watched(hidden, *others):
        logits = torch.empty(len(heads), len(hidden), talker.profile.codebook_size)
        seen.extend(logits)
        return fused(hidden, *others, logits)

    predictor._fused = watched if is_fused else None
    predictor._heads = [lambda x, head=head: seen.append(head(x)) or seen[-1] for head in heads]
    talker.engine.scheduler._max_rows = 1000
    talker.run(*map(talker.speech, cases))
    expected = torch.stack([torch.stack(each.predictor_logits) for each in cases], dim=1)
    torch.testing.assert_close(torch.stack(seen), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_fused_predictor_samples_the_codes_of_the_plain_one(tmp_path, dtype):
    # More codes than top-k, in no square number, and more codebooks than a block of the cache has rows.
    sizes = {"vocab_size": 150, "num_code_groups": 18}
    overrides = {"talker_config": {"num_code_groups": 18, "code_predictor_config": sizes}}
    network = LocalTalker(QWEN3, folder=save_checkpoint(tmp_path / "model", QWEN3, overrides, dtype)).network
    predictor, settings = network.predictor, [Sampling(temperature=x) for x in (1, 0, 1, 1, 1)]
    draws = [SampleSpec(each, Noise(seed, "talker", 0)) for seed, each in enumerate(settings)]
    hidden = torch.randn(5, network.decoder.config.hidden, generator=torch.Generator().manual_seed(0))
    first = [3, 1, 4, 1, 5]
    codes = predictor(hidden, first, draws)
    assert predictor._fused and predictor(hidden[2:3], first[2:3], draws[2:3]) == codes[2:3]
    assert all(0 <= code < 150 for code in predictor(hidden * torch.nan, first, draws)[0])
    predictor._fused = None
    assert predictor(hidden, first, draws) == codes


@both
def test_it_waits_for_each_row_and_pads_only_after_the_end(kind):
    talker, expected = LocalTalker(kind), case(kind)
    speech = talker.open("Ethan", temperature=0, ignore_eos=True, max_tokens=STEPS)
    talker.engine.add(speech)
    prompt_rows = thinker_rows(expected, talker.profile).prompt_rows
    for count in range(1, prompt_rows + 5):
        speech.receive(thinker_rows(expected, talker.profile, count - 1, count))
        talker.engine.settle(speech)
        talker.run()
        assert len(speech.codes) == max(0, count - prompt_rows)
    speech.end_input()
    talker.engine.settle(speech)
    talker.run()
    assert_as_the_reference(speech, expected)


@both
def test_a_reply_of_one_token(kind):
    assert_as_the_reference(LocalTalker(kind).say(case(kind, tokens=1)), case(kind, tokens=1))


@both
def test_a_batch_of_mixed_voices_in_short_steps(kind):
    talker, cases = LocalTalker(kind, max_num_batched_tokens=37), mixed_cases(kind)
    for speech, expected in zip(talker.run(*map(talker.speech, cases)), cases, strict=True):
        assert_as_the_reference(speech, expected)


@both
def test_after_preemption(kind):
    talker, expected = LocalTalker(kind, kv_cache_memory_bytes=4096 * 21), case(kind)
    speech = talker.open("ethan", temperature=0, ignore_eos=True, max_tokens=STEPS)
    speech.receive(thinker_rows(expected, talker.profile, 0, -1))
    talker.run(speech)
    # Another voice and other states, long enough to take every block while the first waits.
    other = talker.speech(dataclasses.replace(expected, states=-expected.states), max_tokens=4096)
    talker.engine.add(other)
    while not other.finished:
        other.read = other.sent
        talker.run()
    assert (len(speech.codes), speech.computed, talker.engine.load().preemptions) == (3, 0, 1)
    speech.receive(thinker_rows(expected, talker.profile, -1))
    speech.end_input()
    talker.engine.settle(speech)
    talker.run()
    assert_as_the_reference(speech, expected)


@both
def test_the_prefix_cache_tells_states_positions_and_voices_apart(kind):
    talker, expected = LocalTalker(kind), case(kind)
    first, again = talker.say(expected), talker.say(expected)
    assert (first.done.cached_tokens, again.done.cached_tokens) == (0, again.prompt_inputs // 16 * 16)
    assert_as_the_reference(again, expected)
    for change in ({"states": expected.states * 2}, {"positions": expected.positions * 2}):
        assert talker.say(dataclasses.replace(expected, **change)).done.cached_tokens == 0
    other = talker.say(dataclasses.replace(expected, voice="chelsie"))
    assert other.keys[: first.prompt_inputs] != first.keys[: first.prompt_inputs]


def resume_from(speech, count):
    return {"position": count, "frames": speech.messages("frame")[:count]}


@both
@pytest.mark.parametrize("count", [2, 7])
def test_resumed(kind, count):
    whole = LocalTalker(kind).say(case(kind))
    rest = LocalTalker(kind).say(case(kind), resume=resume_from(whole, count))
    assert_as_the_reference(rest, case(kind), first=count)
    assert [frame.position for frame in rest.messages("frame")] == list(range(count, STEPS))


@both
def test_sampling_depends_on_the_seed_and_the_step_alone(kind):
    talker, expected = LocalTalker(kind), case(kind)
    alone = [talker.say(expected, temperature=1, seed=seed) for seed in range(3)]
    assert len({str(speech.codes) for speech in alone}) == 3
    greedy, *together = talker.run(
        talker.speech(expected), *(talker.speech(expected, temperature=1, seed=seed) for seed in range(3))
    )
    assert [speech.codes for speech in together] == [speech.codes for speech in alone]
    assert greedy.codes == expected.codes
    resumed = [talker.say(expected, temperature=1, seed=0, resume=resume_from(x, 5)) for x in alone[:2]]
    assert resumed[0].codes == alone[0].codes[5:] != resumed[1].codes


def test_the_predictor_samples_unless_the_talker_is_greedy():
    talker, expected = LocalTalker(QWEN3), case(QWEN3)
    frames = [talker.say(expected, temperature=1, top_k=1, seed=i, max_tokens=1).codes[0] for i in range(5)]
    assert {frame[0] for frame in frames} == {expected.codes[0][0]}
    assert len({frame[1] for frame in frames}) > 1


@pytest.mark.parametrize(
    ("kind", "voices", "defaults"),
    [
        (QWEN2_5, ["Chelsie", "Ethan"], (0.9, 40, 0.8, 1.05, 4096)),
        (QWEN3, ["ethan", "chelsie", "aiden"], (0.9, 50, 1, 1.05, 4096)),
    ],
)
def test_default_voice_and_sampling(kind, voices, defaults):
    talker = LocalTalker(kind)
    assert list(talker.profile.voices) == voices
    assert talker.open().voice == talker.open(voices[0]).voice != talker.open(voices[1]).voice
    used = talker.open().sampling
    assert (used.temperature, used.top_k, used.top_p, used.repetition_penalty, used.max_tokens) == defaults


@both
def test_a_request_changes_the_sampling(kind):
    talker, expected = LocalTalker(kind), case(kind)
    for narrow in ({"top_k": 1}, {"top_p": 0}, {"min_p": 1}):
        assert talker.say(expected, temperature=2, **narrow).codes[0][0] == expected.codes[0][0]
    for penalty in ({"repetition_penalty": 10}, {"presence_penalty": 2, "frequency_penalty": 2}):
        firsts = [frame[0] for frame in talker.say(expected, max_tokens=20, **penalty).codes]
        assert len(set(firsts)) == 20
    stop = expected.codes[0][0]
    stopped = talker.say(expected, stop_token_ids=[stop, 10**6])
    assert (stopped.codes, stopped.done.finish_reason) == ([], FINISH_REASON_STOP)
    assert len(talker.say(expected, stop_token_ids=[stop], min_tokens=3).codes) >= 3


def test_qwen2_5_penalizes_the_ids_of_its_prompt():
    assert set(LocalTalker(QWEN2_5).open().history) == {76, 77, 79}


@pytest.mark.parametrize(
    ("kind", "overrides", "codes", "ends"),
    [
        (QWEN2_5, {}, {*range(76), 79}, {76, 78}),
        (QWEN2_5, {"token2wav_config": {"dit_config": {"num_embeds": 9}}}, set(range(10)), {76, 78}),
        (QWEN3, {}, set(range(64)), {166}),
    ],
)
def test_only_codes_that_the_vocoder_knows_are_chosen_and_an_end_id_stops(kind, overrides, codes, ends):
    talker = LocalTalker(kind, folder=tiny(kind, **overrides))
    speech = talker.say(case(kind), ignore_eos=False, temperature=2, top_k=0, top_p=1, max_tokens=250)
    assert set(speech.logits[0].isfinite().nonzero().flatten().tolist()) == codes | ends
    assert speech.steps[-1][0] in ends
    assert speech.codes == [list(ids) for ids in speech.steps[:-1]]
    assert speech.done.finish_reason == FINISH_REASON_STOP


@both
def test_resuming_from_a_code_past_the_table_is_refused(kind):
    talker = LocalTalker(kind)
    codes = torch.full((1, talker.profile.gives.width), 80, dtype=torch.int32)
    frame = Frame(tensors={talker.profile.gives.name: to_wire(codes)})
    with pytest.raises(InvalidRequestError, match="each code below"):
        talker.open(resume={"position": 1, "frames": [frame]})


@both
@pytest.mark.parametrize("rows", [0, 9, -4])
def test_a_reply_with_no_rows_gives_no_codes(kind, rows):
    talker = LocalTalker(kind)
    speech = talker.open()
    speech.receive(thinker_rows(case(kind), talker.profile, 0, rows))
    speech.end_input()
    talker.run(speech)
    assert (speech.codes, speech.done.finish_reason) == ([], FINISH_REASON_STOP)


@both
def test_the_context_ends_speech_with_length_and_refuses_a_longer_prompt(kind):
    expected = case(kind, voice="chelsie", tokens=12)
    needed = len(expected.talker_inputs) - STEPS + 1
    for room in (0, 5):
        speech = LocalTalker(kind, max_model_len=needed + room).say(expected)
        assert (speech.codes, speech.done.finish_reason) == (expected.codes[: room + 1], FINISH_REASON_LENGTH)
        assert len(speech._reply_rows) <= 1
    with pytest.raises(InvalidRequestError, match="talker's --max-model-len"):
        LocalTalker(kind, max_model_len=needed - 1).speech(expected)


def test_qwen3_counts_only_the_turns_that_it_reads():
    expected = case(QWEN3, "media")
    assert len(expected.talker_inputs) < expected.prompt_rows
    talker = LocalTalker(QWEN3, max_model_len=len(expected.talker_inputs))
    assert_as_the_reference(talker.say(expected), expected)


def test_qwen3_does_not_speak_what_the_prompt_has_after_the_header():
    expected = case(QWEN3)
    order = [*range(expected.prompt_rows), 5, 6, *range(expected.prompt_rows, len(expected.states))]
    longer = {name: getattr(expected, name)[order] for name in ("states", "token_ids", "positions")}
    prefilled = dataclasses.replace(expected, prompt_rows=expected.prompt_rows + 2, **longer)
    assert_as_the_reference(LocalTalker(QWEN3).say(prefilled), expected)


def test_qwen3_needs_an_assistant_header():
    expected = case(QWEN3)
    with pytest.raises(InvalidRequestError, match="assistant's turn"):
        LocalTalker(QWEN3).speech(dataclasses.replace(expected, prompt_rows=expected.prompt_rows - 3))


@both
def test_the_request_with_the_least_buffered_audio_goes_first(kind):
    talker = LocalTalker(kind, max_num_seqs=1)
    ahead, behind = (talker.speech(case(kind)) for _ in range(2))
    behind.clock.mark_input()
    ahead.clock.mark_output(600)
    run_to_rest(talker.engine, ahead, behind)
    assert ahead.done.cached_tokens > behind.done.cached_tokens == 0


@both
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
async def test_the_family_warms_up_and_talks_with_only_its_own_shards(kind, dtype, tmp_path):
    folder = shutil.copytree(tiny(kind), tmp_path / kind)
    shard_of = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    for shard in {shard for name, shard in shard_of.items() if not name.startswith("talker.")}:
        (folder / shard).unlink()
    family, expected = load_family(kind, folder, dtype=dtype), case(kind)
    assert family.current_load().steps == 3

    async def rows():
        yield thinker_rows(expected, family._network.profile)

    start = TalkStart(voice="ethan", sampling={"temperature": 0, "ignore_eos": True, "max_tokens": STEPS})
    responses = [response async for response in family.talk(start, rows())]
    assert [r.WhichOneof("kind") for r in responses] == ["accepted", *["frame"] * STEPS, "done"]
    assert family.current_load().blocks_used == 0


def test_a_damaged_checkpoint_is_named(tmp_path):
    folder = shutil.copytree(tiny(QWEN2_5), tmp_path / "model")
    (folder / "spk_dict.pt").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(SetupError, match=r"spk_dict\.pt holds no voices"):
        load_family(QWEN2_5, folder)
    config = json.loads((folder / "config.json").read_text())
    del config["talker_config"]["embedding_size"]
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(SetupError, match="embedding_size"):
        load_family(QWEN2_5, folder)
