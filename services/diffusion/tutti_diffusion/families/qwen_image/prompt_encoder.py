"""Qwen-Image's text encoder: a prompt in, the embeddings that condition the denoiser out."""

import functools
from pathlib import Path

import torch
from torch import Tensor
from transformers import Qwen2_5_VLConfig, Qwen2_5_VLTextModel, Qwen2Tokenizer

from tutti.errors import SetupError
from tutti.hub import ModelFiles
from tutti_runtime.backends import Backend
from tutti_runtime.checkpoints.reader import Checkpoint
from tutti_runtime.layers.hf_modules import load_module

MAX_TOKENS = 512
# The model was trained on exactly this template, and on the states after its first 34 tokens.
_BEFORE = (
    "<|im_start|>system\nDescribe the image by detailing the color, shape, size, texture, quantity, text, "
    "spatial relationships of the objects and background:<|im_end|>\n<|im_start|>"
)
_AFTER = "<|im_end|>\n<|im_start|>assistant\n"
_DROPPED = 34
# At most 7 MB each, on the host.
_CACHED_PROMPTS = 64


class PromptEncoder:
    def __init__(self, folder: Path, backend: Backend) -> None:
        self._backend = backend
        # Without its files, transformers makes an empty tokenizer and says nothing.
        if not any((folder / "tokenizer" / name).is_file() for name in ("tokenizer.json", "vocab.json")):
            raise SetupError(f"{folder / 'tokenizer'} holds no vocabulary. Download the model again.")
        self._tokenizer = Qwen2Tokenizer.from_pretrained(folder / "tokenizer").backend_tokenizer
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._before, self._after = self._ids(_BEFORE), self._ids(_AFTER)
        # From here on, a special token in a user's prompt stays plain text.
        self._tokenizer.encode_special_tokens = True
        files = ModelFiles(str(folder / "text_encoder"), "--image-model")
        config = Qwen2_5_VLConfig.from_dict(files.read_json("config.json")).get_text_config()
        checkpoint = Checkpoint(files)
        name = "model" if "model.norm.weight" in checkpoint else "model.language_model"
        self._model = load_module(lambda: Qwen2_5_VLTextModel(config), checkpoint, name, backend)  # type: ignore[arg-type]
        checkpoint.finish(lambda name: "visual." in name or name.startswith("lm_head."))
        self.encode = functools.lru_cache(_CACHED_PROMPTS)(self._encode)

    def is_cut(self, prompt: str) -> bool:
        return len(self._tokens(prompt)) > _DROPPED + MAX_TOKENS

    def _tokens(self, prompt: str) -> list[int]:
        return self._before + self._ids(f"user\n{prompt}") + self._after

    def _ids(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def _encode(self, prompt: str) -> Tensor:
        """[tokens, width], on the host."""
        ids = self._backend.place(torch.tensor([self._tokens(prompt)[: _DROPPED + MAX_TOKENS]]))
        states: Tensor = self._model(input_ids=ids, use_cache=False).last_hidden_state[0, _DROPPED:]
        return states.cpu()
