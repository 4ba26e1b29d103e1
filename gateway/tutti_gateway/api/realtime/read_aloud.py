"""Responses that use Realtime as TTS, as the default voice of OpenAI's Agents SDK does.

The API has no field for this, so such clients ask in their instructions. A model may answer the text
instead, or change it. So the text goes to the talker as it is, and a warning says so.
"""

import re
from collections.abc import Sequence

from tutti.sound import BYTES_PER_MS
from tutti.v1.gateway_pb2 import ChatResponse, SpeakRequest
from tutti.v1.stage_pb2 import Notice
from tutti.v1.thinker_pb2 import TextDelta
from tutti_gateway.api.realtime.items import Item
from tutti_gateway.api.realtime.options import Options
from tutti_gateway.api.realtime.session_tasks import SessionTasks
from tutti_gateway.pipeline.byte_queue import ByteQueue

# The command is the first sentence, and may ask for nothing else. "When asked, read the number back
# verbatim" and "Repeat the user's text verbatim. Then answer it" are for the model.
_VERB = r"\s*(?:please )?(?:read|say|speak|repeat|recite)"
_MANNER = r"(?:,? (?:aloud|out loud|out|back))*+"
_EXACTLY = rf"{_MANNER},? (?:verbatim|word[ -]for[ -]word|exactly(?: as (?:written|given|it is))?){_MANNER}"
_USERS_TEXT = r"the (?:user(?:'s|\u2019s)? )?(?:text|message|input|words)"
_COMMAND = rf"{_VERB}{_MANNER} {_USERS_TEXT}{_EXACTLY}"
_READ_MESSAGE = re.compile(rf"{_COMMAND}(?:[.!\n](?!\s*+(?:then|after|next)\b)|\s*+\Z)", re.IGNORECASE)
# In a conversation, any later sentence could ask for an answer. So only a plain prohibition may follow.
_CONDITION = r"\b(?:unless|until|except|but|if|when|before|instead)\b"
_PROHIBITION = rf"(?:do not|don't|never|add no|say nothing)\b(?:(?!{_CONDITION})[^.!;:\n])*+"
_ONLY_READ_MESSAGE = re.compile(rf"{_COMMAND}(?:[.!\n]\s*+{_PROHIBITION})?[.!]?\s*+\Z", re.IGNORECASE)
_THIS = r" (?:this|the following)(?: text| words| sentence)?"
_READ_REST = re.compile(rf"{_VERB}(?:{_EXACTLY}(?:{_THIS})?|{_MANNER}{_THIS}{_EXACTLY}):", re.IGNORECASE)

_NOTICE = Notice(
    code="read_aloud",
    message="The instructions ask for a verbatim reading, so the text was spoken as it is. "
    "Any other instruction has no effect.",
)
# The last piece of a client's text may be only a line break or an emoji. The SDK fails if it gets no audio.
_SILENCE = bytes(50 * BYTES_PER_MS)


def text_to_read(options: Options, items: Sequence[Item]) -> str:
    """The text that a response must speak verbatim, or "" if the model should write the reply."""
    if not options.speaks or options.tool_choice not in ("auto", "none"):
        return ""
    if not items:
        # In a conversation, what follows the colon may be only the first of several instructions.
        command = _READ_REST.match(options.instructions) if options.is_standalone else None
        return options.instructions[command.end() :].strip() if command else ""
    last = items[-1]
    texts = [part for part in last.content if isinstance(part, str)]
    is_users_text = last.role == "user" and len(texts) == len(last.content)
    rule = _READ_MESSAGE if options.is_standalone and len(items) == 1 else _ONLY_READ_MESSAGE
    return "\n".join(texts) if is_users_text and rule.match(options.instructions) else ""


async def speak(text: str, options: Options, tasks: SessionTasks, output: ByteQueue[ChatResponse]) -> None:
    """Gives `output` the events of a reply that says `text`."""

    async def put(event: ChatResponse) -> None:
        await output.put(event, event.ByteSize())

    await put(ChatResponse(notice=_NOTICE))
    await put(ChatResponse(delta=TextDelta(text=text)))
    has_audio = False
    if text.strip():
        request = SpeakRequest(model=tasks.model.name, text=text, speech=options.speech_options())
        if options.seed is not None:
            request.speech.talker_sampling.seed = options.seed
        with tasks.request("speech") as call:
            async with tasks.gateway.speak(request, call) as events:
                async for event in events:
                    has_audio |= bool(event.audio)
                    await put(ChatResponse(**{field.name: value for field, value in event.ListFields()}))
    if not has_audio:
        await put(ChatResponse(audio=_SILENCE))
