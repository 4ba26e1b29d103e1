"""Streams one reply through the stages. One task for each stage forwards that stage's output."""

import asyncio
import functools
import itertools
import time
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

from tutti import pieces, tensors
from tutti.activities import bottleneck
from tutti.errors import UnavailableError
from tutti.v1.code2wav_pb2 import VocodeRequest, VocodeStart
from tutti.v1.gateway_pb2 import ChatResponse, ReplyDone
from tutti.v1.stage_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP, FINISH_REASON_TOOL_CALLS, StageDone
from tutti.v1.talker_pb2 import TalkRequest, TalkStart, WordTimes
from tutti.v1.tensor_pb2 import Frame
from tutti.v1.thinker_pb2 import Accepted, ThinkRequest, ThinkStart
from tutti_gateway.media.audio_encoder import StreamEncoder
from tutti_gateway.metrics import Hop, Metrics
from tutti_gateway.pipeline.byte_queue import ByteQueue
from tutti_gateway.pipeline.call import Call
from tutti_gateway.pipeline.empty_speech import EmptySpeech
from tutti_gateway.pipeline.playback import Playback
from tutti_gateway.pipeline.resume import ResumeState
from tutti_gateway.pipeline.stage_call import StageCall
from tutti_gateway.routing.replica import Replica
from tutti_gateway.routing.stages import Stages

# About twenty seconds of PCM. A client that falls further behind slows its own stages.
_UNREAD_BYTES = 1 << 20
_CHAIN = ("gateway", "thinker", "talker", "code2wav")
_METHODS = {"thinker": "Think", "talker": "Talk", "code2wav": "Vocode"}
# Whose output each stage reads. The thinker reads the talker's `Credit` messages.
_SOURCE = {"thinker": "talker", "talker": "thinker", "code2wav": "talker"}
_LOGGED = ("prompt_tokens", "audio_seconds", "first_text_seconds", "first_audio_seconds")


