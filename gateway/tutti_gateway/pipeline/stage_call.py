"""One request's part in one stage, on whichever replica takes it."""

from collections.abc import Callable, Sequence
from typing import Any

from google.protobuf.message import Message

from tutti import logs
from tutti.errors import TuttiError, UnavailableError
from tutti.v1 import code2wav_pb2, diffusion_pb2, talker_pb2, thinker_pb2
from tutti.v1.stage_pb2 import StageDone
from tutti_gateway.metrics import Hop, Metrics
from tutti_gateway.pipeline.call import Call
from tutti_gateway.pipeline.resume import RepeatFilter
from tutti_gateway.pipeline.stage_stream import StageStream
from tutti_gateway.routing.replica import Replica
from tutti_gateway.routing.stages import Stages

_SERVICES = {
    "thinker": thinker_pb2,
    "talker": talker_pb2,
    "code2wav": code2wav_pb2,
    "diffusion": diffusion_pb2,
}

# The request itself may be what kills them, so it must not be offered to all.
_MAX_DEATHS = 2


class StageCall:
    """When its replica is lost, it opens a stream to another and calls `on_move`, which must `begin` again.

    The stream opens at once, before `begin`. A replica that starts to drain waits for it from then on.
    """

    def __init__(self, stages: Stages, metrics: Metrics, call: Call, replica: Replica, method: str) -> None:
        self.role = replica.role
        self.hop = Hop(metrics, "gateway", self.role)
        self.on_move: Callable[[], None] | None = None
        self._stages, self._metrics, self._call = stages, metrics, call
        (service,) = _SERVICES[self.role].DESCRIPTOR.services_by_name.values()
        self._method = service.methods_by_name[method]
        self._facts = call.stages.setdefault(self.role, {})
        # What the replica said of itself then. Its address may since have gone to another model.
        self._info = replica.info
        self._repeats = RepeatFilter(self.role)
        # Those that failed it since it last had an answer.
        self._failed: list[Replica] = []
        self._deaths = 0
        self._has_finished = False
        self._link = self._open(replica)

    def ask(self, request: Sequence[Message]) -> None:
        """For a stage that reads nothing further. Another replica is simply asked the same."""
        self.on_move = lambda: self.ask(request)
        self.begin(request)
        self.end_input()

    def begin(self, opening: Sequence[Message]) -> None:
        """Sends the start message, and whatever else the stage must have first."""
        self._link.begin(opening, self.hop)

    async def send(self, message: bytes, hop: Hop) -> None:
        """Drops the message if the stage has finished, or is lost."""
        await self._link.send(message, hop)

    def frame_as(self, kind: Any, response: Any) -> bytes:
        return self._link.frame_as(kind, response)

    def end_input(self) -> None:
        self._link.end_input()

    async def read(self) -> Any:
        """The next message. Callers stop at `done`, so the end of the stream is an error."""
        while True:
            link = self._link
            try:
                response = await link.read()
            except TuttiError as error:
                if link is self._link:
                    self._move(error)
                continue
            # Otherwise `reopen` came in between, and the new stream gives this again.
            if link is self._link:
                self._failed.clear()
                if self._repeats.is_new(response):
                    return response

    async def accepted(self) -> Any:
        response = await self.read()
        if not response.HasField("accepted"):
            message = f"The {self._link.replica} did not begin with `accepted`. Check its version."
            raise TuttiError(message, stage=self.role)
        return response.accepted

    def reopen(self) -> bool:
        """Takes a new stream, if any replica serves. Its own comes first, since that has it cached."""
        replica = self._stages.substitute(self._info, self._call.cache_keys, self._failed, self._link.replica)
        if replica:
            self._link.close()
            self._repeats.start_over()
            self._link = self._open(replica)
        return bool(replica)

    def finish(self, done: StageDone) -> None:
        """Counts and logs what the stage said last, unless it had finished once before."""
        self._link.close()
        if not self._has_finished:
            self._has_finished = True
            self._metrics.stage_times.add(self.role, done)
            self._facts |= logs.timings(done)

    def close(self) -> None:
        """Cancels whatever the stage still does for this request."""
        self.on_move = None  # It holds the request's media in a cycle, which only a full collection frees.
        self._link.close()

    def _open(self, replica: Replica) -> StageStream:
        self._facts["replica"] = replica.address
        replica.note_request(self._call.cache_keys)
        return StageStream(replica, self._method, self._call)

    def _move(self, error: TuttiError) -> None:
        if not isinstance(error, UnavailableError) or error.code != "stage_unavailable":
            raise error
        self._deaths += not self._link.met_drain
        self._failed.append(self._link.replica)
        if not self.on_move or self._deaths > _MAX_DEATHS or not self.reopen():
            raise error
        self._facts["retries"] = self._facts.get("retries", 0) + 1
        self._metrics.retries.labels(self.role).inc()
        self.on_move()
