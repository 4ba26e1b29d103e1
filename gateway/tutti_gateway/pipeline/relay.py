"""One reply on its way through the stages. Each stage has a task that passes on what it gives."""

import asyncio
import functools
import time
from collections.abc import AsyncGenerator
from typing import Any

from tutti import pieces, tensors
from tutti.errors import UnavailableError
from tutti.v1.code2wav_pb2 import VocodeRequest, VocodeStart
from tutti.v1.gateway_pb2 import ChatResponse, ReplyDone
from tutti.v1.stage_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP, FINISH_REASON_TOOL_CALLS, StageDone
from tutti.v1.talker_pb2 import TalkRequest, TalkStart
from tutti.v1.tensor_pb2 import Frame
from tutti.v1.thinker_pb2 import Accepted, ThinkRequest, ThinkStart
from tutti_gateway.media.audio_encoder import StreamEncoder
from tutti_gateway.metrics import Hop, Metrics
from tutti_gateway.pipeline.byte_queue import ByteQueue
from tutti_gateway.pipeline.call import Call
from tutti_gateway.pipeline.playback import Playback
from tutti_gateway.pipeline.resume import FrameHistory, ResumeState
from tutti_gateway.pipeline.stage_call import StageCall
from tutti_gateway.routing.replica import Replica
from tutti_gateway.routing.stages import Stages

# About twenty seconds of PCM. A client that falls further behind slows its own stages.
_UNREAD_BYTES = 1 << 20
_PLACES = ("gateway", "thinker", "talker", "code2wav")
# Whose output each stage reads. The thinker's is credit.
_SOURCE = {"thinker": "talker", "talker": "thinker", "code2wav": "talker"}
_LOGGED = ("prompt_tokens", "audio_seconds", "first_text_seconds", "first_audio_seconds")


