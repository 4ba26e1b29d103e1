"""Prompts of an exact length, and a client that times them as `tutti bench` does."""

import asyncio
import base64
import functools
import itertools
import json
import time

import httpx
import transformers

from benchmarks.report import peak_memory
from tutti.bench.load import at_concurrency
from tutti.bench.prompts import THINGS, natural_prompts
from tutti.catalogue import PRESETS
from tutti.rest import client_options

TOKENS = 64
SPEECH = {"modalities": ["text", "audio"], "audio": {"voice": "alloy", "format": "pcm16"}}
# The peers do not speculate, and a small model that must go on writing repeats itself.
PLAIN_DECODING = ("--speculative-config", "none")
_ASKED = ("Can you tell me something about {}?", "Why are {} important?", "How do {} work?")


@functools.cache
def tokenizer(model=PRESETS["compact"].checkpoint):
    return transformers.AutoTokenizer.from_pretrained(model, padding_side="left")


def said(content, role="user"):
    return {"role": role, "content": content}


def spoken(wav):
    sound = {"data": base64.b64encode(wav).decode(), "format": "wav"}
    return [{"type": "input_audio", "input_audio": sound}]


def spoken_questions():
    """WAV files of about 2 s, no two alike."""
    from tests.support.clips import question  # Not at the top: it imports Piper.

    for shift, (number, thing) in itertools.product(range(len(_ASKED)), enumerate(THINGS)):
        yield question(_ASKED[(number + shift) % len(_ASKED)].format(thing))


def prompts_of(tokens, seed=0):
    """Natural prompts that have so many tokens with the chat template. No two begin alike."""
    sentences = natural_prompts(seed)
    while True:
        yield _cut_to(tokens, sentences, tokenizer())


def conversations_of(tokens, model, seed=0):
    """The same, after a system message that begins with a new number, so not even the template is cached."""
    sentences = natural_prompts(seed)
    for number in itertools.count():
        system = said(f"{seed}{number} is the number of this chat.", "system")
        yield [system, said(_cut_to(tokens, sentences, tokenizer(model), system))]


def _cut_to(tokens, sentences, words, *before):
    around = len(words.apply_chat_template([*before, said("x")], add_generation_prompt=True)["input_ids"]) - 1
    text = " ".join(itertools.islice(sentences, tokens // 25 + 1))
    return words.decode(words.encode(text)[: tokens - around])


class Client:
    """Asks any server that speaks OpenAI's API, greedily, for replies of a set length."""

    def __init__(self, server):
        server.ready()
        self.start_up = time.monotonic() - server.started
        self.server, self._runner = server, asyncio.Runner()
        self._http = httpx.AsyncClient(**client_options(server.url, None))

    def costs(self):
        """Two cells of a table: the server's start-up, and its peak memory so far."""
        return f"{self.start_up:.1f} s | {peak_memory(self.server.popen.pid) / 1e9:.2f} GB"

    def send(self, conversations, tokens=TOKENS, clients=None, **options):
        """A measurement for each. Unless `clients` is fewer, all are sent at once."""
        bodies = [body(messages, tokens, **options) for messages in conversations]
        return self._runner.run(at_concurrency(self._http, bodies, clients or len(bodies)))

    def ask(self, conversations, tokens=TOKENS, clients=None, **options):
        """The same, for replies that must all be whole."""
        results = self.send(conversations, tokens, clients, **options)
        assert all((x.error, x.tokens) == (None, tokens) for x in results), results
        return results


def body(messages, tokens=TOKENS, **options):
    fields = {"stream": True, "stream_options": {"include_usage": True}, "temperature": 0}
    # llama.cpp has no `min_tokens`, but that is what its `ignore_eos` does.
    fields |= {"ignore_eos": True, "min_tokens": tokens, "max_tokens": tokens}
    return json.dumps({"messages": messages} | fields | options).encode()
