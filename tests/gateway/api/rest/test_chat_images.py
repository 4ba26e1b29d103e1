import pytest

from tests.gateway.scripted import Stage, gateway

ASKED = {"role": "user", "content": [{"type": "text", "text": "A wall"}]}


@pytest.mark.parametrize("content", [1, {"text": "a"}, ["a"], [{"type": "text", "text": {"value": "a"}}]])
async def test_only_the_users_last_message_is_read(content):
    odd = {"role": "user", "content": content}
    diffusion = Stage("diffusion")
    async with gateway(diffusion) as apis:
        accepted = await apis.chat({"messages": [odd, ASKED, {**odd, "role": "assistant"}]})
        refused = await apis.chat({"messages": [ASKED, odd]})
    assert accepted.is_success
    assert [start.prompt for start in diffusion.starts] == ["A wall"]
    assert refused.json()["error"]["param"].startswith("messages[1].content")
