import pytest

from tests.support import asterisk
from tutti.settings import ComputeSettings
from tutti_runtime.backends import select_backend
from tutti_thinker.asr.whisper import Whisper


@pytest.fixture(scope="package")
def backend():
    return select_backend(ComputeSettings(device="cpu"))


@pytest.fixture(scope="package")
def whisper(backend):
    return Whisper("openai/whisper-base", backend)


@pytest.fixture(scope="package")
def people():
    """Asterisk's prompts, if this machine has them or can fetch them."""
    try:
        asterisk.transcripts("en"), asterisk.transcripts("es"), asterisk.music(0)
    except asterisk.UnavailableError as error:
        pytest.skip(str(error))
    return asterisk
