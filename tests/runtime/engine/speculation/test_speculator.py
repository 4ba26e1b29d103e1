"""With any drafts, right or wrong, a reply is what it would be without them."""

import json

import pytest
import torch

from tests.support.engines import SMOL, LocalThinker
from tests.support.golden import CASE, DATA, MINIMIND
from tests.support.graphs import ReplayingBackend
from tests.support.qwen import KINDS, tiny
from tests.support.tiny import random_prompt, save_tiny
from tutti.settings import ComputeSettings
from tutti.speculative_config import SpeculativeConfig
from tutti.v1.prompt_pb2 import OutputFormat, Prompt
from tutti.v1.thinker_pb2 import FrameRequest
from tutti_runtime.engine.core import Engine
from tutti_runtime.engine.speculation.step_costs import StepCosts
from tutti_runtime.families.minimind_o.config import BRIDGE
from tutti_thinker.prompt.tokenizer import ChatTokenizer

PROMPT = CASE["prompt_ids"]
SAMPLED = {"temperature": 1, "seed": 3, "max_tokens": 40, "ignore_eos": True}


class Numerals(ChatTokenizer):
    def token_bytes(self, token):
        return f"{token} ".encode()


class Oracle:
    """Drafts the tokens of a known reply, but gets every fifth wrong."""

    def __init__(self, keys):
        self._keys = [key + (row % 5 == 0) for row, key in enumerate(keys)]

    def chances(self, request, limit):
        return [0.9] * limit

    def draft(self, wanted):
        for request, (count, _) in wanted.items():
            request.draft = [*self._keys[len(request.keys) :], *[1] * count][:count]

    def forget(self, request): ...


@pytest.fixture(autouse=True)
def free_rows(monkeypatch):
    """So that what is drafted does not depend on this machine's speed."""
    monkeypatch.setattr(StepCosts, "estimates", lambda self, requests, most: [1.0] * (most + 1))


def speculate(thinker, drafter=None, draft_model=None, **settings):
    thinker.backend.settings = ComputeSettings(**settings)
    thinker.engine = Engine(thinker.family, thinker.backend, None, SpeculativeConfig(), draft_model)
    if drafter:
        thinker.engine._speculator.drafter = drafter


def sent(reply):
    """Everything but the timings."""
    return [(x.done.tokens, x.done.finish_reason) if x.HasField("done") else x for x in reply.outbox]


def assert_same_bits(reply, plain):
    assert sent(reply) == sent(plain)
    assert torch.equal(torch.stack(reply.logits), torch.stack(plain.logits))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_tokens": 3},
        {"stop": ["1448 1090 5261"]},
        {"stop_token_ids": [1448]},
        {"min_tokens": 14, "max_tokens": 20},
        SAMPLED | {"top_p": 0.9, "logprobs": 3},
        SAMPLED | {"frequency_penalty": 1, "repetition_penalty": 1.3},
        SAMPLED | {"resume": [7, 8, 9]},
    ],
    ids=lambda options: ",".join(options),
)
@pytest.mark.parametrize("frames", [FrameRequest(), FrameRequest(tensors=[BRIDGE])], ids=["text", "states"])
def test_tokens_logits_and_a_talkers_frames_keep_their_bits(options, frames):
    def answer():
        reply = thinker.reply(PROMPT, frames=frames, **options)
        reply.grant(len(PROMPT) + 50)
        reply.end_credit()
        return thinker.run(reply)[0]

    thinker = LocalThinker(MINIMIND)
    thinker.tokenizer = Numerals()
    plain, steps = answer(), thinker.engine.load().steps
    speculate(thinker, Oracle([*PROMPT, *options.get("resume", ()), *plain.tokens]))
    assert_same_bits(answer(), plain)
    load = thinker.engine.load()
    assert 0 < load.accepted_tokens <= load.draft_tokens
    assert (load.steps < steps, load.blocks_used) == (True, 0)


@pytest.mark.parametrize("model", [DATA / "moe", *KINDS])
def test_experts_and_three_axis_positions_keep_their_bits(model):
    thinker, prompt = LocalThinker(tiny(model) if model in KINDS else model), random_prompt(20)
    plain = thinker.answer(prompt, **SAMPLED)
    speculate(thinker, Oracle(plain.keys))
    assert_same_bits(thinker.answer(prompt, **SAMPLED), plain)
    assert thinker.engine.load().accepted_tokens > 20


def test_the_prefix_cache_has_the_accepted_rows_and_no_rejected_one():
    thinker = LocalThinker(MINIMIND)
    keys = thinker.answer(PROMPT, **SAMPLED).keys
    plain = thinker.answer(keys, max_tokens=2)
    speculate(thinker, Oracle(keys))
    thinker.answer(PROMPT, **SAMPLED)
    again = thinker.answer(keys, max_tokens=2)
    assert_same_bits(again, plain)
    assert again.done.cached_tokens == (len(keys) - 1) // 16 * 16


