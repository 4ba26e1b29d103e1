"""Tiny seeded models, each through its stages, on a device and on the CPU in plain float32."""

import asyncio
import dataclasses
import io
import tempfile
import wave
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from tutti import catalogue
from tutti.errors import SetupError
from tutti.settings import NO_MODEL, ComputeSettings, StageSettings, listed
from tutti.v1.prompt_pb2 import Media, Message, Part, Prompt
from tutti.v1.stage_pb2 import MODALITY_AUDIO, MODALITY_IMAGE
from tutti_runtime.backends import select_backend
from tutti_runtime.doctor import stage_comparisons
from tutti_runtime.doctor.local_stage import serving

_REFERENCE = ComputeSettings(device="torch:cpu", dtype="float32", threads=1)
# Two requests share steps, and the longer prompts take more than one.
_LIMITS = {"max_num_seqs": 2, "max_num_batched_tokens": 64, "max_model_len": 512}
_SPEECH = ("thinker", "talker", "code2wav")


@dataclass(frozen=True)
class _Tiny:
    title: str
    model_type: str
    roles: tuple[str, ...]
    # What its thinker is shown, beside text.
    media: tuple[Callable[[], Media], ...] = ()
    # Two replies for its vocoder, in rows. The longer has several chunks.
    lengths: tuple[int, ...] = (21, 6)


@dataclass(frozen=True)
class Trial:
    model: _Tiny
    role: str

    @property
    def name(self) -> str:
        return f"{self.role}, {self.model.title}"

    def run(self, compute: ComputeSettings, folder: Path) -> float:
        """The difference from the CPU, as a share of what is allowed. `folder` keeps the checkpoints."""
        if self.role != "thinker":  # Only its layers can be split.
            compute = dataclasses.replace(compute, device=listed(compute.device)[0])
        # Under `auto` a stage that the card refuses would move to the CPU, and pass.
        kind = type(select_backend(compute))
        model = catalogue.Model("", self.model.model_type, draws=self.role == "diffusion")
        if reason := kind.refusal(self.role, model.families()[self.role], compute):
            raise SetupError(reason)
        try:
            return asyncio.run(self._compare(compute, folder))
        except SetupError as error:  # It was not refused, so it should have started.
            raise RuntimeError(error.message) from error

    async def _compare(self, compute: ComputeSettings, folder: Path) -> float:
        tested, reference = (self._settings(each, folder) for each in (compute, _REFERENCE))
        prompts = [_prompt("Hello."), _prompt("What is all this? " * 4, *(x() for x in self.model.media))]
        async with serving(self.role, reference) as cpu, serving(self.role, tested) as device:
            if self.role == "thinker":
                return await stage_comparisons.think(device, cpu, prompts)
            if self.role == "talker":
                async with serving("thinker", reference) as thinker:
                    return await stage_comparisons.talk(device, cpu, thinker, prompts)
            if self.role == "code2wav":
                return await stage_comparisons.vocode(device, cpu, self.model.lengths)
            return await stage_comparisons.draw(device, cpu)

    def _settings(self, compute: ComputeSettings, folder: Path) -> StageSettings:
        model_type = self.model.model_type
        codec = {"codec_model": _saved("mimi", folder)} if model_type == "minimind-o" else {}
        values = {**dataclasses.asdict(compute), **_LIMITS, **codec}
        return StageSettings(model=_saved(model_type, folder), asr_model=NO_MODEL, **values)


def _saved(model_type: str, folder: Path) -> str:
    path = folder / model_type
    if not path.exists():
        # By way of another name, so that a process that dies leaves no half of one to the next.
        _save(model_type, Path(tempfile.mkdtemp(dir=folder)) / model_type).rename(path)
    return str(path)


def _save(model_type: str, path: Path) -> Path:
    # Imported only now: the other checks need neither transformers nor diffusers.
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if model_type == "QwenImagePipeline":
        from tutti_runtime.families.qwen_image.tiny import save_qwen_image

        return save_qwen_image(path)
    from tutti_runtime.families.minimind_o import tiny, tiny_mimi
    from tutti_runtime.families.qwen_omni.tiny import save_checkpoint

    if model_type == "mimi":
        return tiny_mimi.save_mimi(path, **tiny_mimi.TINY)
    if model_type == "minimind-o":
        return tiny.save_minimind_o(path)
    return save_checkpoint(path, model_type, {})


def _prompt(text: str, *media: Media) -> Prompt:
    parts = [*(Part(media=item) for item in media), Part(text=text)]
    return Prompt(messages=[Message(role="user", parts=parts)])


def _picture() -> Media:
    file, pixels = io.BytesIO(), np.random.default_rng(0).integers(256, size=(9, 16, 3), dtype=np.uint8)
    Image.fromarray(pixels).resize((130, 75)).save(file, "png")
    return Media(modality=MODALITY_IMAGE, data=file.getvalue())


def _sound() -> Media:
    file = io.BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setparams((1, 2, 16_000, 0, "NONE", ""))
        sound.writeframes((12_000 * np.sin(np.arange(20_000) ** 2 / 20_000)).astype("<i2").tobytes())
    return Media(modality=MODALITY_AUDIO, data=file.getvalue())


_MODELS = (
    _Tiny("MiniMind-O", "minimind-o", _SPEECH),
    _Tiny("Qwen2.5-VL", "qwen2_5_vl", ("thinker",), (_picture,)),
    _Tiny("Qwen2.5-Omni", "qwen2_5_omni", _SPEECH, (_picture, _sound), lengths=(65, 40)),
    _Tiny("Qwen3-Omni", "qwen3_omni_moe", _SPEECH, (_picture, _sound)),
    _Tiny("Qwen-Image", "QwenImagePipeline", ("diffusion",)),
)
TRIALS = [Trial(model, role) for role in (*_SPEECH, "diffusion") for model in _MODELS if role in model.roles]
