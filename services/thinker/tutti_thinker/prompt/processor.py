"""Validates a prompt, tokenizes it, encodes its media and fits them into the context."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from tutti.errors import InvalidRequestError, quoted
from tutti.v1.prompt_pb2 import Media, Message, Part, Prompt
from tutti.v1.stage_pb2 import MODALITY_AUDIO, MODALITY_IMAGE, MODALITY_TEXT, MODALITY_VIDEO, Modality, Notice
from tutti_thinker.media.patches import Plan
from tutti_thinker.prompt.layout import Features, MediaItem, PromptRows, Timeline, lay_out
from tutti_thinker.prompt.media_encoder import MediaEncoder, MediaFile
from tutti_thinker.prompt.tokenizer import ChatTokenizer, Turn

_ROLES = ("system", "user", "assistant", "tool")
_KINDS = {MODALITY_AUDIO: "audio", MODALITY_IMAGE: "image", MODALITY_VIDEO: "video"}
_DEFAULT_ITEM_LIMIT = 256
_MARKERS_PER_ITEM = 4


@dataclass
class _Attachment:
    # Its path in the request, for errors and notices.
    path: str
    file: MediaFile
    is_visual: bool
    audio: Features | None = None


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

    async def process(self, prompt: Prompt) -> ProcessedPrompt:
        if bool(prompt.messages) == bool(prompt.token_ids):
            raise InvalidRequestError("Send at least one message, or else token ids.", param="messages")
        self.check_ids(prompt.token_ids, "token_ids")
        result = ProcessedPrompt()
        slots = list(prompt.token_ids) or await self._slots(prompt, result)
        self.check_length(len(slots))
        items = await self._items(len(slots), result)
        result.rows = lay_out(slots, items, self.timeline)
        self.check_length(len(result.rows.ids))
        return result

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
                f"Send {takes}, or serve a model that can.",
                param="messages",
                code="unsupported_modality",
            )
        if media.modality == MODALITY_VIDEO and media.options.use_audio_in_video and not self.encoder.audio:
            raise InvalidRequestError(
                "This model cannot hear a video's sound track. Leave out use_audio_in_video, and send the "
                "file again as audio.",
                param="use_audio_in_video",
                code="unsupported_parameter",
            )

    async def _slots(self, prompt: Prompt, result: ProcessedPrompt) -> list[int]:
        """The prompt's ids, with a slot for each attachment."""
        self.check_length(len(prompt.messages), "over ")
        self._check_messages(prompt)
        turns = [await self._turn(message, index, result) for index, message in enumerate(prompt.messages)]
        # No token is longer than this, so a prompt that cannot fit is refused before it is tokenized.
        characters = sum(map(_characters, turns)) + sum(map(len, prompt.tools))
        self.check_length(characters // self.tokenizer.longest_token, "over ")
        thinking = prompt.enable_thinking if prompt.HasField("enable_thinking") else None
        slots = await asyncio.to_thread(self.tokenizer.encode_chat, turns, list(prompt.tools), thinking)
        self.check_ids(slots, "messages")
        return slots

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
                    with _errors_at(_param_path(index, number)):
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
                found = await self._attach(part.media, _param_path(index, number), result)
            if found != "":
                separator = self._separator(part, found)
                parts += [max(separator, last_separator, key=len) if parts else "", found]
                last_separator = separator
        return Turn(message.role, parts, list(message.tool_calls), message.tool_call_id)

    def _separator(self, part: Part, found: str | int) -> str:
        """The text between a part and its neighbours. Multimodal models were trained with none."""
        if part.media.modality == MODALITY_IMAGE:
            return self.around_pictures
        is_transcript = part.HasField("media") and isinstance(found, str)
        return "\n" if is_transcript or self.timeline is None else ""

    async def _attach(self, media: Media, path: str, result: ProcessedPrompt) -> str | int:
        """A recording's transcript, or else the attachment's number."""
        with _errors_at(path):
            file = await self.encoder.open(media)
            attachment = _Attachment(path, file, is_visual=media.modality != MODALITY_AUDIO)
            if not attachment.is_visual and not self.encoder.audio:
                result.transcripts.append(await self.encoder.transcript(file))
                if not result.transcripts[-1]:
                    message = f"{path}: No speech was heard in this recording. Check the microphone."
                    result.notices.append(Notice(code="no_speech", message=message))
                return result.transcripts[-1]
            if file.info and media.options.use_audio_in_video and not file.info.has_sound:
                message = f"{path}: The video has no sound track, so only its picture was used."
                result.notices.append(Notice(code="no_sound_track", message=message))
            elif not attachment.is_visual or (file.info and media.options.use_audio_in_video):
                attachment.audio = await self.encoder.encode_audio(file)
        result.attachments.append(attachment)
        self.check_length(_audio_tokens(result), "over ")
        return len(result.attachments) - 1

    async def _items(self, text_tokens: int, result: ProcessedPrompt) -> list[MediaItem]:
        fixed = _audio_tokens(result) + _MARKERS_PER_ITEM * len(result.attachments)
        plans = await self._plans(self._media_budget(text_tokens) - fixed, result)
        media_tokens = _audio_tokens(result) + sum(plan.tokens for plan in plans.values())
        self.check_length(text_tokens + media_tokens, "over " if plans else "")
        items = []
        for number, attachment in enumerate(result.attachments):
            file, plan = attachment.file, plans.get(number)
            with _errors_at(attachment.path):
                visual = await self.encoder.encode_visual(file, plan) if plan else None
            items.append(MediaItem(visual, attachment.audio, is_video=file.info is not None))
        return items

    def _media_budget(self, text_tokens: int) -> int:
        """The tokens left for media: the context, minus the text, minus an eighth for the reply.

        The text is rounded up coarsely, so that the next question about a video hits the same cache entry.
        """
        step = -(-self.max_model_len // 16)
        return self.max_model_len - step * (2 + -(-text_tokens // step))

    async def _plans(self, budget: int, result: ProcessedPrompt) -> dict[int, Plan]:
        """Pictures and videos share the budget. What a small one does not use goes to the others."""
        visuals = {number: a for number, a in enumerate(result.attachments) if a.is_visual}
        least, plans = {}, {}
        for number, attachment in visuals.items():
            with _errors_at(attachment.path):
                plans[number], _ = await self.encoder.plan(attachment.file, None)
                least[number], _ = await self.encoder.plan(attachment.file, 1)
        if sum(plan.tokens for plan in plans.values()) <= budget:
            return plans
        # Items whose size the request sets go first, since they cannot be reduced.
        order = sorted(visuals, key=lambda n: (least[n].tokens < plans[n].tokens, plans[n].tokens))
        for done, number in enumerate(order):
            attachment, share = visuals[number], max(1, budget // (len(order) - done))
            plans[number], reduced = await self.encoder.plan(attachment.file, share)
            budget -= plans[number].tokens
            if reduced:
                result.notices.append(Notice(code="media_reduced", message=f"{attachment.path}: {reduced}"))
        return plans


def _characters(turn: Turn) -> int:
    texts = [part for part in turn.parts if isinstance(part, str)]
    return sum(map(len, texts)) + sum(len(call.name) + len(call.arguments) for call in turn.tool_calls)


def _audio_tokens(result: ProcessedPrompt) -> int:
    return sum(len(attachment.audio.embeddings) for attachment in result.attachments if attachment.audio)


def _param_path(message: int, part: int) -> str:
    return f"messages[{message}].content[{part}]"


@contextlib.contextmanager
def _errors_at(path: str) -> Iterator[None]:
    """Adds the item's path in the request to an error."""
    try:
        yield
    except InvalidRequestError as error:
        raise InvalidRequestError(f"{path}: {error.message}", param=path, code=error.code) from error
