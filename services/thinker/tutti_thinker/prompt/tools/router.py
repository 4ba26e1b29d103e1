"""Chooses a tool, or none, for a model whose chat template knows no tools.

A small model that is shown functions neither calls them nor answers well. But it can name a request's topic,
so each tool gets one, and a prompt of its own asks for the topic's first token. That prompt is the same in
every turn but for its last message, so the prefix cache holds nearly all of it.
"""

import itertools
import re
from collections.abc import Awaitable, Callable, Sequence

from tutti.v1.prompt_pb2 import TOOL_MODE_NONE, TOOL_MODE_REQUIRED, Message, Part, Prompt
from tutti.v1.stage_pb2 import MODALITY_AUDIO, Sampling
from tutti.v1.thinker_pb2 import ThinkStart
from tutti_thinker.prompt.tokenizer import ChatTokenizer
from tutti_thinker.prompt.tools.choice import Tool, callable_tools
from tutti_thinker.prompt.tools.plain import name_words

# A tool's topic competes with its own synonyms, so it gets this much on its logit.
_TOPIC_BIAS, _FORCED_BIAS = 1.5, 100
_DESCRIPTION_CHARACTERS, _REQUEST_CHARACTERS = 160, 600
_OTHER_TOPICS = {
    "Hello, how are you?": "greeting",
    "What is the largest ocean?": "geography",
    "Tell me a joke.": "jokes",
    "Explain how plants grow.": "science",
    "Who painted the Mona Lisa?": "art",
    "How do I bake bread?": "cooking",
}
# Words of a function's name that say nothing of its topic.
_EMPTY_WORDS = re.compile(
    "get|set|fetch|find|look|lookup|up|check|read|show|list|make|create|start|run|send|play|tell|book|do|"
    "current|my|the|a|an|for|by|of|to|tool|function|api"
)


def needs_routing(prompt: Prompt, tokenizer: ChatTokenizer) -> bool:
    return tokenizer.call_format is None and bool(prompt.messages) and bool(callable_tools(prompt))


async def route(
    prompt: Prompt, tokenizer: ChatTokenizer, first_token: Callable[[ThinkStart], Awaitable[int]]
) -> None:
    """Turns the prompt's `tool_choice` into a forced call or into none."""
    tools, choice = callable_tools(prompt), prompt.tool_choice
    is_forced, last = choice.mode == TOOL_MODE_REQUIRED, prompt.messages[-1]
    if last.role == "user" and not (is_forced and len(tools) == 1):
        firsts = [_first_ids(_topic(tool), tokenizer) for tool in tools]
        bias = dict.fromkeys(itertools.chain(*firsts), _FORCED_BIAS if is_forced else _TOPIC_BIAS)
        sampling = Sampling(temperature=0, repetition_penalty=1, max_tokens=1, logit_bias=bias)
        token = await first_token(ThinkStart(prompt=_topic_prompt(tools, last), sampling=sampling))
        if names := [tool.name for tool, ids in zip(tools, firsts, strict=True) if token in ids]:
            choice.mode, choice.names[:] = TOOL_MODE_REQUIRED, names
    elif is_forced and (unused := _not_yet_called(tools, prompt.messages)):
        choice.names[:] = unused  # Or a small model repeats its call for as long as an agent lets it.
    if choice.mode != TOOL_MODE_REQUIRED:
        choice.mode = TOOL_MODE_NONE


def _not_yet_called(tools: Sequence[Tool], messages: Sequence[Message]) -> list[str]:
    since_request = itertools.takewhile(lambda message: message.role != "user", reversed(messages))
    called = {call.name for message in since_request for call in message.tool_calls}
    return [tool.name for tool in tools if tool.name not in called]


def _topic(tool: Tool) -> str:
    words = name_words(tool.name)
    return " ".join([word for word in words if not _EMPTY_WORDS.fullmatch(word)] or words)


def _first_ids(topic: str, tokenizer: ChatTokenizer) -> list[int]:
    """After "Assistant:", a reply begins with a space."""
    texts = (topic, f" {topic}") if tokenizer.drops_first_space else (topic,)
    firsts = (tokenizer.encode_text(text)[0] for text in texts)
    return [token for token in firsts if tokenizer.token_bytes(token).strip()]


def _topic_prompt(tools: Sequence[Tool], request: Message) -> Prompt:
    topics = [_topic(tool) for tool in tools]
    stems = {topic[:4] for topic in topics}
    others = [pair for pair in _OTHER_TOPICS.items() if pair[1][:4] not in stems]
    described = [(_summary(tool), _topic(tool)) for tool in tools if tool.description.strip()]
    named = [(f"Can you {' '.join(name_words(tool.name))}?", _topic(tool)) for tool in tools]
    examples = filter(None, itertools.chain(*itertools.zip_longest(others, described + named)))
    listed = ", ".join(dict.fromkeys([*topics, *(topic for _, topic in others), "other"]))
    prompt = Prompt(reasoning_effort="none")
    prompt.messages.add(role="system").parts.add(text=f"Name the topic of each request. Topics: {listed}.")
    for example, topic in examples:
        prompt.messages.add(role="user").parts.add(text=example)
        prompt.messages.add(role="assistant").parts.add(text=topic)
    parts = [
        part if part.media.modality == MODALITY_AUDIO else Part(text=part.text[-_REQUEST_CHARACTERS:])
        for part in request.parts
    ]
    prompt.messages.add(role="user", parts=parts)
    return prompt


def _summary(tool: Tool) -> str:
    return re.split(r"(?<=\.)\s|\n", tool.description.strip(), maxsplit=1)[0][:_DESCRIPTION_CHARACTERS]
