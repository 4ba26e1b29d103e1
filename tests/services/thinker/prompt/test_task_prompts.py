"""The prompts that make a model with its own audio encoder transcribe and translate."""

import pytest

from tutti.errors import InvalidRequestError
from tutti.v1.prompt_pb2 import Recording
from tutti_thinker.prompt.task_prompts import transcribe


def test_a_translation_is_asked_for_in_the_prompt():
    system, user = transcribe(Recording(translate=True, language="es")).prompt.messages
    assert "translation" in system.parts[0].text
    assert user.parts[1].text == "Translate the speech in the audio into English text. Its language is es."


def test_word_timestamps_are_refused_by_name():
    with pytest.raises(InvalidRequestError, match="no word timestamps") as caught:
        transcribe(Recording(word_timestamps=True))
    assert caught.value.param == "timestamp_granularities"
