"""One request in the thinker's engine: its tokens, its text, and when they are sent to the talker."""

from collections.abc import Sequence

from torch import Tensor

from tutti.pieces import PIECE_BYTES
from tutti.v1.prompt_pb2 import TOOL_MODE_NONE, Prompt
from tutti.v1.stage_pb2 import (
    FINISH_REASON_LENGTH,
    FINISH_REASON_STOP,
    FINISH_REASON_TOOL_CALLS,
    FinishReason,
)
from tutti.v1.thinker_pb2 import TextDelta, ThinkResponse, ThinkStart, TokenLogprob
from tutti_runtime.backends.graphs import map_tensors
from tutti_runtime.engine.request import Inputs, Request, States
from tutti_runtime.engine.sampler import SampleSpec, top_logprobs
from tutti_runtime.stage.clock import Clock
from tutti_thinker.family import ThinkerFamily
from tutti_thinker.grammar.constraint import Constraint, Content, Grammar, Phase, first_phase
from tutti_thinker.output.detokenizer import Detokenizer, OutputDelta
from tutti_thinker.output.loops import LOOP_NOTICE, STRING_LOOP_NOTICE, LoopDetector
from tutti_thinker.output.parser import ReplyStyle
from tutti_thinker.output.sampling_state import SamplingState
from tutti_thinker.output.talker_feed import TalkerFeed
from tutti_thinker.prompt.layout import PromptRows
from tutti_thinker.prompt.tokenizer import ChatTokenizer

# A cached prompt is ready all at once. Its states are sent in chunks, so that no step waits for all of them.
FRAME_ROWS = 256
_FIRST_PHRASE_TOKENS = 12


