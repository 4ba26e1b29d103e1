"""English text normalization: numbers, signs and abbreviations, as a person would read them.

A plain quantity stays in digits, which espeak-ng reads well.
"""

import dataclasses
from collections.abc import Sequence

import regex

from tutti_talker.text.english import abbreviations, arithmetic, codes, dates, money, roman, units
from tutti_talker.text.normalizer import Language

_DAY = regex.compile(r"\d\d?(?:[-–]\d\d?)?(?:st|nd|rd|th)?")
_HOUSE_NUMBER = regex.compile(r"\d{3,4}(?: [NSEW]\.?)?(?: \p{Lu}\w*){0,3}")
_CODE_IS = regex.compile(r"\d{3}-?\d{2,5} [ia]s")
_PART = regex.compile(r"[\w&]+|\S")
_SIGNS = regex.compile(r"[\p{N}\p{Sc}°≈<>^⟮⟯μ]|^w/")
# Words that a number or a numeral may follow as part of the same thing.
_LEADS = {*dates.NAMES, *roman.LEADS, *money.CODES}
# Words after a number that may be followed by more of the same thing.
_LINKS = {*money.SCALES, *units.NAMES, *"–−×x/°μI", "to", "of", "and", "AM", "PM", "am", "pm"}
_LINKS |= {"sq", "square", "fl", "foot", "degrees", "out", "C", "F"}
_DOTTED = {*abbreviations.DOTTED, *units.DOTTED, *(f"{name}." for name in dates.SHORT_NAMES), "Rs."}


def _begins(word: str) -> bool:
    first = _PART.findall(word)[0]
    known = first in _LEADS or first in abbreviations.STEMS
    return known or bool(_SIGNS.search(word) or roman.BEGINS.match(word))


def _continues(words: Sequence[str]) -> bool:
    last = words[-1]
    if _HOUSE_NUMBER.fullmatch(" ".join(words)) or _CODE_IS.fullmatch(" ".join(words[-2:])):
        return True
    if last.endswith("."):
        return last in _DOTTED
    if last.endswith(","):  # A date may follow "Sat,", and a year "March 14,".
        if last[:-1] in dates.SHORT_NAMES:
            return True
        return len(words) > 1 and words[-2].rstrip(".") in dates.MONTHS and bool(_DAY.fullmatch(last[:-1]))
    if last.endswith(("!", "?", ";", ":")):
        return False
    if len(words) > 1 and last in _LINKS:
        return last in ("–", "I") or any(map(_SIGNS.search, words))
    return _begins(last)


ENGLISH = Language(
    rules=[
        *abbreviations.RULES,
        *roman.RULES,
        *codes.RULES,
        *money.RULES,
        *dates.RULES,
        *arithmetic.RULES,
        *units.RULES,
        *dates.YEAR_RULES,
        *arithmetic.LAST_RULES,
    ],
    begins=_begins,
    continues=_continues,
    spellings=[
        (r"""(?<![\d.])(\d)['’](\d\d?)(?:"|''|(?![\w'’]))""", r"\1 foot \2"),
        (r"(?<=[\d%])~(?=\p{Sc}?\d)", "–"),
        (r"(?<![~\w])~(?=[-−]?\p{Sc}?\.?\d|$)", "≈"),
        (r"^\$([\d.,]+)\$", r"\1"),  # LaTeX
        (r"(?<=^[A-Z]{0,2})\$(?=[.,]?$)", money.LONE_DOLLAR),
        (r"^\((\d{4}(?:[-–]\d{2,4})?)\)", r", \1"),
        (r"^\((\d{3})-(?=\d{3,4}\))", r", \1–"),  # Years, and no phone number.
        (r"\b(?:N/A|n/a)\b", "N-A"),
        (r"^([\d.]+)['’]$", r"\1′"),  # Feet, or the end of a quotation.
        (r"^M[-–]F\b", "Mon-Fri"),
        (r"^y/o\b", "years old"),
        (r"\band/or\b", "and or"),
    ],
    yes_and_no=("yes", "no"),
    reads_inch_marks=True,
)
BRITISH_ENGLISH = dataclasses.replace(ENGLISH, rules=[*dates.DAY_FIRST_RULES, *ENGLISH.rules])
