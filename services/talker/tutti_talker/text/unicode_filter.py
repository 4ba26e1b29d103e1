"""Keeps the characters that a language can speak. For any other, espeak-ng reads out its name or number."""

import functools
import unicodedata

import regex

from tutti_talker.text.maths import FRACTIONS, SUBSCRIPTS, SUPERSCRIPTS
from tutti_talker.text.word_normalizer import GAP

# The languages of each script (writing system). All read Latin too: espeak-ng falls back on English.
_LANGUAGES = {
    "Arabic": "ar fa ps sd ug ur",
    "Armenian": "hy hyw",
    "Bengali": "as bn bpy",
    "Cherokee": "chr",
    "Cyrillic": "ab ba be bg bs cv kk ky mk mn nog ru sr tt uk uz",
    "Devanagari": "hi kok mr ne",
    "Ethiopic": "am ti",
    "Georgian": "ka",
    "Greek": "el grc",
    "Gujarati": "gu",
    "Gurmukhi": "pa",
    "Han": "cmn hak yue zh",
    "Hangul": "ko",
    "Hebrew": "he",
    "Hiragana": "ja",
    "Kannada": "kn",
    "Katakana": "ja",
    "Malayalam": "ml",
    "Myanmar": "my shn",
    "Oriya": "or",
    "Sinhala": "si",
    "Tamil": "ta",
    "Telugu": "te",
    "Thai": "th",
}
# Said by name when they stand alone. Eta and omicron are missing because alone they are Greek's articles.
_MATHS_LETTERS = frozenset("αβγδεζθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ")
_SYMBOLS = frozenset("‰°±×÷·−≈≠≤≥√∞§–—‘’¿¡$€£¥₹¢₩₽₺₱₪₫₦฿₴₿" + FRACTIONS + SUPERSCRIPTS + SUBSCRIPTS + GAP)
# Other scripts' punctuation. A space is added, because these have none and a word ends only at a space.
_OTHER_MARKS = {".": "。｡।॥۔։።။", ",": "，、､،፣", "?": "？؟", "!": "！", ";": "；؛", ":": "："}
_PUNCTUATION = {mark: f"{plain} " for plain, marks in _OTHER_MARKS.items() for mark in marks}
_PUNCTUATION |= {"ʼ": "'", "…": "...", "‑": "-", "‐": "-", "“": GAP, "”": GAP}
_PUNCTUATION |= {
    "〜": "~",
    "〇": "零",
    "⁄": "/",
    "∕": "/",
    "∗": "*",
    "⋅": "×",
    "✕": "×",
    "✖": "×",
    "⩽": "≤",
    "⩾": "≥",
}
_LINE_ENDS = "\n\v\f\x85\u2028\u2029"
_EMOJI = regex.compile(r"[\p{Extended_Pictographic}\p{Variation_Selector}\p{Me}]")
_COMBINING = regex.compile(r"[\p{M}\u200c]|(?=\p{L})\p{Script=Common}")


class UnicodeFilter:
    """Reads a character at a time, so the result does not depend on how the text was split."""

    def __init__(self, language: str) -> None:
        self._english = language == "en"
        self._spoken = scripts_of(language)
        # The scripts that were left out, in order of appearance.
        self.left_out: list[str] = []
        self._lone_greek = ""
        self._after_kept_letter = False

    def push(self, text: str) -> str:
        return "".join(self._read(char) for raw in text for char in _plain(raw))

    def _read(self, char: str) -> str:
        if char == GAP:
            return char
        if _COMBINING.match(char):
            return char if self._after_kept_letter and not self._english else GAP
        script = script_of(char)
        greek, self._lone_greek = self._lone_greek, ""
        self._after_kept_letter = script in self._spoken
        if script is None:
            return greek + char
        if script in self._spoken:
            return (greek and f"{greek} ") + (_english_letter(char) if self._english else char)
        if char in _MATHS_LETTERS and not greek and script not in self.left_out:
            self._lone_greek = char
        elif script not in self.left_out:
            self.left_out.append(script)
        return " "


@functools.lru_cache(maxsize=4096)
def _plain(char: str) -> str:
    """The character in its ordinary form; a space or `GAP` if it has no sound."""
    if char in _LINE_ENDS:
        return "\n"
    if char in _PUNCTUATION:
        return _PUNCTUATION[char]
    if char in _SYMBOLS or " " <= char <= "~":
        return char
    kind = unicodedata.category(char)
    if _EMOJI.match(char):
        return GAP if kind[0] == "M" else " "
    if kind == "Nd":
        return str(unicodedata.decimal(char))
    if unicodedata.normalize("NFKC", char) != char:
        # One step at a time, since NFKC would make "m2" of "㎡".
        codes = [code for code in unicodedata.decomposition(char).split() if not code.startswith("<")]
        ordinary = "".join(_plain(chr(int(code, 16))) for code in codes)
        return f"{GAP}{ordinary}{GAP}" if any(map(str.isdecimal, ordinary)) else ordinary
    if kind[0] in "LM" or char == "\u200c":
        return char
    return GAP if kind == "Cf" else " "


def scripts_of(language: str) -> set[str]:
    return {"Latin"} | {name for name, codes in _LANGUAGES.items() if language in codes.split()}


def script_of(char: str) -> str | None:
    """A letter's script, which is the first word of its Unicode name."""
    if not char.isalpha() or char in SUPERSCRIPTS:
        return None
    word = unicodedata.name(char, "unknown").split()[0]
    return "Han" if word in ("CJK", "IDEOGRAPHIC") else word.title()


def _english_letter(char: str) -> str:
    """English cannot read the rarer Latin letters, as in Vietnamese, so their diacritics are removed."""
    if char <= "\u017f":
        return char
    return unicodedata.normalize("NFKD", char).encode("ascii", "ignore").decode()
