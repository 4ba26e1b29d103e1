"""Which checkpoint a model's name stands for, and which family runs it in each stage."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path

from tutti import plugins
from tutti.errors import SetupError, quoted
from tutti.families import installed
from tutti.gguf.files import GgufFiles, open_gguf
from tutti.hub import PIPELINE_INDEX as PIPELINE_INDEX
from tutti.hub import ModelFiles
from tutti.settings import DEFAULT_TTS_MODEL, NO_MODEL, ModelSettings
from tutti.v1.stage_pb2 import Sampling

SPEECH_ROLES = ("talker", "code2wav")
# The family that runs a diffusers pipeline with no family of its own.
_FALLBACK_PIPELINE = "DiffusionPipeline"


@dataclass(frozen=True)
class Model:
    checkpoint: str
    model_type: str
    # The thinker's sampling defaults. They override those of the checkpoint.
    sampling: Sampling = field(default_factory=Sampling)
    # False for a checkpoint that was published without its family's talker.
    has_talker: bool = True
    # True for an image generation model: a diffusers pipeline, whose class name is the `model_type`.
    draws: bool = False
    # Whether int8 was measured to lose little quality, so that `--quantization auto` may choose it.
    suits_int8: bool = False
    # The model that answers for it about pictures and video, unless `--vision-model` says otherwise.
    vision_model: str = ""
    # True if `checkpoint` names a GGUF file, or a folder or repository that has one.
    is_gguf: bool = False

    @classmethod
    def of_family(cls, checkpoint: str, model_type: str) -> "Model":
        return cls(checkpoint, model_type, draws=model_type in plugins.names("families.diffusion"))

    @property
    def is_tts(self) -> bool:
        """Whether this is a text-to-speech model: a talker and a vocoder, with no thinker."""
        return self.model_type in _tts_types()

    @property
    def is_asr(self) -> bool:
        """Whether this is a speech recognition model: it runs in a thinker stage, which only transcribes."""
        return self.model_type in plugins.names("families.asr")

    @property
    def chats(self) -> bool:
        return not (self.draws or self.is_tts or self.is_asr)

    @property
    def needs_tts(self) -> bool:
        """Whether `--tts-model` speaks for it."""
        return self.chats and not (self.has_talker and self.model_type in plugins.names("families.talker"))

    def files(self) -> ModelFiles:
        if self.is_gguf and (gguf := open_gguf(self.checkpoint, search=True)):
            return gguf
        found = _match_weight_file(self.checkpoint)
        return (found[1] if found else ModelFiles)(self.checkpoint)

    def families(self, text_only: bool = False) -> dict[str, str]:
        """The family for each stage that this model uses, in pipeline order, with the default TTS."""
        if self.draws:
            has_own = self.model_type in plugins.names("families.diffusion")
            return {"diffusion": self.model_type if has_own else _FALLBACK_PIPELINE}
        if self.is_asr or (text_only and not self.is_tts):
            return {"thinker": self.model_type}
        speech = DEFAULT_TTS_MODEL if self.needs_tts else self.model_type
        chain = {"thinker": self.model_type, "talker": speech, "code2wav": speech}
        return {role: name for role, name in chain.items() if name in plugins.names(f"families.{role}")}

    def memory_weights(self, text_only: bool = False) -> dict[str, int]:
        """The fallback TTS gets no share: it is small enough for the memory that the thinker leaves free."""
        weights, families = installed().spec(self.model_type).memory_weights, self.families(text_only)
        return {role: weight for role, weight in weights.items() if families.get(role) == self.model_type}


def presets() -> dict[str, Model]:
    pipelines = plugins.names("families.diffusion")  # Only once: it reads every installed package's metadata.
    return {
        name: Model(model_type=model_type, draws=model_type in pipelines, **vars(preset))
        for model_type, spec in installed().specs.items()
        for name, preset in spec.presets.items()
    }


def __getattr__(name: str) -> dict[str, Model]:
    """`PRESETS` is built on first use, so that importing this module imports no plugin."""
    if name == "PRESETS":
        return presets()
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def _match_weight_file(name: str) -> tuple[str, Callable[[str], ModelFiles]] | None:
    """The model type of a weights file, and what opens it. The longest matching pattern wins."""
    matches = {
        pattern: (model_type, open_files)
        for model_type, spec in installed().specs.items()
        for pattern, open_files in spec.weight_files.items()
        if fnmatchcase(name.rpartition("/")[2], pattern)
    }
    return matches[max(matches, key=len)] if matches else None


def resolve(name: str) -> Model:
    """`name` is a preset, a hub name, a folder, a GGUF model, or a weights file that a family recognises."""
    if preset := presets().get(name):
        return preset
    if gguf := open_gguf(name):
        return _gguf_model(gguf)
    if found := _match_weight_file(name):
        return Model.of_family(name, found[0])
    if "/" not in name and not Path(name).is_dir():
        names = ", ".join(sorted(short for short in presets() if "/" not in short))
        message = (
            f"The model {quoted(name)} is not a preset ({names}), a folder or a GGUF file. "
            "A name on the hub has the form OWNER/MODEL."
        )
        raise SetupError(installed().with_errors(message))
    files = ModelFiles(name)
    if "model_type" not in files.read_json("config.json", optional=True) and files.find(PIPELINE_INDEX):
        return resolve_pipeline(name, "--model")
    if (
        files.is_local
        and not files.find("config.json")
        and (model_type := _tts_type_in(Path(name).expanduser()))
    ):
        return Model(name, model_type)
    if not files.find("config.json") and (gguf := open_gguf(name, search=True)):
        return _gguf_model(gguf)
    config = files.read_json("config.json")
    model_type = config.get("model_type")
    supported = plugins.names("families.thinker")
    if model_type not in (*supported, *plugins.names("families.asr"), *_tts_types()):
        raise SetupError(
            f"The model {name} has the model_type {quoted(model_type)}, which Tutti does not serve. "
            f"Choose a model of one of these types: {', '.join(supported)}."
        )
    installed().spec(str(model_type))  # Raises if the family's spec is broken.
    return Model(name, str(model_type), has_talker=config.get("enable_audio_output", True))


def _gguf_model(files: GgufFiles) -> Model:
    return Model(files.name, files.read_json("config.json")["model_type"], is_gguf=True)


def _tts_types() -> list[str]:
    return [
        name for name in plugins.names("families.talker") if name not in plugins.names("families.thinker")
    ]


def _tts_type_in(folder: Path) -> str | None:
    """The family of a folder of voices, such as Piper's, which has no config.json."""
    found = (_match_weight_file(path.name) for path in folder.rglob("*") if path.is_file())
    return next((match[0] for match in found if match and match[0] in _tts_types()), None)


