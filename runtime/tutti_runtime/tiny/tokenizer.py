"""A byte-level tokenizer with Qwen's added tokens and ChatML, in the files that each family publishes."""

import json
from pathlib import Path
from typing import Any

from tokenizers import pre_tokenizers
from transformers import AutoTokenizer

# Enough for each role to be one token, which Qwen3-Omni's talker relies on.
MERGES = (
    *("u s", "e r", "us er"),
    *("s t", "s y", "e m", "sy st", "syst em"),
    *("a s", "s i", "as si", "a n", "an t", "st ant", "assi stant"),
    "Ċ Ċ",
)
# Bytes in the order that Qwen numbers them: "!" is 0 and a newline is 198.
WORDS = (*sorted(pre_tokenizers.ByteLevel.alphabet()), *(merge.replace(" ", "") for merge in MERGES))

_VISION = {
    "vision_bos_token": "<|vision_start|>",
    "vision_eos_token": "<|vision_end|>",
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
}
MARKERS = {
    "qwen2_5_vl": _VISION,
    "qwen2_5_omni": {
        "audio_token": "<|AUDIO|>",
        "audio_bos_token": "<|audio_bos|>",
        "audio_eos_token": "<|audio_eos|>",
        "vision_bos_token": "<|vision_bos|>",
        "vision_eos_token": "<|vision_eos|>",
        "image_token": "<|IMAGE|>",
        "video_token": "<|VIDEO|>",
    },
    "qwen3_omni_moe": _VISION
    | {
        "audio_bos_token": "<|audio_start|>",
        "audio_eos_token": "<|audio_end|>",
        "audio_token": "<|audio_pad|>",
    },
}

_CONTENT = """
{%- macro body(content) -%}
  {%- if content is string -%}{{ content }}
  {%- else -%}
    {%- for part in content or [] -%}{{ placeholders[part.type] or part.text }}{%- endfor -%}
  {%- endif -%}
{%- endmacro -%}
"""
_QWEN2_5_TURNS = r"""
{%- if messages[0].role != 'system' -%}
  {{ '<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n' }}
{%- endif -%}
{%- for turn in messages -%}
  {{ '<|im_start|>' ~ turn.role ~ '\n' ~ body(turn.content) ~ '<|im_end|>\n' }}
{%- endfor -%}
{%- if add_generation_prompt -%}{{ '<|im_start|>assistant\n' }}{%- endif -%}
"""
_QWEN3_TURNS = r"""
{%- set system = messages[0].role == 'system' -%}
{%- if tools -%}
  {{ '<|im_start|>system\n' ~ (body(messages[0].content) ~ '\n\n' if system else '') ~ '# Tools\n\n<tools>' }}
  {%- for tool in tools -%}{{ '\n' ~ tool | tojson }}{%- endfor -%}
  {{ '\n</tools>\n\nCall one so:\n<tool_call>\n{"name": ..., "arguments": ...}\n</tool_call><|im_end|>\n' }}
{%- endif -%}
{%- for turn in (messages[1:] if tools and system else messages) -%}
  {%- if turn.role == 'tool' -%}
    {%- if loop.first or loop.previtem.role != 'tool' -%}<|im_start|>user{%- endif -%}
    {{ '\n<tool_response>\n' ~ body(turn.content) ~ '\n</tool_response>' }}
    {%- if loop.last or loop.nextitem.role != 'tool' -%}{{ '<|im_end|>\n' }}{%- endif -%}
  {%- else -%}
    {{ '<|im_start|>' ~ turn.role ~ '\n' ~ body(turn.content) }}
    {%- for item in turn.tool_calls or [] -%}
      {%- set call = item.function or item -%}
      {{ '\n' if turn.content or not loop.first }}
      {{- '<tool_call>\n{"name": "' ~ call.name ~ '", "arguments": ' }}
      {{- (call.arguments if call.arguments is string else call.arguments | tojson) ~ '}\n</tool_call>' }}
    {%- endfor -%}
    {{ '<|im_end|>\n' }}
  {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}
  {{ '<|im_start|>assistant\n' ~ ('<think>\n\n</think>\n\n' if enable_thinking is false else '') }}
{%- endif -%}
"""


def added_tokens(kind: str) -> dict[str, bool]:
    """Whether each added token is special, in the order of their ids."""
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *MARKERS[kind].values()]
    plain = ["<tool_call>", "</tool_call>"]
    if kind == "qwen3_omni_moe":
        special += ["<tts_pad>", "<tts_text_bos>", "<tts_text_eod>"]
        plain += ["<tool_response>", "</tool_response>", "<think>", "</think>"]
    return dict.fromkeys(special, True) | dict.fromkeys(plain, False)


def token_ids(kind: str) -> dict[str, int]:
    """The id of each token by its text, and of each marker by its role too ("image_token")."""
    ids = {token: number for number, token in enumerate([*WORDS, *added_tokens(kind)])}
    return ids | {role: ids[token] for role, token in MARKERS[kind].items()}


def chat_template(kind: str) -> str:
    markers = MARKERS[kind]
    placeholders = {
        medium: markers[f"{wrapper}_bos_token"] + markers[f"{medium}_token"] + markers[f"{wrapper}_eos_token"]
        for medium, wrapper in [("image", "vision"), ("video", "vision"), ("audio", "audio")]
        if f"{medium}_token" in markers
    }
    turns = _QWEN3_TURNS if kind == "qwen3_omni_moe" else _QWEN2_5_TURNS
    return "{%- set placeholders = " + json.dumps(placeholders) + " -%}" + _CONTENT + turns


def save_tokenizer(folder: Path, kind: str) -> None:
    ids, added = token_ids(kind), added_tokens(kind)
    flags = dict.fromkeys(["lstrip", "normalized", "rstrip", "single_word"], False)
    config: dict[str, Any] = {
        "tokenizer_class": "Qwen2Tokenizer",
        "added_tokens_decoder": {
            ids[token]: {"content": token, "special": special} | flags for token, special in added.items()
        },
        "additional_special_tokens": [token for token, special in added.items() if special][1:],
        "add_prefix_space": False,
        "bos_token": None,
        "eos_token": "<|im_end|>",
        "pad_token": "<|endoftext|>",
        "unk_token": None,
        "clean_up_tokenization_spaces": False,
        "errors": "replace",
        "model_max_length": 131072,
        "split_special_tokens": False,
    }
    if kind != "qwen2_5_vl":
        config |= MARKERS[kind] | {"extra_special_tokens": MARKERS[kind]}
    if kind != "qwen3_omni_moe":
        config["chat_template"] = chat_template(kind)
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2))
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": chat_template(kind)}))
    (folder / "vocab.json").write_text(json.dumps({word: ids[word] for word in WORDS}))
    (folder / "merges.txt").write_text("\n".join(["#version: 0.2", *MERGES, ""]), encoding="utf-8")
    if kind != "qwen3_omni_moe":
        AutoTokenizer.from_pretrained(folder).backend_tokenizer.save(str(folder / "tokenizer.json"))
