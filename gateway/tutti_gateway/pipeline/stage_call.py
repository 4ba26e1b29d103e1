"""One request's call to one stage, with failover to another replica."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

from google.protobuf.message import Message

from tutti import logs
from tutti.errors import TuttiError, UnavailableError
from tutti.v1.stage_pb2 import StageDone
from tutti_gateway.media.uploads import MediaPiece
from tutti_gateway.metrics import Hop, Metrics
from tutti_gateway.pipeline.call import Call
from tutti_gateway.pipeline.resume import RepeatFilter
from tutti_gateway.pipeline.stage_stream import StageStream
from tutti_gateway.routing.replica import Replica
from tutti_gateway.routing.stages import Stages

# The request itself may be what crashes the replicas, so it must not be tried on all of them.
_MAX_CRASHES = 2
_PROGRESS_SECONDS = 0.5


class StageCall:
    """If its replica fails, it opens a stream to another and calls `on_failover`, which must `begin` it.

    The stream opens at once, before `begin`. From then on, a replica that starts to drain waits for it.
    """

    def __init__(self, stages: Stages, metrics: Metrics, call: Call, replica: Replica, method: str) -> None:
        self.role = replica.role
        self.hop = Hop(metrics, "gateway", self.role)
        self.on_failover: Callable[[], None] | None = None
        self._stages, self._metrics, self._call, self._method = stages, metrics, call, method
        self._log_fields = call.stages.setdefault(self.role, {})
        # Kept, since another model may later take over the replica's address.
        self._info = replica.info
        self._repeats = RepeatFilter(self.role)
        # The replicas that have failed since the last response.
        self._failed: list[Replica] = []
        self._crashes = 0
        self._has_answered = False
        self._has_finished = False
        self.stream = self._open(replica)  # A failover replaces it, so do not keep it.

    def send_all(self, request: Sequence[Message | MediaPiece]) -> None:
        """Sends the whole input. After a failover, the same messages are sent again."""
        self.on_failover = lambda: self.send_all(request)
        self.stream.begin(request)
        self.stream.end_input()

    async def read(self) -> Any:
        """The next message. Callers stop at `done`, so the end of the stream is an error."""
        while True:
            stream = self.stream
            try:
                may_wait_for_load = not self._has_answered and stream.replica.info.unloaded
                response = await (self._read_during_load if may_wait_for_load else self._read)(stream)
            except TuttiError as error:
                if stream is self.stream:
                    self._fail_over(error)
                continue
            # Otherwise `reopen` was called meanwhile, and the new stream sends this response again.
            if stream is self.stream:
                self._has_answered = True
                self._failed.clear()
                if self._repeats.is_new(response):
                    return response

    async def accepted(self) -> Any:
        response = await self.read()
        if not response.HasField("accepted"):
            message = f"The {self.stream.replica} did not begin with `accepted`. Check its version."
            raise TuttiError(message, stage=self.role)
        return response.accepted

    def reopen(self) -> bool:
        """Opens a new stream, if any replica serves. The current replica is preferred, for its cache."""
        replica = self._stages.replacement(
            self._info, self._call.cache_keys, self._failed, self.stream.replica
        )
        if replica:
            self.stream.close()
            self._repeats.restart()
            self.stream = self._open(replica)
        return bool(replica)

    def finish(self, done: StageDone) -> None:
        """Counts and logs the stage's timings, unless it had finished once before."""
        self.stream.close()
        if not self._has_finished:
            self._has_finished = True
            self._metrics.stage_times.add(self.role, done)
            self._log_fields |= logs.timings(done)

    def close(self) -> None:
        """Cancels whatever the stage still does for this request."""
        self.on_failover = None  # Breaks a reference cycle that would keep the request's media in memory.
        self.stream.close()

    async def _read(self, stream: StageStream) -> Any:
        # A picture is of use only when whole. Other frames go to the next stage piece by piece.
        return await (stream.read_joined() if self.role == "diffusion" else stream.read())

    async def _read_during_load(self, stream: StageStream) -> Any:
        reading = asyncio.create_task(self._read(stream))
        try:
            while not reading.done():
                stream.replica.probe()
                await asyncio.wait([reading], timeout=_PROGRESS_SECONDS)
                if not reading.done() and self._call.on_loading and (loading := stream.replica.loading):
                    await self._call.on_loading(loading)
            return reading.result()
        finally:
            reading.cancel()

    def _open(self, replica: Replica) -> StageStream:
        self._log_fields["replica"] = replica.address
        replica.record_request(self._call.cache_keys)
        return StageStream(replica, self._method, self._call, self.hop)

    def _fail_over(self, error: TuttiError) -> None:
        if not isinstance(error, UnavailableError) or error.code != "stage_unavailable":
            raise error
        self._crashes += not self.stream.was_draining
        self._failed.append(self.stream.replica)
        if not self.on_failover or self._crashes > _MAX_CRASHES or not self.reopen():
            raise error
        self._log_fields["retries"] = self._log_fields.get("retries", 0) + 1
        self._metrics.retries.labels(self.role).inc()
        self.on_failover()
