"""Fractions, ranges, scores, ratios and the signs between numbers."""

import unicodedata

import regex

from tutti_talker.text.english import units
from tutti_talker.text.english.numbers import (
    DASH,
    END,
    NUMBER,
    OPERATOR_BEFORE,
    OPERATOR_NEXT,
    PLURAL_NEXT,
    SIGNED,
    START,
    after,
    before,
    cardinal,
    ordinal,
    range_link,
    sentence,
    value,
)
from tutti_talker.text.maths import CLOSE, FRACTIONS, OPEN
from tutti_talker.text.normalizer import Match, Rule, any_of

_SIGNS = {
    "<": "less than",
    ">": "greater than",
    "^": "to the power of",
    "²": "squared",
    "³": "cubed",
    OPEN: "open bracket",
    CLOSE: "close bracket",
}
_DENOMINATORS = {*range(2, 13), 16, 32, 64}
# Pairs that are said as two numbers.
_PAIRS = ("24/7", "9/11", "50/50", "20/20", "60/40", "70/30", "80/20")
_WORKDAYS = {f"{start}-{end}" for start in (8, 9, 10) for end in (4, 5, 6)}
_MEASURED = regex.compile(
    rf" (?:{any_of(sorted(units.NAMES - {'in', 'A'}))}|cup|teaspoon|tablespoon|pound|ounce|inch|mile|hour|"
    r"gallon|liter|litre|stick|pint|quart|acre|second|in(?=\.))\b"
)
_RATING = regex.compile(r"(?i)\b(?:rat(?:ed?|ing)|scored?|stars?|g[ia]ves? it|got|solid|page|step)\b")
_CONTEST = regex.compile(
    r"(?i)\b(?:w[io]ns?|winning|los[ets]s?|beat|defeat(?:ed)?|victory|dr[ae]w|tied?|lead|led|scored?|"
    r"vote[ds]?|ruling|ruled|decision|record|ended|finished)\b"
)
_QUESTION = regex.compile(r"(?i)\b(?:what is|what's|calculate|compute|subtract|solve|evaluate) $")


def _is_sum(match: Match) -> bool:
    earlier = before(match)
    return bool(
        regex.match(OPERATOR_NEXT, after(match))
        or regex.search(f"{OPERATOR_BEFORE}$", earlier)
        or _QUESTION.search(earlier)
    )


def _fraction(match: Match) -> str:
    whole, top, bottom = match["whole"], match["top"], match["bottom"]
    lead = f"{whole} " if whole else ""
    is_meter = regex.match(r" time\b", after(match))
    if is_meter or (f"{top}/{bottom}" in _PAIRS and not _is_sum(match)):
        return f"{lead}{top} {bottom}"
    measured = _MEASURED.match(after(match))
    is_rating = _RATING.search(sentence(match)) or (not whole and (bottom in ("10", "100") or "." in top))
    if (
        is_rating
        and value(top) <= value(bottom)
        and not (measured or _is_sum(match) or after(match)[:3] == " of")
    ):
        return f"{lead}{top} out of {bottom}"
    if not top.isdecimal() or value(bottom) not in _DENOMINATORS or value(top) >= value(bottom):
        return f"{lead}{top} over {bottom}"
    part = {"2": "half", "4": "quarter"}.get(bottom) or ordinal(int(value(bottom)))
    count = cardinal(int(top))
    if whole:
        count = count if top != "1" else "an" if part[0] == "e" else "a"
        return f"{whole} and {count} {part}{'s' * (top != '1')}"
    said = f"{count} {part}{'s' * (top != '1')}"
    if regex.search(r"(?i)\ban? $", before(match)):
        return said.removeprefix("one ").removesuffix("s")
    if part == "half" and regex.match(r" (?:an?|of|the)\b", after(match)):
        return part
    if measured:
        article = "an" if regex.match(r" (?:inch|in|ounce|oz|hour|hr|h|acre)\b", measured[0]) else "a"
        return f"half {article}" if part == "half" else f"{said} of {article}"
    return said


