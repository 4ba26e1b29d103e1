"""One reply as Realtime events, from `response.created` to `response.done`."""

import asyncio
import base64
import contextlib
from collections.abc import Callable
from dataclasses import replace

from tutti.errors import TuttiError
from tutti.sound import BYTES_PER_MS
from tutti.v1.gateway_pb2 import ChatResponse, ReplyDone
from tutti.v1.prompt_pb2 import ToolCall
from tutti.v1.stage_pb2 import FINISH_REASON_LENGTH, Notice
from tutti_gateway.api.encoding import Json, error_json, warnings_json
from tutti_gateway.api.realtime.audio.formats import Encoder, seconds_of
from tutti_gateway.api.realtime.audio.playback_position import PlaybackPosition
from tutti_gateway.api.realtime.conversation import ROOT, Conversation
from tutti_gateway.api.realtime.early_response import EarlyResponse
from tutti_gateway.api.realtime.event_sender import EventSender, new_id
from tutti_gateway.api.realtime.items import NO_SPEECH, Item
from tutti_gateway.api.realtime.session_tasks import SessionTasks

# A client that falls further behind slows its own stages.
_UNSENT_BYTES = 256 << 10
# Many WebSocket clients refuse a message of more than 1 MiB.
_DELTA_BYTES = 1000 * BYTES_PER_MS


