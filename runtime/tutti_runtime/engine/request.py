"""A request inside the engine, and what the engine asks of a model."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence as Items
from typing import Any, Generic, Protocol, TypeVar, runtime_checkable

from torch import Tensor

from tutti.activities import Activity
from tutti_runtime.backends.base import Op
from tutti_runtime.engine.sampler import SampleSpec
from tutti_runtime.engine.scheduler import Sequence
from tutti_runtime.layers.decoder import Decoder
from tutti_runtime.stage.clock import Clock
from tutti_runtime.stage.scheduling.priorities import Rank, priorities, wait_of

# A request with this many unread messages is not scheduled, so a slow reader slows no one else.
MAX_UNREAD = 64

Out = TypeVar("Out")
Inputs = dict[str, Tensor]


class States(Protocol):
    def __call__(self, start: int, stop: int) -> Tensor:
        """What `Model.kept_rows` gave for those computed rows of the request, on the host."""


class Request(Sequence, ABC, Generic[Out]):
    """Once the engine has it, only the engine's thread may change it."""

    # The speech that one decode step makes. A token of text takes about this long to say.
    step_speech_seconds = 0.25

    def __init__(self, clock: Clock) -> None:
        super().__init__()
        self.clock = clock
        self.outbox: list[Out] = []
        self.sent = 0
        self.read = 0
        self.finished = False
        self.rewound = False
        self.overflowed = False
        # Guessed tokens that follow `keys` in this step.
        self.draft: list[int] = []
        # From this row on, a row's only input is its key, which is a token, and its position is its index.
        self.text_from = math.inf

    @property
    def runnable(self) -> bool:
        return super().runnable and self.sent - self.read < MAX_UNREAD

    @property
    def rank(self) -> Rank:
        return priorities.rank(self.clock, self.due)

    @property
    def has_listener(self) -> bool:
        return priorities.has_listener(self.clock)

    @property
    def waits_for(self) -> Activity:
        """Why it is not in the current step."""
        if self.sent - self.read >= MAX_UNREAD:
            return Activity.OUTPUT_WAIT
        return wait_of(self.rank) if self.runnable else Activity.INPUT_WAIT

    @property
    def is_patient(self) -> bool:
        """Whether its messages may be delayed briefly, to be sent together with its next ones."""
        return False

    def sure_draft(self) -> list[int]:
        """Next tokens that it can tell without a drafter, such as those that a grammar forces."""
        return []

    @property
    def draft_limit(self) -> int:
        """The longest `draft` that is of use. If above 0, `inputs` must cover the draft too."""
        return 0

    def packed(self, messages: list[Out]) -> list[Out]:
        """Merges messages that are sent together. It is called on the event loop."""
        return messages

    def rewind(self, rows: int) -> None:
        """Removes every row after the first `rows`."""
        if rows < len(self.keys):
            del self.keys[rows:]
            self.computed = min(self.computed, rows)
            self.rewound = True

    @abstractmethod
    def inputs(self, start: int, stop: int) -> Inputs:
        """What `Model.embed` needs for those rows: host tensors whose first axis is the row.

        The decoder reads two of them if they are there: "positions" and "additions".
        """

    @abstractmethod
    def draws(self) -> Items[SampleSpec | None]:
        """What to sample once every known row is computed: one entry per codebook, or none to skip sampling.

        None means that the request chooses that id itself. With a `Predictor`, one more entry is for it.
        """

    @abstractmethod
    def choose(self, choices: list[int | None], logits: Tensor) -> None:
        """Takes the result of `draws`, and the logits [codebooks, vocabulary] that it came from.

        A step that fails for another request is run again, so work that may fail belongs in `settle`.
        """

    @abstractmethod
    def settle(self, states: States) -> None:
        """Called after every change: adds the rows now known to `keys`, fills `outbox`, sets `finished`."""


class Model(Protocol):
    """Its methods are pure functions of tensors on the device. They never read one on the host."""

    @property
    def decoder(self) -> Decoder: ...

    def embed(self, inputs: Inputs) -> Tensor:
        """[rows, hidden]"""

    def head(self, hidden: Tensor) -> Tensor:
        """[rows, hidden] to logits [rows, codebooks, vocabulary]. Text has one codebook."""

    def kept_rows(self, kept: Tensor, inputs: Inputs) -> Tensor:
        """What to store for `States`, in the shape of `kept`: the output of the decoder's block `keep`."""


@runtime_checkable
class TextModel(Protocol):
    def text_layers(self) -> tuple[Op, Op, int] | None:
        """Its embedding, its head and its vocabulary's size, if that is all that `embed` and `head` do."""


class Predictor(Protocol):
    def __call__(self, hidden: Tensor, first: list[int], draws: list[SampleSpec]) -> list[list[int]]:
        """Further ids for each row, which depend on the id just chosen and so cannot come from `head`."""


@runtime_checkable
class DevicePredictor(Predictor, Protocol):
    """A `Predictor` that can also run inside the step's graph."""

    def inputs(self, draws: Items[SampleSpec | None]) -> Any:
        """Host tensors for `forward`. A row without a draw only fills the batch."""

    def forward(self, hidden: Tensor, first: Tensor, inputs: Any) -> Tensor:
        """The further ids [rows, n], as a pure function of tensors on the device."""

    def prepare_next(self, draws: Items[SampleSpec | None]) -> None:
        """Does ahead what it can of the next step's `inputs`."""


AnyRequest = Request[Any]
