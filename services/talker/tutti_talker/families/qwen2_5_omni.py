"""Qwen2.5-Omni's talker: the thinker's states in, one code a step out.

It reads the thinker's whole prompt, then the voice's token, then one row of the reply with each code.
"""

import torch.nn.functional as F
from torch import Tensor

from tutti.catalogue import Model
from tutti.errors import SetupError
from tutti.hub import ModelFiles
from tutti.v1.stage_pb2 import Sampling
from tutti.v1.talker_pb2 import TalkStart
from tutti.v1.tensor_pb2 import DATA_TYPE_INT32, TensorSpec
from tutti_runtime.backends import Backend
from tutti_runtime.checkpoints.reader import Checkpoint, read_pickle
from tutti_runtime.engine.request import Inputs
from tutti_runtime.families.qwen_omni import tensor_names
from tutti_runtime.layers.config import DecoderConfig
from tutti_runtime.layers.decoder import Decoder
from tutti_runtime.layers.linear import fused_linear
from tutti_talker.autoregressive.engine_talker import EngineTalker
from tutti_talker.autoregressive.network import (
    POSITIONS,
    TalkerNetwork,
    TalkerSpec,
    default_first,
    guarded_head,
    states_spec,
)
from tutti_talker.autoregressive.speech_request import SpeechRequest
from tutti_talker.autoregressive.streaming_input import Ids, Row

# The id paired with a row of the prompt. It embeds as zeros.
_NO_CODE = -1


class Network(TalkerNetwork):
    def __init__(self, model: Model, backend: Backend) -> None:
        files = model.files()
        config = files.read_json("config.json")
        talker = config["talker_config"]
        sizes = DecoderConfig.read(talker, qkv_bias=True)
        width, vocabulary = talker["embedding_size"], talker["vocab_size"]
        self.pad, start, end, mask = (
            talker[f"tts_codec_{name}_token_id"] for name in ("pad", "start", "end", "mask")
        )
        # The authors' repetition penalty counts the prompt's placeholder ids. `pad` also ends the speech.
        self.penalized = (mask, self.pad, start)
        # The head scores more ids than the vocoder's embedding table has.
        codebook_size = min(vocabulary, config["token2wav_config"]["dit_config"]["num_embeds"] + 1)
        voices = default_first(_voice_tokens(files), "chelsie")
        ending = talker["tts_text_end_token_id"], talker["tts_text_pad_token_id"]
        self.profile = TalkerSpec(
            name="Qwen2.5-Omni",
            takes=[states_spec(tensor_names.QWEN2_5_STATES, width, backend), POSITIONS],
            gives=TensorSpec(name=tensor_names.QWEN2_5_CODES, dtype=DATA_TYPE_INT32, width=1),
            frame_seconds=0.02,
            sampling=Sampling(temperature=0.9, top_k=40, top_p=0.8, repetition_penalty=1.05, max_tokens=4096),
            vocabulary_size=vocabulary,
            codebook_size=codebook_size,
            end_ids=(self.pad, end),
            voices=voices,
            lead_token_ids=[*voices.values(), *ending],
            text_ending=ending,
            start_ids=(start,),
        )

        checkpoint = Checkpoint(files)
        table = checkpoint.take("talker.model.embed_tokens.weight", vocabulary, width)
        self._embedding = backend.embedding(F.pad(table, (0, 0, 1, 0)))
        self._projection = fused_linear(
            checkpoint, backend, {"talker.thinker_to_talker_proj": sizes.hidden}, width, bias=True
        )
        head = checkpoint.take_weight("talker.codec_head", vocabulary, sizes.hidden)
        self._head = guarded_head(head, {*range(codebook_size), self.pad, end} - {start}, backend)
        self.decoder = Decoder(sizes, checkpoint, "talker.model", backend)
        checkpoint.finish(lambda name: not name.startswith("talker."))

    def embed(self, inputs: Inputs) -> Tensor:
        return self._projection(inputs["rows"] + self._embedding(inputs["ids"][:, 0] - _NO_CODE))

    def head(self, hidden: Tensor) -> Tensor:
        return self._head(hidden)[:, None]


def _voice_tokens(files: ModelFiles) -> dict[str, int]:
    path = files.get("spk_dict.pt")
    try:
        tokens = {name: int(voice["bos_token"]) for name, voice in read_pickle(path).items()}
    except (SetupError, RuntimeError, LookupError, TypeError, ValueError):
        tokens = {}
    if not tokens:
        raise SetupError(
            f"{path} holds no voices that can be read. Download it again; in a git clone, run `git lfs pull`."
        )
    return tokens


class Qwen25SpeechRequest(SpeechRequest[Network]):
    def __init__(self, start: TalkStart, network: Network, max_model_len: int) -> None:
        super().__init__(start, network, max_model_len)
        self.history.update(dict.fromkeys(network.penalized, 1))
        self._prompt_end = 0.0

    def read_prompt(self, row: Row) -> None:
        self.add(row, (_NO_CODE,), row.position)
        self._prompt_end = max(self._prompt_end, self.next_position)

    def close_prompt(self) -> None:
        self.add(self.lead[self.voice], (self.network.pad,))

    def read_reply(self, row: Row, ids: Ids) -> None:
        self.add(row, ids)
        # The codes follow the prompt's largest position. After a video with sound, that may not be its last.
        self.next_position = max(self.next_position, self._prompt_end)


class Qwen25OmniTalker(EngineTalker[Network]):
    network_type = Network
    speech_type = Qwen25SpeechRequest