class Response:
    """With no `conversation`, it is out of band: it leaves nothing in the history."""

    def __init__(
        self,
        early: EarlyResponse,
        tasks: SessionTasks,
        sender: EventSender,
        conversation: Conversation | None,
        on_end: Callable[[], None],
        metadata: Json | None,
        event_id: str | None,
        plays_from: float,
    ) -> None:
        self.id = new_id("resp")
        # The item that holds its text, once there is any.
        self.message: Item | None = None
        self.conversation = conversation
        # Set at its first audio, or at its first text if it has no audio.
        self.output_started = asyncio.Event()
        self.ended = asyncio.Event()
        self._early_response, self._options = early, early.options
        self._tasks, self._sender, self._on_end = tasks, sender, on_end
        self._metadata, self._event_id = metadata, event_id
        self._previous_id = (conversation and conversation.last_id) or ROOT
        output = self._options.audio.output
        self._playback = PlaybackPosition(output.speed, plays_from)
        self._encoder = Encoder(output.format.type, output.format.sample_rate)
        self._output: list[Item] = []
        self._calls: list[ToolCall] = []
        self._notices = self._options.warnings()
        self._summary = ReplyDone()
        sender.send("response.created", response=self._json("in_progress"))
        self._task = tasks.start(self._run())

    def answers(self, item: Item) -> bool:
        return item in self._early_response.items

    def cancel(self, reason: str) -> None:
        self._task.cancel()
        self._end("cancelled", reason=reason)

    async def _run(self) -> None:
        try:
            async with contextlib.aclosing(self._early_response.events()) as events:
                async for event in events:
                    await self._sender.drain_to(_UNSENT_BYTES)
                    if self._sender.track:
                        await self._sender.track.wait_for_room()
                    self._handle(event)
        except Exception as error:
            self._fail(self._tasks.explained(error))
        else:
            self._complete()

    def _handle(self, event: ChatResponse) -> None:
        match event.WhichOneof("kind"):
            case "accepted":
                self._summary.prompt_tokens = event.accepted.prompt_tokens
                self._delete_truncated_items()
                self._add_clip_notices()
            case "delta":
                self._summary.completion_tokens += 1
                self._calls += event.delta.tool_calls
                self._send_text(event.delta.text)
            case "audio":
                for start in range(0, len(event.audio), _DELTA_BYTES):
                    pcm = event.audio[start : start + _DELTA_BYTES]
                    self._playback.add_audio(seconds_of(pcm))
                    self._play(pcm)
            case "words":
                self._playback.words += event.words.words
            case "notice":
                self._notices.append(event.notice)
            case "done":
                self._summary = event.done

    def _add_clip_notices(self) -> None:
        """The thinker cannot warn about a recording of which it gets only the transcript."""
        clips = (clip for item in self._early_response.items[-1:] for _, clip in item.clips)
        self._notices += [notice for clip in clips if clip.is_sent_as_text for notice in clip.notices]

    def _delete_truncated_items(self) -> None:
        kept = {item.id for item in self._early_response.kept}
        for item in self._early_response.items:
            if item.id not in kept and self.conversation and self.conversation.holds(item.id):
                self.conversation.delete(item.id)

    def _send_text(self, text: str) -> None:
        if text:
            self._playback.text += text
            kind = "output_audio_transcript" if self._options.speaks else "output_text"
            self._send_part_event(f"response.{kind}.delta", delta=text)
            if not self._options.speaks:
                self.output_started.set()

    def _play(self, pcm: bytes) -> None:
        if track := self._sender.track:
            self._open_message()
            track.add(self.id, pcm, self._playback)
            self.output_started.set()
        else:
            self._send_audio(self._encoder.encode(pcm))

    def _send_audio(self, data: bytes) -> None:
        if data:
            self._send_part_event("response.output_audio.delta", delta=base64.b64encode(data).decode())
            self.output_started.set()

    def _open_message(self) -> Item:
        if self.message is None:
            playback = self._playback if self._options.speaks else None
            self.message = Item(new_id("item"), "assistant", playback=playback, status="in_progress")
            self._open(self.message)
            self._send_part_event("response.content_part.added", part=self._part_json(""))
        return self.message

    def _send_part_event(self, kind: str, **fields: object) -> None:
        self._send(kind, item_id=self._open_message().id, content_index=0, **fields)

    def _send(self, kind: str, **fields: object) -> None:
        """An event about the item that is open."""
        self._sender.send(kind, response_id=self.id, output_index=len(self._output), **fields)

    def _open(self, item: Item) -> None:
        self._send("response.output_item.added", item=item.json())
        if self.conversation:
            # It goes after what it answers, though the user may have added more since.
            is_there = self._previous_id == ROOT or self.conversation.holds(self._previous_id)
            self.conversation.add(item, self._previous_id if is_there else None)
            self._previous_id = item.id

    def _close(self, item: Item) -> None:
        self._send("response.output_item.done", item=item.json())
        self._output.append(item)
        if self.conversation:
            self.conversation.finish(item)

    def _close_message(self, message: Item, status: str) -> None:
        text = self._playback.text
        if self._options.speaks:
            self._send_part_event("response.output_audio.done")
            self._send_part_event("response.output_audio_transcript.done", transcript=text)
        else:
            self._send_part_event("response.output_text.done", text=text)
        self._send_part_event("response.content_part.done", part=self._part_json(text))
        if self._options.speaks and not self._playback.is_whole:
            # The text runs ahead of the audio. Keep only the words that were spoken.
            text = self._playback.words_within(self._playback.seconds)
        status = "completed" if status == "completed" else "incomplete"
        self._close(replace(message, content=(text,), status=status))

    def _send_calls(self) -> None:
        # A thinker of an earlier release does not know `single_call`.
        if len(self._calls) > 1 and not self._options.parallel_tool_calls:
            del self._calls[1:]
            dropped = "Only the first call is given, since parallel_tool_calls is false."
            self._notices.append(Notice(code="tool_call_dropped", message=dropped))
        for call in self._calls:
            item = Item(new_id("item"), "assistant", call=call)
            self._open(replace(item, call=ToolCall(id=call.id, name=call.name), status="in_progress"))
            ids = {"item_id": item.id, "call_id": call.id}
            self._send("response.function_call_arguments.delta", **ids, delta=call.arguments)
            self._send(
                "response.function_call_arguments.done", **ids, name=call.name, arguments=call.arguments
            )
            self._close(item)

    def _complete(self) -> None:
        self._send_audio(self._encoder.finish())
        self._playback.is_whole = True
        if self._summary.finish_reason == FINISH_REASON_LENGTH:
            self._end("incomplete", reason="max_output_tokens")
        else:
            self._end("completed")

    def _fail(self, error: TuttiError) -> None:
        status = "failed"
        # A turn without words, such as a cough, is not the client's error.
        if error.code != NO_SPEECH:
            self._sender.send_error(error, self._event_id)
        elif (rule := self._options.turn_detection) and rule.is_semantic:
            # Frameworks report each failed response as an error. Programs written for the other kinds of
            # turn detection rely on that status.
            status = "cancelled"
        self._end(status, error=error_json(error)["error"])

    def _end(self, status: str, **details: object) -> None:
        self._early_response.discard()
        if self.message:
            self._close_message(self.message, status)
        if status in ("completed", "incomplete"):
            self._send_calls()
        read, written = self._summary.prompt_tokens, self._summary.completion_tokens
        response = self._json(status) | {
            "status_details": {"type": status, **details} if details else None,
            "usage": {"input_tokens": read, "output_tokens": written, "total_tokens": read + written},
        }
        self._sender.send("response.done", response=response | warnings_json(self._notices))
        if self._sender.track:
            self._sender.track.finish(self.id)
        self.output_started.set()
        self.ended.set()
        self._on_end()

    def _part_json(self, text: str) -> Json:
        if self._options.speaks:
            return {"type": "audio", "transcript": text}
        return {"type": "text", "text": text}

    def _json(self, status: str) -> Json:
        return {
            "id": self.id,
            "object": "realtime.response",
            "status": status,
            "status_details": None,
            "output": [item.json() for item in self._output],
            "conversation_id": self.conversation and self.conversation.id,
            **self._options.response_json(),
            "usage": None,
            "metadata": self._metadata,
        }
