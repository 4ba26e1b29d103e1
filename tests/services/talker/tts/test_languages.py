"""Which voice gets which part of a reply."""

import itertools

import pytest

from tutti.v1.stage_pb2 import Notice
from tutti.v1.talker_pb2 import TalkStart
from tutti_runtime.stage.frames import Rows
from tutti_talker.tts.languages import VoiceChooser, Voices
from tutti_talker.tts.reader import read_phrases

VOICES = Voices(
    {"en": "en", "en2": "en", "zh": "cmn", "es": "es", "fr": "fr", "it": "it", "pt": "pt", "hi": "hi"}
)


def runs(parts, default="en"):
    chooser = VoiceChooser(VOICES, default)
    found = [run for part in parts for run in chooser.push(part)] + chooser.finish()
    grouped = itertools.groupby(found, lambda run: run[0])
    return [(voice, "".join(text for _, text in group)) for voice, group in grouped]


async def read(text, voice="en", follows=True):
    async def messages():
        yield Rows({}, text, 0, True)

    start = TalkStart(voice=voice, voice_follows_language=follows)
    return [item async for item in read_phrases(messages(), VOICES, start)]


async def test_a_british_voice_reads_the_day_first_and_is_still_an_english_voice():
    async def messages():
        yield Rows({}, "3/4/2025", 0, True)

    voices = Voices({"us": "en", "gb": "en-GB"})
    assert not voices.is_multilingual
    ((_, phrase),) = [item async for item in read_phrases(messages(), voices, TalkStart(voice="gb"))]
    assert phrase.text == "the third of April, twenty twenty-five."


@pytest.mark.parametrize(
    "expected",
    [
        "en:The capital of France is Paris.",
        "en:Hello! Leonardo da Vinci painted the Mona Lisa. Déjà vu is common. Pizza, pasta, risotto.",
        "en:42.",
        "en:Buenos Aires.",
        "zh:2024年，我用 Visual Studio Code 写 Python。",
        "zh:iPhone 是苹果的手机。",
        "zh:1. 你好\n2. 再见",
        'zh:<span class="a b c d e">你好</span>',
        "en:Hi. |zh:你好。|en:Thank you very much.",
        "zh:你好。|en:OK.",
        "zh:他说：|en:the weather is very nice today, |zh:然后走了。",
        "en:In Chinese the usual greeting is |zh:你好.",
        "hi:नमस्ते, आप कैसे हैं?",
        "es:Hola. ¿Cómo estás hoy? Sí. La capital de España es Madrid.",
        "fr:Bonjour, comment allez-vous ? |en:That is how they greet you.",
        "en:Here is an example. |it:Oggi il tempo è molto bello.",
        "pt:Olá, tudo bem?",
    ],
)
def test_each_part_gets_its_languages_voice_however_the_text_arrives(expected):
    parts = [part.split(":", 1) for part in expected.split("|")]
    text = "".join(part for _, part in parts)
    found = runs([text])
    assert found == runs(list(text))
    if "<" in text:
        assert [voice for voice, _ in found] == ["zh"]
    else:
        assert [[voice, part.strip()] for voice, part in found] == [[x, part.strip()] for x, part in parts]


def test_the_default_voice_speaks_its_own_language_and_leaves_the_others():
    text = "It is a fine day. 你好。"
    assert [voice for voice, _ in runs([text], "en2")] == ["en2", "zh"]
    assert [voice for voice, _ in runs([text], "zh")] == ["en", "zh"]


def test_a_clear_opening_does_not_wait_for_the_end_of_its_sentence():
    assert VoiceChooser(VOICES, "en").push("Here is a long") == [("en", "Here is a long")]


async def test_each_voice_reads_numbers_in_its_language_and_a_cut_sentence_does_not_end():
    spoken = await read("The sign on the door says 打折50%。It is 50% off.")
    texts = {voice: " ".join(x.text for who, x in spoken if who == voice) for voice in ("en", "zh")}
    assert "百分之五十" in texts["zh"] and "50" in texts["en"]
    before = spoken[[voice for voice, _ in spoken].index("zh") - 1][1]
    assert before.text.endswith("says,") and not before.ends_sentence


async def test_a_named_voice_keeps_all_text_and_the_notice_names_one_that_could_speak_it():
    notice, *spoken = await read("你好。Buenos días a todos.", follows=False)
    assert "Ask for the voice zh" in notice.message
    assert {voice for voice, _ in spoken} == {"en"}


async def test_a_script_that_no_voice_knows_is_reported_once():
    (notice,) = [
        item for item in await read("Привет, my good old friend. 你好 мир。") if isinstance(item, Notice)
    ]
    assert "Cyrillic" in notice.message and "--tts-model" in notice.message
