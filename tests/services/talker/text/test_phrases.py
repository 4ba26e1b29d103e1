import itertools
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tutti_talker.text.phrases import MAX_CHARACTERS, Phraser

# After this, phrases are whole sentences.
OPENING = "One Two Three Four Five Six. "


def run(*parts, language="en"):
    phraser = Phraser(language)
    phrases = [phrase for part in parts for phrase in phraser.push(part)] + phraser.finish()
    return phrases, phraser.left_out


def cut(text, language="en"):
    return [phrase.text for phrase in run(text, language=language)[0]]


@pytest.mark.parametrize(
    ("text", "phrases"),
    [
        ("Well then friends, we go, and we go now.", ["Well then friends,", "we go,", "and we go now."]),
        ("The sky is blue because air scatters light.", ["The sky is blue,", "because air scatters light."]),
        ("The capital of France is Paris. Go!", ["The capital of France is Paris.", "Go!"]),
        ("Big old grey cats chase mice all day.", ["Big old grey,", "cats chase mice all day."]),
        ("Sure! I can help, if you like, now.", ["Sure!", "I can help,", "if you like,", "now."]),
        (
            "Bees are small and they live in hives by day.",
            ["Bees are small,", "and they live in hives by day."],
        ),
        (
            "Bees are small and they make all our honey in May.",
            ["Bees are small,", "and they make all our honey,", "in May."],
        ),
        ("The", ["The."]),
        ("The answer is 3.", ["The answer is 3."]),
        ("Ask Dr.", ["Ask Dr."]),
        ("42.", ["42."]),
    ],
)
def test_the_opening_is_short_and_the_tail_is_spoken(text, phrases):
    assert cut(text) == phrases


def test_a_phrase_is_emitted_as_soon_as_its_end_is_known():
    phraser = Phraser()
    assert phraser.push("Hello,") == []
    assert [phrase.text for phrase in phraser.push(" ")] == ["Hello,"]


@pytest.mark.parametrize(
    "text", ["Big old grey ", "It costs $5, ", "In 1990, ", "I think that I know ", "We may go "]
)
def test_ordinary_words_and_finished_numbers_are_not_held_back(text):
    assert len(Phraser().push(text)) == 1


@pytest.mark.parametrize(
    "written",
    [
        *("$5.3 billion", "a $20 voucher", "$5 to $10 million", "10 to 15 minutes", "5 million dollars"),
        *("March 14, 2025", "the 4th of July", "9:00 AM - 5:00 PM", "(415) 555-0132", "1 1/2 tsp", "5 sq ft"),
        *("Henry VIII", "World War II", "Dr. Lee", "No. 5", "3 out of 5", "60 mph", "1990 to 1995"),
    ],
)
def test_no_phrase_ends_inside_a_reading(written):
    said = " ".join(cut(written)).rstrip(".,")
    for lead in itertools.product(["so ", "Oh ", "the "], range(12)):
        phrases = cut(f"{lead[0] * lead[1]}{written} and more")
        assert any(said.removeprefix("a ").removeprefix("the ") in phrase for phrase in phrases), phrases


def test_other_languages_keep_their_numbers_for_espeak():
    assert cut("Am 3.10.1990 12,50 € II", "de") == ["Am 3.10.1990 12,50 € II."]


@pytest.mark.parametrize(
    "sentence",
    [
        "Pi is 3.14, not 1,000.",
        "Mr. Smith met Mrs. Jones of Acme Inc. today.",
        "The U.S. Army came at five p.m. on Monday.",
        "J. K. Rowling and John F. Kennedy wrote.",
        "See example.com for C# and node.js today.",
        "It's the dog’s café.",
    ],
)
def test_a_dot_inside_a_sentence_is_no_cut(sentence):
    assert cut(f"{OPENING}{sentence} Next.")[1:] == [sentence, "Next."]


