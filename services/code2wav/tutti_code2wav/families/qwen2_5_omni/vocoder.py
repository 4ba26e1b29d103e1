"""Qwen2.5-Omni's vocoder: a diffusion transformer makes a mel spectrogram, and BigVGAN the waveform.

Only the transformer's short look-ahead makes the stream differ from the whole reply decoded at once.
BigVGAN waits until all the mel that a sample depends on is final, so chunk boundaries do not change it.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.models.qwen2_5_omni.configuration_qwen2_5_omni import (
    Qwen2_5OmniBigVGANConfig,
    Qwen2_5OmniDiTConfig,
)

from tutti import seeds
from tutti.catalogue import Model
from tutti.errors import SetupError
from tutti.hub import ModelFiles
from tutti.settings import StageSettings
from tutti.v1.code2wav_pb2 import VocodeStart
from tutti.v1.stage_pb2 import StageInfo
from tutti.v1.tensor_pb2 import DATA_TYPE_INT32, TensorSpec
from tutti_code2wav.families.qwen2_5_omni.bigvgan import load_bigvgan
from tutti_code2wav.families.qwen2_5_omni.dit import LOOK_AHEAD, Dit
from tutti_code2wav.family import VocoderFamily
from tutti_code2wav.layers.weights import Weights
from tutti_code2wav.streaming.cache import split_pasts, stack_pasts
from tutti_code2wav.streaming.code_stream import CodeJob, CodeStream
from tutti_code2wav.streaming.windows import Window
from tutti_runtime.backends import Backend
from tutti_runtime.checkpoints.reader import Checkpoint, read_pickle
from tutti_runtime.families.qwen_omni.tensor_names import QWEN2_5_CODES

_SAMPLE_RATE = 24_000
_DEFAULT_VOICE = "Chelsie"
# Blocks of 0.24 s in each chunk. Fewer than two would not exceed BigVGAN's context, and give no audio.
_SIZES = (2, 2, 4, 4, 8)
# The blocks that the transformer computes for each size.
_BLOCKS = sorted({size + LOOK_AHEAD for size in _SIZES})
# The published config.json's names, and transformers' names for the same settings.
_RENAMED_KEYS = {"dim": "hidden_size", "depth": "num_hidden_layers", "heads": "num_attention_heads"}


@dataclass(frozen=True)
class _State:
    voice: Tensor
    seed: int
    # How many frames of mel are final.
    frames: int = 0
    past: Tensor | None = None
    # BigVGAN's last window, which ends with the last of those frames.
    mel: Window | None = None


_Job = CodeJob[_State]


class Qwen25OmniVocoder(VocoderFamily[_Job]):
    def __init__(self, model: Model, backend: Backend, settings: StageSettings) -> None:
        files = model.files()
        dit, bigvgan = _configs(files)
        weights = Weights(Checkpoint(files), backend, "token2wav")
        self._backend = backend
        # A user who names float32 expects exactly that.
        may_round = settings.dtype == "auto"
        self._precision = backend.fast_float32 if may_round else contextlib.nullcontext
        self._block_frames, self._block_codes = dit.block_size, dit.block_size // dit.repeats
        self._repeats, self._bins, self._code_count = dit.repeats, dit.mel_dim, dit.num_embeds + 1
        self._dit = Dit(dit, weights / "code2wav_dit_model")
        frames = [blocks * dit.block_size for blocks in (*sorted(set(_SIZES))[:-1], _BLOCKS[-1])]
        self._bigvgan = load_bigvgan(bigvgan, weights / "code2wav_bigvgan_model", dit.block_size // 2, frames)
        weights.checkpoint.finish(lambda name: not name.startswith("token2wav.") or name.endswith("inv_freq"))
        self._voices = _voices(files, self._dit)
        self.info = StageInfo(
            takes=[TensorSpec(name=QWEN2_5_CODES, dtype=DATA_TYPE_INT32, width=1)],
            voices=sorted(self._voices, key=lambda name: name != _DEFAULT_VOICE),
            sample_rate=_SAMPLE_RATE,
            dtype=backend.fast_precision if may_round else backend.precision,
        )

    def open(self, start: VocodeStart) -> CodeStream[_State]:
        sizes, after = [size * self._block_codes for size in _SIZES], LOOK_AHEAD * self._block_codes
        state = _State(self._voices[start.voice], start.sampling.seed)
        return CodeStream(self.info, self._code_count, sizes, state, self._shape, after)

    def decode(self, jobs: list[_Job]) -> list[Tensor]:
        # The transformer is most of the arithmetic. In BigVGAN, TF32's error would be 20 times as large.
        with self._precision():
            mels, after = self._mel(jobs)
        windows = []
        for job, mel, past in zip(jobs, mels.flatten(1, 2), split_pasts(after), strict=True):
            new = mel[: job.window.stop * self._repeats]
            is_last = job.window.stop == len(job.window.rows)
            windows.append(self._mel_window(job.before.mel, new, last=is_last))
            job.after = replace(job.before, frames=job.before.frames + len(new), past=past, mel=windows[-1])
        return self._bigvgan.decode(windows)

    def warm_up_jobs(self, every_shape: bool) -> Iterator[_Job]:
        """A whole first chunk would take a CPU many seconds."""
        frames = (sum(_SIZES) + LOOK_AHEAD) * self._block_codes if every_shape else 1
        return self.open(VocodeStart(voice=self.info.voices[0])).warm_up_jobs(frames)

    def _shape(self, job: _Job) -> tuple[int, bool]:
        """The blocks to compute, and whether they are the first."""
        blocks: int = -(-len(job.window.rows) // self._block_codes)
        if self._backend.fixed_shapes:
            blocks = next((each for each in _BLOCKS if each >= blocks), blocks)
        return blocks, job.before.past is None

    def _mel(self, jobs: list[_Job]) -> tuple[Tensor, Tensor]:
        (blocks, _), place = self._shape(jobs[0]), self._backend.place
        unpadded = [job.window.rows[:, 0] for job in jobs]
        codes = torch.stack([F.pad(each, (0, blocks * self._block_codes - len(each))) for each in unpadded])
        noise = torch.stack([self._noise(job.before, blocks) for job in jobs])
        voices = torch.stack([job.before.voice for job in jobs])
        starts = torch.tensor([job.before.frames for job in jobs])
        ends = starts + torch.tensor([len(each) for each in unpadded]) * self._repeats
        past = stack_pasts([job.before.past for job in jobs])
        return self._dit.sample(place(noise), place(codes), place(voices), place(starts), place(ends), past)

    def _noise(self, state: _State, blocks: int) -> Tensor:
        """A block gets the same noise as look-ahead and when it is computed again in the next chunk."""
        starts = (state.frames + block * self._block_frames for block in range(blocks))
        generators = (seeds.generator(state.seed, "code2wav", start) for start in starts)
        shape = (self._block_frames, self._bins)
        return torch.from_numpy(np.stack([each.standard_normal(shape, np.float32) for each in generators]))

    def _mel_window(self, earlier: Window | None, new: Tensor, *, last: bool) -> Window:
        """BigVGAN's next window: the mel frames that have their full context, or all of them at the end."""
        margin, start, mel = self._bigvgan.margin, 0, new
        if earlier is not None:
            start = min(earlier.stop, margin)
            mel = torch.cat((earlier.rows[earlier.stop - start :], new))
        return Window(mel, start, len(mel) if last else max(start, len(mel) - margin))


def _configs(files: ModelFiles) -> tuple[Any, Any]:
    config = files.read_json("config.json").get("token2wav_config") or {}
    dit = config.get("dit_config") or {}
    renamed = {new: dit[old] for old, new in _RENAMED_KEYS.items() if old in dit}
    bigvgan = Qwen2_5OmniBigVGANConfig(**config.get("bigvgan_config") or {})
    return Qwen2_5OmniDiTConfig(**renamed | dit), bigvgan


def _voices(files: ModelFiles, dit: Dit) -> dict[str, Tensor]:
    """The file has each voice's speaker embedding, and the mel of its recording."""
    path = files.get("spk_dict.pt")
    damaged = SetupError(
        f"{path} cannot be read as voices of this model, each with `cond` and `ref_mel`. Download it again; "
        "in a git clone, run `git lfs pull`."
    )
    try:
        stored = read_pickle(path)
        voices = {name: dit.encode_voice(voice["cond"], voice["ref_mel"]) for name, voice in stored.items()}
    except (SetupError, RuntimeError, LookupError, TypeError, AttributeError) as error:
        raise damaged from error
    if not voices:
        raise damaged
    return voices
