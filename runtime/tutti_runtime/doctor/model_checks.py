"""Checks that run each family's tiny model through each stage, on a device and on the CPU in float32."""

import asyncio
import dataclasses
import io
import pkgutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from tutti.errors import SetupError
from tutti.families import TinyModel
from tutti.settings import NO_MODEL, ComputeSettings, StageSettings, listed
from tutti.sound import whole_file
from tutti.v1.prompt_pb2 import Media, Message, Part, Prompt
from tutti.v1.stage_pb2 import MODALITY_AUDIO, MODALITY_IMAGE
from tutti_runtime.backends import select_backend
from tutti_runtime.doctor import stage_comparisons
from tutti_runtime.doctor.local_stage import serving
from tutti_runtime.doctor.model_fit import families_by_size

_REFERENCE = ComputeSettings(device="torch:cpu", dtype="float32", threads=1)
# Two requests are batched together, and the longer prompts need chunked prefill.
_LIMITS = {"max_num_seqs": 2, "max_num_batched_tokens": 64, "max_model_len": 512}


@dataclass(frozen=True)
class ModelCheck:
    model_type: str
    tiny: TinyModel
    role: str

    @property
    def name(self) -> str:
        return f"{self.role}, {self.tiny.title}"

    def run(self, compute: ComputeSettings, folder: Path) -> float:
        """The difference from the CPU, as a share of the tolerance. `folder` caches the checkpoints."""
        if self.role != "thinker":  # Only the thinker can be split over devices.
            compute = dataclasses.replace(compute, device=listed(compute.device)[0])
        # With `--device auto`, a stage that the card refuses would move to the CPU and pass.
        if reason := type(select_backend(compute)).refusal(self.role, self.model_type, compute):
            raise SetupError(reason)
        try:
            return asyncio.run(self._compare(compute, folder))
        except SetupError as error:  # It was not refused, so it should have started.
            raise RuntimeError(error.message) from error

    async def _compare(self, compute: ComputeSettings, folder: Path) -> float:
        tested, reference = (self._settings(each, folder) for each in (compute, _REFERENCE))
        media = [{"image": _image, "audio": _audio}[kind]() for kind in self.tiny.media]
        prompts = [_prompt("Hello."), _prompt("What is all this? " * 4, *media)]
        async with serving(self.role, reference) as cpu, serving(self.role, tested) as device:
            if self.role == "thinker":
                return await stage_comparisons.think(device, cpu, prompts)
            if self.role == "talker":
                async with serving("thinker", reference) as thinker:
                    return await stage_comparisons.talk(device, cpu, thinker, prompts)
            if self.role == "code2wav":
                return await stage_comparisons.vocode(device, cpu, self.tiny.codec_frames)
            return await stage_comparisons.generate_image(device, cpu)

    def _settings(self, compute: ComputeSettings, folder: Path) -> StageSettings:
        paths = {flag: _build(builder, folder) for flag, builder in self.tiny.builders.items()}
        values = {**dataclasses.asdict(compute), **_LIMITS}
        return StageSettings(model=paths.pop("model"), family_flags=paths, asr_model=NO_MODEL, **values)


def model_checks() -> list[ModelCheck]:
    families = [(model.families(), model.model_type, spec.tiny_model) for model, spec in families_by_size()]
    return [
        ModelCheck(model_type, tiny, role)
        for role in ("thinker", "talker", "code2wav", "diffusion")
        for stages, model_type, tiny in families
        if tiny and stages.get(role) == model_type
    ]


def _build(builder: str, folder: Path) -> str:
    path = folder / builder.replace(":", ".")
    if not path.exists():
        import transformers  # Slow to import, and the checks of single operations do not need it.

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        # Written elsewhere first, so that a crash leaves no partial checkpoint for the next check.
        temporary = Path(tempfile.mkdtemp(dir=folder)) / "checkpoint"
        pkgutil.resolve_name(builder)(temporary)
        temporary.rename(path)
    return str(path)


def _prompt(text: str, *media: Media) -> Prompt:
    parts = [*(Part(media=item) for item in media), Part(text=text)]
    return Prompt(messages=[Message(role="user", parts=parts)])


def _image() -> Media:
    file, pixels = io.BytesIO(), np.random.default_rng(0).integers(256, size=(9, 16, 3), dtype=np.uint8)
    Image.fromarray(pixels).resize((130, 75)).save(file, "png")
    return Media(modality=MODALITY_IMAGE, data=file.getvalue())


def _audio() -> Media:
    chirp = 12_000 * np.sin(np.arange(30_000) ** 2 / 45_000)
    return Media(modality=MODALITY_AUDIO, data=whole_file(chirp.astype("<i2").tobytes(), "wav"))
