"""Qwen3-Omni's talker: the thinker's embeddings and media states in, one codec frame a step out.

It reads only the user's turns of the prompt, then the assistant's header and the voice, then one row of the
reply with each frame. Its head samples a frame's first code, and the code predictor the others.
"""

import dataclasses
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tutti.catalogue import Model
from tutti.errors import InvalidRequestError
from tutti.v1.stage_pb2 import Sampling
from tutti.v1.talker_pb2 import TalkStart
from tutti.v1.tensor_pb2 import DATA_TYPE_INT32, TensorSpec
from tutti_runtime.backends.base import Backend, Op
from tutti_runtime.checkpoints.reader import Checkpoint
from tutti_runtime.engine.request import Inputs
from tutti_runtime.families.qwen_omni import tensor_names
from tutti_runtime.layers.config import DecoderConfig
from tutti_runtime.layers.decoder import Decoder
from tutti_runtime.layers.linear import fused_linear
from tutti_talker.autoregressive.engine_talker import EngineTalker
from tutti_talker.autoregressive.network import (
    POSITIONS,
    TOKEN_IDS,
    TalkerNetwork,
    TalkerSpec,
    default_first,
    guarded_head,
    states_spec,
)
from tutti_talker.autoregressive.speech_request import SpeechRequest
from tutti_talker.autoregressive.streaming_input import Ids, Row
from tutti_talker.families.qwen3_omni.code_predictor import CodeEmbedding, CodePredictor

# Both embed as zeros. In the first codebook, _MEDIA also selects the media projection for the row.
_NO_CODE, _MEDIA = -1, -2
# The head's last ids are not codes.
_SPECIAL_IDS = 1024
# "<|im_start|>", the role, and a newline.
_HEADER_ROWS = 3


class Network(TalkerNetwork):
    def __init__(self, model: Model, backend: Backend) -> None:
        files = model.files()
        config = files.read_json("config.json")
        talker, thinker = config["talker_config"], config["thinker_config"]
        self.turn_start, self.user, self.assistant, self.tts_pad, self.tts_bos = (
            config[f"{name}_token_id"] for name in ("im_start", "user", "assistant", "tts_pad", "tts_bos")
        )
        self.media_tokens = {thinker[f"{kind}_token_id"] for kind in ("audio", "image", "video")}
        self.before_voice = [talker[f"codec_{name}_id"] for name in ("nothink", "think_bos", "think_eos")]
        self.codec_pad = talker["codec_pad_id"]
        self._codebooks: int = talker["num_code_groups"]
        self.profile = profile = self._profile(config, backend)

        checkpoint, sizes = Checkpoint(files), _sizes(talker["text_config"])
        width = talker["thinker_hidden_size"]
        self._text = _projection(checkpoint, "talker.text_projection", width, sizes, backend)
        self._media = _projection(checkpoint, "talker.hidden_projection", width, sizes, backend)
        self._may_read_ids = not (backend.fixed_shapes or backend.is_asynchronous)
        self._codes = CodeEmbedding(talker, checkpoint, backend)
        self.predictor = CodePredictor(talker, self._codes, checkpoint, backend)
        head = checkpoint.take_weight("talker.codec_head", profile.vocabulary_size, sizes.hidden)
        codes = range(min(profile.vocabulary_size - _SPECIAL_IDS, profile.codebook_size))
        self._head = guarded_head(head, [*codes, *profile.end_ids], backend)
        self.decoder = Decoder(sizes, checkpoint, "talker.model", backend)
        checkpoint.finish(lambda name: not name.startswith("talker."))

    def _profile(self, config: dict[str, Any], backend: Backend) -> TalkerSpec:
        talker, tts_eos = config["talker_config"], config["tts_eos_token_id"]
        states = states_spec(tensor_names.QWEN3_STATES, talker["thinker_hidden_size"], backend)
        return TalkerSpec(
            name="Qwen3-Omni",
            takes=[states, POSITIONS, TOKEN_IDS],
            gives=TensorSpec(name=tensor_names.QWEN3_CODES, dtype=DATA_TYPE_INT32, width=self._codebooks),
            frame_seconds=0.08,
            sampling=Sampling(temperature=0.9, top_k=50, repetition_penalty=1.05, max_tokens=4096),
            vocabulary_size=talker["text_config"]["vocab_size"],
            codebook_size=talker["code_predictor_config"]["vocab_size"],
            end_ids=(talker["codec_eos_token_id"],),
            voices=default_first(talker["speaker_id"], "ethan"),
            lead_token_ids=(self.tts_pad, self.tts_bos, tts_eos),
            text_ending=(tts_eos, self.tts_pad),
            start_ids=self.alone(talker["codec_bos_id"]),
            warm_up_prompt=(self.turn_start, self.assistant, self.assistant),
        )

    def alone(self, code: int) -> Ids:
        """An id in the first codebook, and none in the others."""
        return (code, *[_NO_CODE] * (self._codebooks - 1))

    def embed(self, inputs: Inputs) -> Tensor:
        rows, ids = inputs["rows"], inputs["ids"]
        projected, is_media = self._text(rows), ids[:, :1] == _MEDIA
        # Otherwise both projections run on every row, so that no shape depends on the content.
        if not self._may_read_ids or is_media.any():
            projected = torch.where(is_media, self._media(rows), projected)
        return projected + self._codes.of_frames(ids)

    def head(self, hidden: Tensor) -> Tensor:
        return self._head(hidden)[:, None]


