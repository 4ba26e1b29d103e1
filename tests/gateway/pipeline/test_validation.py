"""A thinker of an earlier release would ignore a newer demand without a word."""

import pytest

from tests.gateway.scripted import QUESTION, Stage, gateway

TOOLS = [{"type": "function", "function": {"name": "ring"}}]


@pytest.mark.parametrize(
    "demand",
    [
        {"response_format": {"type": "json_object"}},
        {"tool_choice": "required", "tools": TOOLS},
        {"min_p": 0.1},
        {"logit_bias": {"5": 1}},
    ],
)
async def test_it_is_refused_while_any_replica_is_too_old(demand):
    thinkers = Stage("thinker"), Stage("thinker", constrains_output=False)
    async with gateway(*thinkers) as apis:
        response = await apis.chat(QUESTION | demand)
    assert (response.status_code, response.json()["error"]["param"]) == (400, next(iter(demand)))
    assert not any(thinker.starts for thinker in thinkers)


@pytest.mark.parametrize(("choice", "tools_sent"), [("auto", 1), ("none", 0)])
async def test_what_an_old_thinker_can_do_is_still_served(choice, tools_sent):
    async with gateway(thinker := Stage("thinker", constrains_output=False)) as apis:
        response = await apis.chat(QUESTION | {"tools": TOOLS, "tool_choice": choice})
    assert (response.status_code, len(thinker.starts[0].prompt.tools)) == (200, tools_sent)
