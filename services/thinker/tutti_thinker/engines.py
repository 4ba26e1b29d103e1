"""The engine that generates replies: Tutti's own, or vLLM. The rest of the thinker is the same for both."""

from collections.abc import AsyncGenerator, AsyncIterator
from typing import ClassVar, Protocol

from tutti import catalogue, plugins
from tutti.engine_flags import check_engine_flags
from tutti.errors import SetupError
from tutti.hub import ModelFiles
from tutti.quantization import read_quantization
from tutti.settings import ComputeSettings
from tutti.speculative_config import SpeculativeConfig, read_speculative_config
from tutti.v1.stage_pb2 import StageLoad
from tutti.v1.thinker_pb2 import ThinkResponse
from tutti_runtime.backends import Backend
from tutti_runtime.engine.core import Engine
from tutti_runtime.engine.loop import StepLoop, Update
from tutti_thinker.family import ThinkerFamily
from tutti_thinker.output.reply import Reply
from tutti_thinker.vllm.loader import load_vllm_engine


class ReplyEngine(Protocol):
    # Whether the family must load its decoder into this process.
    needs_decoder: ClassVar[bool]
    max_model_len: int
    max_num_seqs: int

    def __init__(self, family: ThinkerFamily, files: ModelFiles) -> None: ...

    def start(self, warm_up: Reply) -> None:
        """Runs `warm_up` to its end. After that, `stream` may be called."""

    def stream(self, reply: Reply, updates: AsyncIterator[Update]) -> AsyncGenerator[ThinkResponse, None]:
        """The reply's messages. Closing the generator aborts the request."""

    def load(self) -> StageLoad: ...


class NativeEngine:
    needs_decoder: ClassVar[bool] = True

    def __init__(self, family: ThinkerFamily, files: ModelFiles) -> None:
        config = _speculation(family.backend)
        draft_model = _load_draft_model(config.model, family) if config and config.model else None
        self._engine = engine = Engine(family, family.backend, None, config, draft_model)
        self.max_model_len, self.max_num_seqs = engine.max_model_len, engine.max_num_seqs

    def start(self, warm_up: Reply) -> None:
        self._engine.run_alone(warm_up)
        self._loop = StepLoop(self._engine)

    def stream(self, reply: Reply, updates: AsyncIterator[Update]) -> AsyncGenerator[ThinkResponse, None]:
        return self._loop.stream(reply, updates)

    def load(self) -> StageLoad:
        return self._engine.load()


def _speculation(backend: Backend) -> SpeculativeConfig | None:
    """Prompt lookup is the default only where it is certain to change no token."""
    if given := backend.settings.speculative_config:
        return read_speculative_config(given)
    return SpeculativeConfig() if backend.is_batch_invariant else None


def _load_draft_model(name: str, target: ThinkerFamily) -> ThinkerFamily:
    remedy = "Give --speculative-config a smaller language model with the same tokenizer and vocab_size."
    try:
        model = catalogue.resolve(name)
    except SetupError as error:
        raise SetupError(f"The draft model cannot be used. {error.message} {remedy}") from error
    if not model.chats:
        raise SetupError(f"The draft model {name} is not a language model. {remedy}")
    kind = plugins.load("families.thinker", model.model_type, "thinker family")
    draft: ThinkerFamily = kind(model.files(), target.backend, target.settings)
    if draft.vocabulary_size != target.vocabulary_size:
        raise SetupError(
            f"The draft model {name} has {draft.vocabulary_size} tokens, and the model that it drafts for "
            f"has {target.vocabulary_size}. {remedy}"
        )
    return draft


def choose_engine(
    settings: ComputeSettings, family: type[ThinkerFamily], files: ModelFiles | None = None
) -> type[ReplyEngine]:
    """Called before any weight is read, so that bad settings and unreadable formats fail early."""
    check_engine_flags(settings)
    if settings.engine == "vllm":
        return load_vllm_engine(settings, family, files)
    if files:
        read_quantization(files)
    return NativeEngine
