import pytest

from tutti.settings import ComputeSettings
from tutti_runtime.backends import select_backend
from tutti_thinker.asr.whisper import Whisper


@pytest.fixture(scope="package")
def backend():
    return select_backend(ComputeSettings(device="cpu"))


@pytest.fixture(scope="package")
def whisper(backend):
    return Whisper("openai/whisper-base", backend)
