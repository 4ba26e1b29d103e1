"""The input side of a talker's request: the thinker's rows, which keep arriving while the talker runs."""

import functools
from abc import abstractmethod
from array import array
from collections import deque
from collections.abc import AsyncIterator, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from tutti.errors import InvalidRequestError
from tutti.v1.stage_pb2 import Credit
from tutti.v1.talker_pb2 import TalkResponse
from tutti_runtime.engine.block_pool import content_key
from tutti_runtime.engine.loop import Update
from tutti_runtime.engine.request import Inputs, Request
from tutti_runtime.stage.clock import Clock
from tutti_runtime.stage.frames import Rows
from tutti_talker.autoregressive.network import POSITIONS, TOKEN_IDS, TalkerSpec

# The talker asks for this many rows ahead, so that the thinker computes them in chunks and early enough.
_CREDIT_ROWS = 32

Ids = tuple[int, ...]
# M-RoPE's time, height and width.
Position = list[float]


class Row(NamedTuple):
    """One of the thinker's rows. `token` and `position` are zeros unless the talker takes them."""

    state: Tensor
    key: int
    token: int
    position: Position


class StreamingInputRequest(Request[TalkResponse]):
    """Each input pairs one of the thinker's rows with the talker's own ids, and runs once both are known.

    Until then the request is not scheduled. Padding in place of a late row would change the speech.
    """

    def __init__(self, profile: TalkerSpec, max_model_len: int) -> None:
        super().__init__(Clock())
        self.profile = profile
        # The embeddings of `profile.lead_token_ids`, by token id.
        self.lead: dict[int, Row] = {}
        # The talker's ids that wait for a row of the reply, and the reply's rows that wait for ids.
        self.unpaired: deque[Ids] = deque([profile.start_ids] if profile.start_ids else [])
        self._reply_rows: deque[Row] = deque()
        self.next_position = 0.0
        # How many inputs came from the prompt. 0 until the whole prompt has arrived.
        self.prompt_inputs = 0
        # All are kept, since a preempted request computes them again.
        self._inputs: list[tuple[Tensor, Ids, Position]] = []
        self._max_inputs = max_model_len
        self._received = self.prompt_rows = self._credit = 0
        self._more_rows = True
        self._padding: Row | None = None

    @abstractmethod
    def read_prompt(self, row: Row) -> None:
        """Calls `add` if the model reads this row of the thinker's prompt."""

    def close_prompt(self) -> None:
        """Calls `add` for whatever the model reads between the prompt and the reply."""

    def read_reply(self, row: Row, ids: Ids) -> None:
        self.add(row, ids)

    def add(self, row: Row, ids: Ids, position: Position | None = None) -> None:
        """Appends an input, by default at the position after the last."""
        if not self.prompt_inputs and len(self.keys) + 1 >= self._max_inputs:
            raise InvalidRequestError(
                f"The prompt is longer than the {self._max_inputs - 1} rows that the talker takes. "
                "Shorten it, ask for text only, or raise the talker's --max-model-len.",
                code="context_length_exceeded",
            )
        position = position or [self.next_position] * 3
        self.next_position = max(position) + 1
        self._inputs.append((row.state, ids, position))
        self.keys.append(content_key(array("q", (row.key, *ids)).tobytes() + array("f", position).tobytes()))

    @property
    def due(self) -> float:
        return self.clock.due

    @property
    def choice_is_due(self) -> bool:
        """Whether a token is to be sampled after the last known input."""
        return self.prompt_inputs > 0 and not self.unpaired

    @property
    def runnable(self) -> bool:
        # A preempted request is not recomputed until it can sample. It would only be preempted again.
        preempted = self.cached is not None and not self.blocks
        return super().runnable and (self.choice_is_due or not preempted)

    @property
    def silent(self) -> bool:
        """The text has ended with nothing to say."""
        return bool(self.profile.text_ending) and not self._more_rows and self._received <= self.prompt_rows

    @property
    def starved(self) -> bool:
        """It can never sample again: the context is full, or no more rows come. Valid after `advance`."""
        return not self.choice_is_due and (len(self.keys) == self._max_inputs or not self._more_rows)

    async def updates(self, incoming: AsyncIterator[Rows]) -> AsyncIterator[Update]:
        async for rows in incoming:
            self.clock.mark_input()
            yield functools.partial(self.receive, rows)
        yield self.end_input

    def receive(self, rows: Rows) -> None:
        lead_ids = self.profile.lead_token_ids
        self.prompt_rows = self.prompt_rows or rows.prompt_rows
        if self.prompt_rows <= len(lead_ids):
            raise InvalidRequestError(
                f"A frame's prompt_rows is {self.prompt_rows}. It must count the talker's {len(lead_ids)} "
                "lead rows and a prompt of at least one row."
            )
        for row in self._split(rows):
            if self._received < len(lead_ids):
                self.lead[lead_ids[self._received]] = row
            elif self._received < self.prompt_rows:
                self.read_prompt(row)
            elif len(self.keys) + len(self._reply_rows) < self._max_inputs:  # Later ones could never be read.
                self._reply_rows.append(row)
            self._received += 1
            if self._received == self.prompt_rows:
                self.close_prompt()
                self.prompt_inputs = len(self.keys)

    def end_input(self) -> None:
        self._more_rows = False
        if self.profile.text_ending and not self.silent:
            end, self._padding = (self.lead[token] for token in self.profile.text_ending)
            self._reply_rows.append(end)

    def inputs(self, start: int, stop: int) -> Inputs:
        states, ids, positions = zip(*self._inputs[start:stop], strict=True)
        return {
            "rows": torch.stack(states),
            "ids": torch.tensor(ids),
            "positions": torch.tensor(positions, dtype=torch.float32),
        }

    def advance(self) -> None:
        """Adds the inputs that have become known, and gives the thinker credit for more rows."""
        while self.unpaired and len(self.keys) < self._max_inputs:
            if (row := self._reply_rows.popleft() if self._reply_rows else self._padding) is None:
                break
            self.read_reply(row, self.unpaired.popleft())
        if self.prompt_rows and not self.profile.text_ending:
            wanted = max(self.prompt_rows, len(self.keys)) + len(self.unpaired)
            if self._credit < wanted + _CREDIT_ROWS // 2:
                self._credit = wanted + _CREDIT_ROWS
                self.outbox.append(TalkResponse(credit=Credit(rows=self._credit)))

    def _split(self, rows: Rows) -> Iterator[Row]:
        found = rows.tensors
        states = found[self.profile.takes[0].name].contiguous()
        count = len(states)
        tokens = found[TOKEN_IDS.name][:, 0].tolist() if TOKEN_IDS.name in found else [0] * count
        positions = found[POSITIONS.name].tolist() if POSITIONS.name in found else [[0.0] * 3] * count
        for state, data, token, position in zip(
            states, states.view(torch.uint8).numpy(), tokens, positions, strict=True
        ):
            # A copy, since a view of one row would keep the memory of the whole message.
            yield Row(state.clone(), content_key(data.tobytes()), token, position)
