"""Released import paths work in every form. tests/released checks that none of them is missing."""

import pickle
import pkgutil
import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    "statement",
    [
        "from tutti_runtime.clock import Clock",
        "from tutti_runtime.clock import *",
        "from tutti_runtime import clock; Clock = clock.Clock",
        "import tutti_runtime.clock; Clock = tutti_runtime.clock.Clock",
    ],
)
def test_an_old_import_gives_the_current_class_as_the_first_import_of_a_process(statement):
    check = "import tutti_runtime.stage.clock as current; assert Clock is current.Clock"
    done = subprocess.run([sys.executable, "-c", f"{statement}; {check}"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("package", ["tutti_thinker", "tutti_talker", "tutti_code2wav", "tutti_diffusion"])
def test_importing_a_service_is_enough_to_find_its_old_modules(package):
    code = f"import sys, {package}; assert 'tutti_runtime.aliases' in sys.modules"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("tutti_runtime.engine.sampler:Draw", "tutti_runtime.engine.sampler:SampleSpec"),
        ("tutti_diffusion.order:Abilities", "tutti_diffusion.request:Capabilities"),
        ("tutti_talker.families.piper:PiperTalker", "tutti_talker.families.piper.talker:PiperTalker"),
        ("tutti_thinker.asr.whisper_model:DecoderState", "tutti_thinker.asr.model.decoder:DecoderState"),
        ("tutti_thinker.encoders:OwnEars", "tutti_thinker.media.audio_encoder:AudioEncoderProtocol"),
    ],
)
def test_a_pickle_that_holds_an_old_name_loads_the_current_object(old, new):
    reference = pickle.GLOBAL + old.replace(":", "\n").encode() + b"\n" + pickle.STOP
    assert pickle.loads(reference) is pkgutil.resolve_name(new)
