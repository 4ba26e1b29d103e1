import pytest

from tutti_gateway.pipeline.hearing.captions import Captions


@pytest.mark.parametrize(
    ("partials", "final", "deltas"),
    [
        (
            ["What is.", "What is the cap.", "What is the capital of"],
            "What is the capital of Peru?",
            ["", "What", " is the", " capital of Peru?"],
        ),
        (["Watt his the", "What is the time"], "What is the time?", ["", "", "What is the time?"]),
        (
            ["I scream for it", "I scream for it"],
            "Icecream for it is good.",
            ["", "I scream for", " it is good."],
        ),
        (
            ["Send 21 boxes to", "Send 21 boxes to"],
            "Send twenty one boxes to Rome.",
            ["", "Send 21 boxes", " to Rome."],
        ),
        (["天空为", "天空为什么"], "天空为什么是蓝色的？", ["", "天空", "为什么是蓝色的？"]),
        (["Thanks for that", "Thanks for that"], "", ["", "Thanks for", ""]),
    ],
    ids=["grows", "disagrees", "joins words", "splits words", "no spaces", "no words after all"],
)
def test_only_stable_words_are_shown_and_none_twice(partials, final, deltas):
    captions = Captions()
    assert [*map(captions.add, partials), captions.rest_of(final)] == deltas


@pytest.mark.parametrize("shown", ["One two", "One two three. Four five six"])
def test_a_part_may_settle_before_or_after_the_last_word_shown(shown):
    captions = Captions()
    deltas = [captions.add(shown), captions.add(shown), captions.settle("One two three.")]
    deltas += [captions.add(" Four five six seven"), captions.add(" Four five six seven")]
    final = captions.rest_of(" Four five six seven.")
    assert "".join(deltas) + final == "One two three. Four five six seven."


def test_a_settled_part_that_the_final_transcript_spells_differently_is_not_repeated():
    captions = Captions()
    settled = captions.settle("Hello there, Ann.")
    assert captions.rest_of("Hello there Anne. Come in.", settled) == " Come in."
