"""Validates a prompt, tokenizes it, encodes its media and fits them into the context."""

import asyncio
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from tutti.errors import InvalidRequestError, quoted
from tutti.pieces import media_of
from tutti.settings import DEFAULT_VISION_MODEL
from tutti.v1.prompt_pb2 import TOOL_MODE_NONE, Media, MediaOptions, Message, Part, Prompt
from tutti.v1.stage_pb2 import MODALITY_AUDIO, MODALITY_IMAGE, MODALITY_TEXT, MODALITY_VIDEO, Modality, Notice
from tutti_thinker.media.patches import Plan
from tutti_thinker.prompt.format_hint import format_hint
from tutti_thinker.prompt.headers import errors_at, path_of
from tutti_thinker.prompt.layout import Features, MediaItem, PromptRows, Timeline, lay_out
from tutti_thinker.prompt.media_encoder import MediaEncoder, MediaFile
from tutti_thinker.prompt.speech_prompt import SpeechPrompt
from tutti_thinker.prompt.tokenizer import ChatTokenizer, ItemTexts, Turn
from tutti_thinker.prompt.tools.choice import shown_tools

_ROLES = ("system", "user", "assistant", "tool")
_KINDS = {MODALITY_AUDIO: "audio", MODALITY_IMAGE: "image", MODALITY_VIDEO: "video"}
_DEFAULT_ITEM_LIMIT = 256
_MARKERS_PER_ITEM = 4
_NO_EFFORT = ("none", "minimal")
_THINKING_SWITCH = re.compile(r"/(?:no_)?think\b")
_SOUND_TRACK = 'In the video, someone says: "{}"\n\n'


@dataclass
class _Attachment:
    # Its path in the request, for errors and notices.
    path: str
    file: MediaFile
    is_visual: bool
    audio: Features | None = None
    # The transcript of a video's sound track, for a model with no audio encoder.
    speech: str = ""


@dataclass
class ProcessedPrompt:
    rows: PromptRows = field(default_factory=lambda: PromptRows([], []))
    # The ASR transcript of each recording.
    transcripts: list[str] = field(default_factory=list)
    notices: list[Notice] = field(default_factory=list)
    attachments: list[_Attachment] = field(default_factory=list)


