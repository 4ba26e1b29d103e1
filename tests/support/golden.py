"""The tiny MiniMind-Os, and what their authors' code gives for each recorded case."""

import functools
import json
import shutil
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import SiglipVisionConfig, SiglipVisionModel

from tutti.tensors import TOKEN_IDS
from tutti_runtime.families.minimind_o.config import BRIDGE
from tutti_runtime.stage.frames import Rows

DATA = Path(__file__).parents[1] / "data" / "minimind_o"
VARIANTS = ("dense", "moe")
CASES = {name: json.loads((DATA / name / "expected.json").read_text())["cases"] for name in VARIANTS}
INPUTS = load_file(DATA / "inputs.safetensors")

_TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
    "{{ '<|im_start|>assistant\n<think>\n' + ('' if open_thinking else '\n</think>\n\n') }}"
)
_TOKENS = {0: "<|endoftext|>", 1: "<|im_start|>", 2: "<|im_end|>", 12: "<|image_pad|>", 16: "<|audio_pad|>"}


@functools.cache
def recorded(variant, case):
    tensors = load_file(DATA / variant / "expected.safetensors")
    return {name.partition(".")[2]: x for name, x in tensors.items() if name.partition(".")[0] == case}


MINIMIND = DATA / "dense"
CASE, RECORDED = CASES["dense"]["text"], recorded("dense", "text")


def thinker_rows(variant="dense", case="text", start=0, stop=None):
    """What the thinker hands to the talker."""
    found = recorded(variant, case)
    tensors = {BRIDGE: found["bridge"][start:stop], TOKEN_IDS: found["fed"][8, start:stop, None].int()}
    return Rows(tensors, "", len(CASES[variant][case]["prompt_ids"]), False)


def save_voices(path):
    """The cases' voices, under the cases' names, as the authors store theirs."""
    lengths = {"voice": "short", "voice_long": "long"}
    voices = {
        name: {"ref_codes": INPUTS[f"ref_codes_{n}"], "spk_emb": INPUTS["spk_emb"]}
        for name, n in lengths.items()
    }
    torch.save(voices, path)
    return path


def save_as_published(folder, variant):
    """With pickled weights, voices, and a tokenizer of our own that has the real special ids."""
    shutil.copy(DATA / variant / "config.json", folder)
    torch.save(load_file(DATA / variant / "model.safetensors"), folder / "pytorch_model.bin")
    save_voices(folder / "voices.pt")
    fixed = _TOKENS | {25: "<think>", 26: "</think>", 234: "Ċ"}
    letters = iter(sorted(set(pre_tokenizers.ByteLevel.alphabet()) - {"Ċ"}))
    tokenizer = Tokenizer(models.BPE({fixed.get(i) or next(letters, f"Ġw{i}"): i for i in range(6400)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(_TOKENS.values()))
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"eos_token": "<|im_end|>", "chat_template": _TEMPLATE})
    )
    return folder


def save_siglip(folder, prefix="vision_model."):
    """One layer of the real width, which makes the four tokens that the tiny models take."""
    torch.manual_seed(0)
    sizes = {"intermediate_size": 16, "num_hidden_layers": 1, "image_size": 16, "patch_size": 8}
    model = SiglipVisionModel(SiglipVisionConfig(**sizes)).eval()
    model.config.save_pretrained(folder)
    save_file({prefix + name: x for name, x in model.state_dict().items()}, folder / "model.safetensors")
    preprocessing = {
        "size": {"height": 16, "width": 16},
        "resample": 2,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
    (folder / "preprocessor_config.json").write_text(json.dumps(preprocessing))
    return model


def save_sensevoice(folder):
    """Three layers and two, of the real width, in FunASR's layout."""
    shapes = {f"encoder.{norm}_norm": (512,) for norm in ("after", "tp")} | {"ctc.ctc_lo": (3, 512)}
    for layer in ("encoders0.0", "encoders.0", "encoders.1", "tp_encoders.0", "tp_encoders.1"):
        width = 560 if layer == "encoders0.0" else 512
        parts = {
            "norm1": (width,),
            "norm2": (512,),
            "self_attn.linear_q_k_v": (1536, width),
            "self_attn.linear_out": (512, 512),
            "self_attn.fsmn_block": (512, 1, 11),
            "feed_forward.w_1": (24, 512),
            "feed_forward.w_2": (512, 24),
        }
        shapes |= {f"encoder.{layer}.{part}": shape for part, shape in parts.items()}
    random, weights = np.random.default_rng(0), {}
    for name, shape in shapes.items():
        noise = random.standard_normal(shape, np.float32)
        weights[f"{name}.weight"] = 1 + noise / 10 if len(shape) == 1 else noise / shape[-1] ** 0.5
        if "fsmn" not in name:
            weights[f"{name}.bias"] = random.standard_normal(shape[0], np.float32) / 10
    torch.save({name: torch.from_numpy(x) for name, x in weights.items()}, folder / "model.pt")
    shift, scale = (
        " ".join(f"{x:.4f}" for x in random.uniform(*span, 560)) for span in ((-16, -12), (0.1, 0.2))
    )
    (folder / "am.mvn").write_text(
        f"<Nnet>\n<Splice> 560 560\n[ 0 ]\n<AddShift> 560 560\n<LearnRateCoef> 0 [ {shift} ]\n"
        f"<Rescale> 560 560\n<LearnRateCoef> 0 [ {scale} ]\n</Nnet>\n"
    )
    return folder