@pytest.mark.parametrize(
    ("text", "phrases"),
    [
        ("I saw the U.S. It was big.", ["I saw the U.S.", "It was big."]),
        ("Fruit (e.g. The Apple), i.e., this.", ["Fruit for example The Apple, that is, this."]),
        (
            "Pay $1 or $2.5 million, not €1,000. $3",
            ["Pay 1 dollar or 2.5 million dollars, not 1,000 euros.", "3 dollars."],
        ),
        ("No. See No. 5 now.", ["No.", "See number 5 now."]),
        ('He said "Go." She went.', ["He said Go.", "She went."]),
        ("Steps:\n1. Boil it\n2. Pour it", ["Steps:", "1, Boil it.", "2, Pour it."]),
        ("Do this: 1. Boil it. 2. Pour it.", ["Do this: 1, Boil it.", "2, Pour it."]),
        ("A line that is\nwrapped.\nTitle\nText", ["A line that is wrapped.", "Title.", "Text."]),
        ("\n## Title\n- **one**\n* _two_\n> ~~three~~\n---\n", ["Title.", "one.", "two.", "three."]),
        ("\n```python\nprint(x)\n```\nUse `snake_case`.", ["print x.", "Use snake case."]),
        ("\n| A | B |\n|---|:-:|\n| 1 | 2 |\n", ["A, B.", "1, 2."]),
        ('See [the docs](http://a.b/c_(d) "T") and ![a cat](c.png).', ["See the docs and a cat."]),
        ("Go to https://www.example.com/a?b=c.", ["Go to example.com."]),
        ("Nice 😀👍🏽👨‍👩‍👧 ❤️ 🇫🇷 job 1️⃣🎉!", ["Nice job 1!"]),
        ("The <think> tag <b>is</b> odd. More text", ["The think tag is odd.", "More text."]),
        ("Total: 25. Next one.", ["Total: 25.", "Next one."]),
        ("How many? 25. Next one.", ["How many?", "25.", "Next one."]),
        ("So 2 * 3 - 1 > 4 - or so.", ["So 2 × 3 minus 1 greater than 4, or so."]),
        ("Wait... what—now?", ["Wait, what, now?"]),
        ("Say [[h@loU]] now", ["Say h@loU now."]),
        ("a\0b\x01c\x1b so\u00adft ｆｕｌｌ Việt", ["a b c soft full Viet."]),
        ("Tea &amp; cake <thi", ["Tea & cake thi."]),
        ("See [this](http://exa", ["See this."]),
    ],
)
def test_what_is_said(text, phrases):
    assert cut(OPENING + text)[1:] == phrases


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("10⁶ or 2⁴", "10 to the power of 6 or 2 to the power of 4"),
        ("10⁻¹² or 1e-5", "10 to the power of minus 12 or 1 × 10 to the power of minus 5"),
        ("5 m² or 5㎥", "5 square meters or 5 cubic meters"),
        ("2<sup>8</sup> on the 1<sup>st</sup>", "2 to the power of 8 on the 1st"),
        ("shown¹² in H₂O", "shown 12 in H 2 O"),
        ("1⅓ cups, 2 ¾ cups or ½", "1 and a third cups, 2 and three quarters cups or one half"),
        ("2**3 or 2 ** 5", "2 cubed or 2 to the power of 5"),
        ("2^10 or x^2", "2 to the power of 10 or x squared"),
        ("x<5, count > 5, x<=y, x != 1", "x less than 5, count greater than 5, x ≤ y, x ≠ 1"),
        ("(3+4)*2", "open bracket 3+4 close bracket × 2"),
        ("2^(n+1)", "2 to the power of open bracket n+1 close bracket"),
        ("2*pi, x-5, **5** * **3**", "2 × pi, x−5, 5 × 3"),
        ("List<int>, F-16, *a* **b**", "List int, F-16, a b"),
        ("20℃ or -4°F", "20 degrees Celsius or minus 4 degrees Fahrenheit"),
        ("$5-$10 or $5–10 million", "5 to 10 dollars or 5 to 10 million dollars"),
        ("$1.5M or €5k-€2bn", "1.5 million dollars or 5 thousand to 2 billion euros"),
        ("-$5, US$1, $5/day", "minus 5 dollars, 1 US dollar, 5 dollars per day"),
        ("$5 - $10, not $10 - $5", "5 to 10 dollars, not 10 dollars minus 5 dollars"),
    ],
)
def test_numbers_keep_their_value(text, said):
    assert cut(f"{OPENING}{text}.")[1:] == [f"{said}."]


