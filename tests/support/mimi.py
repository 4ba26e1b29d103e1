"""A seeded Mimi in the layout of kyutai/mimi, and what transformers makes of a whole reply's codes."""

import atexit
import functools
import shutil
import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import MimiModel

from tutti_runtime.families.minimind_o.tiny_mimi import TINY, save_mimi

FRAME_SAMPLES = 1920


@functools.cache
def tiny_mimi(**changes):
    """The checkpoint's folder. It is built once for each process and shared, so copy it to change it."""
    root = Path(tempfile.mkdtemp(prefix="tutti-mimi-"))
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    return save_mimi(root / "mimi", **TINY | changes)


@functools.cache
def reference_mimi(folder=None):
    return MimiModel.from_pretrained(folder or tiny_mimi()).eval().requires_grad_(False)


def reference_waveform(codes, folder=None):
    """float32 samples for codes [frames, 8]."""
    if not len(codes):
        return np.empty(0, "f4")
    codes = torch.as_tensor(np.asarray(codes)).long()
    return reference_mimi(folder).decode(codes.T[None]).audio_values.flatten().numpy()
