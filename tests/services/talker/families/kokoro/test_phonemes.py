"""The expected notation is that of misaki's tables, with which Kokoro was trained."""

import pytest

from tutti_talker.families.kokoro.phonemes import MOST_PHONEMES, phonemize, split


@pytest.mark.parametrize(
    ("voice", "text", "expected"),
    [
        ("en-us", "Hello, little church boy!", "həlˈO, lˈɪTᵊl ʧˈɜɹʧ bˈY!"),
        ("en-us", "My brown page.", "mI bɹˈWn pˈAʤ."),
        ("en", "Go square.", "ɡˌQ skwˈɛː."),
        ("it", "pizza", "pˈiʦːa"),
        ("cmn", "妈, 麻, 马, 骂, 吗?", "ma→, ma↗, ma↓, ma↘, ma?"),
        ("cmn", "你好, 世界.", "ni↓xau↓, ʂɨ↘ʨje↘."),
        ("cmn", "中国, 汉字, 出去.", "ꭧʊ→ŋkwo↗, xa↘nʦɨ↘, ꭧʰu→ʨʰy↘."),
        # One character, whose reading depends on its word.
        ("cmn", "银行, 行走.", "i↗nxa↗ŋ, ɕi↗ŋʦou↓."),
        ("cmn", "我用Python写.", "wo↓jʊ↘ŋ pˈIθən ɕje↓."),
    ],
)
def test_notation(voice, text, expected):
    assert phonemize(voice, text) == expected


def test_every_han_character_can_be_read():
    import pypinyin.pinyin_dict

    by_reading = {text.split(",")[0]: chr(code) for code, text in pypinyin.pinyin_dict.pinyin_dict.items()}
    assert len(phonemize("cmn", ", ".join(by_reading.values())).split()) > 1200


@pytest.mark.parametrize("text", ["a" * 1000, "abc " * 250 + "d", "abcde fghij klmno pqrs, " * 40 + "t."])
def test_a_long_phrase_is_cut_and_nothing_is_lost(text):
    parts = list(split(text, 60))
    assert max(map(len, parts)) <= MOST_PHONEMES
    assert "".join(parts).replace(" ", "") == text.replace(" ", "")
    assert "," not in text or (len(parts[0]) <= 60 < len(parts[2]) and parts[0].endswith(","))
