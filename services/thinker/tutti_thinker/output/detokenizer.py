"""Incremental detokenization, with stop strings."""

import bisect
import codecs
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

from tutti import seeds
from tutti.v1.prompt_pb2 import ToolCall
from tutti_thinker.output.parser import OutputParser, ParsedToken, ReplyStyle, TokenKind
from tutti_thinker.prompt.tokenizer import ChatTokenizer

_Utf8 = codecs.getincrementaldecoder("utf-8")


@dataclass
class OutputDelta:
    """Output that later tokens can no longer change."""

    text: str = ""
    # The part of `text` that may be read aloud.
    speech: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)

    def __add__(self, later: "OutputDelta") -> "OutputDelta":
        return OutputDelta(
            self.text + later.text,
            self.speech + later.speech,
            self.reasoning + later.reasoning,
            self.tool_calls + later.tool_calls,
        )


class Detokenizer:
    """Holds text back while it is not yet parsed, or may be part of a character or of a stop string."""

    def __init__(
        self,
        tokenizer: ChatTokenizer,
        stops: Sequence[str],
        prompt: list[int],
        parse_tools: bool,
        seed: int,
        style: ReplyStyle = ReplyStyle.CHAT,
    ) -> None:
        self._tokenizer = tokenizer
        self._stops = list(stops)
        self._parser = OutputParser(tokenizer, prompt, parse_tools, style)
        # With the prompt's length in them, ids differ between the turns of a conversation that has one seed.
        self._call_ids = seeds.generator(seed, "tool_calls", len(prompt))
        self._content, self._reasoning = _Utf8("replace"), _Utf8("replace")
        self._held = ""
        self._held_is_spoken: list[bool] = []
        self._released = 0
        self._may_stop: list[bool] = []
        # For each parsed token: the content's length after it, and whether it is spoken.
        self._lengths: list[int] = []
        self._spoken: list[bool] = []
        self._at_start = tokenizer.drops_first_space and style is ReplyStyle.CHAT
        self.stopped = False
        self.called_tools = False

    @property
    def final_tokens(self) -> int:
        """How many tokens are parsed, and can no longer be removed by a stop string."""
        return bisect.bisect_right(self._lengths, self._released)

    def is_spoken(self, index: int) -> bool:
        """False too for a token that is not final, as those of a stop string never are."""
        return index < self.final_tokens and self._spoken[index]

    def add(self, token: int, may_stop: bool = True) -> OutputDelta:
        self._may_stop.append(may_stop)
        data = b"" if self._tokenizer.is_special(token) else self._tokenizer.token_bytes(token)
        if self._at_start and data:
            data, self._at_start = data.removeprefix(b" "), False
        return self._take_all(self._parser.add(token, data))

    def flush(self) -> OutputDelta:
        """Releases all held text except an incomplete character. It may find a stop string."""
        delta = self._take_all(self._parser.flush())
        self._release(len(self._held), delta)
        return delta

    def _take_all(self, tokens: list[ParsedToken]) -> OutputDelta:
        delta = OutputDelta()
        for token in tokens:
            if not self.stopped:
                self._take(token, delta)
        return delta

    def _take(self, token: ParsedToken, delta: OutputDelta) -> None:
        is_spoken = token.kind is TokenKind.SPOKEN
        if token.calls:
            delta.tool_calls += map(self._with_id, token.calls)
        if token.kind is TokenKind.REASONING:
            delta.reasoning += self._reasoning.decode(token.data)
        else:
            text = self._content.decode(token.data)
            self._held += text
            self._held_is_spoken += [is_spoken] * len(text)
        may_stop = self._stops and self._may_stop[len(self._lengths)]
        self._lengths.append(self._released + len(self._held))
        self._spoken.append(is_spoken)
        self._release(self._apply_stops() if may_stop else len(self._held), delta)

    def _with_id(self, call: ToolCall) -> ToolCall:
        self.called_tools = True
        call.id = f"call_{self._call_ids.bytes(12).hex()}"
        return call

    def _apply_stops(self) -> int:
        """Cuts the held text at a stop string, and returns how much of it is final."""
        if found := [at for stop in self._stops if (at := self._held.find(stop)) >= 0]:
            self.stopped = True
            self._held = self._held[: min(found)]
            return len(self._held)
        return next(filter(self._may_begin_stop, range(len(self._held) + 1)))

    def _may_begin_stop(self, at: int) -> bool:
        tail = self._held[at:]
        return not tail or any(stop.startswith(tail) for stop in self._stops)

    def _release(self, count: int, delta: OutputDelta) -> None:
        text, self._held = self._held[:count], self._held[count:]
        delta.text += text
        delta.speech += "".join(itertools.compress(text, self._held_is_spoken))
        del self._held_is_spoken[:count]
        self._released += count
