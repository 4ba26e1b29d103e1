"""Runs replies on vLLM. Its client has a thread of its own here, and its engine has its own processes."""

import asyncio
import dataclasses
import difflib
import logging
import os
import threading
import time
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from typing import Any, ClassVar, TypeAlias

import torch
from torch import Tensor
from vllm import AsyncEngineArgs, RequestOutput, exceptions
from vllm.config import KVTransferConfig
from vllm.platforms import current_platform
from vllm.v1.engine.async_llm import AsyncLLM

from tutti.errors import InvalidRequestError, SetupError, TuttiError, UnavailableError, quoted
from tutti.hub import ModelFiles
from tutti.v1 import tensor_pb2
from tutti.v1.stage_pb2 import StageLoad
from tutti.v1.thinker_pb2 import ThinkResponse
from tutti_runtime.engine.loop import Update
from tutti_runtime.stage.frames import from_wire
from tutti_runtime.stage.load_meter import meter
from tutti_thinker.family import ThinkerFamily
from tutti_thinker.grammar.constraint import Grammar
from tutti_thinker.output.reply import FRAME_ROWS, Reply
from tutti_thinker.vllm import states_connector
from tutti_thinker.vllm.arguments import engine_arguments, show_only
from tutti_thinker.vllm.logprobs_gate import LogprobsGate
from tutti_thinker.vllm.model_folder import model_folder, spare_rows
from tutti_thinker.vllm.multimodal import engine_input
from tutti_thinker.vllm.plugin import Sampler, sampling_params
from tutti_thinker.vllm.stat_logger import StatLogger
from tutti_thinker.vllm.watchdog import POLL_SECONDS

logger = logging.getLogger(__name__)

# New tokens, the next hidden states, or an error.
_Event: TypeAlias = RequestOutput | Tensor | Exception
_GRAMMAR_POLL_SECONDS = 0.002


class VllmEngine:
    needs_decoder: ClassVar[bool] = False

    def __init__(self, family: ThinkerFamily, files: ModelFiles) -> None:
        self._backend = family.backend
        self._readers: dict[str, Callable[[_Event], object]] = {}
        self._gate = LogprobsGate()
        self._stat_logger = StatLogger(self._receive_states)
        self._llm = _start_vllm(family, files, self._stat_logger)
        config = self._llm.vllm_config
        self.max_model_len: int = config.model_config.max_model_len - spare_rows(family)
        self.max_num_seqs: int = config.scheduler_config.max_num_seqs
        self._stat_logger.set_blocks(config.cache_config.num_gpu_blocks - 1)  # One is for padding.
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="vllm", daemon=True).start()
        threading.Thread(target=self._exit_with_vllm, name="vllm-watch", daemon=True).start()
        vocabulary = files.name, family.vocabulary_size, list(family.end_ids)
        loading = self._llm.collective_rpc("tutti_load_vocabulary", args=vocabulary)
        asyncio.run_coroutine_threadsafe(loading, self._loop).result()

    def start(self, warm_up: Reply) -> None:
        async def run() -> None:
            async for _ in self.stream(warm_up):
                pass

        asyncio.run(run())

    def load(self) -> StageLoad:
        return self._stat_logger.load

    async def stream(
        self, reply: Reply, updates: AsyncIterator[Update] | None = None
    ) -> AsyncGenerator[ThinkResponse, None]:
        """`updates` only bring credit, which no family that runs here waits for."""
        # vLLM cannot pause a request, so output for a slow client queues here: one context at most.
        events: asyncio.Queue[_Event] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def send(event: _Event) -> None:
            loop.call_soon_threadsafe(events.put_nowait, event)

        buffer = _StateBuffer(reply, self._backend.place)
        reply.settle(buffer.take)
        running = None
        if not reply.finished:
            running = asyncio.run_coroutine_threadsafe(self._generate(reply, send), self._loop)
        try:
            while True:
                messages, reply.outbox = reply.outbox, []
                for message in messages:
                    yield message
                if reply.finished:
                    return
                _apply(await events.get(), reply, buffer)
        finally:
            if running:
                running.cancel()

    # These three run on the client's thread.

    async def _generate(self, reply: Reply, send: Callable[[_Event], object]) -> None:
        name = uuid.uuid4().hex
        self._readers[name] = send
        try:
            params = sampling_params(reply, name)
            prompt = await asyncio.to_thread(engine_input, reply.prompt, reply.keys)
            if constraint := reply.sampling_state.constraint:
                await self._compile(name, constraint.grammar)
            async with self._gate.admit(reply.sampling_state.sampling):
                with meter.working():
                    async for output in self._llm.generate(prompt, params, name):
                        send(output)
            await asyncio.Future()  # The last step's states can follow its tokens. `stream` cancels this.
        except Exception as error:
            died = UnavailableError("vLLM's engine has died. Try again.")
            send(died if self._llm.errored else _as_tutti_error(error))
        finally:
            del self._readers[name]

    async def _compile(self, name: str, grammar: Grammar) -> None:
        """vLLM cannot hold a request back, so it is sent only once every worker has its grammar."""
        which = name, grammar.source, int(grammar.content)
        while not all(await self._llm.collective_rpc("tutti_grammar_is_ready", args=which)):
            await asyncio.sleep(_GRAMMAR_POLL_SECONDS)

    def _receive_states(self, name: str, rows: bytes) -> None:
        if send := self._readers.get(name):
            for part in from_wire(tensor_pb2.Tensor.FromString(rows)).split(FRAME_ROWS):
                send(part)

    def _exit_with_vllm(self) -> None:
        while not self._llm.errored:
            time.sleep(POLL_SECONDS)
        # Otherwise the stage would look healthy while every request failed.
        logger.error("vLLM's engine has died, so the stage ends")
        os._exit(1)


