"""Sends the batch lines concurrently, and records each result as it arrives."""

import asyncio
import base64
import contextlib
import random
import time
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import httpx

from tutti.batch.attach import Attached
from tutti.batch.results import Results, fingerprint
from tutti.batch.rows import Row, with_defaults
from tutti.errors import SetupError, TuttiError, UnauthenticatedError, UnavailableError
from tutti.rest import CHAT, Json, answer_of, reaching, retry_after

# The files of all open requests together. The gateway and the thinker each hold a copy too.
_MOST_OPEN_BYTES = 512 << 20
# A request that crashes a stage also fails the others in flight. So after these tries, it is sent alone.
_SHARED_TRIES = 2
_POLL_SECONDS = 0.5
_PROBE_AFTER_SECONDS = 10
_PROBE_SECONDS = 60


@dataclass(frozen=True)
class Options:
    # Fields of a request, for the batch lines that do not set them.
    defaults: Json
    speaks: bool
    voice: str | None = None

    def body(self, row: Row) -> Json:
        body = with_defaults(row.body, self.defaults)
        if not self.speaks:
            body["modalities"] = ["text"]
            body.pop("audio", None)
        elif "audio" in str(body.setdefault("modalities", ["text", "audio"])):
            audio = body.get("audio", {})
            voice = {} if "voice" in body or "speaker" in body else {"voice": self.voice}
            body["audio"] = {**voice, **audio, "format": "wav"} if isinstance(audio, dict) else audio
        body.pop("stream_options", None)
        return body | {"stream": False, "include_timings": True}

    def fingerprint(self, row: Row, model: str, folder: Path) -> str:
        """Reads the batch line's files, which are relative to `folder`."""
        body = self.body(row)
        try:
            return fingerprint(body | {"model": model}, Attached(body, folder).digests())
        except TuttiError:
            return fingerprint(body | {"model": model}, [])


