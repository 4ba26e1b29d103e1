"""MiniMind-O's talker: the thinker's bridge states in, Mimi's eight codebooks out.

Each step reads one row of bridge states and the last step's eight ids. In its delay pattern, codebook i runs
i steps behind the first, so codec frame f takes its i-th code from step f + 1 + i, and is complete at f + 8.
"""

import dataclasses
import math
from collections import Counter, deque
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from tutti.catalogue import Model
from tutti.settings import ModelSettings
from tutti.v1.stage_pb2 import Sampling
from tutti.v1.talker_pb2 import TalkStart
from tutti.v1.tensor_pb2 import DATA_TYPE_INT32, TensorSpec
from tutti_runtime.backends.base import Backend, Op
from tutti_runtime.checkpoints.reader import Checkpoint
from tutti_runtime.engine.request import Inputs
from tutti_runtime.engine.sampler import SampleSpec
from tutti_runtime.families.minimind_o import config as minimind_o
from tutti_runtime.families.minimind_o.mimi import CODE_COUNT, CODEBOOKS, CODES
from tutti_runtime.layers.config import ExpertsConfig
from tutti_runtime.layers.decoder import Decoder
from tutti_runtime.layers.linear import fused_linear
from tutti_talker.autoregressive.engine_talker import EngineTalker
from tutti_talker.autoregressive.network import TOKEN_IDS, TalkerNetwork, TalkerSpec, states_spec
from tutti_talker.autoregressive.speech_request import SpeechRequest
from tutti_talker.autoregressive.streaming_input import Ids, Row
from tutti_talker.families.minimind_o.voice_cloning import RecordedVoice, load_voices

# Ids below CODE_COUNT are Mimi's codes. Any other, once sampled, ends its codebook.
_PAD = 2049
_SPEAKER = 2051
_NO_VOICE = {"plain": 0}
_PENALIZED_STEPS = 3


class Network(TalkerNetwork):
    def __init__(self, model: Model, backend: Backend, settings: ModelSettings | None = None) -> None:
        settings = settings or ModelSettings()
        files = model.files()
        checkpoint = Checkpoint(files)
        config = minimind_o.read_config(files, checkpoint)
        thinker = minimind_o.thinker_config(config)
        hidden = config.get("talker_hidden_size", thinker.hidden)
        ffn = math.ceil(math.pi * hidden / 64) * 64
        # The authors hard-code these, whatever sizes the config gives the thinker.
        sizes = dataclasses.replace(
            thinker,
            layers=config.get("num_talker_hidden_layers", 4),
            hidden=hidden,
            heads=8,
            kv_heads=4,
            head_dim=hidden // 8,
            ffn=ffn,
            experts=thinker.experts and ExpertsConfig(4, 1, ffn, True, 0, frozenset()),
        )
        self._backend = backend
        self.decoder = Decoder(sizes, checkpoint, "talker", backend)
        self._text = self._projection(checkpoint, "embed_proj", "text_scale", thinker.hidden)
        self._audio = self._projection(checkpoint, "codec_proj", "audio_scale", hidden)
        self._load_embedding(checkpoint)
        self._load_head(checkpoint)
        recorded = load_voices(settings, files)
        self._load_speakers(checkpoint, list(recorded.values()))
        checkpoint.finish(lambda name: not name.startswith("talker."))
        numbers = {name: number for number, name in enumerate(recorded, 1)}
        self.profile = TalkerSpec(
            name="MiniMind-O",
            takes=[states_spec(minimind_o.BRIDGE, thinker.hidden, backend), TOKEN_IDS],
            gives=TensorSpec(name=CODES, dtype=DATA_TYPE_INT32, width=CODEBOOKS),
            frame_seconds=0.08,
            sampling=Sampling(temperature=0.2, top_k=50, repetition_penalty=1.05, max_tokens=4096),
            vocabulary_size=self._vocabulary_size,
            codebook_size=CODE_COUNT,
            end_ids=range(CODE_COUNT, self._vocabulary_size),
            lanes=CODEBOOKS,
            # The model also speaks with no reference voice, which is its authors' default.
            voices=numbers | _NO_VOICE if settings.voice else _NO_VOICE | numbers,
        )

    def _projection(self, checkpoint: Checkpoint, name: str, scale: str, width: int) -> Op:
        backend, config = self._backend, self.decoder.config
        first = fused_linear(checkpoint, backend, {f"talker.{name}.0": width}, width, bias=True)
        second = fused_linear(checkpoint, backend, {f"talker.{name}.2": config.hidden}, width, bias=True)
        norm = checkpoint.take(f"talker.{name}.3.weight", config.hidden).float()
        scaled = backend.place(norm * checkpoint.take(f"talker.{scale}").float())
        return lambda x: backend.rms_norm(second(backend.gelu(first(x))), scaled, config.eps)

    def _load_embedding(self, checkpoint: Checkpoint) -> None:
        """A codebook's embedding is a shared table plus its own adapter. Both are summed here, once."""
        hidden = self.decoder.config.hidden
        shared = checkpoint.take("talker.embed_tokens.base.weight", None, hidden).float()
        self._vocabulary_size = len(shared)
        tables = []
        for codebook in range(CODEBOOKS):
            adapter = f"talker.embed_tokens.adapters.{codebook}"
            low = checkpoint.take(f"{adapter}.0.weight", len(shared), None).float()
            up = checkpoint.take(f"{adapter}.2.weight", hidden, low.shape[1]).float()
            tables.append(shared + F.gelu(low) @ up.T)
        self._embedding = self._backend.embedding(torch.cat(tables))
        self._codebook_offsets = self._backend.place(torch.arange(CODEBOOKS) * len(shared))

    def _load_speakers(self, checkpoint: Checkpoint, voices: list[RecordedVoice]) -> None:
        """Voice 0 is no voice."""
        weight = checkpoint.take("talker.spk_proj.weight", self.decoder.config.hidden, None).float()
        self.voices = [RecordedVoice(torch.zeros(0, CODEBOOKS, dtype=torch.long), None), *voices]
        vectors = [torch.zeros(weight.shape[1]) if v.speaker is None else v.speaker for v in self.voices]
        self._speakers = self._backend.embedding(torch.stack(vectors) @ weight.T)

    def _load_head(self, checkpoint: Checkpoint) -> None:
        backend, size = self._backend, self._vocabulary_size
        adapters = [f"talker.lm_head.adapters.{codebook}" for codebook in range(CODEBOOKS)]
        ups = [checkpoint.take(f"{adapter}.2.weight", size, None) for adapter in adapters]
        self._adapters = [backend.linear(up) for up in ups]
        outputs = {"talker.lm_head.base": size} | {f"{adapter}.0": ups[0].shape[1] for adapter in adapters}
        self._head = fused_linear(checkpoint, backend, outputs, self.decoder.config.hidden)

    def embed(self, inputs: Inputs) -> Tensor:
        """A ninth id follows the eight: 0, or the voice whose speaker embedding replaces them."""
        ids, speaker = inputs["ids"].tensor_split([CODEBOOKS], dim=1)
        audio = self._embedding(ids + self._codebook_offsets).mean(dim=1)
        audio = torch.where(speaker > 0, self._speakers(speaker[:, 0]), audio)
        return self._text(inputs["rows"]) + self._audio(audio)

    def head(self, hidden: Tensor) -> Tensor:
        shared, low = self._head(hidden).tensor_split([self._vocabulary_size], dim=1)
        parts = zip(self._adapters, self._backend.gelu(low).chunk(CODEBOOKS, dim=1), strict=True)
        return shared[:, None] + torch.stack([adapter(part) for adapter, part in parts], dim=1)