def test_a_draft_ends_at_the_context():
    thinker, prompt = LocalThinker(MINIMIND), [7] * 505
    plain = thinker.answer(prompt, ignore_eos=True)
    speculate(thinker, Oracle(plain.keys))
    assert_same_bits(thinker.answer(prompt, ignore_eos=True), plain)


@pytest.mark.parametrize("card", [None, ReplayingBackend], ids=["cpu", "graphs"])
def test_a_draft_model_in_a_batch_that_is_preempted(tmp_path, card):
    """The model drafts for itself with the same noise, so a rejected token would show a wrong cache."""
    save_tiny(tmp_path)
    thinker = LocalThinker(tmp_path, card and card())

    def answers():
        jobs = [(random_prompt(length, length), SAMPLED | {"seed": length}) for length in (3, 17, 50, 50)]
        return [x.tokens for x in thinker.run(*(thinker.reply(prompt, **own) for prompt, own in jobs))]

    plain = answers()
    speculate(
        thinker,
        draft_model=thinker.family,
        kv_cache_memory_bytes=110_000 if card else 170_000,
        max_num_batched_tokens=24,
    )
    assert answers() == answers() == plain
    load = thinker.engine.load()
    assert load.preemptions > 0
    assert load.accepted_tokens == load.draft_tokens > 150
    assert not card or thinker.backend.graphs.replays > 100


def test_a_draft_model_that_is_always_wrong_is_seldom_asked(tmp_path):
    save_tiny(tmp_path / "large")
    save_tiny(tmp_path / "small", num_hidden_layers=1, hidden_size=32)
    thinker, options = LocalThinker(tmp_path / "large"), {"max_tokens": 200}
    plain = thinker.answer([5, 6], **options)
    speculate(thinker, draft_model=LocalThinker(tmp_path / "small").family)
    assert_same_bits(thinker.answer([5, 6], **options), plain)
    assert 20 < thinker.engine.load().drafts < 70


def test_a_batch_that_is_run_again_one_by_one_reads_no_other_requests_logits(tmp_path):
    save_tiny(tmp_path)
    thinker, prompts = LocalThinker(tmp_path), ([5, 6], [7, 8])
    plain = [thinker.answer(prompt, **SAMPLED).tokens for prompt in prompts]
    speculate(thinker, draft_model=thinker.family)
    run = thinker.engine.run
    thinker.engine.run = lambda spans: [run([span]) for span in spans]
    assert [x.tokens for x in thinker.run(*(thinker.reply(prompt, **SAMPLED) for prompt in prompts))] == plain


def test_nothing_is_drafted_where_rows_cost_as_much_as_steps(monkeypatch):
    monkeypatch.setattr(StepCosts, "estimates", lambda self, requests, most: range(1, most + 2))
    thinker = LocalThinker(MINIMIND)
    speculate(thinker, Oracle([]))
    thinker.answer(PROMPT)
    assert thinker.engine.load().drafts == 0


def test_real_weights_in_int8_quote_their_prompt_under_a_grammar_in_few_steps():
    thinker = LocalThinker(SMOL, quantization="int8")
    record = '{"name": "Ada Lovelace", "born": 1815, "city": "London", "field": "mathematics"}'
    prompt = thinker.tokenizer.encode_text(f"{record}\n{record}\n")
    form = Prompt(output_format=OutputFormat(json_schema='{"type": "object"}'))
    plain = thinker.answer(prompt, form=form, max_tokens=60)
    speculate(thinker, quantization="int8")
    assert_same_bits(thinker.answer(prompt, form=form, max_tokens=60), plain)
    assert plain.text == record
    assert thinker.engine.load().steps < len(plain.tokens) / 3


def test_the_keys_that_a_schema_forces_are_drafted_though_no_prompt_has_them():
    thinker = LocalThinker(SMOL, quantization="int8")
    keys = ["colour_of_the_front_door", "number_in_this_long_street", "has_any_garden_behind_it"]
    fields = {"type": "object", "properties": {key: {"type": "boolean"} for key in keys}, "required": keys}
    form = Prompt(
        output_format=OutputFormat(json_schema=json.dumps(fields | {"additionalProperties": False}))
    )
    prompt = thinker.tokenizer.encode_text("A house:\n")
    plain = thinker.answer(prompt, form=form, max_tokens=80)
    speculate(thinker, quantization="int8")
    assert_same_bits(thinker.answer(prompt, form=form, max_tokens=80), plain)
    assert list(json.loads(plain.text)) == keys
    assert thinker.engine.load().steps < 0.65 * len(plain.tokens)
