"""Keeps released imports working after a module has moved or a name has changed.

Plugins may use these old names for ever. Tutti's own code uses the new ones.
"""

import importlib
import pkgutil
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
    "tutti_runtime.deadline": "tutti_runtime.stage.deadline_worker",
    "tutti_runtime.frames": "tutti_runtime.stage.frames",
    "tutti_runtime.layers.stock": "tutti_runtime.layers.hf_modules",
    "tutti_runtime.piper_voice": "tutti_runtime.families.piper.voice",
    "tutti_runtime.qwen_omni": "tutti_runtime.families.qwen_omni.tensor_names",
    "tutti_runtime.tiny.mimi": "tutti_runtime.families.minimind_o.tiny_mimi",
    "tutti_runtime.tiny.minimind_o": "tutti_runtime.families.minimind_o.tiny",
    "tutti_runtime.tiny.qwen": "tutti_runtime.families.qwen_omni.tiny",
    "tutti_runtime.tiny.qwen_image": "tutti_runtime.families.qwen_image.tiny",
    "tutti_runtime.tokenless": "tutti_runtime.stage.unused_sampling",
    "tutti_thinker.encoders": "tutti_thinker.media.vision_encoder",
    "tutti_thinker.families.qwen_omni": "tutti_thinker.families.qwen_omni_base",
    "tutti_thinker.layout": "tutti_thinker.prompt.layout",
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

# An old MODULE:NAME, and the new one. The old module may have moved, or may still be there.
RENAMED = {
    "tutti_thinker.encoders:AudioEncoder": "tutti_thinker.media.audio_encoder:AudioEncoder",
    "tutti_thinker.encoders:Eyes": "tutti_thinker.media.vision_encoder:VisionEncoderProtocol",
    "tutti_thinker.encoders:OwnEars": "tutti_thinker.media.audio_encoder:AudioEncoderProtocol",
    "tutti_runtime.engine.sampler:Draw": "tutti_runtime.engine.sampler:SampleSpec",
    "tutti_talker.families.qwen2_5_omni:Qwen25Speech": (
        "tutti_talker.families.qwen2_5_omni:Qwen25SpeechRequest"
    ),
    "tutti_talker.families.minimind_o:MiniMindTalker": (
        "tutti_talker.families.minimind_o.talker:MiniMindTalker"
    ),
    "tutti_talker.families.piper:PiperTalker": "tutti_talker.families.piper.talker:PiperTalker",
    "tutti_talker.families.qwen3_omni:Qwen3OmniTalker": (
        "tutti_talker.families.qwen3_omni.talker:Qwen3OmniTalker"
    ),
    "tutti_talker.network:Profile": "tutti_talker.autoregressive.network:TalkerSpec",
    "tutti_talker.speech:Speech": "tutti_talker.autoregressive.speech_request:SpeechRequest",
    "tutti_code2wav.families.piper:PiperVocoder": "tutti_code2wav.families.piper.vocoder:PiperVocoder",
    "tutti_code2wav.families.qwen2_5_omni:Qwen25OmniVocoder": (
        "tutti_code2wav.families.qwen2_5_omni.vocoder:Qwen25OmniVocoder"
    ),
    "tutti_diffusion.families.qwen_image:QwenImage": "tutti_diffusion.families.qwen_image.pipeline:QwenImage",
    "tutti_diffusion.families.stock:StockPipeline": "tutti_diffusion.families.generic:GenericPipeline",
    "tutti_diffusion.order:Abilities": "tutti_diffusion.request:Capabilities",
    "tutti_diffusion.qwen_prompts:MAX_ROWS": "tutti_diffusion.families.qwen_image.prompt_encoder:MAX_TOKENS",
}


def _add_old_names(module: ModuleType) -> None:
    for old, new in RENAMED.items():
        module_name, name = old.split(":")
        if module_name == module.__name__:
            setattr(module, name, pkgutil.resolve_name(new))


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
