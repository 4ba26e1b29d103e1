import tracemalloc

from tutti_gateway.api.schemas.base import validated
from tutti_gateway.api.schemas.chat import ChatRequest
from tutti_gateway.api.schemas.images import ImageRequest


def test_validation_does_not_copy_base64():
    data = "A" * (4 << 20)
    part = {"type": "input_audio", "input_audio": {"data": data}}
    tracemalloc.start()
    try:
        request = validated(ChatRequest.model_validate, {"messages": [{"role": "user", "content": [part]}]})
        assert tracemalloc.get_traced_memory()[1] < len(data) // 4
    finally:
        tracemalloc.stop()
    assert request.messages[0].content[0].input_audio.data is data


def test_a_hint_is_warned_of_unless_it_is_absent_or_neutral():
    def warned(**fields):
        return [x.message.split()[0] for x in ImageRequest(prompt="A wall", **fields).ignored_hints()]

    assert warned() == warned(quality="standard", style=None, partial_images=0) == []
    assert warned(quality="hd", style="vivid", partial_images=1) == ["quality", "style", "partial_images"]
