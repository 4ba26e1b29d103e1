import tracemalloc

from tutti_gateway.api.schemas.base import validated
from tutti_gateway.api.schemas.text.chat import ChatRequest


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