def resolve_tts(name: str) -> Model:
    """`name` is anything that `resolve` takes."""
    choices = ", ".join(preset for preset, model in presets().items() if model.is_tts)
    remedy = f"Give --tts-model one of {choices}, or the hub name or folder of such a model."
    try:
        model = resolve(name)
    except SetupError as error:
        raise SetupError(f"The text-to-speech model cannot be used. {error.message} {remedy}") from error
    if not model.is_tts:
        raise SetupError(f"The model {name} is not a text-to-speech model. {remedy}")
    return model


def roles(model: Model, served: ModelSettings) -> list[str]:
    """The stages that serve `model` with these settings, in pipeline order."""
    return list(model.families(served.text_only or (model.needs_tts and served.tts_model == NO_MODEL)))


def vision_model(model: Model, served: ModelSettings) -> str:
    """The model that answers about pictures and video if `model` cannot, or ""."""
    name = model.vision_model if served.vision_model is None else served.vision_model
    return name if model.chats and name not in (NO_MODEL, served.model) else ""


def for_stage(role: str, model: Model, served: ModelSettings) -> Model:
    """What a stage of `model` loads: the model itself, or the text-to-speech model that speaks for it."""
    if not (role in SPEECH_ROLES and model.needs_tts and role in roles(model, served)):
        return model
    tts = resolve_tts(served.tts_model)
    # A preset that trades precision for speed does so in its vocoder too.
    return replace(tts, suits_int8=tts.suits_int8 or model.suits_int8)


def resolve_pipeline(name: str, flag: str = "--image-model") -> Model:
    """`name` is a hub name or a folder, in the layout that diffusers saves."""
    class_name = str(ModelFiles(name, flag).read_json(PIPELINE_INDEX).get("_class_name"))
    installed().spec(class_name)  # Raises if the family's spec is broken.
    return Model(name, class_name, draws=True)
