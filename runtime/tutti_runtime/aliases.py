"""Keeps released imports working after a module has moved or a name has changed.

Plugins may use these old names for ever. Tutti's own code uses the new ones.
"""

import importlib
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

# An old module, and the one that has its names now.
MOVED_MODULES = {
    "tutti_runtime.backends.cuda.tuned": "tutti_runtime.backends.cuda",
    "tutti_runtime.checkpoint": "tutti_runtime.checkpoints.reader",
    "tutti_runtime.clock": "tutti_runtime.stage.clock",
    "tutti_runtime.deadline": "tutti_runtime.stage.scheduling.deadline_worker",
    "tutti_runtime.frames": "tutti_runtime.stage.frames",
    "tutti_runtime.layers.stock": "tutti_runtime.layers.hf_modules",
    "tutti_runtime.piper_voice": "tutti_runtime.families.piper.voice",
    "tutti_runtime.qwen_omni": "tutti_runtime.families.qwen_omni.tensor_names",
    "tutti_runtime.stage.deadline_worker": "tutti_runtime.stage.scheduling.deadline_worker",
    "tutti_runtime.stage.priorities": "tutti_runtime.stage.scheduling.priorities",
    "tutti_runtime.stage.speech_meter": "tutti_runtime.stage.scheduling.speech_meter",
    "tutti_runtime.tiny.mimi": "tutti_runtime.families.minimind_o.tiny_mimi",
    "tutti_runtime.tiny.minimind_o": "tutti_runtime.families.minimind_o.tiny",
    "tutti_runtime.tiny.qwen": "tutti_runtime.families.qwen_omni.tiny",
    "tutti_runtime.tiny.qwen_image": "tutti_runtime.families.qwen_image.tiny",
    "tutti_runtime.tokenless": "tutti_runtime.stage.unused_sampling",
    "tutti_thinker.asr.whisper_decode": "tutti_thinker.asr.window",
    "tutti_thinker.asr.whisper_model": "tutti_thinker.asr.model.network",
    "tutti_thinker.asr.whisper_tokenizer": "tutti_thinker.asr.model.tokenizer",
    "tutti_thinker.encoders": "tutti_thinker.media.vision_encoder",
    "tutti_thinker.families.qwen_omni": "tutti_thinker.families.qwen_omni_base",
    "tutti_thinker.layout": "tutti_thinker.prompt.layout",
    "tutti_thinker.media.truncation": "tutti_runtime.media.truncation",
    "tutti_talker.engine_talker": "tutti_talker.autoregressive.engine_talker",
    "tutti_talker.follower": "tutti_talker.autoregressive.streaming_input",
    "tutti_talker.network": "tutti_talker.autoregressive.network",
    "tutti_talker.phonemes": "tutti_talker.families.piper.phonemes",
    "tutti_talker.phrases": "tutti_talker.text.phrases",
    "tutti_talker.piper_encoder": "tutti_talker.families.piper.encoder",
    "tutti_talker.prosody": "tutti_talker.families.piper.prosody",
    "tutti_talker.speech": "tutti_talker.autoregressive.speech_request",
    "tutti_code2wav.conv_decoder": "tutti_code2wav.layers.conv_decoder",
    "tutti_code2wav.onnx_steps": "tutti_code2wav.families.piper.onnx_steps",
    "tutti_code2wav.windows": "tutti_code2wav.streaming.windows",
    "tutti_diffusion.families.stock": "tutti_diffusion.families.generic",
    "tutti_diffusion.files": "tutti_diffusion.loading.files",
    "tutti_diffusion.offload": "tutti_diffusion.loading.offload",
    "tutti_diffusion.order": "tutti_diffusion.request",
    "tutti_diffusion.picture": "tutti_diffusion.engine.picture",
    "tutti_diffusion.portable": "tutti_diffusion.loading.portable_layers",
    "tutti_diffusion.qwen_prompts": "tutti_diffusion.families.qwen_image.prompt_encoder",
    "tutti_diffusion.qwen_vae": "tutti_diffusion.families.qwen_image.vae",
}