def _dashed(match: Match) -> str | None:
    """Two numbers with a dash are a range, a score or a subtraction."""
    low, high, suffix = match["low"], match["high"], match["suffix"] or ""
    rises, counts = value(low) < value(high), regex.match(PLURAL_NEXT, after(match))
    if _is_sum(match) and not counts:
        link = "minus"
    elif not suffix and not counts and (low == high or (_CONTEST.search(sentence(match)) and len(high) < 4)):
        link = "" if low == high else "to"
    elif rises or counts or suffix or match["dash"] == "–" or match[0] in _WORKDAYS:
        link = range_link(match)
    else:
        link = "minus" if "−" in match["dash"] else "," if len(match["dash"]) > 1 else ""
    return f"{low}{suffix} {link} {high}".replace(" ,", ",")


def _times(match: Match) -> str:
    is_sum = regex.search(r"=|\b(?:equals|[Ww]hat)|\d ?x ?\d+ is \d|^\W*\d+ ?x ?\d+ is", sentence(match))
    return " times " if is_sum else " by "


def _in_ascii(match: Match) -> str:
    return unicodedata.normalize("NFKC", match[0]).replace("⁄", "/")


_SUFFIX = rf"(?:%|°[CF]?|st|nd|rd|th|[kKMB]|{any_of(sorted(units.NAMES))})"

RULES = [
    Rule(f"[{FRACTIONS}]", _in_ascii),
    Rule(r"(?<=\d/\d+) ?in\b(?<! in)", " inch"),
    Rule(rf"(?<=\d/\d){DASH}(?=\d(?:/\d)? [a-z])", " to "),
    Rule(
        rf"{START}(?:(?P<whole>\d{{1,3}})[- ](?=\d\d?/))?(?P<top>{NUMBER})/(?P<bottom>{NUMBER})"
        rf"(?:ths?|rds?)?{END}",
        _fraction,
    ),
    Rule(rf"{START}\d\d?(?:-\d\d?){{2,}}{END}(?!{OPERATOR_NEXT})", lambda m: m[0].replace("-", " ")),
    Rule(
        rf"{START}(?<!\w-)(?P<low>{SIGNED})(?P<suffix>{_SUFFIX})?(?P<dash>{DASH})(?=(?P<high>{SIGNED})"
        rf"(?:{_SUFFIX}|x)?{END})(?P=high)(?!-\d)",
        _dashed,
    ),
    Rule(rf"{START}{NUMBER}(?::{NUMBER})+{END}", lambda m: m[0].replace(":", " to ")),
    Rule(
        r"(?=[x× ])(?<=\d(?: ?(?:[cm]?m|ft|in))?)(?<!\b0)(?: x |x|(?<=\d{3}) × (?=\d{3,4}\b(?! =)))(?=\d)",
        _times,
    ),
    Rule(
        rf"{START}({NUMBER})(?:x| ×)(?= (?:[a-z]+er|more|less|as|the|zoom|speed|a|per|daily)\b)", r"\1 times"
    ),
]

LAST_RULES = [
    Rule(r"(?<=\d [a-z ]+)/(?=100\b)", " per "),
    Rule(r" ?‰", " per mille"),
    Rule(r"(?<=\d) / (?=\d)", " divided by "),
    Rule(r"(?<![\d)a-z] ?(?<!\w\w ))≈ ?(?=[-−.]?\w)|(?<=[a-z]{2},? )≈ ?", "about "),
    Rule(r"(?<![\w%.])[-−](?=\.?\d)", "minus "),
    Rule(r"(?<![\w.])\.(?=\d)", "0."),
    Rule(r"(?<=[\d%]|illion|thousand)/(?=[a-z]{2})([a-z]+)", lambda m: units.per(m[1])),
    Rule(f"(?<!\\S){any_of(_SIGNS)}(?!\\S)", lambda m: _SIGNS[m[0]]),
    # These need no rewriting, but no phrase may end inside them.
    Rule(
        r"\d\S*(?: [a-z]+)? (?:to|(?<=between \S+ (?:\w+ )?)and|by|in|foot|out of) (?:minus )?\S*\d", r"\g<0>"
    ),
    Rule(r"\d (?:thousand|[mb]illion|trillion)\b", r"\g<0>"),
]
