"""The base class of the thinker's model families. Its defaults suit a text-only language model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tutti.hub import ModelFiles
from tutti.sampling import with_defaults
from tutti.settings import ModelSettings
from tutti.v1.stage_pb2 import Sampling
from tutti_runtime.backends import Backend
from tutti_runtime.backends.base import Op
from tutti_runtime.checkpoints.reader import Checkpoint
from tutti_runtime.engine.request import Inputs
from tutti_runtime.layers.config import DecoderConfig
from tutti_runtime.layers.decoder import Decoder
from tutti_runtime.layers.linear import embedding, fused_linear, load_table
from tutti_thinker.media.audio_encoder import AudioEncoderProtocol
from tutti_thinker.media.vision_encoder import VisionEncoderProtocol
from tutti_thinker.prompt.layout import Timeline

_GENERATION_DEFAULTS = ("temperature", "top_k", "top_p", "repetition_penalty")


class ThinkerFamily(ABC):
    # The prefix of its weights' names in the checkpoint.
    prefix = ""
    # After that prefix, the name of the decoder with its embeddings.
    decoder_name = "model"
    # True if it has no audio encoder, so that an ASR model (Whisper) transcribes recordings for it.
    borrows_ears = True
    # Sampling defaults, for the fields that the checkpoint's generation_config.json does not set.
    sampling = Sampling()
    # The defaults that take the place of those when a request turns thinking off.
    sampling_without_thinking: Sampling | None = None
    # The tensor name of the hidden states that it sends to its talker. None if it sends only text.
    states_name: str | None = None
    # Token ids to run after the text while the talker grants credit for more rows. The last one repeats.
    fillers: tuple[int, ...] = ()
    # Added to a conversation that is to be spoken and has no system message.
    speech_system_prompt = ""
    # Added to the system message of such a conversation. Without it, `speech_system_prompt` is the only
    # one that the talker speaks behind, and system messages move into the user's turns.
    speech_system_addition = ""
    # The separator between a picture and the parts of the message next to it.
    around_pictures = ""
    # A family that takes media sets these as it loads.
    timeline: Timeline | None = None
    vision: VisionEncoderProtocol | None = None
    audio: AudioEncoderProtocol | None = None

    def __init__(
        self, files: ModelFiles, backend: Backend, settings: ModelSettings, *, with_decoder: bool = True
    ) -> None:
        """`with_decoder=False` is for an engine (vLLM) that loads the decoder from `decoder_files`."""
        self.backend, self.settings = backend, settings
        checkpoint = Checkpoint(files)
        whole = self.read_config(files, checkpoint)
        self.config = own = whole.get("thinker_config", whole)
        text = own.get("text_config") or own
        generation = files.read_json("generation_config.json", optional=True)
        self.end_ids = {i for part in (whole, own, text, generation) for i in _ids(part.get("eos_token_id"))}
        stored = Sampling(**{name: generation.get(name) for name in _GENERATION_DEFAULTS})
        self.sampling = with_defaults(stored, self.sampling)
        tied = any(part.get("tie_word_embeddings") for part in (own, text))
        self.head_is_tied = tied and not checkpoint.count(f"{self.prefix}lm_head")
        self.sizes, self.keep = self.read_decoder(whole)
        if with_decoder:
            self.decoder = Decoder(
                self.sizes, checkpoint, self.prefix + self.decoder_name, backend, self.keep
            )
        else:
            self.decoder_files = checkpoint.leave(lambda name: is_decoders(name, self.prefix))
        self._load_embeddings(text, checkpoint, with_decoder)
        self.load_encoders(own, files, checkpoint)
        checkpoint.finish(self.is_unused)

    def read_config(self, files: ModelFiles, checkpoint: Checkpoint) -> dict[str, Any]:
        return files.read_json("config.json")

    @abstractmethod
    def read_decoder(self, config: dict[str, Any]) -> tuple[DecoderConfig, int | None]:
        """From all of config.json: the decoder's sizes, and the layer whose output a talker needs, if any."""

    def load_encoders(self, config: dict[str, Any], files: ModelFiles, checkpoint: Checkpoint) -> None:  # noqa: B027
        """`config` is the thinker's part of config.json."""

    def is_unused(self, weight: str) -> bool:
        """Whether the thinker may leave this tensor of the checkpoint unread."""
        # Old checkpoints store the frequencies that the config implies.
        return not weight.startswith(self.prefix) or weight.endswith(".rotary_emb.inv_freq")

    def talker_rows(self, kept: Tensor, ids: Tensor, is_media: Tensor) -> Tensor:
        """The talker's input, from the hidden states of layer `keep`. `is_media` is [rows, 1]."""
        return kept

    def talker_waits_through(self, prompt: Sequence[int], reply: Sequence[int]) -> bool:
        """Whether the talker needs the row that follows `reply` even if it is not spoken (reasoning)."""
        return False

    def embed(self, inputs: Inputs) -> Tensor:
        x = self.embedding(inputs["ids"])
        return torch.where(inputs["is_media"][:, None], inputs["features"], x) if "features" in inputs else x

    def head(self, hidden: Tensor) -> Tensor:
        return self._head(hidden)[:, None]

    def text_layers(self) -> tuple[Op, Op, int] | None:
        is_plain = type(self).embed is ThinkerFamily.embed and type(self).head is ThinkerFamily.head
        return (self.embedding, self._head, self.vocabulary_size) if is_plain else None

    def kept_rows(self, kept: Tensor, inputs: Inputs) -> Tensor:
        ids = inputs["ids"]
        is_media = inputs["is_media"] if "is_media" in inputs else torch.zeros_like(ids, dtype=torch.bool)
        return self.talker_rows(kept, ids, is_media[:, None])

    def _load_embeddings(self, config: dict[str, Any], checkpoint: Checkpoint, with_head: bool) -> None:
        name, hidden = f"{self.prefix}{self.decoder_name}.embed_tokens", self.sizes.hidden
        table = load_table(checkpoint, self.backend, name, config.get("vocab_size"), hidden)
        self.vocabulary_size = len(table)
        if with_head or self.states_name:
            self.embedding = embedding(self.backend, table)
        if with_head:
            head = name if self.head_is_tied else f"{self.prefix}lm_head"
            self._head = fused_linear(checkpoint, self.backend, {head: len(table)}, hidden)


def is_decoders(weight: str, prefix: str) -> bool:
    """Whether a tensor belongs to the language model, and not to an encoder or another stage."""
    return weight.startswith((f"{prefix}model.", f"{prefix}lm_head."))


def _ids(value: int | list[int] | None) -> list[int]:
    return [value] if isinstance(value, int) else value or []