class Relay:
    """Open the stages that the reply needs, read `events`, and always call `close`."""

    def __init__(self, stages: Stages, metrics: Metrics, call: Call, seed: int) -> None:
        self.summary = ReplyDone(seed=seed, finish_reason=FINISH_REASON_STOP)
        self._stages, self._metrics, self._call = stages, metrics, call
        self._calls: dict[str, StageCall] = {}
        self._hops: dict[tuple[str, str], Hop] = {}
        self._dones: dict[str, StageDone] = {}
        self._events: ByteQueue[ChatResponse] = ByteQueue(_UNREAD_BYTES)
        # Encoded audio and its length in seconds, on its way to `_events`. A newcomer's waits here.
        self._sound: ByteQueue[tuple[bytes, float]] = ByteQueue(_UNREAD_BYTES)
        self._playback, self._listener = Playback(), call.listener
        self._state = ResumeState()
        self._sends_codes = self._has_all_text = False
        self._codes_sent = self._text_timed = 0
        self._empty_speech = EmptySpeech(talker_reads_text=True)
        self._more_text: AsyncIterator[str] | None = None
        self._audio_format, self._stretch = "pcm", 1.0
        # Set once every stage has accepted the request.
        self._relay_tasks: asyncio.TaskGroup | None = None
        self._task: asyncio.Task[Exception | None] | None = None

    def open(self, replica: Replica) -> None:
        """Opens a stream and sends nothing yet. For the thinker, `think` must follow."""
        stage = StageCall(self._stages, self._metrics, self._call, replica, _METHODS[replica.role])
        stage.on_failover = functools.partial(self._resume, replica.role)
        self._calls[replica.role], self._hops["gateway", replica.role] = stage, stage.hop

    def think(self, start: ThinkStart) -> None:
        self._empty_speech.add_text(start.say)
        self._state.set_prompt(start, self._call.uploads)
        self._begin("thinker")

    def open_talker(self, replica: Replica, start: TalkStart, sends_codes: bool = False) -> None:
        self._sends_codes, self._empty_speech = sends_codes, EmptySpeech(not replica.info.takes)
        self._state.set_talker(start, replica.info)
        self.open(replica)
        self._calls["talker"].stream.begin(self._state.first_messages("talker"))  # `think` or `say` follows.

    def open_code2wav(self, replica: Replica, start: VocodeStart, audio_format: str, stretch: float) -> None:
        """`stretch` is the speed that the gateway must give the audio itself."""
        self._audio_format, self._stretch, self._state.vocode = audio_format, stretch, start
        if self._listener:
            self._listener.speed, self._listener.client_is_stalled = stretch, self._events.is_full
        self.open(replica)
        self._begin("code2wav")

    async def say(self, text: str, more: AsyncIterator[str] | None = None) -> None:
        """Gives the talker its input, in place of a thinker. `more` is read while the reply runs."""
        self._more_text = more
        await self._send_text(text, is_last=not more)

    async def _relay_text(self, more: AsyncIterator[str]) -> None:
        async for text in more:
            await self._send_text(text, is_last=False)
        await self._send_text("", is_last=True)

    async def _send_text(self, text: str, is_last: bool) -> None:
        self._empty_speech.add_text(text)
        frames = self._state.text_frames
        position = frames[-1].position + len(frames[-1].text) if frames else 0
        frames.append(frame := Frame(position=position, text=text, ends_segment=is_last))
        await self._send("gateway", "talker", TalkRequest(frame=frame).SerializeToString())
        if is_last:
            self._end_input("talker")

    async def events(self) -> AsyncGenerator[ChatResponse, None]:
        """Yields `accepted` first and `done` last. A failure is raised after the events before it."""
        self._task = asyncio.create_task(self._run())
        async for event in self._events:
            yield event
        if failure := await self._task:
            raise failure

    def close(self) -> None:
        if self._task:
            self._task.cancel()
        self._close_calls()
        self._call.log_fields |= {f.name: x for f, x in self.summary.ListFields() if f.name in _LOGGED}
        # A cancelled reply counts too, since stutter may be why its client left.
        if self.summary.audio_seconds and not self._call.is_paced_by_client:
            self._call.log_fields["underruns"] = self._playback.underruns
            self._metrics.spoken_replies.labels("stuttered" if self._playback.underruns else "smooth").inc()

    async def _run(self) -> Exception | None:
        try:
            await self._relay()
        except ExceptionGroup as group:
            return group.exceptions[0]
        finally:
            self._close_calls()
            self._events.close()
        return None

    async def _relay(self) -> None:
        if "code2wav" in self._calls:
            self._update_listener()  # Now, so that other work yields to its transcription too.
        async with asyncio.TaskGroup() as group:
            answers = {role: group.create_task(stage.accepted()) for role, stage in self._calls.items()}
        accepted = answers["thinker"].result() if "thinker" in answers else Accepted()
        self.summary.prompt_tokens = accepted.prompt_tokens
        await self._emit(ChatResponse(accepted=accepted))
        if self._state.think.say:  # Now, since HTTP headers are sent with the first audio.
            await self._warn_if_empty()
        async with asyncio.TaskGroup() as self._relay_tasks:
            if "thinker" in answers:
                self._relay_tasks.create_task(self._relay_thinker())
            if "talker" in answers:
                self._relay_tasks.create_task(self._relay_talker())
            if self._more_text:
                self._relay_tasks.create_task(self._relay_text(self._more_text))
            if "code2wav" in answers:
                self._relay_tasks.create_task(self._relay_code2wav(answers["code2wav"].result().sample_rate))
                self._relay_tasks.create_task(self._play())
                self._update_listener()
        await self._emit(ChatResponse(done=self._final_summary()))

    def _begin(self, role: str) -> None:
        self._calls[role].stream.begin(self._state.first_messages(role))
        if role == "talker" and self._more_text and not self._has_all_text:
            return
        if _SOURCE[role] in self._dones or _SOURCE[role] not in self._calls:
            self._end_input(role)

    def _resume(self, lost: str) -> None:
        """Resumes the reply after the stage `lost` has failed over. This must not await anything."""
        roles = self._roles_to_restart(lost)
        for role in roles:
            if role != lost and not self._calls[role].reopen():
                message = f"The {lost} was lost, and no {role} serves to take the reply up again. Ask again."
                raise UnavailableError(message, code="stage_unavailable", stage=role)
            history = self._state.histories.get(role)
            if history and (history.is_mid_frame or role != roles[-1]):
                history.restart()
            if self._dones.pop(role, None) is not None and self._relay_tasks:
                relay = self._relay_thinker if role == "thinker" else self._relay_talker
                self._relay_tasks.create_task(relay())
        for role in roles:
            self._begin(role)
        self._update_listener()

    def _roles_to_restart(self, lost: str) -> list[str]:
        """`lost`, earlier stages that must recompute its input, and later ones left with half a frame."""
        chain, histories = [role for role in _CHAIN if role in self._calls], self._state.histories
        first = last = chain.index(lost)
        while first and histories[chain[first - 1]].messages and not histories[chain[first - 1]].is_kept:
            first -= 1
        for sender, receiver in itertools.pairwise(chain[last:]):
            if not histories[sender].is_mid_frame or receiver in self._dones:
                break
            last += 1
        return chain[first : last + 1]

    async def _relay_thinker(self) -> None:
        last_token_at = None
        while response := await self._read("thinker"):
            if response.HasField("delta"):
                now = self._server_seconds()
                if last_token_at is not None:
                    self._metrics.between_tokens.observe(max(now - last_token_at, 0))
                elif not self.summary.HasField("first_text_seconds"):
                    self.summary.first_text_seconds = self._call.elapsed()
                    self._metrics.first_token.observe(self.summary.first_text_seconds)
                last_token_at = now
                self._empty_speech.add_text(response.delta.text)
                self._state.think.resume_token_ids.append(response.delta.token_id)
                await self._deliver("thinker", ChatResponse(delta=response.delta))
            elif response.HasField("frame"):
                self._state.histories["thinker"].add(response.frame)
                request = self._calls["thinker"].stream.frame_as(TalkRequest, response)
                await self._send("thinker", "talker", request)
        self._end_input("talker")

    async def _relay_talker(self) -> None:
        history = self._state.histories["talker"]
        while response := await self._read("talker"):
            if response.HasField("frame"):
                history.add(response.frame)
                is_new = history.messages > self._codes_sent
                self._codes_sent += is_new
                request = self._calls["talker"].stream.frame_as(VocodeRequest, response)
                await self._send("talker", "code2wav", request)
                if self._sends_codes and is_new:
                    await self._deliver("talker", ChatResponse(codes=response.frame))
            elif response.HasField("credit"):
                self._state.credit = response.credit
                request = ThinkRequest(credit=response.credit).SerializeToString()
                await self._send("talker", "thinker", request)
            elif response.HasField("words"):
                await self._emit_words(response.words)
        await self._warn_if_empty()
        self._end_input("thinker")
        self._end_input("code2wav")

    async def _emit_words(self, times: WordTimes) -> None:
        """A talker that took over sends them all again."""
        if fresh := [word for word in times.words if word.text_end > self._text_timed]:
            self._text_timed = fresh[-1].text_end
            for word in fresh:
                word.start_seconds /= self._stretch
                word.end_seconds /= self._stretch
            await self._emit(ChatResponse(words=WordTimes(words=fresh)))

    async def _warn_if_empty(self) -> None:
        if notice := self._empty_speech.warning(has_frames=bool(self._codes_sent)):
            await self._emit(ChatResponse(notice=notice))

    async def _relay_code2wav(self, sample_rate: int) -> None:
        encoder = await asyncio.to_thread(StreamEncoder, self._audio_format, sample_rate, self._stretch)
        while response := await self._read("code2wav"):
            if response.HasField("audio"):
                held_since = time.monotonic()
                samples, rate = tensors.decode(response.audio.samples), response.audio.sample_rate
                self._state.vocode.resume_sample += len(samples)
                seconds = len(samples) / (rate or sample_rate) / self._stretch
                self._metrics.audio_seconds.inc(seconds)
                data = await asyncio.to_thread(encoder.encode, samples, rate)
                await self._sound.put((data, seconds), len(data))
                if self._listener:
                    self._listener.add_sound(seconds)
                self._hop("code2wav", "gateway").add(response.ByteSize(), held_since)
        await self._sound.put((await asyncio.to_thread(encoder.finish), 0), 0)
        self._sound.close()

    async def _play(self) -> None:
        is_chat = "thinker" in self._calls and not self._state.think.say
        async for data, seconds in self._sound:
            if self._listener and seconds:
                await self._listener.wait_to_play(has_sent_text=is_chat)
                self._listener.send(seconds)
            self._count_speech(seconds)
            await self._emit_audio(data)
        if self.summary.audio_seconds and not self._call.is_paced_by_client:
            self._metrics.real_time_factor.observe(self._server_seconds() / self.summary.audio_seconds)

    def _count_speech(self, seconds: float) -> None:
        self.summary.audio_seconds += seconds
        # A whole reply gives way to others on purpose, so its gaps mean something only if it is alone.
        is_timed = (self._listener or self._call.ran_alone) and not self._call.is_paced_by_client
        if seconds and is_timed and (silence := self._playback.add(seconds, self._server_seconds())):
            self._metrics.underruns.inc()
            self._metrics.underrun_seconds.inc(silence)

    def _update_listener(self) -> None:
        if not (listener := self._listener):
            return
        # Without `_more_text`, streamed text gets a relay for each sentence, and keeps its room between them.
        listener.text_may_pause = self._call.is_paced_by_client and not (
            self._more_text and self._has_all_text
        )
        if "code2wav" not in self._dones:
            listener.set_replicas(
                [x.stream.replica for role, x in self._calls.items() if role not in self._dones]
            )
        elif not listener.text_may_pause:
            listener.set_replicas(())

    def _server_seconds(self) -> float:
        """The request's age, minus the time that it was blocked by a slow client."""
        return self._call.elapsed() - self._events.full_seconds

    async def _emit_audio(self, data: bytes) -> None:
        if data and self.summary.audio_seconds and not self.summary.HasField("first_audio_seconds"):
            self.summary.first_audio_seconds = self._call.elapsed()
            if not self._call.is_paced_by_client:
                self._metrics.first_audio.observe(self.summary.first_audio_seconds)
        for start in range(0, len(data), pieces.PIECE_BYTES):
            await self._emit(ChatResponse(audio=data[start : start + pieces.PIECE_BYTES]))

    async def _read(self, role: str) -> Any:
        """A stage's next output, or None once it is done. Its notices go straight to the client."""
        while (response := await self._calls[role].read()).HasField("notice"):
            self._empty_speech.add_notice(response.notice)
            await self._emit(ChatResponse(notice=response.notice))
        if not response.HasField("done"):
            return response
        # A talker may finish before its input does. What is still sent to it is then dropped.
        self._calls[role].finish(response.done)
        self._dones[role] = response.done
        self._update_listener()
        return None

    def _final_summary(self) -> ReplyDone:
        for role in sorted(self._dones, key=_CHAIN.index):
            done = self._dones[role]
            self.summary.stages.add(role=role, done=done)
            if done.finish_reason in (FINISH_REASON_TOOL_CALLS, FINISH_REASON_LENGTH):
                self.summary.finish_reason = done.finish_reason
        self.summary.completion_tokens = self._dones.get("thinker", StageDone()).tokens
        ordered = sorted(self._hops, key=lambda ends: [_CHAIN.index(end) for end in ends])
        self.summary.hops.extend(self._hops[ends].report for ends in ordered)
        self.summary.total_seconds = self._call.elapsed()
        self.summary.admission_wait_seconds = self._call.log_fields.get("queue_seconds", 0.0)
        self.summary.client_wait_seconds = self._events.full_seconds
        if part := bottleneck(self.summary):
            self.summary.bottleneck = part
            self._metrics.bottlenecks.labels(part).inc()
        return self.summary

    async def _send(self, source: str, target: str, message: bytes) -> None:
        if target in self._calls:
            await self._calls[target].stream.send(message, self._hop(source, target))

    def _end_input(self, role: str) -> None:
        if role in self._calls:
            self._calls[role].stream.end_input()
        if role == "talker":
            self._has_all_text = True
            self._update_listener()

    def _close_calls(self) -> None:
        for stage in self._calls.values():
            stage.close()

    async def _deliver(self, source: str, event: ChatResponse) -> None:
        size, held_since = event.ByteSize(), time.monotonic()
        await self._events.put(event, size)
        self._hop(source, "gateway").add(size, held_since)

    async def _emit(self, event: ChatResponse) -> None:
        await self._events.put(event, event.ByteSize())

    def _hop(self, source: str, target: str) -> Hop:
        if (source, target) not in self._hops:
            self._hops[source, target] = Hop(self._metrics, source, target)
        return self._hops[source, target]
