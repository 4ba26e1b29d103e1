import random

import pytest

from tests.support.engines import SMOL
from tutti import catalogue
from tutti_thinker.output.loops import LoopDetector
from tutti_thinker.prompt.tokenizer import load_tokenizer

DRAW = random.Random(0)
SENTENCES = ["I am here to help you. ", "What would you like to know? ", "Please tell me more about it. "]
CHORUS = (
    "Oh the rain comes down on the old tin roof,\nAnd I need no sign and I need no proof,\nLet it fall.\n\n"
)
VERSES = [f"{who} walked out in the {when},\nwith a {when} song.\n\n" for who, when in ("AB", "CD", "EF")]


def lines(template, count):
    return "".join(template.format(n=n, square=n * n) + "\n" for n in range(1, count + 1))


@pytest.fixture(scope="module")
def cut_at():
    tokenizer = load_tokenizer(catalogue.resolve(SMOL).files())

    def cut_at(reply, prompt="Hello."):
        detector = LoopDetector(tokenizer, tokenizer.encode_text(prompt))
        for count, token in enumerate(tokenizer.encode_text(reply), 1):
            detector.add(token)
            if detector.is_loop:
                return count
        return None

    return cut_at


LOOPS = {
    "a character": ("的" * 900, 120),
    "a character of several tokens": ("鑫" * 900, 120),
    "a word": ("Well, " + "very " * 900, 120),
    "a sentence": (SENTENCES[0] * 99, 120),
    "a Chinese clause": ("中国的首都是，但是，" * 99, 200),
    "a paragraph": (("".join(SENTENCES) + CHORUS) * 20, 320),
    "sentences in any order": ("".join(DRAW.choices(SENTENCES, k=200)), 180),
    "a numbered item": (lines("{n}. **Rest**: Sleep helps you to recover.", 99), 160),
    "a numbered word": (lines("{n}. Dog", 200), 170),
    "subsections": (lines("1.{n} Check the power cable.", 200), 200),
    "steps": (lines("Step {n}: Stir the soup again.", 200), 200),
    "emoji": ("😀" * 900, 720),
    "digits": ("0, " * 900, 720),
    "empty rows": ("|   |   |\n" * 400, 720),
    "code": ("```python\n" + "x = f(x)\n" * 400, 720),
}
NOT_LOOPS = {
    "counting": ", ".join(map(str, range(3000))),
    "counting in lines": lines("{n}.", 500) + lines("Number {n}.", 500),
    "a table": lines("| {n} | {square} | yes | yes |", 300),
    "a truth table": "".join(f"| {' | '.join(f'{n:07b}')} | {n % 2} |\n" for n in range(128)),
    "rules": "".join(f"{'─' * 80}\n{name}\n{'=' * 120}\n" for name in "ABCDEFGH"),
    "an empty board": "```python\nboard = [\n" + "    [0, 0, 0, 0, 0, 0, 0, 0, 0],\n" * 9 + "]\n```",
    "a googol": "1" + "0" * 100,
    "a song": CHORUS.join(VERSES) + CHORUS * 3,
    "bottles": lines("{n} bottles of beer on the wall.\nTake one down and pass it around.", 99),
    "a quiz": "".join(f"{n}. {DRAW.choice(['True', 'False'])}\n" for n in range(60)),
    "a plan": "".join(
        f"Day {n}: {['Run for three miles', 'Rest and stretch well'][n % 2]}\n" for n in range(31)
    ),
    "twenty greetings": "Hello! " * 20,
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_is_found_early(cut_at, name):
    reply, most = LOOPS[name]
    assert cut_at(reply) <= most


@pytest.mark.parametrize("name", NOT_LOOPS)
def test_text_that_repeats_by_nature_is_no_loop(cut_at, name):
    assert cut_at(NOT_LOOPS[name]) is None


@pytest.mark.parametrize(
    "prompt",
    ["Say it 100 times.", "Write it a hundred times", "Say it 100x", "说一百遍", "ninety-nine times"],
)
def test_repetition_that_was_asked_for_is_allowed_but_not_without_end(cut_at, prompt):
    assert cut_at(SENTENCES[0] * 100, prompt) is None
    assert cut_at(lines("{n}. " + SENTENCES[0], 100), prompt) is None
    assert cut_at(SENTENCES[0] * 300, prompt)


@pytest.mark.parametrize("label", ["{n}. ", "Sentence {n}: "])
def test_each_item_of_a_numbered_request_may_get_the_same_answer(cut_at, label):
    prompt = "Check these.\n" + lines(label + "The square is {square}.", 40)
    assert cut_at(lines(label + "No changes are needed.", 40), prompt) is None
    assert cut_at(lines(label + "No changes are needed.", 99), prompt)


@pytest.mark.parametrize("prompt", ["It failed 5000 times. Why?", "My file has 100000 rows. Is that slow?"])
def test_a_large_count_that_asks_for_nothing_allows_no_endless_loop(cut_at, prompt):
    assert cut_at(SENTENCES[0] * 200, prompt)
    assert cut_at(SENTENCES[0] * 200, "Say it 5000 times.") is None


@pytest.mark.parametrize("prompt", ["What is 500 times 3?", "Solve 200x + 1 = 5"])
def test_arithmetic_asks_for_no_repetition(cut_at, prompt):
    assert cut_at(SENTENCES[0] * 100, prompt)
