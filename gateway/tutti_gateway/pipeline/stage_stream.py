"""One request's stream to one replica."""

import asyncio
import functools
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor as Method
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from tutti.errors import (
    DeadlineError,
    InvalidRequestError,
    TuttiError,
    UnavailableError,
    from_rpc_error,
    quoted,
)
from tutti.rpc import REQUEST_ID_KEY
from tutti.shutdown import DRAINING
from tutti_gateway.metrics import Hop
from tutti_gateway.pipeline.byte_queue import ByteQueue
from tutti_gateway.pipeline.call import Call
from tutti_gateway.routing.replica import Replica

_MAX_MESSAGE_BYTES = 4 << 20
# A stage gives text and frames in one stream. This much room for frames that the next stage has not read
# yet lets the text run thousands of tokens ahead of the speech.
_OUTBOX_BYTES = 64 << 20
_MADE_UP_STATUS = "Internal error from Core"
_STATUS_SECONDS, _STATUS_POLL_SECONDS = 1, 0.005
# What gRPC makes of a broken connection. A stage's own errors have other codes, but for its refusals.
_LOST = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED, grpc.StatusCode.UNKNOWN)


class StageStream:
    """Writes from its own task, so that a stage that does not read holds up nothing else."""

    def __init__(self, replica: Replica, method: Method, call: Call) -> None:
        """Calls the method. Nothing is sent before `begin`."""
        self.replica = replica
        self.met_drain = False
        self._outbox: ByteQueue[tuple[bytes, Hop, float]] = ByteQueue(_OUTBOX_BYTES)
        self._failure: TuttiError | None = None
        # It passes bytes, not messages, so that a frame can go on as it came.
        start: Any = replica.channel.stream_stream(f"/{method.containing_service.full_name}/{method.name}")
        self._parse = GetMessageClass(method.output_type).FromString
        self._last = b""
        self._stream = start(timeout=call.remaining(), metadata=((REQUEST_ID_KEY, call.id),))
        self._status = _TrueStatus(self._stream)
        # Unlike `read()`, the iterator still gives the messages that were on their way when a write failed.
        self._responses = aiter(self._stream)
        self._further: deque[Message] = deque()
        self._writer: asyncio.Task[None] | None = None
        replica.open_requests.add(self._fail)

    def begin(self, opening: Sequence[Message], hop: Hop) -> None:
        """Sends the start message, and whatever else the stage must have first."""
        _check_size(opening[0])
        self._writer = asyncio.create_task(self._write(deque(opening), hop))

    async def send(self, message: bytes, hop: Hop) -> None:
        """Drops the message if the stage has finished."""
        await self._outbox.put((message, hop, time.monotonic()), len(message))

    def frame_as(self, kind: Any, response: Any) -> bytes:
        """The frame of the response that was read last, as a request of that kind."""
        if self._last[:1] != _tag(response.FRAME_FIELD_NUMBER):
            return bytes(kind(frame=response.frame).SerializeToString())
        # The two differ only in the field's number. This is one copy, where protobuf would make three.
        return b"".join((_tag(kind.FRAME_FIELD_NUMBER), memoryview(self._last)[1:]))

    def end_input(self) -> None:
        """Half-closes the stream, after all that was sent."""
        self._outbox.close()

    async def read(self) -> Any:
        """The next message. Callers stop at `done`, so the end of the stream is an error."""
        if self._further:
            return self._further.popleft()
        try:
            data = await anext(self._responses, None)
        except grpc.aio.AioRpcError:
            failure = self._explained(await self._status.get())
            failure.stage = self.replica.role
            raise failure from None
        except asyncio.CancelledError:
            # gRPC raises this for a cancelled stream too, in a task that nobody has cancelled.
            task = asyncio.current_task()
            if task and task.cancelling():
                raise
            raise self._failure or self._ended_early() from None
        if data is None:
            raise self._ended_early()
        self.replica.last_message_at = time.monotonic()
        response, self._last = self._parse(data), data
        if further := getattr(response, "further", None):
            self._further += further
            # Another replica may group them otherwise, and its repeats must still be equal.
            response.ClearField("further")
            self._last = b""
        return response

    def close(self) -> None:
        """Cancels whatever the stage still does for this request."""
        self.replica.open_requests.discard(self._fail)
        self._outbox.close()
        self._stream.cancel()
        if self._writer:
            self._writer.cancel()

    def _fail(self, error: TuttiError) -> None:
        self._failure = error
        self.close()

    async def _write(self, opening: deque[Message], hop: Hop) -> None:
        try:
            while opening:
                await self._write_one(opening.popleft().SerializeToString(), hop, time.monotonic())
            async for entry in self._outbox:
                await self._write_one(*entry)
            await self._stream.done_writing()
        except (grpc.aio.AioRpcError, grpc.aio.InternalError, asyncio.InvalidStateError):
            pass  # The stage has ended the stream, and `read` tells how.
        finally:
            self._outbox.close()

    async def _write_one(self, message: bytes, hop: Hop, held_since: float) -> None:
        await self._stream.write(message)
        hop.add(len(message), held_since)

    def _ended_early(self) -> TuttiError:
        message = f"The {self.replica} ended its stream before it was done. See its log."
        return TuttiError(message, stage=self.replica.role)

    def _explained(self, status: grpc.aio.AioRpcError) -> TuttiError:
        code, error = status.code(), from_rpc_error(status)
        if code == grpc.StatusCode.OK:
            return self._ended_early()
        if code in _LOST or status.details() == _MADE_UP_STATUS:
            self.replica.probe()
            self.met_drain = error.code == DRAINING
            fate = "is shutting down" if self.met_drain else f"went down ({quoted(status.details(), 100)})"
            return UnavailableError(
                f"The {self.replica} {fate}. Try again once /health shows that it serves.",
                code="stage_unavailable",
            )
        if code == grpc.StatusCode.DEADLINE_EXCEEDED:
            return DeadlineError(f"The deadline passed at the {self.replica}. Allow more time, or ask less.")
        if error.http_status < 500:
            return error
        return TuttiError(f"The {self.replica} failed: {error.message}", code=error.code)