class _StateBuffer:
    """Hidden states that have arrived from vLLM. The reply takes them in order."""

    def __init__(self, reply: Reply, place: Callable[[Tensor], Tensor]) -> None:
        self.count = 0
        self._reply, self._place = reply, place
        self._rows: list[Tensor] = []

    def add(self, rows: Tensor) -> None:
        self._rows += rows.unbind()
        self.count += len(rows)

    def take(self, start: int, stop: int) -> Tensor:
        rows, self._rows = self._rows[: stop - start], self._rows[stop - start :]
        return self._reply.kept_rows(self._place(torch.stack(rows)), start, stop)


def _as_tutti_error(error: Exception) -> Exception:
    """vLLM has exception classes for a bad request and a full queue. Older versions lack them."""
    if isinstance(error, getattr(exceptions, "VLLMClientError", ())):
        return InvalidRequestError(f"vLLM refuses the request: {error}")
    if isinstance(error, getattr(exceptions, "GracefulHTTPError", ())):
        return UnavailableError(f"vLLM is full: {error}")
    return error


def _apply(event: _Event, reply: Reply, buffer: _StateBuffer) -> None:
    if isinstance(event, Exception):
        raise event
    if isinstance(event, Tensor):
        buffer.add(event)
    else:
        _write(event, reply)
    reply.computed = min(buffer.count, len(reply.keys))
    # The reply may end only after an output has reported the number of cached tokens.
    if reply.cached is not None or reply.computed < len(reply.keys):
        reply.settle(buffer.take)


def _write(output: RequestOutput, reply: Reply) -> None:
    reply.clock.mark_work(min(output.metrics.scheduled_ts, time.monotonic()))
    reply.cached = output.num_cached_tokens or 0
    (written,) = output.outputs
    for index, token in enumerate(written.token_ids):
        if reply.tokens_left:
            found = written.logprobs[index] if written.logprobs else {}
            best = sorted(((i, entry.logprob) for i, entry in found.items()), key=lambda pair: -pair[1])
            own = [(token, found[token].logprob)] if found else []
            sampling = reply.sampling_state.sampling
            named = [pair for pair in best if pair[0] in sampling.logprob_token_ids]
            reply.write(token, own + (named or best[: sampling.logprobs]))
    if output.finished and (reply.tokens_left or written.finish_reason not in ("stop", "length")):
        raise TuttiError(f"vLLM ended the reply early ({written.finish_reason}). See the thinker's log.")


def _start_vllm(family: ThinkerFamily, files: ModelFiles, stat_logger: StatLogger) -> AsyncLLM:
    backend = family.backend
    if current_platform.device_type != backend.device.type:
        raise SetupError(
            f"The thinker's device is {backend.device}, but the installed vLLM runs on "
            f"{current_platform.device_type or 'nothing here'}. "
            "Install its build for this device, or change --device."
        )
    if (length := backend.settings.max_model_len or 0) > family.sizes.max_positions:
        raise SetupError(
            f"--max-model-len is {length}, but the model reads {family.sizes.max_positions}. Lower it."
        )
    arguments = engine_arguments(backend, spare_rows(family))
    known = [field.name for field in dataclasses.fields(AsyncEngineArgs)]
    if "device_ids" in arguments and "device_ids" not in known:  # vLLM 0.23
        show_only(arguments.pop("device_ids"), current_platform.device_control_env_var)
    _check_names(arguments, known)
    if family.states_name:
        arguments["kv_transfer_config"] = KVTransferConfig(
            kv_connector=states_connector.StatesConnector.__name__,
            kv_connector_module_path=states_connector.__name__,
            kv_role="kv_producer",
        )
    try:
        given = AsyncEngineArgs(str(model_folder(family, files)), logits_processors=[Sampler], **arguments)
        return AsyncLLM.from_engine_args(given, stat_loggers=[lambda *_: stat_logger])
    except (ValueError, TypeError, RuntimeError) as error:
        reason = " ".join(str(error).split())[:400].rstrip(".")
        raise SetupError(
            f"vLLM could not start ({reason}). Mend what it names, here or in its log above."
        ) from error


def _check_names(arguments: dict[str, Any], known: list[str]) -> None:
    for name in arguments.keys() - known:
        near = difflib.get_close_matches(name, known, 1)
        remedy = f"Did you mean {near[0]!r}?" if near else "Leave it out of --engine-args."
        raise SetupError(f"vLLM has no engine argument {quoted(name)}. {remedy}")
