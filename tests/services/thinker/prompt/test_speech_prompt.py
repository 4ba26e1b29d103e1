"""Where a client's instructions go in the prompt of a spoken reply."""

import pytest

from tutti_thinker.prompt.speech_prompt import SpeechPrompt
from tutti_thinker.prompt.tokenizer import Turn

FIXED, ADVISED = SpeechPrompt("FIXED"), SpeechPrompt("DEFAULT", "ADVICE")
ROLES = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}


def applied(prompt, conversation):
    """A conversation is written as "s:text u:text", where + is a blank line and a digit is a media item."""
    pairs = (turn.split(":") for turn in conversation.split())
    turns = [Turn(ROLES[role], [int(text) if text.isdecimal() else text]) for role, text in pairs]
    shown = (f"{turn.role[0]}:{''.join(map(str, turn.parts))}" for turn in prompt.apply(turns))
    return " ".join(shown).replace("\n\n", "+")


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("u:hi", "u:hi"),
        ("s:brief u:hi a:yes u:more", "u:brief+hi a:yes u:more"),
        ("s:brief s:kind u:0", "u:brief+kind+0"),
        ("s:0 u:hi", "u:0+hi"),
        ("s:greet", "u:greet"),
        ("s:greet a:hello u:hi", "u:greet a:hello u:hi"),
        ("u:hi a:yes s:French u:more", "u:hi a:yes u:French+more"),
        ("u:hi s:French", "u:hi+French"),
        ("u:hi s:French a:oui u:more", "u:hi+French a:oui u:more"),
        ("s:brief u:hi a: t:rain s:now", "u:brief+hi a: t:rain u:now"),
        ("s:FIXED u:hi", "u:hi"),
        ("s:FIXEDbrief u:hi", "u:brief+hi"),
        ("s: u:hi", "u:hi"),
    ],
)
def test_a_fixed_prompt_is_the_only_system_turn(given, expected):
    assert applied(FIXED, given) == f"s:FIXED {expected}"


def test_advice_follows_the_clients_own_prompt():
    assert applied(ADVISED, "u:hi") == applied(ADVISED, "s: u:hi") == "s:DEFAULT u:hi"
    assert applied(ADVISED, "s:long u:hi s:French") == "s:long+ADVICE u:hi s:French"


def test_other_models_and_raw_prompts_are_left_alone():
    assert applied(SpeechPrompt(), "s:brief u:hi") == "s:brief u:hi"
    assert FIXED.apply([]) == []
