"""The models of a chaos run, and the requests that each of them gets."""

import contextlib
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from tests.support.qwen import tiny
from tests.support.reciter import save_reciter

NAMES = ("compact", "omni", "tools")
# The call has many tokens, so that a stage is lost in the middle of its arguments.
_RECITED = [
    *("\n", "<think>", "A thought.", "</think>", "\n\n\n", "Let me look.", "<tool_call>"),
    *('{"name": "weather", "arguments": {"days": [0', *(f", 1{day:03}" for day in range(150)), "]}}"),
    *("</tool_call>", "<|im_end|>"),
]
# Each kind of request, and how often it comes. ASR costs the most.
_CHAT = {"text": 4, "text_stream": 5, "grpc_text": 3, "spoken": 2, "spoken_stream": 4, "grpc_spoken": 3}
_CHAT |= {"stopped": 3, "audio_question": 2}
_SPEECH = {"speech": 2, "grpc_speech": 2, "realtime": 1, "transcript": 0.3, "grpc_transcript": 0.3}


@dataclass(frozen=True)
class Scenario:
    mix: dict
    # Its part of a run's requests.
    share: float
    # For every stage.
    flags: tuple = ()
    # The talker's sampling.
    talker: dict = field(default_factory=dict)


COMPACT = Scenario(_CHAT | _SPEECH, 0.6)


@contextlib.contextmanager
def scenario(name):
    if name == "compact":
        yield COMPACT
    elif name == "omni":
        flags = ("--model", tiny("qwen3_omni_moe"), "--asr-model", "none")
        # With random weights, the talker would seldom stop by itself.
        yield Scenario(_CHAT | {"picture_question": 2}, 0.25, flags, {"ignore_eos": True, "max_tokens": 30})
    else:
        with tempfile.TemporaryDirectory() as folder:
            save_reciter(Path(folder), _RECITED)
            mix = {"tool_call": 1, "spoken_tool_call": 2}
            yield Scenario(mix, 0.15, ("--model", folder, "--asr-model", "none"))