@dataclass(frozen=True)
class PromptProcessor:
    tokenizer: ChatTokenizer
    vocabulary_size: int
    max_model_len: int
    encoder: MediaEncoder
    timeline: Timeline | None
    item_limits: Mapping[str, int]
    around_pictures: str = ""

    @property
    def inputs(self) -> list[Modality.ValueType]:
        own = self.timeline.markers if self.timeline else {}
        takes = {*own, "audio"} if self.encoder.transcriber else own
        return [MODALITY_TEXT, *(modality for modality, kind in _KINDS.items() if kind in takes)]

    async def process(
        self, prompt: Prompt, last_audio: Features | None = None, speech: SpeechPrompt | None = None
    ) -> ProcessedPrompt:
        """`last_audio` is encoded already, and takes the place of the last message's parts."""
        self._check_prompt(prompt)
        self.check_length(len(prompt.messages), "over ")
        result = ProcessedPrompt(notices=follow_reasoning_effort(prompt, self.tokenizer))
        turns = await self._turns(prompt, result)
        # No token is longer than this, so a prompt that cannot fit is refused before it is tokenized.
        tools = () if prompt.tool_choice.mode == TOOL_MODE_NONE else prompt.tools
        characters = sum(map(_characters, turns)) + sum(map(len, tools)) + len(prompt.text)
        self.check_length(characters // self.tokenizer.longest_token, "over ")
        if last_audio:
            turns[-1] = Turn(turns[-1].role, [len(result.attachments)])
            result.attachments.append(_Attachment("", MediaFile(b"", b"", MediaOptions()), False, last_audio))
        turns = speech.apply(turns) if speech else turns
        slots = await self._slots(prompt, turns, {})
        self.check_length(len(slots))
        plans = await self._plans(len(slots), result)
        media_tokens = _audio_tokens(result) + sum(plan.tokens for plan in plans.values())
        self.check_length(len(slots) + media_tokens, "over " if plans else "")
        # The text around tiles and frames depends on the plans, and those on the length of the other text.
        if texts := {number: plan.texts for number, plan in plans.items() if plan.texts}:
            slots = await self._slots(prompt, turns, texts)
            self.check_length(sum(slot >= 0 for slot in slots) + media_tokens)
        result.rows = lay_out(slots, await self._items(plans, result), self.timeline)
        self.check_length(len(result.rows.ids))
        return result

    async def tokenize(self, prompt: Prompt, opens_reply: bool) -> list[int]:
        """The ids of a prompt without media, whether it fits the context or not."""
        if list(media_of(prompt)):
            raise InvalidRequestError(
                "Only text is tokenized. Leave out the media, or read usage.prompt_tokens of a reply.",
                param="messages",
            )
        if not (prompt.messages or prompt.text or prompt.token_ids):
            return []
        self._check_prompt(prompt)
        return await self._slots(prompt, await self._turns(prompt, ProcessedPrompt()), {}, opens_reply)

    def check_ids(self, ids: Sequence[int], param: str) -> None:
        if ids and max(ids) >= self.vocabulary_size:
            raise InvalidRequestError(
                f"{param} has the id {max(ids)}, but this model's ids are below {self.vocabulary_size}.",
                param=param,
            )

    def check_length(self, tokens: int, roughly: str = "") -> None:
        if tokens >= self.max_model_len:
            raise InvalidRequestError(
                f"The prompt has {roughly}{tokens} tokens, and the model's context holds "
                f"{self.max_model_len}, reply included. Shorten the prompt.",
                param="messages",
                code="context_length_exceeded",
            )

    def check_media(self, media: Media) -> None:
        if media.url:
            raise InvalidRequestError("A stage fetches no URL. Send the file's bytes.", param="messages")
        if media.modality not in _KINDS or media.modality not in self.inputs:
            takes = " or ".join(_KINDS.get(modality, "text") for modality in self.inputs)
            raise InvalidRequestError(
                f"This model cannot take {_KINDS.get(media.modality, 'unnamed')} input. "
                f"Send {takes}, or serve a model that can, such as {DEFAULT_VISION_MODEL}.",
                param="messages",
                code="unsupported_modality",
            )
        hears = MODALITY_AUDIO in self.inputs
        if media.modality == MODALITY_VIDEO and media.options.use_audio_in_video and not hears:
            raise InvalidRequestError(
                "This model cannot hear a video's sound track. Leave out use_audio_in_video, or start the "
                "server with an --asr-model.",
                param="use_audio_in_video",
                code="unsupported_parameter",
            )

    async def _turns(self, prompt: Prompt, result: ProcessedPrompt) -> list[Turn]:
        return [await self._turn(message, index, result) for index, message in enumerate(prompt.messages)]

    async def _slots(
        self, prompt: Prompt, turns: list[Turn], texts: ItemTexts, opens_reply: bool = True
    ) -> list[int]:
        """The prompt's ids, with slots for the attachments."""
        slots = list(prompt.token_ids) or await asyncio.to_thread(
            self._encode, prompt, turns, texts, opens_reply
        )
        self.check_ids(slots, "messages")
        return slots

    def _encode(self, prompt: Prompt, turns: list[Turn], texts: ItemTexts, opens_reply: bool) -> list[int]:
        if prompt.text:
            adds_own = prompt.add_special_tokens or not prompt.HasField("add_special_tokens")
            if ids := self.tokenizer.encode_raw(prompt.text, adds_own):
                return ids
            raise InvalidRequestError("This model has no token for the prompt's text.", param="prompt")
        if hint := format_hint(prompt, self.max_model_len):
            turns = [*turns[:-1], replace(turns[-1], parts=[*turns[-1].parts, hint])]
        thinking = prompt.enable_thinking if prompt.HasField("enable_thinking") else None
        tools = shown_tools(prompt, self.tokenizer.call_format is not None)
        return self.tokenizer.encode_chat(turns, tools, thinking, texts, opens_reply)

    def _check_prompt(self, prompt: Prompt) -> None:
        if sum(map(bool, (prompt.messages, prompt.text, prompt.token_ids))) != 1:
            raise InvalidRequestError(
                "Send at least one message, or else token ids or a raw text.", param="messages"
            )
        self.check_ids(prompt.token_ids, "token_ids")
        self._check_messages(prompt)

    def _check_messages(self, prompt: Prompt) -> None:
        counts: Counter[str] = Counter()
        for index, message in enumerate(prompt.messages):
            if message.role not in _ROLES:
                raise InvalidRequestError(
                    f"A message has the role {quoted(message.role)}. Use {', '.join(_ROLES)}.",
                    param="messages",
                )
            for number, part in enumerate(message.parts):
                if part.HasField("media"):
                    self.check_media(part.media)
                    kind = _KINDS[part.media.modality]
                    counts[kind] += 1
                    with errors_at(path_of(index, number)):
                        self._check_count(kind, counts[kind])

    def _check_count(self, kind: str, count: int) -> None:
        if count > (limit := self.item_limits.get(kind, _DEFAULT_ITEM_LIMIT)):
            raise InvalidRequestError(
                f"This is {kind} number {count}, and a prompt may have {limit}. Send fewer, or start the "
                f"server with a higher --limit-mm-per-prompt {kind}=N.",
                code="too_many_items",
            )

    async def _turn(self, message: Message, index: int, result: ProcessedPrompt) -> Turn:
        parts: list[str | int] = []
        last_separator = ""
        for number, part in enumerate(message.parts):
            found: str | int = part.text
            if part.HasField("media"):
                found = await self._attach(part.media, path_of(index, number), result)
            if found != "":
                separator = self._separator(part, found)
                parts += [max(separator, last_separator, key=len) if parts else "", found]
                last_separator = separator
            if isinstance(found, int) and (speech := result.attachments[found].speech):
                parts.append(_SOUND_TRACK.format(speech))
        first = next((part for part in message.parts if part.text or part.HasField("media")), Part())
        opens_with_picture = first.media.modality == MODALITY_IMAGE
        return Turn(message.role, parts, list(message.tool_calls), message.tool_call_id, opens_with_picture)

    def _separator(self, part: Part, found: str | int) -> str:
        """The text between a part and its neighbours. Multimodal models were trained with none."""
        if part.media.modality == MODALITY_IMAGE:
            return self.around_pictures
        is_transcript = part.HasField("media") and isinstance(found, str)
        return "\n" if is_transcript or self.timeline is None else ""

    async def _attach(self, media: Media, path: str, result: ProcessedPrompt) -> str | int:
        """A recording's transcript, or else the attachment's number."""
        with errors_at(path):
            file = await self.encoder.open(media)
            attachment = _Attachment(path, file, is_visual=media.modality != MODALITY_AUDIO)
            if not attachment.is_visual and not self.encoder.audio:
                transcript = await self.encoder.transcript(file)
                result.transcripts.append(transcript.text)
                result.notices += _notices_at(path, transcript.notices)
                if not result.transcripts[-1]:
                    message = f"{path}: No speech was heard in this recording. Check the microphone."
                    result.notices.append(Notice(code="no_speech", message=message))
                return result.transcripts[-1]
            if not attachment.is_visual:
                attachment.audio = await self.encoder.encode_audio(file)
            elif file.info and media.options.use_audio_in_video:
                await self._hear_sound_track(attachment, file.info.has_sound, result)
            result.notices += _notices_at(path, file.info.notices if file.info else ())
            result.notices += _notices_at(path, attachment.audio.notices if attachment.audio else ())
        result.attachments.append(attachment)
        self.check_length(_audio_tokens(result), "over ")
        return len(result.attachments) - 1

    async def _hear_sound_track(self, video: _Attachment, has_sound: bool, result: ProcessedPrompt) -> None:
        if not has_sound:
            message = f"{video.path}: The video has no sound track, so only its picture was used."
            result.notices.append(Notice(code="no_sound_track", message=message))
        elif self.encoder.audio:
            video.audio = await self.encoder.encode_audio(video.file)
        else:
            transcript = await self.encoder.transcript(video.file)
            video.speech = transcript.text.strip()
            result.notices += _notices_at(video.path, transcript.notices)
            if not video.speech:
                message = f"{video.path}: No speech was heard in the video, so only its picture was used."
                result.notices.append(Notice(code="no_speech", message=message))

    async def _items(self, plans: Mapping[int, Plan], result: ProcessedPrompt) -> list[MediaItem]:
        items = []
        for number, attachment in enumerate(result.attachments):
            file, plan = attachment.file, plans.get(number)
            with errors_at(attachment.path):
                visual = await self.encoder.encode_visual(file, plan) if plan else None
            items.append(MediaItem(visual, attachment.audio, is_video=file.info is not None))
        return items

    def _media_budget(self, text_tokens: int) -> int:
        """The tokens left for media: the context, minus the text, minus an eighth for the reply.

        The text is rounded up coarsely, so that the next question about a video hits the same cache entry.
        """
        step = -(-self.max_model_len // 16)
        return self.max_model_len - step * (2 + -(-text_tokens // step))

    async def _plans(self, text_tokens: int, result: ProcessedPrompt) -> dict[int, Plan]:
        """Pictures and videos share the budget. What a small one does not use goes to the others."""
        fixed = _audio_tokens(result) + _MARKERS_PER_ITEM * len(result.attachments)
        budget = self._media_budget(text_tokens) - fixed
        visuals = {number: a for number, a in enumerate(result.attachments) if a.is_visual}
        plans, notices = {}, {}
        for number, attachment in visuals.items():
            with errors_at(attachment.path):
                plans[number], notices[number] = await self.encoder.plan(attachment.file, None)
        if sum(plan.length for plan in plans.values()) > budget:
            least = {number: (await self.encoder.plan(a.file, 1))[0] for number, a in visuals.items()}
            # Items whose size the request sets go first, since they cannot be reduced.
            order = sorted(visuals, key=lambda n: (least[n].length < plans[n].length, plans[n].length))
            for done, number in enumerate(order):
                share = max(1, budget // (len(order) - done))
                plans[number], notices[number] = await self.encoder.plan(visuals[number].file, share)
                budget -= plans[number].length
        messages = [f"{visuals[number].path}: {notice}" for number, notice in notices.items() if notice]
        result.notices += [Notice(code="media_reduced", message=message) for message in messages]
        return plans


def follow_reasoning_effort(prompt: Prompt, tokenizer: ChatTokenizer) -> list[Notice]:
    """Sets the prompt's thinking switch from the hint. Warns of what a switch cannot do."""
    if not prompt.reasoning_effort:
        return []
    wanted = prompt.reasoning_effort not in _NO_EFFORT
    if tokenizer.can_toggle_thinking and not prompt.HasField("enable_thinking"):
        prompt.enable_thinking = wanted
    thinks = prompt.enable_thinking or tokenizer.always_thinks
    if not (wanted or thinks):
        return []
    cause = (
        "This model decides itself how long it thinks."
        if thinks
        else "This reply is written without thinking."
    )
    message = f"The reasoning effort {quoted(prompt.reasoning_effort)} is not followed. {cause}"
    return [Notice(code="parameter_ignored", message=message)]


def turns_thinking_off(prompt: Prompt) -> bool:
    """By the template's switch, by the effort, or by Qwen3's /no_think, of which the last one counts."""
    if prompt.HasField("enable_thinking"):
        if not prompt.enable_thinking:
            return True
    elif prompt.reasoning_effort in _NO_EFFORT:
        return True
    texts = (part.text for x in prompt.messages if x.role in ("system", "user") for part in x.parts)
    return [switch for text in texts for switch in _THINKING_SWITCH.findall(text)][-1:] == ["/no_think"]


def _characters(turn: Turn) -> int:
    texts = [part for part in turn.parts if isinstance(part, str)]
    return sum(map(len, texts)) + sum(len(call.name) + len(call.arguments) for call in turn.tool_calls)


def _audio_tokens(result: ProcessedPrompt) -> int:
    return sum(len(attachment.audio.embeddings) for attachment in result.attachments if attachment.audio)


def _notices_at(path: str, notices: Sequence[Notice]) -> list[Notice]:
    return [Notice(code=notice.code, message=f"{path}: {notice.message}") for notice in notices]