class MiniMindSpeechRequest(SpeechRequest[Network]):
    def __init__(self, start: TalkStart, network: Network, max_model_len: int) -> None:
        super().__init__(start, network, max_model_len)
        self._voice = network.voices[self.voice]
        self._recent_tokens: deque[int] = deque(maxlen=len(minimind_o.THINK_END))
        # How many steps late the speech begins. It is not known while the model thinks.
        self._delay: int | None = 0
        self._ended_in_thought = False

    def read_prompt(self, row: Row) -> None:
        """The voice's codes are right-aligned with the prompt, after one row for its speaker embedding."""
        self._recent_tokens.append(row.token)
        codes, has_speaker = self._voice.codes, self._voice.speaker is not None
        filled = min(len(codes), self.prompt_rows - has_speaker)
        from_end = self.prompt_rows - len(self.keys)
        if from_end <= filled:
            self._add(row, tuple(codes[-from_end].tolist()))
        else:
            self._add(row, (_SPEAKER if has_speaker and from_end == filled + 1 else _PAD,) * CODEBOOKS)

    def close_prompt(self) -> None:
        if tuple(self._recent_tokens)[-2:] == minimind_o.THINK_START:
            self._delay = None
        self._take_forced_step()

    def read_reply(self, row: Row, ids: Ids) -> None:
        self._add(row, ids)
        self._recent_tokens.append(row.token)
        if self._delay is None and tuple(self._recent_tokens) == minimind_o.THINK_END:
            self._delay = len(self.steps)
        self._ended_in_thought |= self._delay is None and row.token == minimind_o.END_TOKEN
        self._take_forced_step()

    @property
    def silent(self) -> bool:
        return self._ended_in_thought

    def force(self) -> None:
        """Resumed frames are forced step by step, since their steps depend on rows that have not arrived."""

    def lane_draws(self) -> Sequence[SampleSpec | None]:
        recent = self.steps[-_PENALIZED_STEPS:]
        return [
            self.draw(i, Counter(ids[i] for ids in recent)) if self._forced_id(i) is None else None
            for i in range(CODEBOOKS)
        ]

    def choose(self, choices: list[int | None], logits: Tensor) -> None:
        self.record(self._with_forced_ids(choices))

    def frame(self, index: int) -> Ids | None:
        if self._delay is None or len(self.steps) <= self._delay + index + CODEBOOKS:
            return None
        return tuple(self.steps[self._delay + index + 1 + i][i] for i in range(CODEBOOKS))

    def _add(self, row: Row, ids: Ids) -> None:
        is_speaker_row = ids[0] == _SPEAKER and self._voice.speaker is not None
        self.add(row, (*ids, self.voice if is_speaker_row else 0))

    def _take_forced_step(self) -> None:
        """A step that samples nothing needs no logits, so consecutive ones are computed together."""
        if self._forced_id(0) is not None and len(self.steps) < (self.sampling.max_tokens or math.inf):
            self.record(self._with_forced_ids([None] * CODEBOOKS))

    def _forced_id(self, codebook: int) -> int | None:
        """The next step's id in this codebook, or None if it must be sampled."""
        frame = -1 if self._delay is None else len(self.steps) - self._delay - 1 - codebook
        if frame < 0:
            return _PAD
        return self.forced[frame][codebook] if frame < len(self.forced) else None

    def _with_forced_ids(self, choices: list[int | None]) -> Ids:
        ids = (self._forced_id(i) if choice is None else choice for i, choice in enumerate(choices))
        return tuple(i for i in ids if i is not None)


class MiniMindTalker(EngineTalker[Network]):
    network_type = Network
    speech_type = MiniMindSpeechRequest

    def load_network(self, model: Model, backend: Backend, settings: ModelSettings) -> Network:
        return Network(model, backend, settings)