class Reply(Request[ThinkResponse]):
    """`keys` holds the prompt's cache keys, then the reply's token ids, then any filler ids."""

    def __init__(
        self,
        prompt: PromptRows,
        start: ThinkStart,
        family: ThinkerFamily,
        tokenizer: ChatTokenizer,
        max_model_len: int,
        clock: Clock,
        grammar: Grammar | None = None,
    ) -> None:
        """`start` must be valid, with its sampling complete."""
        super().__init__(clock)
        self.keys = list(prompt.keys)
        self.prompt, self._prompt_rows = prompt, len(prompt.ids)
        if prompt.positions is None:
            self.text_from = self._prompt_rows if prompt.media else 0
        self._family, self._tokenizer, self._max_rows = family, tokenizer, max_model_len
        self._sampling = sampling = start.sampling
        self._logprobs = (
            (sampling.logprobs, sampling.logprob_token_ids) if sampling.HasField("logprobs") else None
        )
        eos_ids = () if sampling.ignore_eos else family.end_ids | tokenizer.end_ids
        end_ids = [i for i in {*eos_ids, *sampling.stop_token_ids} if i < family.vocabulary_size]
        style, self._constraint = _style(start.prompt), None
        if grammar:
            phase = Phase.IN_GRAMMAR if style is ReplyStyle.VERBATIM else first_phase(tokenizer, prompt.ids)
            self._constraint = Constraint(grammar, phase)
        self.sampling_state = SamplingState(sampling, prompt.ids, end_ids, self._constraint)
        self._limit = min(sampling.max_tokens or max_model_len, max_model_len - self._prompt_rows)
        may_call = bool(start.prompt.tools) and start.prompt.tool_choice.mode != TOOL_MODE_NONE
        self._detokenizer = Detokenizer(tokenizer, sampling.stop, prompt.ids, may_call, sampling.seed, style)
        may_loop = start.say or sampling.ignore_eos or sampling.max_tokens
        self._loops = None if may_loop else LoopDetector(tokenizer, prompt.ids)
        self._looped = False
        self._held_speech = ""
        self._reason: FinishReason.ValueType | None = None
        self._chosen: tuple[int, Sequence[tuple[int, float]]] | None = None

        self._feed = TalkerFeed(start.frames, family, self._prompt_rows) if start.HasField("frames") else None
        # Positions before this one have been offered to the talker.
        self._fed = 0
        self._packs = start.takes_further and not self.takes_rows
        self._fillers = family.fillers if start.frames.tensors else ()
        self._fillers_fed = 0
        self._credit = 0
        self._more_credit = True

        forced = [self._take(token).speech for token in start.resume_token_ids if self._reason is None]
        self._send_text("".join(forced))

    @property
    def runnable(self) -> bool:
        # If it is preempted while it waits for credit, it must not take its blocks back only to wait again.
        return super().runnable and (self._reason is None or self._fed < len(self.keys))

    @property
    def is_patient(self) -> bool:
        # These are urgent: a client's first token, a TTS talker's first phrase, every row of an omni talker.
        return not self.takes_rows and self.sampling_state.count > (_FIRST_PHRASE_TOKENS if self._feed else 1)

    @property
    def tokens_left(self) -> int:
        """How many more tokens may be sampled."""
        return self._limit - self.sampling_state.count if self._reason is None else 0

    def sure_draft(self) -> list[int]:
        return self._constraint.forced_tokens() if self._constraint else []

    @property
    def draft_limit(self) -> int:
        return max(self.tokens_left - 1, 0)

    @property
    def takes_rows(self) -> bool:
        return self._feed is not None and self._feed.takes_rows

    def packed(self, messages: list[ThinkResponse]) -> list[ThinkResponse]:
        if not self._packs or len(messages) < 2 or sum(x.ByteSize() for x in messages) > PIECE_BYTES:
            return messages
        messages[0].further.extend(messages[1:])
        return messages[:1]

    def grant(self, rows: int) -> None:
        self._credit = max(self._credit, rows)

    def end_credit(self) -> None:
        self._more_credit = False

    def inputs(self, start: int, stop: int) -> Inputs:
        return self.prompt.inputs(start, stop, self.keys + self.draft if stop > len(self.keys) else self.keys)

    def kept_rows(self, kept: Tensor, start: int, stop: int) -> Tensor:
        """What `States` gives for those rows, for an engine that has only the decoder's hidden states."""
        inputs = self.prompt.text_inputs(start, stop, self.keys)
        known = {"ids": inputs["ids"], "is_media": self.prompt.is_media(start, stop)}
        return self._family.kept_rows(kept, map_tensors(self._family.backend.place, known)).cpu()

    def draws(self) -> Sequence[SampleSpec]:
        return [self.sampling_state.sample_spec()] if self._reason is None else ()

    def choose(self, choices: list[int | None], logits: Tensor) -> None:
        (token,) = choices
        assert token is not None
        self._chosen = token, top_logprobs(logits[0], token, *self._logprobs) if self._logprobs else []

    def write(self, token: int, logprobs: Sequence[tuple[int, float]]) -> None:
        """Emits the next token. `logprobs`, if requested, has this token first and then the top ones."""
        output = self._take(token)
        response = ThinkResponse()
        delta = response.delta
        delta.token_id, delta.text = token, output.text
        if output.reasoning or output.tool_calls:
            delta.MergeFrom(TextDelta(reasoning=output.reasoning, tool_calls=output.tool_calls))
        if logprobs:
            own, *best = (
                TokenLogprob(token_id=i, token=self._tokenizer.token_bytes(i), logprob=logprob)
                for i, logprob in logprobs
            )
            delta.MergeFrom(TextDelta(logprob=own, top_logprobs=best))
        self.clock.mark_output()
        self.outbox.append(response)
        self._send_text(output.speech)

    def settle(self, states: States) -> None:
        if chosen := self._chosen:
            self._chosen = None
            self.write(*chosen)
        if self._feed and self._feed.takes_rows:
            self._send_rows(self._feed, states)
            if self._reason is None or self._add_fillers(self._feed):
                return
        if self._reason is not None:
            self.finished = True
            cached = min(self.cached or 0, self._prompt_rows)
            done = self.clock.done(self.sampling_state.count, self._reason, cached)
            if self._looped:
                self.outbox.append(ThinkResponse(notice=LOOP_NOTICE))
            elif self.sampling_state.strings and self.sampling_state.strings.closed_a_loop:
                self.outbox.append(ThinkResponse(notice=STRING_LOOP_NOTICE))
            self.outbox.append(ThinkResponse(done=done))

    def _take(self, token: int) -> OutputDelta:
        """Adds a token to the reply, and returns what became final."""
        is_end_token = self.sampling_state.add(token)
        may_stop = self.sampling_state.count > self._sampling.min_tokens
        ended, is_data = is_end_token, False
        if constraint := self._constraint:
            constraint.check()
            ended |= constraint.phase is Phase.COMPLETE
            is_data = constraint.grammar.content is not Content.TEXT and constraint.phase is Phase.IN_GRAMMAR
        if self._loops and not ended and not is_data:
            self._loops.add(token)
            self._looped = may_stop and self._loops.is_loop
        cut = self._looped or self.sampling_state.count == self._limit
        if is_end_token:
            output = OutputDelta()
        else:
            self.keys.append(token)
            output = self._detokenizer.add(token, may_stop)
        if ended or cut:
            output += self._detokenizer.flush()
        if self._detokenizer.stopped:
            self.rewind(self._prompt_rows + self._detokenizer.final_tokens)  # A stop string is never spoken.
        if ended or self._detokenizer.stopped:
            self._looped = False
            self._reason = FINISH_REASON_TOOL_CALLS if self._detokenizer.called_tools else FINISH_REASON_STOP
        elif cut:
            self._reason = FINISH_REASON_LENGTH
        if self._feed:
            output.speech = self._speech_outside_loop(output.speech, may_stop)
        return output

    def _speech_outside_loop(self, speech: str, may_stop: bool) -> str:
        """Speech waits while the text may be a loop, and is dropped if it is one."""
        self._held_speech += speech
        if self._looped or (self._reason is None and may_stop and self._loops and self._loops.may_be_loop):
            return ""
        speech, self._held_speech = self._held_speech, ""
        return speech

    def _add_fillers(self, feed: TalkerFeed) -> bool:
        """After the text: adds the fillers that the credit allows, and says if rows are still to come."""
        unsent = sum(map(self._is_sent, range(self._fed, len(self.keys))))
        allowed = min(self._credit - feed.position - unsent, self._max_rows - len(self.keys))
        for _ in range(allowed if self._fillers else 0):
            self.keys.append(self._fillers[min(self._fillers_fed, len(self._fillers) - 1)])
            self._fillers_fed += 1
        may_grow = bool(self._fillers) and self._more_credit and len(self.keys) < self._max_rows
        return may_grow or self._fed < len(self.keys)

    def _is_sent(self, row: int) -> bool:
        index = row - self._prompt_rows
        if index < 0 or row >= len(self.keys) - self._fillers_fed or self._detokenizer.is_spoken(index):
            return True
        return self._family.talker_waits_through(self.prompt.ids, self.keys[self._prompt_rows : row])

    def _send_rows(self, feed: TalkerFeed, states: States) -> None:
        final = self._prompt_rows + self._detokenizer.final_tokens if self._reason is None else len(self.keys)
        end = min(self.computed, final)
        for start in range(self._fed, end, FRAME_ROWS):
            self._fed = stop = min(end, start + FRAME_ROWS)
            inputs = self.prompt.text_inputs(start, stop, self.keys)
            spoken = [self._is_sent(row) for row in range(start, stop)]
            self.outbox += feed.rows(states(start, stop), inputs, spoken)

    def _send_text(self, text: str) -> None:
        if self._feed:
            self.outbox += self._feed.text(text)


def _style(prompt: Prompt) -> ReplyStyle:
    if prompt.verbatim or prompt.text:
        return ReplyStyle.VERBATIM
    return ReplyStyle.FORMATTED if prompt.output_format.WhichOneof("kind") else ReplyStyle.CHAT
