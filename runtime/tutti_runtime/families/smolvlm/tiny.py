"""Builds a tiny checkpoint of SmolVLM2 or SmolVLM, in the published layout."""

import json
import zlib
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor
from transformers import AutoConfig, AutoModelForImageTextToText

# With these, text is split otherwise if it is tokenized in pieces.
_MERGES = (("Ġ", "Y"), ("Ċ", "Ċ"))
_WORDS = (*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, _MERGES))
_SPECIAL = (
    *("<|im_start|>", "<|im_end|>", "<global-img>"),
    *(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)),
    *("<fake_token_around_image>", "<image>", "<end_of_utterance>"),
)
_IDS = {token: number for number, token in enumerate(_WORDS + _SPECIAL)}
# As in SmolVLM2-2.2B, a tile is not a whole number of patches.
_TILE, _PATCH, _MERGE = 52, 8, 3
# Like the larger checkpoints' template, it takes content only as a list of parts.
_TEMPLATE = r"""<|im_start|>
{%- for turn in messages -%}
  {{ turn.role | capitalize }}:{{ '' if turn.content[0].type == 'image' else ' ' }}
  {%- for part in turn.content -%}{{ '<image>' if part.type == 'image' else part.text }}{%- endfor -%}
  {{ '<end_of_utterance>\n' }}
{%- endfor -%}
{{ 'Assistant:' if add_generation_prompt }}"""


def save_checkpoint(folder: Path, model_type: str = "smolvlm") -> Path:
    folder.mkdir(parents=True)
    config = _config(model_type)
    files = {
        "config.json": config,
        "generation_config.json": {"eos_token_id": _IDS["<end_of_utterance>"]},
        "preprocessor_config.json": {
            "size": {"longest_edge": 4 * _TILE},
            "max_image_size": {"longest_edge": _TILE},
            "video_sampling": {"fps": 1, "max_frames": 64, "video_size": {"longest_edge": _TILE}},
        },
        "processor_config.json": {"image_seq_len": (_TILE // _PATCH // _MERGE) ** 2},
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": "<end_of_utterance>",
            "chat_template": _TEMPLATE,
        },
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content, indent=2))
    _tokenizer().save(str(folder / "tokenizer.json"))
    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(folder))
    weights = {name: _weight(name, weight.shape) for name, weight in model.state_dict().items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def _config(model_type: str) -> dict[str, Any]:
    layers = {"num_hidden_layers": 2, "intermediate_size": 96}
    text = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1, "rope_theta": 100000}
    vision = {"hidden_size": 48, "num_attention_heads": 2, "image_size": _TILE, "patch_size": _PATCH}
    return {
        "model_type": model_type,
        "image_token_id": _IDS["<image>"],
        "pad_token_id": _IDS["<|im_end|>"],
        "scale_factor": _MERGE,
        "tie_word_embeddings": False,
        "text_config": {"model_type": "llama", "vocab_size": len(_IDS), "eos_token_id": None} | layers | text,
        "vision_config": layers | vision,
    }


def _tokenizer() -> Tokenizer:
    tokenizer = Tokenizer(models.BPE({word: _IDS[word] for word in _WORDS}, list(_MERGES)))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(_SPECIAL))
    return tokenizer


def _weight(name: str, shape: torch.Size) -> Tensor:
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
    if len(shape) == 1:
        return 0.1 * noise + name.endswith("weight")
    if name.endswith(("embed_tokens.weight", "position_embedding.weight")):
        return noise
    noise /= noise[0].numel() ** 0.5
    if name == "lm_head.weight":
        # So that a greedy reply is printable ASCII, and never ends by chance.
        noise *= torch.tensor([[2 if len(token) == 1 and token.isascii() else 0.2] for token in _IDS])
    return noise
