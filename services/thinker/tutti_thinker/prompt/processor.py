"""From a request's prompt to the rows that the engine reads."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from tutti.errors import InvalidRequestError, quoted
from tutti.v1.prompt_pb2 import Media, Message, Part, Prompt
from tutti.v1.stage_pb2 import MODALITY_AUDIO, MODALITY_IMAGE, MODALITY_TEXT, MODALITY_VIDEO, Modality, Notice
from tutti_thinker.media.patches import Plan
from tutti_thinker.prompt.layout import Features, Item, PromptRows, Timeline, lay_out
from tutti_thinker.prompt.media_encoder import File, Senses
from tutti_thinker.prompt.tokenizer import Turn, Vocabulary

_ROLES = ("system", "user", "assistant", "tool")
_KINDS = {MODALITY_AUDIO: "audio", MODALITY_IMAGE: "image", MODALITY_VIDEO: "video"}
_DEFAULT_ITEM_LIMIT = 256
_MARKERS_PER_ITEM = 4


@dataclass
class _Attachment:
    # Its place in the request, for errors and notices.
    where: str
    file: File
    is_seen: bool
    sound: Features | None = None


@dataclass
class Reading:
    rows: PromptRows = field(default_factory=lambda: PromptRows([], []))
    # What Whisper heard in each recording.
    transcripts: list[str] = field(default_factory=list)
    notices: list[Notice] = field(default_factory=list)
    attachments: list[_Attachment] = field(default_factory=list)


@dataclass(frozen=True)
class PromptReader:
    vocabulary: Vocabulary
    vocabulary_size: int
    max_model_len: int
    senses: Senses
    timeline: Timeline | None
    item_limits: Mapping[str, int]
    around_pictures: str = ""

    @property
    def inputs(self) -> list[Modality.ValueType]:
        own = self.timeline.markers if self.timeline else {}
        takes = {*own, "audio"} if self.senses.ears else own
        return [MODALITY_TEXT, *(modality for modality, kind in _KINDS.items() if kind in takes)]

    async def read(self, prompt: Prompt) -> Reading:
        if bool(prompt.messages) == bool(prompt.token_ids):
            raise InvalidRequestError("Send at least one message, or else token ids.", param="messages")
        self.check_ids(prompt.token_ids, "token_ids")
        reading = Reading()
        slots = list(prompt.token_ids) or await self._slots(prompt, reading)
        self.check_length(len(slots))
        items = await self._items(len(slots), reading)
        reading.rows = lay_out(slots, items, self.timeline)
        self.check_length(len(reading.rows.ids))
        return reading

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
        if media.modality == MODALITY_VIDEO and media.options.use_audio_in_video and not self.senses.audio:
            raise InvalidRequestError(
                "This model cannot hear a video's sound track. Leave out use_audio_in_video, and send the "
                "file again as audio.",
                param="use_audio_in_video",
                code="unsupported_parameter",
            )

    async def _slots(self, prompt: Prompt, reading: Reading) -> list[int]:
        """The prompt's ids, with a slot for each attachment."""
        self.check_length(len(prompt.messages), "over ")
        self._check_messages(prompt)
        turns = [await self._turn(message, index, reading) for index, message in enumerate(prompt.messages)]
        # No token is longer than this, so a hopeless prompt is refused before it is tokenized.
        characters = sum(map(_characters, turns)) + sum(map(len, prompt.tools))
        self.check_length(characters // self.vocabulary.longest_token, "over ")
        thinking = prompt.enable_thinking if prompt.HasField("enable_thinking") else None
        slots = await asyncio.to_thread(self.vocabulary.encode_chat, turns, list(prompt.tools), thinking)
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
                    with _naming(_place(index, number)):
                        self._check_count(kind, counts[kind])

    def _check_count(self, kind: str, count: int) -> None:
        if count > (limit := self.item_limits.get(kind, _DEFAULT_ITEM_LIMIT)):
            raise InvalidRequestError(
                f"This is {kind} number {count}, and a prompt may have {limit}. Send fewer, or start the "
                f"server with a higher --limit-mm-per-prompt {kind}=N.",
                code="too_many_items",
            )

    async def _turn(self, message: Message, index: int, reading: Reading) -> Turn:
        parts: list[str | int] = []
        gap_after_last = ""
        for number, part in enumerate(message.parts):
            found: str | int = part.text
            if part.HasField("media"):
                found = await self._attach(part.media, _place(index, number), reading)
            if found != "":
                gap = self._gap(part, found)
                parts += [max(gap, gap_after_last, key=len) if parts else "", found]
                gap_after_last = gap
        return Turn(message.role, parts, list(message.tool_calls), message.tool_call_id)

    def _gap(self, part: Part, found: str | int) -> str:
        """What sets a part off from its neighbours. Models with media were trained on parts end to end."""
        if part.media.modality == MODALITY_IMAGE:
            return self.around_pictures
        is_transcript = part.HasField("media") and isinstance(found, str)
        return "\n" if is_transcript or self.timeline is None else ""

    async def _attach(self, media: Media, where: str, reading: Reading) -> str | int:
        """A recording's transcript, or else the attachment's number."""
        with _naming(where):
            file = await self.senses.open(media, is_video=media.modality == MODALITY_VIDEO)
            attachment = _Attachment(where, file, is_seen=media.modality != MODALITY_AUDIO)
            if not attachment.is_seen and not self.senses.audio:
                reading.transcripts.append(await self.senses.transcript(file))
                if not reading.transcripts[-1]:
                    message = f"{where}: No speech was heard in this recording. Check the microphone."
                    reading.notices.append(Notice(code="no_speech", message=message))
                return reading.transcripts[-1]
            if file.info and media.options.use_audio_in_video and not file.info.has_sound:
                message = f"{where}: The video has no sound track, so only its picture was used."
                reading.notices.append(Notice(code="no_sound_track", message=message))
            elif not attachment.is_seen or (file.info and media.options.use_audio_in_video):
                attachment.sound = await self.senses.sound(file)
        reading.attachments.append(attachment)
        self.check_length(_sound_tokens(reading), "over ")
        return len(reading.attachments) - 1

    async def _items(self, text_tokens: int, reading: Reading) -> list[Item]:
        fixed = _sound_tokens(reading) + _MARKERS_PER_ITEM * len(reading.attachments)
        plans = await self._plans(self._room(text_tokens) - fixed, reading)
        self.check_length(
            text_tokens + _sound_tokens(reading) + sum(p.tokens for p in plans.values()),
            "over " * bool(plans),
        )
        items = []
        for number, attachment in enumerate(reading.attachments):
            with _naming(attachment.where):
                sight = await self.senses.sight(attachment.file, plans[number]) if number in plans else None
            items.append(Item(sight, attachment.sound, is_video=attachment.file.info is not None))
        return items

    def _room(self, text_tokens: int) -> int:
        """What the text and an eighth for the reply leave of the context.

        The text counts in coarse steps, so that the next question about a video finds it cached at one size.
        """
        step = -(-self.max_model_len // 16)
        return self.max_model_len - step * (2 + -(-text_tokens // step))

    async def _plans(self, room: int, reading: Reading) -> dict[int, Plan]:
        """Pictures and videos share the room. Those under an equal share leave the rest to the others."""
        seen = {number: a for number, a in enumerate(reading.attachments) if a.is_seen}
        least, plans = {}, {}
        for number, attachment in seen.items():
            with _naming(attachment.where):
                plans[number], _ = await self.senses.plan(attachment.file, None)
                least[number], _ = await self.senses.plan(attachment.file, 1)
        if sum(plan.tokens for plan in plans.values()) <= room:
            return plans
        # Those that the request has fixed go first, since they take what they take.
        order = sorted(seen, key=lambda n: (least[n].tokens < plans[n].tokens, plans[n].tokens))
        for done, number in enumerate(order):
            plans[number], reduced = await self.senses.plan(
                seen[number].file, max(1, room // (len(order) - done))
            )
            room -= plans[number].tokens
            if reduced:
                reading.notices.append(
                    Notice(code="media_reduced", message=f"{seen[number].where}: {reduced}")
                )
        return plans


def _characters(turn: Turn) -> int:
    texts = [part for part in turn.parts if isinstance(part, str)]
    return sum(map(len, texts)) + sum(len(call.name) + len(call.arguments) for call in turn.tool_calls)


def _sound_tokens(reading: Reading) -> int:
    return sum(len(attachment.sound.rows) for attachment in reading.attachments if attachment.sound)


def _place(message: int, part: int) -> str:
    return f"messages[{message}].content[{part}]"


@contextlib.contextmanager
def _naming(where: str) -> Iterator[None]:
    """Says which item an error is about."""
    try:
        yield
    except InvalidRequestError as error:
        raise InvalidRequestError(f"{where}: {error.message}", param=where, code=error.code) from error