@pytest.mark.parametrize("language", ["en", "de"])
@pytest.mark.parametrize(
    "text",
    [
        *(
            f"7{mark}8"
            for mark in ("**", "***", "`", '"', "”", "'", "<b>", "](a)", "\u200b", "\ufe0f\u20e3", "\u0301")
        ),
        "7⁸",
        "7₈",
        "⁷8",
        "₇8",
        "7⑧",
        "⑦⑧",
        "7⅞",
        "**7**8",
    ],
)
def test_digits_that_were_apart_stay_apart(text, language):
    said = " ".join(cut(text, language))
    assert "7" in said
    assert not re.search(r"\d\d", said)


@pytest.mark.parametrize("text", ["", ".", " \n", "😀", "***", "?!…", "\0", "$", "<b></b>", "```\n```"])
def test_nothing_to_say(text):
    assert run(text) == ([], [])


@pytest.mark.parametrize(
    ("language", "text", "phrases", "left_out"),
    [
        ("en", "Say 你好 or привет or 再见.", ["Say or or."], ["Han", "Cyrillic"]),
        ("en", "2πr is π", ["2 π r is π."], []),
        ("en", "Η γάτα μ", [], ["Greek"]),
        ("en", "नमस्ते।", [], ["Devanagari"]),
        ("hi", "नमस्ते।", ["नमस्ते."], []),
        ("ru", "Привет Bob 你好", ["Привет Bob."], ["Han"]),
        ("cmn", "你好，世界。再见", ["你好,", "世界.", "再见."], []),
    ],
)
def test_scripts(language, text, phrases, left_out):
    said, reported = run(text, language=language)
    assert ([phrase.text for phrase in said], reported) == (phrases, left_out)


@pytest.mark.parametrize("unit", ["a", "word ", "word, ", "9", "9 ", "Mr. ", '<a b="ab', "](a"])
def test_endless_text_is_cut_as_it_comes_and_none_is_lost(unit):
    phraser = Phraser()
    early, late = phraser.push(unit * 3000), phraser.finish()
    assert len(late) < 5
    assert max(len(phrase.text) for phrase in early + late) <= MAX_CHARACTERS
    said = "".join(phrase.text for phrase in early + late)
    assert sum(map(str.isalnum, said)) == 3000 * sum(map(str.isalnum, unit))


BITS = "Dr. U.S. 3.14 1. No. the and It word 2 ² ⅓ $5 ^ <sup> <b> [a](b) ``` &amp; π 你 e\u0301 😀 \0".split()  # noqa: SIM905
BITS += "0 12 1990 999999999 / : ~ % ✅ km m May to II Henry St. am million € 年 元".split()  # noqa: SIM905
TEXTS = st.lists(st.sampled_from([*BITS, *"   \n.,!*-|<](#"]) | st.text(max_size=3), max_size=60).map("".join)


@settings(max_examples=200)
@given(TEXTS, st.lists(st.integers(0, 150)), st.sampled_from(["en", "zh"]))
def test_phrases_do_not_depend_on_how_the_text_was_split(text, cuts, language):
    parts = [text[start:stop] for start, stop in itertools.pairwise([0, *sorted(cuts), None])]
    phrases, _ = whole = run(text, language=language)
    assert run(*parts, language=language) == whole == run(*text, language=language)
    assert all(phrase.text.isprintable() and "[" not in phrase.text for phrase in phrases)


WORDS = st.sampled_from(["Mr", "the", "and", "It", "word", "because", "Paris", "é", "U", "x" * 39])
JOINS = st.sampled_from([" ", " ", " ", ", ", ". ", "? ", "; ", "\n", "\n\n", "\n- ", "** ", " — ", "... "])


@settings(max_examples=200)
@given(st.lists(st.tuples(WORDS, JOINS), max_size=12), st.integers(1, 40), st.sampled_from(["en", "de"]))
def test_every_word_is_said_once_and_in_order(pairs, times, language):
    pairs *= times  # Some sentences then outgrow a phrase.
    phrases, _ = run("".join(itertools.chain(*pairs)), language=language)
    assert re.findall(r"\w+", " ".join(phrase.text for phrase in phrases)) == [word for word, _ in pairs]


@settings(max_examples=200)
@given(TEXTS, st.integers(1, 12), st.sampled_from(["en", "zh"]))
def test_any_text_gives_phrases_that_can_be_said(text, times, language):
    for phrase in run(text * times, language=language)[0]:
        assert len(phrase.text) <= MAX_CHARACTERS
        assert any(map(str.isalnum, phrase.text))
        assert phrase.text[-1] in ".!?,;:"
