"""Pictures through POST /v1/chat/completions, as vLLM-Omni's clients ask for them."""

import contextlib
import time
import uuid

from tutti.errors import InvalidRequestError
from tutti.v1.stage_pb2 import Notice
from tutti_gateway.api.rest.exchange import EVENT_STREAM, Exchange, json_response
from tutti_gateway.api.rest.fields import Fields, invalid
from tutti_gateway.api.rest.images import data_url, draw_all, read_drawing, warnings
from tutti_gateway.gateway import Gateway

# A larger body holds media, which no picture is drawn from. It is not parsed twice to find that out.
_LARGEST_BODY_BYTES = 256 << 10
# Chat clients send these with every request. They are about text, and there is none.
FOR_TEXT = ("temperature", "top_p", "max_tokens", "max_completion_tokens", "stream_options", "user")
# vLLM-Omni's clients name neither a model nor a modality, so these are all that tells their requests apart.
_ONLY_FOR_PICTURES = ("height", "width", "num_inference_steps", "num_outputs_per_prompt")


def wants_pictures(gateway: Gateway, body: bytes) -> bool:
    if "diffusion" not in gateway.stages.roles:
        return False
    if "thinker" not in gateway.stages.roles:
        return True
    if len(body) <= _LARGEST_BODY_BYTES:
        with contextlib.suppress(InvalidRequestError):  # Chat says what is wrong with it.
            asked = Fields.of_body(body)
            names_it = asked.get("model", str) == gateway.stages.known("diffusion").model != ""
            modalities = [item for item, _ in asked.items("modalities")]
            implies_it = not modalities and any(map(asked.holds, _ONLY_FOR_PICTURES))
            return names_it or implies_it or "image" in modalities
    return False


async def answer_with_pictures(gateway: Gateway, exchange: Exchange) -> None:
    body = Fields.of_body(exchange.body)
    request, stream = read_drawing(body, _last_words(body)), body.get("stream", bool)
    asked = [item for item, _ in body.items("modalities")]
    if asked and ("image" not in asked or "audio" in asked):
        raise invalid("modalities", 'must be ["image"] for the model that draws.', "unsupported_modality")
    body.skip(*FOR_TEXT)
    body.finish()
    notices: list[Notice] = []
    pictures = await draw_all(gateway, request, exchange, notices)
    parts = [{"type": "image_url", "image_url": {"url": data_url(x, request.format)}} for x in pictures]
    choice = {"index": 0, "delta" if stream else "message": {"role": "assistant", "content": parts}}
    answer = {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "created": int(time.time()),
        "model": request.model or gateway.stages.known("diffusion").model,
        "choices": [{**choice, "logprobs": None, "finish_reason": "stop"}],
        **warnings(notices),
    }
    if stream:
        await exchange.begin(EVENT_STREAM)
        await exchange.event({**answer, "object": "chat.completion.chunk", "modality": "image"})
        await exchange.end(b"data: [DONE]\n\n")
    else:
        usage = {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}
        await exchange.respond(json_response({**answer, "object": "chat.completion", "usage": usage}))


def _last_words(body: Fields) -> str:
    """The text of the user's last message."""
    turns = [
        turn for turn in (Fields(*item) for item in body.items("messages")) if turn.text("role") == "user"
    ]
    if not turns:
        raise invalid("messages", "has no message from the user. Send one that says what to draw.")
    if not turns[-1].holds("content", list):
        return turns[-1].text("content")
    parts = [Fields(*item) for item in turns[-1].items("content")]
    if any(part.text("type") != "text" for part in parts):
        raise invalid("messages", "may hold only text when a picture is asked for.", "unsupported_modality")
    return "\n".join(part.require("text", str) for part in parts)
