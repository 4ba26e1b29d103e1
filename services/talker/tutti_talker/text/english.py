"""English text normalization: the prices, signs and abbreviations that espeak-ng would read badly."""

import re
import unicodedata

from tutti_talker.text.maths import CLOSE, FRACTIONS, OPEN

_ABBREVIATIONS = {
    "e.g.": "for example",
    "i.e.": "that is",
    "vs.": "versus",
    "cf.": "compare",
    "approx.": "approximately",
    "prof.": "Professor",
}
_SIGNS = {
    "<": "less than",
    ">": "greater than",
    "^": "to the power of",
    "²": "squared",
    "³": "cubed",
    OPEN: "open bracket",
    CLOSE: "close bracket",
}
_DENOMINATORS = ("half", "third", "quarter", "fifth", "sixth", "seventh", "eighth", "ninth", "tenth")
_DEGREES = {"C": "Celsius", "F": "Fahrenheit"}
_TEMPERATURE = re.compile(r"°([CF])\b")
_CURRENCIES = {"$": "dollar", "€": "euro", "£": "pound", "₹": "rupee"}
_SHORT_SCALES = {"thousand": "k", "million": "m mm mn", "billion": "b bn", "trillion": "t tn"}
_SCALES = {short: scale for scale, shorts in _SHORT_SCALES.items() for short in (scale, *shorts.split())}
_AMOUNT = rf"((?:\d+(?:,\d{{2,3}})*(?:\.\d+)?|\.\d+))(?:({'|'.join(_SCALES)})\b)?"
# A sign and an amount, and perhaps a second amount that makes it a range.
_PRICE = re.compile(rf"([$€£₹]){_AMOUNT}(?:[-–]\1?{_AMOUNT})?", re.IGNORECASE)
_SCALE = re.compile(r"(thousand|[mb]illion|trillion)([.,;:!?]*)")


class EnglishNormalizer:
    """Rewrites a stream of words."""

    def __init__(self) -> None:
        # The unit of a price, held back because it is said after a "million" that may follow.
        self._unit = ""
        self._after_whole_number = False

    def read(self, word: str) -> list[str]:
        unit, self._unit = self._unit, ""
        if unit and (scale := _SCALE.fullmatch(word)):
            return [scale[1], f"{unit.removesuffix('s')}s{scale[2]}"]
        said = self._reading(word)
        self._after_whole_number = word.lstrip("-−").isdecimal()
        return [unit, *said] if unit else said

    def _reading(self, word: str) -> list[str]:
        if word in FRACTIONS:
            return ["and", *_fraction(word)] if self._after_whole_number else _fraction(word)
        if prices := list(_PRICE.finditer(word)):
            said = _PRICE.sub(_price, word).split()
            if prices[-1].end() == len(word):
                self._unit = said.pop()
            return said
        stem = word.rstrip(",:")
        if long_form := _ABBREVIATIONS.get(stem.lower()):
            return (long_form + word[len(stem) :]).split()
        word = _TEMPERATURE.sub(lambda scale: f"° {_DEGREES[scale[1]]}", word)
        return _SIGNS.get(word, word).split(" ")


def _fraction(sign: str) -> list[str]:
    numerator, denominator = unicodedata.normalize("NFKC", sign).split("⁄")
    return [numerator, _DENOMINATORS[int(denominator) - 2] + "s" * (numerator != "1")]


def _price(price: re.Match[str]) -> str:
    sign, low, low_scale, high, high_scale = price.groups("")
    words = [low, _SCALES.get(low_scale.lower()), high and "to", high, _SCALES.get(high_scale.lower())]
    amount = " ".join(filter(None, words))
    before, after = price.string[: price.start()], price.string[price.end() :]
    # A minus sign stays with its number, and a full stop with its word.
    lead, tail = "" if before in ("-", "−") else " ", " " if after.strip(".,;:!?") else ""
    return f"{lead}{amount} {_CURRENCIES[sign]}{'s' * (amount != '1')}{tail}"