class Relay:
    """Open the stages that the reply needs, read `events`, and `close` it whatever happens."""

    def __init__(self, stages: Stages, metrics: Metrics, call: Call, seed: int) -> None:
        self.summary = ReplyDone(seed=seed, finish_reason=FINISH_REASON_STOP)
        self._stages = stages
        self._call = call
        self._metrics = metrics
        self._legs: dict[str, StageCall] = {}
        self._hops: dict[tuple[str, str], Hop] = {}
        self._dones: dict[str, StageDone] = {}
        self._events: ByteQueue[ChatResponse] = ByteQueue(_UNREAD_BYTES)
        self._playback = Playback()
        self._mark = ResumeState()
        self._gives_codes = False
        self._codes_given = 0
        self._audio_format = "pcm"
        # The tasks that follow the stages, once all have accepted.
        self._followers: asyncio.TaskGroup | None = None
        self._work: asyncio.Task[Exception | None] | None = None

    def open_thinker(self, replica: Replica) -> None:
        """`think` must follow."""
        self._open(replica, "Think")

    def think(self, start: ThinkStart) -> None:
        self._mark.set_prompt(start)
        self._begin("thinker")

    def open_talker(self, replica: Replica, start: TalkStart, gives_codes: bool = False) -> None:
        self._gives_codes, self._mark.talk = gives_codes, start
        self._mark.trails = {
            "thinker": FrameHistory(replica.info.takes),
            "talker": FrameHistory(replica.info.gives),
        }
        self._open(replica, "Talk")
        self._legs["talker"].begin(self._mark.opening("talker"))  # `think` or `say` follows.

    def open_code2wav(self, replica: Replica, start: VocodeStart, audio_format: str) -> None:
        self._audio_format, self._mark.vocode = audio_format, start
        self._open(replica, "Vocode")
        self._begin("code2wav")

    async def say(self, text: str) -> None:
        """Gives the talker all of its input, in place of a thinker."""
        self._mark.said.append(frame := Frame(text=text, ends_segment=True))
        await self._send("gateway", "talker", TalkRequest(frame=frame).SerializeToString())
        self._end_input("talker")

    async def events(self) -> AsyncGenerator[ChatResponse, None]:
        """`accepted` once every stage has, and `done` last. A failure is raised after what came before it."""
        self._work = asyncio.create_task(self._run())
        async for event in self._events:
            yield event
        if failure := await self._work:
            raise failure

    def close(self) -> None:
        if self._work:
            self._work.cancel()
        self._close_legs()
        self._call.log_fields |= {
            f.name: value for f, value in self.summary.ListFields() if f.name in _LOGGED
        }
        # A reply that was given up counts too: stutter is a reason to give up.
        if self.summary.audio_seconds:
            self._call.log_fields["underruns"] = self._playback.underruns
            self._metrics.spoken_replies.labels("stuttered" if self._playback.underruns else "smooth").inc()

    async def _run(self) -> Exception | None:
        try:
            await self._relay()
        except ExceptionGroup as group:
            return group.exceptions[0]
        finally:
            self._close_legs()
            self._events.close()
        return None

    async def _relay(self) -> None:
        async with asyncio.TaskGroup() as group:
            answers = {role: group.create_task(leg.accepted()) for role, leg in self._legs.items()}
        accepted = answers["thinker"].result() if "thinker" in answers else Accepted()
        self.summary.prompt_tokens = accepted.prompt_tokens
        await self._emit(ChatResponse(accepted=accepted))
        async with asyncio.TaskGroup() as self._followers:
            if "thinker" in answers:
                self._followers.create_task(self._follow_thinker())
            if "talker" in answers:
                self._followers.create_task(self._follow_talker())
            if "code2wav" in answers:
                self._followers.create_task(self._follow_code2wav(answers["code2wav"].result().sample_rate))
        await self._emit(ChatResponse(done=self._summed_up()))

    def _begin(self, role: str) -> None:
        self._legs[role].begin(self._mark.opening(role))
        if _SOURCE[role] in self._dones or _SOURCE[role] not in self._legs:
            self._end_input(role)

    def _resume(self, lost: str) -> None:
        """Takes the reply up on the replica that `lost` has moved to. Nothing in here may wait."""
        roles = self._to_start_over(lost)
        for role in roles:
            if role != lost and not self._legs[role].reopen():
                message = f"The {lost} was lost, and no {role} serves to take the reply up again. Ask again."
                raise UnavailableError(message, code="stage_unavailable", stage=role)
            trail = self._mark.trails.get(role)
            if trail and (trail.is_torn or role != roles[-1]):
                trail.start_over()
            if self._dones.pop(role, None) is not None and self._followers:
                self._followers.create_task(
                    self._follow_thinker() if role == "thinker" else self._follow_talker()
                )
        for role in roles:
            self._begin(role)

    def _to_start_over(self, lost: str) -> list[str]:
        """With it, the stages that must make its input again, and those that it left with half a frame."""
        chain, trails = [role for role in _PLACES if role in self._legs], self._mark.trails
        first = last = chain.index(lost)
        while first and trails[chain[first - 1]].messages and not trails[chain[first - 1]].is_kept:
            first -= 1
        while last + 1 < len(chain) and trails[chain[last]].is_torn and chain[last + 1] not in self._dones:
            last += 1
        return chain[first : last + 1]

    async def _follow_thinker(self) -> None:
        last_token_at = None
        while response := await self._read("thinker"):
            if response.HasField("delta"):
                now = self._own_seconds()
                if last_token_at is not None:
                    self._metrics.between_tokens.observe(max(now - last_token_at, 0))
                elif not self.summary.HasField("first_text_seconds"):
                    self.summary.first_text_seconds = self._call.elapsed()
                    self._metrics.first_token.observe(self.summary.first_text_seconds)
                last_token_at = now
                self._mark.think.resume_token_ids.append(response.delta.token_id)
                await self._deliver("thinker", ChatResponse(delta=response.delta))
            elif response.HasField("frame"):
                self._mark.trails["thinker"].add(response.frame)
                await self._send("thinker", "talker", self._legs["thinker"].frame_as(TalkRequest, response))
            elif response.HasField("notice"):
                await self._emit(ChatResponse(notice=response.notice))
        self._end_input("talker")

    async def _follow_talker(self) -> None:
        trail = self._mark.trails["talker"]
        while response := await self._read("talker"):
            if response.HasField("frame"):
                trail.add(response.frame)
                is_new = trail.messages > self._codes_given
                self._codes_given += is_new
                await self._send("talker", "code2wav", self._legs["talker"].frame_as(VocodeRequest, response))
                if self._gives_codes and is_new:
                    await self._deliver("talker", ChatResponse(codes=response.frame))
            elif response.HasField("credit"):
                self._mark.credit = response.credit
                await self._send(
                    "talker", "thinker", ThinkRequest(credit=response.credit).SerializeToString()
                )
            elif response.HasField("notice"):
                await self._emit(ChatResponse(notice=response.notice))
        self._end_input("thinker")
        self._end_input("code2wav")

    async def _follow_code2wav(self, sample_rate: int) -> None:
        encoder = await asyncio.to_thread(StreamEncoder, self._audio_format, sample_rate)
        while response := await self._read("code2wav"):
            if response.HasField("audio"):
                held_since = time.monotonic()
                samples = tensors.decode(response.audio.samples)
                self._mark.vocode.resume_sample += len(samples)
                self._count_speech(len(samples) / sample_rate)
                await self._emit_audio(await asyncio.to_thread(encoder.encode, samples))
                self._hop("code2wav", "gateway").add(response.ByteSize(), held_since)
            elif response.HasField("notice"):
                await self._emit(ChatResponse(notice=response.notice))
        await self._emit_audio(await asyncio.to_thread(encoder.finish))
        if self.summary.audio_seconds:
            self._metrics.real_time_factor.observe(self._own_seconds() / self.summary.audio_seconds)

    def _count_speech(self, seconds: float) -> None:
        self.summary.audio_seconds += seconds
        self._metrics.audio_seconds.inc(seconds)
        if seconds and (silence := self._playback.add(seconds, self._own_seconds())):
            self._metrics.underruns.inc()
            self._metrics.underrun_seconds.inc(silence)

    def _own_seconds(self) -> float:
        """The request's age without the time that its client kept it waiting, which is no stage's fault."""
        return self._call.elapsed() - self._events.full_seconds

    async def _emit_audio(self, data: bytes) -> None:
        if data and self.summary.audio_seconds and not self.summary.HasField("first_audio_seconds"):
            self.summary.first_audio_seconds = self._call.elapsed()
            self._metrics.first_audio.observe(self.summary.first_audio_seconds)
        for start in range(0, len(data), pieces.PIECE_BYTES):
            await self._emit(ChatResponse(audio=data[start : start + pieces.PIECE_BYTES]))

    async def _read(self, role: str) -> Any:
        """A stage's next message, or None once it is done."""
        response = await self._legs[role].read()
        if not response.HasField("done"):
            return response
        # A talker may finish before its input does. What is still sent to it is then dropped.
        self._legs[role].finish(response.done)
        self._dones[role] = response.done
        return None

    def _summed_up(self) -> ReplyDone:
        for role in sorted(self._dones, key=_PLACES.index):
            done = self._dones[role]
            self.summary.stages.add(role=role, done=done)
            if done.finish_reason in (FINISH_REASON_TOOL_CALLS, FINISH_REASON_LENGTH):
                self.summary.finish_reason = done.finish_reason
        self.summary.completion_tokens = self._dones.get("thinker", StageDone()).tokens
        in_order = sorted(self._hops, key=lambda ends: [_PLACES.index(end) for end in ends])
        self.summary.hops.extend(self._hops[ends].report for ends in in_order)
        self.summary.total_seconds = self._call.elapsed()
        return self.summary

    def _open(self, replica: Replica, method: str) -> None:
        leg = self._legs[replica.role] = StageCall(self._stages, self._metrics, self._call, replica, method)
        self._hops["gateway", replica.role] = leg.hop
        leg.on_move = functools.partial(self._resume, replica.role)

    async def _send(self, source: str, target: str, message: bytes) -> None:
        if target in self._legs:
            await self._legs[target].send(message, self._hop(source, target))

    def _end_input(self, role: str) -> None:
        if role in self._legs:
            self._legs[role].end_input()

    def _close_legs(self) -> None:
        for leg in self._legs.values():
            leg.close()

    async def _deliver(self, source: str, event: ChatResponse) -> None:
        held_since = time.monotonic()
        await self._emit(event)
        self._hop(source, "gateway").add(event.ByteSize(), held_since)

    async def _emit(self, event: ChatResponse) -> None:
        await self._events.put(event, event.ByteSize())

    def _hop(self, source: str, target: str) -> Hop:
        if (source, target) not in self._hops:
            self._hops[source, target] = Hop(self._metrics, source, target)
        return self._hops[source, target]