class Job:
    def __init__(
        self,
        client: httpx.AsyncClient,
        results: Results,
        options: Options,
        folder: Path,
        model: str,
        patience: float,
    ) -> None:
        """Paths are relative to `folder`. The job ends if the server is down or frozen for `patience` s."""
        self._client, self._results, self._options = client, results, options
        self._folder, self._model, self._patience = folder, model, patience
        self._open_bytes = 0
        self._served_at = time.monotonic()
        self._silent_polls = 0
        self._bytes_freed = asyncio.Condition()
        # First come, first served, or small requests would starve a large one.
        self._queue = asyncio.Lock()

    async def run(
        self, rows: Iterator[Row], concurrency: int, report: Callable[[Row, Json | TuttiError], None]
    ) -> None:
        """`report` gets each batch line's timings, or its error."""

        async def work() -> None:
            for row in rows:
                if not self._results.has(row.number):
                    report(row, await self._answer(row))

        try:
            async with asyncio.TaskGroup() as group:
                watchdog = group.create_task(self._watch())
                await asyncio.wait([group.create_task(work()) for _ in range(concurrency)])
                watchdog.cancel()
        except* TuttiError as errors:
            raise errors.exceptions[0] from None

    async def _watch(self) -> None:
        """Ends the job if the gateway answers nothing. A live one answers /health, however busy it is."""
        limit = self._patience or _PROBE_SECONDS
        poll = min(_POLL_SECONDS, limit / 8)
        probe = None
        try:
            # Polls are counted, not seconds, since this process may itself be suspended for a while.
            while (silence := self._silent_polls * poll) < limit:
                if silence >= min(_PROBE_AFTER_SECONDS, limit / 4) and (not probe or probe.done()):
                    probe = asyncio.create_task(self._is_healthy())
                await asyncio.sleep(poll)
                self._silent_polls += 1
        finally:
            if probe:
                probe.cancel()
        raise silent_server(limit)

    async def _is_healthy(self) -> bool:
        try:
            # The limit is for a connection that was lost without a word: the next probe opens another.
            response = await self._client.get("/health", timeout=_PROBE_SECONDS)
        except httpx.HTTPError:
            return False
        # A proxy answers these for a gateway that does not.
        if response.status_code not in (502, 504):
            self._silent_polls = 0
        # The status may be about another of the server's models.
        with contextlib.suppress(ValueError, LookupError, TypeError):
            health = response.json()
            own = [model for model in health["models"] if self._model in (model["id"], *model["aliases"])]
            return bool(own[0]["serving"]) and health["status"] != "draining"
        return response.is_success

    async def _answer(self, row: Row) -> Json | TuttiError:
        response = None
        try:
            if row.problem:
                raise TuttiError(row.problem, code="bad_row")
            body = {"model": self._model} | self._options.body(row) | row.unhashed
            request = await asyncio.to_thread(Attached, body, self._folder)
            # Computed first, so that a file that changes during the request does not count as answered.
            digest = await asyncio.to_thread(self._options.fingerprint, row, self._model, self._folder)
            response = await self._send(request)
            completion = answer_of(response)
        except (SetupError, UnauthenticatedError):
            raise  # Every other request would fail too.
        except TuttiError as error:
            failure = {"error": {"code": error.code, "message": error.message}}
            self._results.add(row, failure | _openai_fields(row, response, failure))
            return error
        self._record(row, completion, response, digest)
        timings: Json = completion["timings"]
        return timings

    def _record(self, row: Row, completion: Json, response: httpx.Response, digest: str) -> None:
        choice, *others = completion["choices"]
        message = choice["message"]
        sound = message.get("audio", {}).pop("data", None)
        optional = {
            "reasoning": message.get("reasoning_content"),
            "tool_calls": message.get("tool_calls"),
            "logprobs": choice.get("logprobs"),
            "other_choices": [other for other in others if other["index"]],
            "warnings": [
                *({"code": "not_sent", "message": message} for message in row.warnings),
                *completion.get("warnings", ()),
            ],
        }
        fields = {
            "text": message["content"] or "",
            "finish_reason": choice["finish_reason"],
            **{name: value for name, value in optional.items() if value},
            "usage": completion["usage"],
            "error": None,
            **_openai_fields(row, response, completion),
            "fingerprint": digest,
        }
        self._results.add(row, fields, None if sound is None else base64.b64decode(sound))

    async def _send(self, request: Attached) -> httpx.Response:
        # A request without files reserves one byte, so that it waits while another is sent alone.
        async with self._reserving(request.file_bytes + 1):
            for _ in range(_SHARED_TRIES):
                with contextlib.suppress(UnavailableError):
                    if (response := await self._post(request)).status_code not in (502, 503):
                        return response
                await self._until_healthy()
        async with self._reserving(_MOST_OPEN_BYTES):
            await self._until_healthy()
            return await self._post(request)

    async def _post(self, request: Attached) -> httpx.Response:
        content = await asyncio.to_thread(request.encode)
        refused_at = None
        while True:
            with reaching(self._client.base_url):
                response = await self._client.post(CHAT, content=content)
            self._silent_polls = 0
            if response.status_code != 429:
                self._served_at = time.monotonic()
                return response
            refused_at = refused_at or time.monotonic()
            if time.monotonic() - max(refused_at, self._served_at) > self._patience:
                raise SetupError(
                    f"The server has had no room for {self._patience:g} s. Later, the same command goes on."
                )
            # Jitter, so that requests that were refused together do not retry together.
            await asyncio.sleep(retry_after(response) * random.uniform(1, 1.5))

    async def _until_healthy(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._patience):
                while True:
                    await asyncio.sleep(_POLL_SECONDS)
                    if await self._is_healthy():
                        return
        raise SetupError(
            f"The server has been down for {self._patience:g} s. Once it is back, the same command goes on."
        )

    @contextlib.asynccontextmanager
    async def _reserving(self, size: int) -> AsyncIterator[None]:
        async with self._queue, self._bytes_freed:
            await self._bytes_freed.wait_for(lambda: self._open_bytes + size <= _MOST_OPEN_BYTES)
            self._open_bytes += size
        try:
            yield
        finally:
            async with self._bytes_freed:
                self._open_bytes -= size
                self._bytes_freed.notify_all()


def silent_server(seconds: float) -> SetupError:
    return SetupError(
        f"The server has answered nothing for {seconds:g} s, not even /health: it is down or frozen. "
        "Once it is back, the same command goes on."
    )


def _openai_fields(row: Row, response: httpx.Response | None, body: Json) -> Json:
    if not row.is_openai:
        return {}
    answer = response and {
        "status_code": response.status_code,
        "request_id": response.headers.get("x-request-id"),
        "body": body,
    }
    return {"response": answer}
