"""What all of Tutti's gRPC servers share: ports, health, reflection, request ids and errors."""

import asyncio
import contextlib
import ctypes
import os
import re
import socket
import sys
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Coroutine, Iterable
from contextvars import ContextVar
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from tutti import lifeline, logs, telemetry
from tutti.errors import InvalidRequestError, SetupError, TuttiError

M = TypeVar("M", bound=Message)
Context = grpc.aio.ServicerContext[Any, Any]

REQUEST_ID_KEY = "x-request-id"
# This health service reports SERVING whenever the process responds, even while it loads or drains.
LIVENESS = "liveness"

# Pings detect a peer whose host has vanished. Its streams would otherwise stay open until their deadlines.
KEEP_ALIVE = (
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    # gRPC uses this as the ping timeout, though its guide names the option above.
    ("grpc.http2.ping_timeout_ms", 20_000),
    # By default a stream that only receives sends two pings, and then no more.
    ("grpc.http2.max_pings_without_data", 0),
)
_SERVER_OPTIONS = (
    *KEEP_ALIVE,
    # By default a server disconnects a client that pings more than once in five minutes.
    ("grpc.http2.min_ping_interval_without_data_ms", 5000),
    ("grpc.keepalive_permit_without_calls", 1),
    # With port reuse on, a second server would silently take half of the calls.
    ("grpc.so_reuseport", 0),
)

# The call that the running task serves.
_context: ContextVar[Context] = ContextVar("context")

_MAX_ID_LENGTH = 128
_UNSAFE_IN_ID = re.compile(r"[^A-Za-z0-9._:/+=-]")


def run(main: Coroutine[Any, Any, None]) -> None:
    """Runs a server's main coroutine, on uvloop where there is one."""
    telemetry.opt_out()
    _keep_freed_memory()
    try:
        import uvloop
    except ImportError:
        asyncio.run(main)
    else:
        uvloop.run(main)


def _keep_freed_memory() -> None:
    """By default glibc maps new memory for each large message, which doubles the transfer time."""
    if sys.platform == "linux" and (set_option := getattr(ctypes.CDLL(None), "mallopt", None)):
        trim_threshold, mmap_threshold = -1, -3
        set_option(trim_threshold, 32 << 20)
        set_option(mmap_threshold, 16 << 20)


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def listen(host: str, port: int, flag: str = "--port") -> socket.socket:
    """A listening socket, or a one-line error. Port 0 takes any free one."""
    try:
        family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise SetupError(
            f"Cannot listen on {address(host, port)}: {reason}. Choose another {flag} or --host."
        ) from error


def free_port(host: str, port: int = 0, flag: str = "--port") -> int:
    """`port` if nothing listens on it, or any free port for 0."""
    with listen(host, port, flag) as probe:
        return int(probe.getsockname()[1])


class Server:
    """A gRPC server with health and reflection. Add servicers to `grpc`, then `start`."""

    def __init__(
        self,
        host: str,
        port: int,
        services: Iterable[str],
        flag: str = "--port",
        credentials: grpc.ServerCredentials | None = None,
    ) -> None:
        # gRPC's own error for a busy port is long and does not give the cause.
        self.address = address(host, free_port(host, port, flag))
        self.grpc = grpc.aio.server(options=_SERVER_OPTIONS)
        if credentials:
            self.grpc.add_secure_port(self.address, credentials)
        else:
            self.grpc.add_insecure_port(self.address)
        self._services = list(services)
        self._heartbeat: asyncio.Task[None] | None = None
        self._health = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.grpc)
        reflection.enable_server_reflection(
            [*self._services, health.SERVICE_NAME, reflection.SERVICE_NAME], self.grpc
        )

    async def start(self) -> None:
        await self.set_serving(False)
        await self._health.set(LIVENESS, health_pb2.HealthCheckResponse.SERVING)
        await self.grpc.start()

    async def set_serving(self, serving: bool) -> None:
        # The heartbeat starts only here, since loading a model can hold the GIL for a long time.
        if serving and not self._heartbeat:
            self._heartbeat = asyncio.create_task(lifeline.beat())
        answer = health_pb2.HealthCheckResponse
        for name in ("", *self._services):
            await self._health.set(name, answer.SERVING if serving else answer.NOT_SERVING)

    async def stop(self, grace_seconds: float) -> None:
        await self.set_serving(False)
        await self.grpc.stop(grace_seconds)


def request_id(given: str) -> str:
    """The id goes into headers and logs, so a caller's own is reduced to harmless characters."""
    return _UNSAFE_IN_ID.sub("_", given[:_MAX_ID_LENGTH]) or uuid.uuid4().hex


def headers_of(context: Context) -> dict[str, str]:
    return {name: value for name, value in context.invocation_metadata() or () if isinstance(value, str)}


def metadata_value(context: Context, key: str) -> str:
    return next((str(value) for name, value in context.invocation_metadata() or () if name == key), "")


@contextlib.asynccontextmanager
async def reporting_errors(context: Context, call_id: str = "") -> AsyncIterator[None]:
    """Ends the call with the status of any error raised inside."""
    _context.set(context)
    try:
        yield
    except Exception as error:
        if caller_left(context, error):
            return
        told = logs.for_caller(call_id, error)
        await context.abort(told.grpc_status, told.details(), told.metadata())


def caller_left(context: Context, error: BaseException) -> bool:
    """Whether `error` only means that the caller left while a message was being written."""
    return not isinstance(error, TuttiError) and (context.done() or isinstance(error, grpc.aio.InternalError))


async def write_all(context: Context, responses: AsyncGenerator[Any, None]) -> None:
    """Closes the generator at once if the caller leaves, which gRPC itself would do only later."""
    async with contextlib.aclosing(responses):
        async for response in responses:
            await context.write(response)


async def read_start(requests: AsyncIterator[Any], kind: type[M]) -> M:
    """The `start` that opens a stream."""
    return await start_of(await anext(requests, None), kind)


async def start_of(first: Any, kind: type[M]) -> M:
    """The same from a stream's first message, which is None if it has none."""
    if first is None:
        await _await_any_cancel()
    if first is None or first.WhichOneof("kind") != "start":
        raise InvalidRequestError(f"The first message must set `start`, a {kind.DESCRIPTOR.name}.")
    start: M = first.start
    return start


async def read_each(requests: AsyncIterator[Any], field: str) -> AsyncIterator[Any]:
    """`field` of each further message, all of which must set it."""
    async for request in requests:
        if (found := request.WhichOneof("kind")) != field:
            raise InvalidRequestError(f"Expected a message that sets `{field}`, but it sets `{found}`.")
        yield getattr(request, field)
    await _await_any_cancel()


async def _await_any_cancel() -> None:
    """grpc.aio ends a cancelled call's input as if it were complete, and cancels the task only afterwards.

    The cancellation is already queued, so it arrives before the result of one more read.
    """
    if context := _context.get(None):
        await context.read()
