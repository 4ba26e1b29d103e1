"""Keeps apart the two kinds of request whose log-probabilities vLLM cannot compute in one batch.

If one request of a batch has `logprob_token_ids`, vLLM's sampler leaves out the likeliest tokens of all the
others. So these two kinds take turns, in the order of arrival. Any other request runs with both.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from tutti.v1.stage_pb2 import Sampling


class LogprobsGate:
    def __init__(self) -> None:
        self._queue = asyncio.Lock()
        self._is_empty = asyncio.Event()
        self._running = 0
        self._names_tokens = False

    @contextlib.asynccontextmanager
    async def admit(self, sampling: Sampling) -> AsyncIterator[None]:
        names_tokens = bool(sampling.logprob_token_ids)
        if not names_tokens and not sampling.logprobs:
            yield
            return
        async with self._queue:
            if self._running and names_tokens != self._names_tokens:
                await self._is_empty.wait()
            self._is_empty.clear()
            self._running, self._names_tokens = self._running + 1, names_tokens
        try:
            yield
        finally:
            self._running -= 1
            if not self._running:
                self._is_empty.set()
