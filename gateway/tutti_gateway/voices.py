"""Which voice speaks a request, and which stage gives it its speed."""

from collections.abc import Sequence

from tutti.errors import InvalidRequestError, quoted
from tutti.sampling import check_speed
from tutti.settings import OPENAI_VOICES, voice_pairs
from tutti.v1.gateway_pb2 import SpeechOptions
from tutti.v1.stage_pb2 import Sampling, StageInfo
from tutti.v1.talker_pb2 import TalkResume, TalkStart
from tutti_gateway.routing.model import Model


def map_for(model: Model, models: Sequence[Model], voice_map: Sequence[str]) -> list[str]:
    """`voice_map` without the voices of other models, since clients send OpenAI's names to every model."""
    foreign = set().union(*map(_voices_of, models)) - _voices_of(model)
    return [f"{name}={x}" for name, x in voice_pairs(voice_map).items() if x.casefold() not in foreign]


def _voices_of(model: Model) -> set[str]:
    return {voice.casefold() for voice in model.known("talker").voices}


def named_voice(asked: str, served: Sequence[str], voice_map: Sequence[str]) -> str:
    """The voice that a request names, or "" if it leaves the choice to the talker."""
    name, own = asked.casefold(), {voice.casefold() for voice in served}
    if mapped := voice_pairs(voice_map).get(name):
        if mapped.casefold() not in own:
            raise InvalidRequestError(
                f"This server's --voice-map gives {name} the voice {quoted(mapped)}, which this model "
                "lacks. Ask for a voice that /v1/audio/voices lists, or correct --voice-map.",
                param="voice",
                code="unknown_voice",
            )
        return mapped
    return "" if name in OPENAI_VOICES and name not in own else asked


def talk_start(
    speech: SpeechOptions,
    talker: StageInfo,
    voice_map: Sequence[str],
    sampling: Sampling,
    resume: TalkResume | None,
) -> TalkStart:
    named = named_voice(speech.voice, talker.voices, voice_map)
    return TalkStart(
        # The default is named explicitly, since code2wav may list the voices in another order.
        voice=named or next(iter(talker.voices), ""),
        voice_follows_language=not named,
        speed=speech.speed if speech.HasField("speed") else None,
        sampling=sampling,
        resume=resume,
    )


def take_speed(talk: TalkStart, talker: StageInfo) -> float:
    """Limits `talk` to the talker's own speeds. Returns the rest of the speed, to stretch the audio by."""
    if not (talk.HasField("speed") and talker.HasField("speeds")):
        return 1
    check_speed(asked := talk.speed)
    talk.speed = min(max(asked, talker.speeds.slowest), talker.speeds.fastest)
    return asked / talk.speed