_QWEN_VISION = "tutti_thinker.families.qwen_vision"

# An old MODULE:NAME, and the new one. The old module may have moved, or may still be there.
# A new NAME alone is in the same module, and .MODULE:NAME is in a submodule of it.
RENAMED = {
    "tutti_runtime.engine.sampler:Draw": "SampleSpec",
    "tutti_runtime.qwen_omni:POSITIONS": "tutti.tensors:POSITIONS",
    "tutti_runtime.qwen_omni:TOKEN_IDS": "tutti.tensors:TOKEN_IDS",
    "tutti_thinker.asr.whisper_model:DecoderState": "tutti_thinker.asr.model.decoder:DecoderState",
    "tutti_thinker.encoders:AudioEncoder": "tutti_thinker.media.audio_encoder:AudioEncoder",
    "tutti_thinker.encoders:Eyes": "VisionEncoderProtocol",
    "tutti_thinker.encoders:OwnEars": "tutti_thinker.media.audio_encoder:AudioEncoderProtocol",
    "tutti_thinker.encoders:VisionEncoder": f"{_QWEN_VISION}:QwenVisionEncoder",
    "tutti_thinker.encoders:load_encoder": "tutti_thinker.media.encoder_loader:load_encoder",
    "tutti_thinker.media.vision_encoder:VisionEncoder": f"{_QWEN_VISION}:QwenVisionEncoder",
    "tutti_thinker.families.minimind_o:MiniMindThinker": ".thinker:MiniMindThinker",
    "tutti_talker.families.minimind_o:MiniMindTalker": ".talker:MiniMindTalker",
    "tutti_talker.families.piper:PiperTalker": ".talker:PiperTalker",
    "tutti_talker.families.qwen2_5_omni:Qwen25Speech": "Qwen25SpeechRequest",
    "tutti_talker.families.qwen3_omni:Qwen3OmniTalker": ".talker:Qwen3OmniTalker",
    "tutti_talker.network:Profile": "TalkerSpec",
    "tutti_talker.speech:Speech": "SpeechRequest",
    "tutti_code2wav.families.piper:PiperVocoder": ".vocoder:PiperVocoder",
    "tutti_code2wav.families.qwen2_5_omni:Qwen25OmniVocoder": ".vocoder:Qwen25OmniVocoder",
    "tutti_diffusion.families.qwen_image:QwenImage": ".pipeline:QwenImage",
    "tutti_diffusion.families.stock:StockPipeline": "GenericPipeline",
    "tutti_diffusion.order:Abilities": "Capabilities",
    "tutti_diffusion.qwen_prompts:MAX_ROWS": "MAX_TOKENS",
}


def _add_old_names(module: ModuleType) -> None:
    for old, new in RENAMED.items():
        old_module, old_name = old.split(":")
        if old_module == module.__name__:
            new_module, _, new_name = new.rpartition(":")
            owner = importlib.import_module(new_module, old_module) if new_module else module
            setattr(module, old_name, getattr(owner, new_name))


class _MovedModuleLoader(Loader):
    def exec_module(self, module: ModuleType) -> None:
        current = importlib.import_module(MOVED_MODULES[module.__name__])
        vars(module).update({name: value for name, value in vars(current).items() if name[0] != "_"})
        _add_old_names(module)


class _SourceWithOldNamesLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _add_old_names(module)


class _Finder(MetaPathFinder):
    """Answers only for the modules that the two tables name, all of which are Tutti's own."""

    _with_old_names = frozenset(old.split(":")[0] for old in RENAMED)

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname in MOVED_MODULES:
            return ModuleSpec(fullname, _MovedModuleLoader())
        if fullname in self._with_old_names and (spec := PathFinder.find_spec(fullname, path)):
            spec.loader = _SourceWithOldNamesLoader(fullname, str(spec.origin))
            return spec
        return None


def install() -> None:
    sys.meta_path.insert(0, _Finder())
