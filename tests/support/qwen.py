"""Tiny seeded Qwen checkpoints in their published layout, and transformers' models on those weights.

Overrides are merged into config.json, dictionary by dictionary:
`tiny("qwen3_omni_moe", talker_config={"text_config": {"max_position_embeddings": 64}})`.
"""

import atexit
import functools
import json
import shutil
import tempfile
from pathlib import Path

import torch
import transformers

from tutti_runtime.families.qwen_omni.tiny import MODELS, save_checkpoint

KINDS = tuple(MODELS)
OMNI_KINDS = KINDS[1:]


def tiny(kind, **overrides):
    """The checkpoint's folder. It is built once for each process and shared, so copy it to change it."""
    return _built(kind, json.dumps(overrides, sort_keys=True))


def reference_model(kind, **overrides):
    """transformers' model on `tiny(kind, **overrides)`. It is shared too."""
    return _loaded(tiny(kind, **overrides))


@functools.cache
def _built(kind, overrides):
    root = Path(tempfile.mkdtemp(prefix="tutti-qwen-"))
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    return save_checkpoint(root / kind, kind, json.loads(overrides))


def load_reference(folder, dtype=torch.float32):
    """transformers' model, with the faults of its `generate` remedied as far as an instance can be."""
    kind = json.loads((folder / "config.json").read_text())["model_type"]
    model = getattr(transformers, MODELS[kind]).from_pretrained(folder, dtype=dtype)
    if kind == "qwen2_5_omni" and model.has_talker:
        model.talker.register_forward_pre_hook(_restore_mask, with_kwargs=True)
    if kind == "qwen3_omni_moe" and model.has_talker:
        # The talker reads this for a prompt that has both sound and pictures.
        model.talker.config.audio_config = model.config.thinker_config.audio_config
    return model.eval().requires_grad_(False)


_loaded = functools.cache(load_reference)


def _restore_mask(_talker, arguments, options):
    """`generate` drops a mask of all ones. The talker then skips its start codes and three-axis positions."""
    if options.get("attention_mask") is None:
        new = options["input_ids"] if options.get("inputs_embeds") is None else options["inputs_embeds"]
        cache = options["cache"]
        length = new.shape[1] + (0 if cache is None else cache.get_seq_length())
        options["attention_mask"] = torch.ones(len(new), length, dtype=torch.long)
    return arguments, options