def _tag(field: int) -> bytes:
    """What precedes a message in a field whose number is under 16."""
    return bytes([field << 3 | 2])


class _TrueStatus:
    """The status that the stage itself gave.

    When a write meets a stream that has just ended, grpc.aio makes up a status, which may come before the
    true one or overwrite it (https://github.com/grpc/grpc/issues/36066). A done callback sees only the first.
    """

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._first: list[grpc.aio.AioRpcError] = []
        stream.add_done_callback(functools.partial(_keep_at_once, self._first))

    async def get(self) -> grpc.aio.AioRpcError:
        status = next(iter(self._first), None) or await _status_of(self._stream)
        for _ in range(round(_STATUS_SECONDS / _STATUS_POLL_SECONDS)):
            if status.details() != _MADE_UP_STATUS:
                break
            await asyncio.sleep(_STATUS_POLL_SECONDS)
            status = await _status_of(self._stream)
        return status


def _keep_at_once(kept: list[grpc.aio.AioRpcError], stream: Any) -> None:
    # A task would run too late. The getters of a finished call never suspend, so one step runs them all.
    try:
        _status_of(stream).send(None)
    except StopIteration as result:
        kept.append(result.value)


async def _status_of(stream: Any) -> grpc.aio.AioRpcError:
    code, metadata = await stream.code(), await stream.trailing_metadata()
    return grpc.aio.AioRpcError(code, grpc.aio.Metadata(), metadata, await stream.details())


def _check_size(start: Message) -> None:
    if (size := start.ByteSize()) > _MAX_MESSAGE_BYTES:
        raise InvalidRequestError(
            f"The prompt is too long: without its media it has {size} bytes, and the limit is "
            f"{_MAX_MESSAGE_BYTES}. Shorten it.",
            param="messages",
            code="context_length_exceeded",
        )
