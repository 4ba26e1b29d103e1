"""Which checkpoint a model's name stands for, and which family runs it in each stage."""

from dataclasses import dataclass, field
from pathlib import Path

from tutti import plugins
from tutti.errors import SetupError, quoted
from tutti.hub import BareWeights, ModelFiles
from tutti.v1.stage_pb2 import Sampling

# Speaks for every thinker that has no talker of its own.
_LENT_VOICE = "piper"
PIPELINE_INDEX = "model_index.json"
# Runs every pipeline that has no family of its own.
_STOCK_PIPELINE = "DiffusionPipeline"
# MiniMind-O alone is also published as bare weights. They share the tokenizer of its hub checkpoint.
_BARE_SUFFIX, _BARE_TYPE, _BARE_SIBLING = ".pth", "minimind-o", "jingyaogong/minimind-3o"
# How stages on one card divide its memory.
_MEMORY_WEIGHTS = {"thinker": 15, "talker": 3, "code2wav": 2}
# Qwen3-Omni's thinker is nine tenths of its weights, and the whole only just fits an 80 GB card.
_OWN_MEMORY_WEIGHTS = {"qwen3_omni_moe": {"thinker": 88, "talker": 11, "code2wav": 1}}


@dataclass(frozen=True)
class Model:
    checkpoint: str
    model_type: str
    # The thinker's defaults, ahead of the checkpoint's own.
    sampling: Sampling = field(default_factory=Sampling)
    # False for a checkpoint that was published without its family's talker.
    has_talker: bool = True
    # True for a pipeline of diffusers. Its `model_type` is the pipeline's class.
    draws: bool = False
    # Whether its loss in int8 was measured and found small, so that `--quantization auto` may choose that.
    suits_int8: bool = False

    def files(self) -> ModelFiles:
        if self.checkpoint.endswith(_BARE_SUFFIX):
            return BareWeights(self.checkpoint, _BARE_SIBLING)
        return ModelFiles(self.checkpoint)

    def families(self, text_only: bool = False) -> dict[str, str]:
        """The family for each stage that this model uses, in the order of the chain."""
        if self.draws:
            has_own = self.model_type in plugins.names("families.diffusion")
            return {"diffusion": self.model_type if has_own else _STOCK_PIPELINE}
        if text_only:
            return {"thinker": self.model_type}
        speaks = self.has_talker and self.model_type in plugins.names("families.talker")
        speech = self.model_type if speaks else _LENT_VOICE
        chain = {"thinker": self.model_type, "talker": speech, "code2wav": speech}
        return {role: name for role, name in chain.items() if name in plugins.names(f"families.{role}")}

    def memory_weights(self, text_only: bool = False) -> dict[str, int]:
        """A lent voice has none: it is small enough for what the thinker leaves free."""
        weights, families = (
            _OWN_MEMORY_WEIGHTS.get(self.model_type, _MEMORY_WEIGHTS),
            self.families(text_only),
        )
        return {role: weight for role, weight in weights.items() if families.get(role) == self.model_type}


PRESETS = {
    # The checkpoint names no sampling defaults, and at temperature 1 so small a model writes nonsense.
    "compact": Model(
        "HuggingFaceTB/SmolLM2-135M-Instruct", "llama", Sampling(temperature=0.5, top_p=0.9), suits_int8=True
    ),
}


def resolve(name: str) -> Model:
    """`name` is a preset, a hub name or a folder."""
    if name in PRESETS:
        return PRESETS[name]
    if name.endswith(_BARE_SUFFIX):
        return Model(name, _BARE_TYPE)
    if "/" not in name and not Path(name).is_dir():
        raise SetupError(
            f"The model {quoted(name)} is not a preset ({', '.join(PRESETS)}) or a folder. "
            "A name on the hub has the form OWNER/MODEL."
        )
    files = ModelFiles(name)
    if "model_type" not in files.read_json("config.json", optional=True) and files.find(PIPELINE_INDEX):
        return resolve_pipeline(name, "--model")
    config = files.read_json("config.json")
    model_type = config.get("model_type")
    supported = plugins.names("families.thinker")
    if model_type not in supported:
        raise SetupError(
            f"The model {name} has the model_type {quoted(model_type)}, which Tutti does not serve. "
            f"Choose a model of one of these types: {', '.join(supported)}."
        )
    return Model(name, str(model_type), has_talker=config.get("enable_audio_output", True))


def resolve_pipeline(name: str, flag: str = "--image-model") -> Model:
    """`name` is a hub name or a folder, in the layout that diffusers saves."""
    return Model(name, str(ModelFiles(name, flag).read_json(PIPELINE_INDEX).get("_class_name")), draws=True)
