"""One request's gRPC stream to one replica."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Sequence
from typing import Any

import grpc
from google.protobuf import descriptor_pool
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from tutti.call_status import SYNTHETIC_STATUS, ServerStatus
from tutti.errors import DeadlineError, TuttiError, UnavailableError, from_rpc_error, quoted
from tutti.pieces import join_frames
from tutti.priority import PRIORITY_KEY
from tutti.rpc import REQUEST_ID_KEY
from tutti.shutdown import DRAINING
from tutti.v1.tensor_pb2 import Frame
from tutti_gateway.media.uploads import MediaPiece
from tutti_gateway.metrics import Hop
from tutti_gateway.pipeline.byte_queue import ByteQueue
from tutti_gateway.pipeline.call import Call
from tutti_gateway.pipeline.validation import check_start_size
from tutti_gateway.routing.replica import Replica

# The thinker sends text and frames in one stream. Buffering this many bytes of frames for the next stage
# lets the text run thousands of tokens ahead of the speech.
_SEND_QUEUE_BYTES = 64 << 20
# gRPC's codes for a broken connection. A stage itself uses one only to refuse a call.
_LOST = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED, grpc.StatusCode.UNKNOWN)
_LOAD_FAILED = ("model_unavailable", "image_model_unavailable", "voice_unavailable")


class StageStream:
    """Writes from its own task, so that a stage that does not read blocks nothing else."""

    def __init__(self, replica: Replica, method_name: str, call: Call, hop: Hop) -> None:
        """Calls a method of the replica's service, such as "Think". Nothing is sent before `begin`."""
        service = descriptor_pool.Default().FindServiceByName(f"tutti.v1.{replica.role.title()}Service")
        method = service.methods_by_name[method_name]
        self.replica, self._hop = replica, hop
        self.was_draining = False
        self._send_queue: ByteQueue[tuple[bytes, Hop, float]] = ByteQueue(_SEND_QUEUE_BYTES)
        self._failure: TuttiError | None = None
        # It passes bytes, not messages, so that a frame can be forwarded without encoding it again.
        start: Any = replica.channel.stream_stream(f"/{service.full_name}/{method_name}")
        self._parse = GetMessageClass(method.output_type).FromString
        self._last = b""
        metadata = (REQUEST_ID_KEY, call.id), (PRIORITY_KEY, call.priority), *call.span.headers().items()
        self._stream = start(timeout=call.remaining(), metadata=metadata)
        self._status = ServerStatus(self._stream)
        # Unlike `read()`, the iterator still yields the messages that were in transit when a write failed.
        self._responses = aiter(self._stream)
        self._further: deque[Message] = deque()
        self._writer: asyncio.Task[None] | None = None
        replica.open_requests.add(self._fail)

    def begin(self, messages: Sequence[Message | MediaPiece]) -> None:
        """Sends the start message, and whatever else the stage must have first."""
        assert isinstance(messages[0], Message)
        check_start_size(messages[0])
        self._writer = asyncio.create_task(self._write(deque(messages)))

    async def send(self, message: bytes, hop: Hop) -> None:
        """Drops the message if the stage has finished."""
        await self._send_queue.put((message, hop, time.monotonic()), len(message))

    def frame_as(self, kind: Any, response: Any) -> bytes:
        """The frame of the response that was read last, serialized as a request of type `kind`."""
        if self._last[:1] != _tag(response.FRAME_FIELD_NUMBER):
            return bytes(kind(frame=response.frame).SerializeToString())
        # The two differ only in the field's number. This is one copy, where protobuf would make three.
        return b"".join((_tag(kind.FRAME_FIELD_NUMBER), memoryview(self._last)[1:]))

    def end_input(self) -> None:
        """Half-closes the stream, after all that was sent."""
        self._send_queue.close()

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
            # Another replica may group responses differently, and its repeats must still compare equal.
            response.ClearField("further")
            self._last = b""
        return response

    async def read_joined(self) -> Any:
        """Like `read`, but joins a frame that comes in pieces."""
        response = await self.read()

        async def pieces() -> AsyncIterator[Frame]:
            yield response.frame
            while True:
                yield (await self.read()).frame

        if response.frame.continues:
            await anext(join_frames(pieces()))  # It fills the first piece in place.
        return response

    def close(self) -> None:
        """Cancels whatever the stage still does for this request."""
        self.replica.open_requests.discard(self._fail)
        self._send_queue.close()
        self._stream.cancel()
        if self._writer:
            self._writer.cancel()

    def _fail(self, error: TuttiError) -> None:
        self._failure = error
        self.close()

    async def _write(self, messages: deque[Message | MediaPiece]) -> None:
        try:
            while messages:
                await self._write_one(messages.popleft().SerializeToString(), self._hop, time.monotonic())
            async for entry in self._send_queue:
                await self._write_one(*entry)
            await self._stream.done_writing()
        except (grpc.aio.AioRpcError, grpc.aio.InternalError, asyncio.InvalidStateError):
            pass  # The stage has ended the stream, and `read` tells how.
        finally:
            self._send_queue.close()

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
        if code in _LOST or status.details() == SYNTHETIC_STATUS:
            self.replica.probe()
            self.was_draining = error.code == DRAINING
            reason = (
                "is shutting down" if self.was_draining else f"went down ({quoted(status.details(), 100)})"
            )
            return UnavailableError(
                f"The {self.replica} {reason}. Try again once /health shows that it serves.",
                code="stage_unavailable",
            )
        if code == grpc.StatusCode.DEADLINE_EXCEEDED:
            return DeadlineError(f"The deadline passed at the {self.replica}. Allow more time, or ask less.")
        if error.http_status < 500:
            return error
        # The stage cannot send UNAVAILABLE for this, since that would mean that it is down.
        kind = UnavailableError if error.code in _LOAD_FAILED else TuttiError
        return kind(f"The {self.replica} failed: {error.message}", code=error.code)


def _tag(field: int) -> bytes:
    """Protobuf's one-byte tag for a message field whose number is under 16."""
    return bytes([field << 3 | 2])
