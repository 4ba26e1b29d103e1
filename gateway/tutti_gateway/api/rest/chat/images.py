"""Image generation through POST /v1/chat/completions, as vLLM-Omni's clients ask for it."""

import contextlib

from tutti.errors import InvalidRequestError
from tutti_gateway.api.encoding import json_response, warnings_json
from tutti_gateway.api.rest.chat.reply_json import head_json
from tutti_gateway.api.rest.exchange import DONE_LINE, EVENT_STREAM, Exchange
from tutti_gateway.api.rest.images import data_url, draw_all, draw_request
from tutti_gateway.api.schemas.errors import invalid, missing
from tutti_gateway.api.schemas.images import ChatImageRequest, ChatRouting, PromptMessage
from tutti_gateway.gateway import Gateway

# A larger body holds media, which an image request cannot have. It is not parsed twice to find that out.
_LARGEST_BODY_BYTES = 256 << 10
# vLLM-Omni's clients name neither a model nor a modality, so only these fields identify their requests.
_ONLY_FOR_IMAGES = {"height", "width", "num_inference_steps", "num_outputs_per_prompt"}


def wants_images(gateway: Gateway, body: bytes) -> bool:
    drawing = [model for model in gateway.models.all if model.task == "images"]
    if not drawing:
        return False
    if not any(model.task == "chat" for model in gateway.models.all):
        return True
    if len(body) <= _LARGEST_BODY_BYTES:
        with contextlib.suppress(InvalidRequestError):  # The chat route reports the error.
            asked = ChatRouting.from_json(body)
            names_it = bool(asked.model) and any(asked.model in model.names for model in drawing)
            implies_it = not asked.modalities and not _ONLY_FOR_IMAGES.isdisjoint(asked.model_fields_set)
            return names_it or implies_it or "image" in asked.modalities
    return False


async def answer_chat_with_images(gateway: Gateway, exchange: Exchange) -> None:
    body = ChatImageRequest.from_json(exchange.body)
    request, stream = draw_request(body, _last_user_text(body.messages)), body.stream
    if body.modalities and ("image" not in body.modalities or "audio" in body.modalities):
        raise invalid("modalities", 'must be ["image"] for the model that draws.', "unsupported_modality")
    notices = body.ignored_hints()
    pictures = await draw_all(gateway, request, exchange, notices)
    parts = [{"type": "image_url", "image_url": {"url": data_url(x, request.format)}} for x in pictures]
    choice = {"index": 0, "delta" if stream else "message": {"role": "assistant", "content": parts}}
    answer = {
        **head_json("chatcmpl", request.model or gateway.models.find("", "images").name),
        "choices": [{**choice, "logprobs": None, "finish_reason": "stop"}],
        **warnings_json(notices),
    }
    if stream:
        await exchange.begin(EVENT_STREAM)
        await exchange.event({**answer, "object": "chat.completion.chunk", "modality": "image"})
        await exchange.end(DONE_LINE)
    else:
        usage = {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}
        await exchange.respond(json_response({**answer, "object": "chat.completion", "usage": usage}))


def _last_user_text(messages: list[PromptMessage]) -> str:
    last = max((n for n, message in enumerate(messages) if message.role == "user"), default=None)
    if last is None:
        raise invalid("messages", "has no message from the user. Send one that says what to draw.")
    if isinstance(content := messages[last].content, str):
        return content
    if any(part.type != "text" for part in content):
        raise invalid("messages", "may hold only text when a picture is asked for.", "unsupported_modality")
    if None in (texts := [part.text for part in content]):
        raise missing(f"messages[{last}].content[{texts.index(None)}].text")
    return "\n".join(map(str, texts))
