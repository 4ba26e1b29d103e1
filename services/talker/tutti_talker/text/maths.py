"""Finds the arithmetic inside one written word, where the same characters may also be markdown."""

import unicodedata

import regex

SUPERSCRIPTS, SUBSCRIPTS = "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻ⁿ", "₀₁₂₃₄₅₆₇₈₉"
FRACTIONS = "½⅓⅔¼¾⅕⅖⅗⅘⅙⅚⅐⅛⅜⅝⅞⅑⅒"
# Placeholders for brackets that change the result, and so are spoken.
OPEN, CLOSE = "⟮", "⟯"

# What may stand before and after an operator: a number, a bracket, or a letter on its own.
_LEFT = rf"(?<=[\d)%{SUPERSCRIPTS}{FRACTIONS}]|(?<![a-zA-Z])[a-zA-Zα-ω])"
_RIGHT = r"(?=[-−+]?(?:[$€£]?\.?\d|[({√]|[a-zA-Zα-ω](?![a-zA-Z])))"
_SUM = r"\((?P<sum>[\w.^]+(?:[-−+][\w.^]+)+)\)"
_NUMBER_NEXT = r"(?=[-−]?[$€£]?\.?\d)"


def _plain(marks: regex.Match[str]) -> str:
    return unicodedata.normalize("NFKC", marks[0])


# These reduce the many ways to write an operator to one.
_SPELLINGS = [
    (regex.compile(pattern), replacement)
    for pattern, replacement in (
        (r"(?<![\w)*])(\*+)([^*]+)\1(?=\w)", r"\2`"),
        (rf"[{SUPERSCRIPTS}]+/[{SUBSCRIPTS}]+", lambda marks: f" {_plain(marks)}"),
        # A superscript is a power only after a number or a short name. Otherwise it marks a footnote.
        (rf"(?<=[\d)]|(?<!\p{{L}})\p{{L}}{{1,3}})[{SUPERSCRIPTS}]+", lambda marks: f"^{_plain(marks)}`"),
        (rf"[{SUPERSCRIPTS}]+|[{SUBSCRIPTS}]+", lambda marks: f" {_plain(marks)} "),
        (r"(?<![\w.])(\d+(?:\.\d+)?)[eE]([-+]?\d{1,3})\b", r"\1*10^\2"),
        (rf"{_LEFT}\*\*{_RIGHT}", "^"),
        (rf"{_LEFT}[*·]{_RIGHT}|(?<=\d)\*(?=\w)|(?<=\w)\*(?=\d)", "×"),
        (rf"(?<=[-−×÷/^√]){_SUM}|{_SUM}(?=[×÷/^])", rf"{OPEN}\g<sum>{CLOSE}"),
        (r"(?<=\d)\^(?=(?:st|nd|rd|th)\b)", ""),
        (r"(?<=(?<![\w-])\d*[b-df-z]|\^)-(?=\d)|(?<=\d)-(?=[b-z](?![\w-]))", "−"),
        (r"\^([23])(?![\w/]|[.,]\d)", lambda power: "²" if power[1] == "2" else "³"),
        (r"<=(?![=>])", "≤"),
        (r"(?<![-=<>])>=", "≥"),
        (r"!==?", "≠"),
    )
]
_SIGN = regex.compile(
    rf"""(
    [×≤≥≠²³{OPEN}{CLOSE}{FRACTIONS}]
    | (?<=[\w)}}`{CLOSE}])\^(?=[-−+]?[\w({{.{OPEN}])
    | {_LEFT}[<>]{_RIGHT} | (?<![-=<>])[<>]{_NUMBER_NEXT} | (?<=\d)[<>](?=\w)
    )""",
    regex.VERBOSE,
)


def split_at_signs(word: str) -> list[str]:
    """Text, a sign, text, and so on. Any text may be empty."""
    for pattern, replacement in _SPELLINGS:
        word = pattern.sub(replacement, word)
    return list(_SIGN.split(word))
