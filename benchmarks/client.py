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
from tutti.bench.prompts import natural_prompts
from tutti.catalogue import PRESETS
from tutti.rest import client_options

TOKENS = 64
SPEECH = {"modalities": ["text", "audio"], "audio": {"voice": "alloy", "format": "pcm16"}}


@functools.cache
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(PRESETS["compact"].checkpoint, padding_side="left")


def said(content, role="user"):
    return {"role": role, "content": content}


def spoken(wav):
    sound = {"data": base64.b64encode(wav).decode(), "format": "wav"}
    return [{"type": "input_audio", "input_audio": sound}]


def prompts_of(tokens, seed=0):
    """Natural prompts that have so many tokens with the chat template. No two begin alike."""
    sentences, words = natural_prompts(seed), tokenizer()
    around = len(words.apply_chat_template([said("x")], add_generation_prompt=True)["input_ids"]) - 1
    while True:
        text = " ".join(itertools.islice(sentences, tokens // 25 + 1))
        yield words.decode(words.encode(text)[: tokens - around])


class Client:
    """Asks any server that speaks OpenAI's API, greedily, for replies of a set length."""

    def __init__(self, server):
        server.ready()
        self.start_up = time.monotonic() - server.started
        self._server, self._runner = server, asyncio.Runner()
        self._http = httpx.AsyncClient(**client_options(server.url, None))

    def costs(self):
        """Two cells of a table: the server's start-up, and its peak memory so far."""
        return f"{self.start_up:.1f} s | {peak_memory(self._server.popen.pid) / 1e9:.2f} GB"

    def ask(self, conversations, tokens=TOKENS, clients=None, **options):
        """A measurement for each. Unless `clients` is fewer, all are sent at once."""
        bodies = [body(messages, tokens, **options) for messages in conversations]
        results = self._runner.run(at_concurrency(self._http, bodies, clients or len(bodies)))
        assert all((x.error, x.tokens) == (None, tokens) for x in results), results
        return results


def body(messages, tokens=TOKENS, **options):
    fields = {"stream": True, "stream_options": {"include_usage": True}, "temperature": 0}
    # llama.cpp has no `min_tokens`, but that is what its `ignore_eos` does.
    fields |= {"ignore_eos": True, "min_tokens": tokens, "max_tokens": tokens}
    return json.dumps({"messages": messages} | fields | options).encode()
