from typing import get_args

import pytest
from openai.types import AudioModel, ChatModel, ImageModel
from openai.types.audio import SpeechModel

from tests.gateway.scripted import QUESTION, Stage, gateway
from tutti_gateway.routing.openai_names import openai_task


@pytest.mark.parametrize(
    ("task", "names"),
    [
        ("chat", [*get_args(ChatModel), "gpt-realtime-2.1-mini", "gpt-audio", "gpt-7-mini", "davinci-002"]),
        ("transcription", [*get_args(AudioModel), "gpt-realtime-whisper", "gpt-live-transcribe"]),
        ("speech", [*get_args(SpeechModel), "gpt-6-tts"]),
        ("images", [*get_args(ImageModel), "gpt-image-3"]),
        (None, ["compcat", "gpt2", "gpt-2", "gpt-j-6b", "gpt-oss-20b", "openai/whisper-base", "olmo", ""]),
    ],
)
def test_each_name_has_its_task(task, names):
    assert [name for name in names if openai_task(name) != task] == []


async def test_a_typo_of_a_served_name_is_not_taken_for_one_of_openais():
    async with gateway(Stage("thinker", model="main", aliases=["gpt-4o-mini"])) as apis:
        for name, status in {"gpt-4o-mini": 200, "gpt-audio": 200, "gpt-4o-mni": 404, "tts-1": 404}.items():
            assert (await apis.chat({**QUESTION, "model": name})).status_code == status
            assert (await apis.http.get(f"/v1/models/{name}")).is_success == (status == 200)
