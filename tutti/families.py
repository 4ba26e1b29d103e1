"""What Tutti knows about each model family before it loads a model: flags, presets, memory and so on.

A family registers one `FamilySpec` in the entry-point group `tutti.families`, under its model type. The
command line imports every spec, so a spec's module must not import torch.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import entry_points
from typing import TYPE_CHECKING, Any

from tutti import plugins
from tutti.errors import SetupError
from tutti.settings import ComputeSettings, Flag, GatewaySettings, StageSettings, declared_flags
from tutti.v1.stage_pb2 import Sampling

if TYPE_CHECKING:
    from tutti.hub import ModelFiles  # Slow to import, and the health probe imports this module.
    from tutti.memory.footprint import Footprint

# Arguments of `serve`, `stage` and `batch`, and TUTTI_ variables, that are not settings.
_OTHER_ARGUMENTS = (
    *("help", "command", "run", "role", "named_model", "family_flags", "supervised", "url", "ssl_ca_certs"),
    *("file", "output_dir", "concurrency", "patience", "max_tokens", "temperature", "seed"),
    *("use_audio_in_video", "more_models", "use_modelscope", "modelscope_names"),
    *("layout", "check", "only", "card_memory"),
)


@dataclass(frozen=True)
class Preset:
    """A checkpoint that users can ask for by a short name. `tutti.catalogue.Model` explains the fields."""

    checkpoint: str
    sampling: Sampling = field(default_factory=Sampling)
    has_talker: bool = True
    suits_int8: bool = False
    vision_model: str = ""


@dataclass(frozen=True)
class ModelSize:
    """A line in `tutti doctor`'s table. Count language models in 16 bits, and small parts in 32."""

    name: str
    # The weights of the thinker with its encoders, or of the diffusion pipeline.
    gigabytes: float
    # The weights of the talker and code2wav. The default is a Piper voice.
    speech_gigabytes: float = 0.1
    # The hub name of its edition in AWQ, to be suggested where the model does not fit.
    awq_edition: str = ""


@dataclass(frozen=True)
class TinyModel:
    """A small model with random weights, which `tutti doctor --check` runs on a device and on the CPU."""

    title: str
    # For "model", and for each flag that names a checkpoint: the MODULE:FUNCTION that makes that folder.
    builders: Mapping[str, str]
    # What the thinker's prompt holds besides text: "image", "audio" or both.
    media: Sequence[str] = ()
    # The lengths of two inputs for the vocoder, in codec frames. The longer must span several chunks.
    codec_frames: Sequence[int] = (21, 6)


@dataclass(frozen=True, kw_only=True)
class FamilySpec:
    flags: Sequence[Flag[Any]] = ()
    # From a role and the model's files, what that stage holds in memory. It may read only small files.
    footprint: Callable[[str, "ModelFiles"], "Footprint"] | None = None
    # Without a `footprint`, stages on one card divide its memory in this ratio.
    memory_weights: Mapping[str, int] = field(
        default_factory=lambda: {"thinker": 15, "talker": 3, "code2wav": 2}
    )
    presets: Mapping[str, Preset] = field(default_factory=dict)
    # For checkpoints without a config.json: a file name pattern such as "*.pth", and what opens such a file.
    weight_files: Mapping[str, Callable[[str], "ModelFiles"]] = field(default_factory=dict)
    sizes: Sequence[ModelSize] = ()
    tiny_model: TinyModel | None = None
    # Under `tutti serve`, `--dtype` passes over these stages. Only a flag such as --code2wav-dtype sets them.
    float32_stages: Sequence[str] = ()
    # If so, `--dtype auto` means float32 on a card that has no bfloat16.
    overflows_float16: bool = False


@dataclass
class Registry:
    """The installed families, by model type. One that is broken or has a name clash is in `errors`."""

    specs: dict[str, FamilySpec] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)

    def spec(self, model_type: str) -> FamilySpec:
        """A family that registers no spec gets the defaults."""
        if model_type in self.errors and model_type not in self.specs:
            raise SetupError(self.errors[model_type])
        return self.specs.get(model_type, FamilySpec())

    def flags(self) -> list[Flag[Any]]:
        return list({flag.name: flag for spec in self.specs.values() for flag in spec.flags}.values())

    def with_errors(self, message: str) -> str:
        """For an error about an unknown name, since a broken family may be the one that defines it."""
        return "\n".join([message, *self.errors.values()])


def stage_names() -> list[str]:
    """What `tutti stage` runs: each role, and "vision", which is a thinker for a vision model."""
    return [*plugins.names("stages"), "vision"]


@functools.cache
def installed() -> Registry:
    registry = Registry()
    # Tutti's own families come first, so that a plugin loses any clash with them.
    points = entry_points(group="tutti.families")
    for point in sorted(points, key=lambda x: (not x.value.startswith("tutti_runtime."), x.name)):
        try:
            spec = point.load()
            if not isinstance(spec, FamilySpec):
                raise TypeError("it is not a FamilySpec")
            if clash := next(_clashes(point.name, spec, registry), None):
                raise ValueError(clash)
            registry.specs[point.name] = spec
        except Exception as error:  # A plugin may raise anything, and must not break other models.
            registry.errors[point.name] = (
                f"The family {point.name!r} ({point.value}) cannot be loaded: {error}. "
                "Fix or uninstall its package."
            )
    return registry


def _clashes(model_type: str, spec: FamilySpec, registry: Registry) -> Iterator[str]:
    if model_type in registry.specs:
        yield "another package registers the same name"
    for flag in spec.flags:
        if flag.name in _reserved_names():
            yield f"its flag {flag.option} is one of Tutti's own"
    for name, other in registry.specs.items():
        # Families share a flag by listing the same `Flag`.
        taken = {flag.name for flag in other.flags if flag not in spec.flags}
        both = [f"flag {flag.option}" for flag in spec.flags if flag.name in taken]
        both += [f"preset {preset!r}" for preset in spec.presets if preset in other.presets]
        both += [f"file pattern {glob!r}" for glob in spec.weight_files if glob in other.weight_files]
        yield from (f"its {what} belongs to the family {name!r}" for what in both)


@functools.cache
def _reserved_names() -> set[str]:
    roles, per_stage = stage_names(), declared_flags(ComputeSettings)
    names = {flag.name for kind in (StageSettings, GatewaySettings) for flag in declared_flags(kind)}
    return names | {f"{role}_{x.name}" for role in roles for x in per_stage} | set(_OTHER_ARGUMENTS)
