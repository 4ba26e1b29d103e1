"""Builds tiny checkpoints of Qwen2.5-VL, Qwen2.5-Omni and Qwen3-Omni.

A weight depends only on its name and shape, so an override of the config leaves the others as they were.
"""

import copy
import functools
import itertools
import json
import re
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor

from tutti_runtime.families.qwen_omni import tiny_configs
from tutti_runtime.families.qwen_omni.tiny_configs import Json
from tutti_runtime.tiny.tokenizer import WORDS, save_tokenizer

Shapes = dict[str, tuple[int, ...]]

MODELS = {
    "qwen2_5_vl": "Qwen2_5_VLForConditionalGeneration",
    "qwen2_5_omni": "Qwen2_5OmniForConditionalGeneration",
    "qwen3_omni_moe": "Qwen3OmniMoeForConditionalGeneration",
}

_SHARD_BYTES = 1 << 30
_EMBEDDING = re.compile(r"(embed_tokens|codec_embed|code(c)?_embedding(\.\d+)?)\.weight")
# The published checkpoints hold this buffer, which transformers ignores and computes again.
_STORED_FREQUENCIES = "token2wav.code2wav_dit_model.rotary_embed.inv_freq"
_TRANSPOSED = re.compile(r"\.ups\.|code2wav\.(upsample\.\d+\.0|decoder\.\d+\.block\.1)\.conv\.")


def stage_of(name: str) -> str:
    """The stage that a weight belongs to."""
    stages = {"talker": "talker", "token2wav": "code2wav", "code2wav": "code2wav"}
    return stages.get(name.partition(".")[0], "thinker")


def save_checkpoint(
    folder: Path,
    kind: str,
    overrides: Json,
    dtype: torch.dtype = torch.float32,
    save_shards: Callable[[Path, Shapes, torch.dtype], Json] | None = None,
) -> Path:
    """`save_shards` writes other weights than the usual ones, and gives their index."""
    folder.mkdir(parents=True)
    config = tiny_configs.model_config(kind, overrides)
    config["dtype" if kind == "qwen3_omni_moe" else "torch_dtype"] = str(dtype).removeprefix("torch.")
    files = {
        "config.json": config,
        "generation_config.json": tiny_configs.generation_config(kind),
        "preprocessor_config.json": tiny_configs.preprocessor_config(kind),
        "model.safetensors.index.json": (save_shards or _save_shards)(folder, weight_shapes(config), dtype),
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content, indent=2))
    save_tokenizer(folder, kind)
    if kind == "qwen2_5_omni":
        torch.save(_voices(config["token2wav_config"]["dit_config"]), folder / "spk_dict.pt")
    return folder


save_qwen2_5_vl = functools.partial(save_checkpoint, kind="qwen2_5_vl", overrides={})
save_qwen2_5_omni = functools.partial(save_checkpoint, kind="qwen2_5_omni", overrides={})
save_qwen3_omni = functools.partial(save_checkpoint, kind="qwen3_omni_moe", overrides={})


def weight_shapes(config: Json) -> Shapes:
    """The shape of each weight by its published name. transformers has other names in memory."""
    model_class = getattr(transformers, MODELS[config["model_type"]])
    with torch.device("meta"):
        model = model_class(model_class.config_class.from_dict(copy.deepcopy(config)))
    shapes: Shapes = {}
    for name, weight in model.state_dict().items():
        name = re.sub(r"model\.(?=visual\.|audio_tower\.)|(?<=model\.)language_model\.", "", name)
        if fused := re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj", name):
            parts = fused[2].split("_")
            for expert, part in itertools.product(range(len(weight)), parts):
                shape = (weight.shape[1] // len(parts), weight.shape[2])
                shapes[f"{fused[1]}.{expert}.{part}_proj.weight"] = shape
        elif name != "lm_head.weight" or not config.get("tie_word_embeddings"):
            shapes[name] = tuple(weight.shape)
    if hasattr(model, "token2wav"):
        shapes[_STORED_FREQUENCIES] = (config["token2wav_config"]["dit_config"]["head_dim"] // 2,)
    return shapes


def _save_shards(folder: Path, shapes: Shapes, dtype: torch.dtype) -> Json:
    """Writes shards that each hold one stage's weights, and gives their index."""
    shards: dict[tuple[str, int], list[str]] = {}
    total = 0
    for name in sorted(shapes, key=stage_of):
        shards.setdefault((stage_of(name), total // _SHARD_BYTES), []).append(name)
        total += torch.Size(shapes[name]).numel() * _stored_as(name, dtype).itemsize
    weight_map: dict[str, str] = {}
    for number, names in enumerate(shards.values(), 1):
        shard = f"model-{number:05}-of-{len(shards):05}.safetensors"
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # `randn` uses one core.
            made = pool.map(lambda name: random_weight(name, shapes[name]).to(_stored_as(name, dtype)), names)
            weights = dict(zip(names, made, strict=True))
        save_file(weights, folder / shard, {"format": "pt"})
        weight_map |= dict.fromkeys(names, shard)
    return {"metadata": {"total_size": total}, "weight_map": weight_map}


def _stored_as(name: str, dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if name.startswith("token2wav.") else dtype


def _noise(name: str, *shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))


def random_weight(name: str, shape: Sequence[int]) -> Tensor:
    """With transformers' own initialisation, the models repeat one token and their speech is silent."""
    if name == _STORED_FREQUENCIES:
        return torch.pow(10000, -(torch.arange(shape[0]) / shape[0]))
    noise = _noise(name, *shape)
    makes_sound = re.match(r"token2wav\.code2wav_bigvgan|code2wav\.(upsample|decoder)", name)
    if len(shape) == 1:
        if name.endswith("bias"):
            return noise * (0 if makes_sound else 0.1)
        return 0.1 * noise + (0 if name.endswith(("alpha", "beta")) else 1)
    if _EMBEDDING.search(name):
        return noise
    fan_in = noise[:, 0].numel() / 2 if _TRANSPOSED.search(name) else noise[0].numel()
    # Loud enough for 16 bits, and not so loud that it clips.
    gain = 0.66 if len(shape) == 3 and stage_of(name) == "code2wav" else 1
    noise *= gain / fan_in**0.5
    if name in ("lm_head.weight", "thinker.lm_head.weight"):
        # So that a greedy reply is printable ASCII: it never ends, thinks or calls a tool by chance.
        noise *= torch.tensor([[2 if _printable(token) else 0.2] for token in range(len(noise))])
    return noise


def _printable(token: int) -> bool:
    return token < len(WORDS) and (WORDS[token].isascii() or WORDS[token] == "Ġ")


def _voices(dit: Json) -> Json:
    return {
        name: {
            "bos_token": token,
            "cond": _noise(f"{name}.cond", 1, dit["enc_emb_dim"]),
            "ref_mel": _noise(f"{name}.ref_mel", 1, 20 + len(name), dit["mel_dim"]),
        }
        for name, token in tiny_configs.QWEN2_5_VOICES.items()
    }
