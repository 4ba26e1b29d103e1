"""MiniMind-O's thinker: Qwen3's decoder, which sends one layer's output to the talker at every position."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F

from tutti.hub import ModelFiles
from tutti.v1.stage_pb2 import Sampling
from tutti_runtime.backends.base import Op
from tutti_runtime.checkpoints.reader import Checkpoint
from tutti_runtime.families.minimind_o import config as minimind_o
from tutti_runtime.families.minimind_o.spec import AUDIO_ENCODER, VISION_ENCODER
from tutti_runtime.layers.config import DecoderConfig
from tutti_runtime.layers.linear import fused_linear
from tutti_thinker.families.minimind_o.encoders import SenseVoiceEncoder, SiglipEncoder
from tutti_thinker.family import ThinkerFamily
from tutti_thinker.prompt.layout import Markers, Timeline


class MiniMindThinker(ThinkerFamily):
    borrows_ears = False
    sampling = Sampling(temperature=0.75, top_p=0.9)
    states_name = minimind_o.BRIDGE
    # Speech takes more steps than text, and each needs a row. The authors feed the end token, then 201
    # (which they call the newline, though their tokenizer's is 234), then padding.
    fillers = (minimind_o.END_TOKEN, 201, 0)
    around_pictures = "\n\n"

    def read_config(self, files: ModelFiles, checkpoint: Checkpoint) -> dict[str, Any]:
        return minimind_o.read_config(files, checkpoint)

    def read_decoder(self, config: dict[str, Any]) -> tuple[DecoderConfig, int | None]:
        sizes = minimind_o.thinker_config(config)
        return sizes, config.get("bridge_layer", sizes.layers // 2 - 1)

    def load_encoders(self, config: dict[str, Any], files: ModelFiles, checkpoint: Checkpoint) -> None:
        settings, backend = self.settings, self.backend
        audio_width, image_width = config["audio_hidden_size"], config["image_hidden_size"]
        # The audio projector and the vision projector.
        self.project_sound = self._projector(checkpoint, "audio_proj.mlp", audio_width)
        self.project_sight = self._projector(checkpoint, "vision_proj.mlp", image_width)
        self.audio = SenseVoiceEncoder(
            settings.value_of(AUDIO_ENCODER), audio_width, self.project_sound, backend
        )
        tokens = config["image_token_len"]
        self.vision = SiglipEncoder(
            settings.value_of(VISION_ENCODER), tokens, image_width, self.project_sight, backend
        )
        self.timeline = Timeline(
            {kind: Markers([], config[f"{kind}_ids"][0], []) for kind in ("image", "audio")}
        )

    def is_unused(self, weight: str) -> bool:
        return weight.startswith(("talker.", "audio_encoder.", "vision_encoder."))

    def talker_waits_through(self, prompt: Sequence[int], reply: Sequence[int]) -> bool:
        thinks = tuple(prompt[-2:]) == minimind_o.THINK_START
        return thinks and not _contains(reply, minimind_o.THINK_END)

    def _projector(self, checkpoint: Checkpoint, name: str, width: int) -> Op:
        backend, hidden = self.backend, self.sizes.hidden
        scale, shift = (
            backend.place(checkpoint.take(f"{name}.0.{key}", width)) for key in ("weight", "bias")
        )
        first = fused_linear(checkpoint, backend, {f"{name}.1": hidden}, width, bias=True)
        second = fused_linear(checkpoint, backend, {f"{name}.3": hidden}, hidden, bias=True)
        return lambda x: second(backend.gelu(first(F.layer_norm(backend.place(x), (width,), scale, shift))))


def _contains(ids: Sequence[int], run: tuple[int, ...]) -> bool:
    """Called for every reasoning token, so it searches with `index`, which is faster than a Python loop."""
    at = -1
    try:
        while True:
            at = ids.index(run[0], at + 1)
            if tuple(ids[at : at + len(run)]) == run:
                return True
    except ValueError:
        return False