def _sizes(text_config: dict[str, Any]) -> DecoderConfig:
    # Whatever the config says, every layer is MoE, and M-RoPE's three axes are interleaved.
    every_layer = {"decoder_sparse_step": 1, "mlp_only_layers": None}
    sizes = DecoderConfig.read(text_config | every_layer, qk_norm=True, moe=True)
    return dataclasses.replace(sizes, rope=sizes.rope | {"mrope_interleaved": True})


def _projection(checkpoint: Checkpoint, name: str, width: int, sizes: DecoderConfig, backend: Backend) -> Op:
    first = fused_linear(checkpoint, backend, {f"{name}.linear_fc1": sizes.ffn}, width, bias=True)
    second = fused_linear(checkpoint, backend, {f"{name}.linear_fc2": sizes.hidden}, sizes.ffn, bias=True)
    return lambda x: second(F.silu(first(x)))


class Qwen3SpeechRequest(SpeechRequest[Network]):
    def __init__(self, start: TalkStart, network: Network, max_model_len: int) -> None:
        super().__init__(start, network, max_model_len)
        # The first rows of the turn that is being read, and of the assistant's last turn.
        self._header: list[Row] = []
        self._assistant_header: list[Row] = []
        # Added to the thinker's positions, so that the turns that are left out leave no gap.
        self._shift = 0.0

    def read_prompt(self, row: Row) -> None:
        network = self.network
        if row.token == network.turn_start:
            self._header = [row]
            return
        if len(self._header) == 1:
            self._open_turn(row.token)
        if 0 < len(self._header) < _HEADER_ROWS:
            self._header.append(row)
        if self._header and self._header[1].token == network.user:
            ids = network.alone(_MEDIA if row.token in network.media_tokens else _NO_CODE)
            self.add(row, ids, [axis + self._shift for axis in row.position])

    def _open_turn(self, role: int) -> None:
        if role == self.network.assistant:
            self._assistant_header = self._header
        elif role == self.network.user:
            self._shift = self.next_position - self._header[0].position[0]
            self.add(self._header[0], self.network.alone(_NO_CODE))

    def close_prompt(self) -> None:
        if len(self._assistant_header) < _HEADER_ROWS:
            raise InvalidRequestError(
                "Qwen3-Omni speaks only in the assistant's turn, and the prompt opens none. End it with "
                '"<|im_start|>assistant\\n", or ask for text only.',
                param="prompt",
            )
        network = self.network
        for row in self._assistant_header:
            self.add(row, network.alone(_NO_CODE))
        for code in (*network.before_voice, self.voice):
            self.add(self.lead[network.tts_pad], network.alone(code))
        self.add(self.lead[network.tts_bos], network.alone(network.codec_pad))


class Qwen3OmniTalker(EngineTalker[Network]):
    network_type = Network
    speech_type = Qwen3SpeechRequest
