"""Dates, times of day, years and decades."""

import calendar

import regex

from tutti_talker.text.english.abbreviations import DOT
from tutti_talker.text.english.numbers import (
    DASH,
    END,
    MEASURE_NEXT,
    OPERATOR_BEFORE,
    OPERATOR_NEXT,
    PLURAL_NEXT,
    START,
    after,
    before,
    cardinal,
    digits,
    in_pairs,
    ordinal,
    range_link,
    sentence,
    two_digits,
)
from tutti_talker.text.normalizer import JOIN, Match, Rule, any_of, table

MONTHS = table(
    "January Jan=January; February Feb=February; March Mar=March; April Apr=April; May=May; June Jun=June;"
    "July Jul=July; August Aug=August; September Sep Sept=September; October Oct=October;"
    "November Nov=November; December Dec=December"
)
_WEEKDAYS = table(
    "Monday Mon=Monday; Tuesday Tue Tues=Tuesday; Wednesday Wed=Wednesday; Thursday Thu Thur Thurs=Thursday;"
    "Friday Fri=Friday; Saturday Sat=Saturday; Sunday Sun=Sunday"
)
NAMES = MONTHS | _WEEKDAYS
SHORT_NAMES = frozenset(short for short, name in NAMES.items() if short != name)
_MONTH_NAMES = list(dict.fromkeys(MONTHS.values()))

_MONTH = rf"(?P<month>{any_of(MONTHS)})\b(?:(?<!May|\w{{5}}|June|July){DOT})?"
_NAME = rf"({any_of(NAMES)})\b(?:(?<!May|\w{{5}}|June|July){DOT})?"
_DAY = r"(?:3[01]|[12]\d|0?[1-9])"
_TH = r"(?:st|nd|rd|th)?"
_DAYS = rf"(?P<day>{_DAY}){_TH}(?:(?:{DASH}| to )(?P<last>{_DAY}){_TH}(?! ?[apAP]\.?[mM]))?"
_YEAR = r"(?:1\d|20)\d\d"
_AND_YEAR = rf"(?:,? (?P<year>{_YEAR}){END}(?!{MEASURE_NEXT}))?"
_HALF_DAY = r"(?:[ap]\.m\b|[AP]\.M\b|[ap]m\b|[AP]M\b)"
_CLOCK = r"(?:2[0-4]|[01]?\d)"
_ERA = r" ?(?:BCE?|AD|CE|B\.C|A\.D)\b"
_SCRIPTURE = any_of(
    "Genesis Exodus Psalm Psalms Proverbs Isaiah Matthew Luke Acts Romans Corinthians Ephesians Philippians "
    "Hebrews Revelation Quran Surah"
)
_YEAR_CUE = regex.compile(
    rf"\b(?:(?i:in|since|until|till|before|after|during|year|circa|from|by|between|early|late|mid|born|died|"
    rf"established|founded|spring|summer|fall|autumn|winter)[- ]|AD |back to |dates to |"
    rf"(?:\p{{Lu}}\w+|class|summer|end) of |"
    rf"{_YEAR},? (?:and |or |to )?)$"
)
_DECADE_CUE = regex.compile(
    r"(?i)\b(?:the|early|mid|late|low|high|upper|my|your|his|her|their|our|"
    r"\d0['’]?s,?(?: and| or| to)?)[- ]$"
)
_QUANTITY_CUE = regex.compile(
    r"(?i)\b(?:about|over|under|nearly|approximately|roughly|than|least|most|only|exactly|total|totals|"
    r"number|port|(?:answer|result|sum|total|value|product|score) (?:is|of|was)):? $|≈ ?$"
)


def _year(text: str) -> str:
    is_early_in_millennium = text[1:3] == "00" and text[3] != "0"
    return (
        f"{cardinal(int(text[0]))} thousand {cardinal(int(text[3]))}"
        if is_early_in_millennium
        else in_pairs(text)
    )


def _days(match: Match) -> str:
    return " to ".join(ordinal(int(day)) for day in (match["day"], match["last"]) if day)


def _and_year(year: str | None) -> str:
    return f", {_year(year) if len(year) == 4 else two_digits(year)}" if year else ""


def _month_first(match: Match) -> str:
    return f"{MONTHS[match['month']]} {_days(match)}{_and_year(match['year'])}"


def _day_first(match: Match) -> str:
    article = "" if before(match).lower().endswith("the ") else "the "
    return f"{article}{_days(match)} of {MONTHS[match['month']]}{_and_year(match['year'])}"


def _is_date(month: int, day: int) -> bool:
    return 1 <= month <= 12 and 1 <= day <= calendar.monthrange(2000, month)[1]


def _numeric(match: Match) -> str | None:
    """The month is first, as in the US, unless it cannot be or the date has dots."""
    month, day = int(match["month"]), int(match["day"])
    if month > 12 or regex.match(r"\d\d?\.", match[0]):
        month, day = day, month
    if not _is_date(month, day):
        return None
    return f"{_MONTH_NAMES[month - 1]} {ordinal(day)}{_and_year(match['year'])}"


def _expiry(match: Match) -> str | None:
    """ "Twelve twenty-six" is right both for a card's month and year, and for a month and day."""
    if match[1][0] != "0" and not regex.search(
        r"(?i)\b(?:exp\w*y|expir\w+|valid|card|thru)\b", sentence(match)
    ):
        return None
    return f"{two_digits(match[1]) if match[1][0] == '0' else cardinal(int(match[1]))} {two_digits(match[2])}"


def _time(match: Match) -> str | None:
    hour, minute, second, half = int(match["hour"]), match["minute"] or "00", match["second"], match["half"]
    if regex.search(r"(?i)\b(?:ratios?|scale|odds|dilut\w+)\b", sentence(match)) and not half:
        return None
    if second and not half and not regex.search(r"(?i)\b(?:at|is|until|by) $|, $", before(match)):
        parts = zip((hour, int(minute), int(second)), ("hour", "minute", "second"), strict=True)
        return " ".join(f"{count} {unit}{'s' * (count != 1)}" for count, unit in parts if count) or "zero"
    said = cardinal(hour)
    if minute != "00":
        said += f" {two_digits(minute)}"
    elif not half:
        said = "midnight" if hour in (0, 24) else f"{said} hundred" if hour > 12 else f"{said} o'clock"
    if second and second != "00":
        said += f" and {int(second)} second{'s' * (second != '01')}"
    # With its dots, which may also end the sentence, it is left for the segmenter.
    return f"{said} {half if '.' in half else half.upper()}" if half else said


def _years(match: Match) -> str | None:
    first, last = match[1], match[2]
    is_round = first.endswith("00") and last.endswith("00") and not _YEAR_CUE.search(before(match))
    if is_round or int(last) <= int(first[-len(last) :]):
        return None
    link = range_link(match)
    return f"{_year(first)} {link} {_year(last) if len(last) == 4 else two_digits(last)}"


def _decade(match: Match) -> str | None:
    number = match[1]
    is_decade = _DECADE_CUE.search(before(match)) or regex.match(
        r" (?:music|kids|style|rock|pop)", after(match)
    )
    if len(number) == 2 and not is_decade:
        return None
    said = _year(number) if len(number) == 4 else cardinal(int(number))
    return f"{said[:-1]}ies" if said.endswith("y") else f"{said}s"


def _lone_year(match: Match) -> str | None:
    """Four digits are a year or a quantity. The words around them decide, and then how usual a year it is."""
    number, earlier, later = int(match[0]), before(match), after(match)
    is_round, counts = number % 50 == 0 and number != 2050, regex.match(PLURAL_NEXT, later)
    if regex.match(_ERA, later):
        is_year = True
    elif _QUANTITY_CUE.search(earlier):
        is_year = False
    elif earlier.lower().endswith("around "):
        is_year = not counts
    elif _YEAR_CUE.search(earlier):
        is_year = not (counts and is_round)
    elif regex.search(r"(?i)\b(?:the|a|its|his|her|their) $", earlier):
        is_year = number > 1100 and not (counts and (is_round or number < 1900))
    elif number > 1900 and number != 2048:
        is_year = not (
            counts and (is_round or regex.search(r"\b(?:has|have|had|are|were|with|sold|\w+ed) $", earlier))
        )
    else:
        is_year = not (counts or is_round) and bool(
            regex.search(r"(?:^|\b\p{Lu}\w+ (?:, )?|\bof )$", earlier)
        )
        is_year &= number > 1030
    return _year(match[0]) if is_year else None


def _with_month_name(match: Match) -> str | None:
    day, month = int(match["day"]), int(match["month"])
    if not _is_date(month, day):
        return None
    return (
        f"{day}-{_MONTH_NAMES[month - 1]}-{match['year']}"
        if match["year"]
        else f"{day} {_MONTH_NAMES[month - 1]}"
    )


# Without a year, two numbers are a date only after a word such as "on".
_ON = rf"(?=\d)(?<=\b(?i:on|due|until|dated|{any_of(_WEEKDAYS)},?) )(?!9/11|24/7|1/[234]\b)"
_NO_YEAR = rf"(?P<year>){END}(?! of|{PLURAL_NEXT})"

# For British voices. These come first, and write a date so that the other rules cannot mistake it.
DAY_FIRST_RULES = [
    Rule(
        rf"{START}(?P<day>\d\d?)([-/])(?P<month>\d\d?)\2(?P<year>{_YEAR}|(?<=/)\d\d){END}", _with_month_name
    ),
    Rule(rf"{_ON}(?P<day>\d\d?)/(?P<month>\d\d?){_NO_YEAR}", _with_month_name),
]

RULES = [
    Rule(
        r"(?<=\d{4}-\d\d-\d\d)T(\d\d:\d\d(?::\d\d)?)(?:\.\d+)?(Z?)",
        lambda m: f" at {m[1]}{' UTC' * bool(m[2])}",
    ),
    Rule(rf"{START}(?P<year>\d{{4}})([-/])(?P<month>\d\d?)\2(?P<day>\d\d?){END}", _numeric),
    Rule(
        rf"{START}(?P<month>\d\d?)([-/.])(?P<day>\d\d?)\2(?P<year>{_YEAR}|(?<=/)\d\d){END}",
        _numeric,
    ),
    Rule(rf"{_ON}(?P<month>\d\d?)/(?P<day>\d\d?){_NO_YEAR}", _numeric),
    Rule(rf"{START}(?P<day>{_DAY})(?P<last>)-{_MONTH}-(?P<year>{_YEAR}|\d\d){END}", _day_first),
    Rule(
        rf"{START}(0[1-9]|1[0-2])/((?:19|20)\d\d){END}(?!{OPERATOR_NEXT})",
        lambda m: f"{_MONTH_NAMES[int(m[1]) - 1]} {_year(m[2])}",
    ),
    Rule(rf"{START}(0?[1-9]|1[0-2])/([0-4]\d){END}(?!{PLURAL_NEXT}|{OPERATOR_NEXT})", _expiry),
    Rule(
        rf"(?=\d)(?<=\b{_SCRIPTURE} )(\d+):(\d+)(?:[-–](\d+))?{END}(?! ?{_HALF_DAY})",
        lambda m: f"{m[1]}, {m[2]}" + (f" to {m[3]}" if m[3] else ""),
    ),
    # The time of a race.
    Rule(
        rf"{START}(\d\d?):([0-5]\d)\.(\d\d?){END}",
        lambda m: f"{m[1]} {two_digits(m[2])} point {digits(m[3])}",
    ),
    # The dash between two times or two dates.
    Rule(
        rf"(?=[-–− ])(?<=\d ?{_HALF_DAY}\.?|\d:\d\d){DASH}(?=\d\d?(?::\d\d| ?{_HALF_DAY})|noon|midnight)",
        " to ",
    ),
    Rule(rf"(?=[-–− ])(?<={START}\d\d?){DASH}(?=\d\d?(?::\d\d)? ?{_HALF_DAY})", " to "),
    Rule(rf"(?=[-–− ])(?<=\b{any_of(MONTHS)}\.? \d+{_TH}){DASH}(?={any_of(MONTHS)}\.? \d)", " to "),
    Rule(rf"\b{_NAME}{DASH}{_NAME}", lambda m: f"{NAMES[m[1]]} to {NAMES[m[2]]}"),
    Rule(
        rf"{START}(?<!\b{any_of(MONTHS)}\.? |(?i:chapter|page|number|top|all|age) ){_DAYS}(?: of)? {_MONTH}"
        rf"(?! \d\d?\b(?!:)){_AND_YEAR}",
        _day_first,
    ),
    Rule(rf"\b{_MONTH} {_DAYS}{END}(?!{MEASURE_NEXT}| people){_AND_YEAR}", _month_first),
    Rule(rf"\b{_MONTH},? (?P<year>{_YEAR}){END}", lambda m: f"{MONTHS[m['month']]} {_year(m['year'])}"),
    # "Sun", "Sat" and "Wed" are also words.
    Rule(
        rf"\b(?:(Mon|Tues?|Thu|Thurs?|Fri)\b(?! \p{{Lu}}\p{{Ll}}+(?<!{any_of(MONTHS)}))"
        rf"|(?<!(?i:the) )(Wed|Sat|Sun)\b(?=\.?[,:]? (?:\d|{any_of(MONTHS)})|/)"
        rf"|(?<=(?:Mon|Tue|Wed|Fri|Sat|day)\.?(?:,? (?:and |to |& )?|/))(Wed|Sat|Sun)\b"
        rf"|(Feb|Apr|Aug|Sept?|Oct|Nov|Dec)\b){DOT}",
        lambda m: NAMES[m[1] or m[2] or m[3] or m[4]],
    ),
    Rule(
        rf"{START}(?P<hour>{_CLOCK})(?:(?::|\.(?=\d\d ?{_HALF_DAY}))(?P<minute>[0-5]\d)"
        rf"(?::(?P<second>[0-5]\d))?"
        rf"(?: ?(?P<half>{_HALF_DAY})|{END})| ?(?P<half>{_HALF_DAY}))(?: o['’]clock)?",
        _time,
    ),
    Rule(
        rf"{START}(?<!{OPERATOR_BEFORE})({_YEAR})(?:{DASH}| to |/)({_YEAR}|(?<!to )\d\d){END}"
        rf"(?!{MEASURE_NEXT}|{OPERATOR_NEXT}|[-–]\d| [kmc]?[mgWl]\b| kcal)",
        _years,
    ),
    Rule(r"\b1(0|00|,?000)s(?= of\b)", lambda m: {"0": "tens", "00": "hundreds"}.get(m[1], "thousands")),
    Rule(r"\bFY ?(20\d\d)\b", lambda m: f"F-Y {_year(m[1])}"),
    Rule(rf"(?<=\d0s){DASH}(?=\d+0s)", " to "),
    Rule(rf"{START}((?:1\d|20)\d0|[1-9]0)['’]?s\b", _decade),
]

# These come after the rules for ranges and units. A number that one of those has read is next to a JOIN.
YEAR_RULES = [
    Rule(
        rf"{START}(?<!{OPERATOR_BEFORE}|(?<!circa|established){JOIN}|(?<!\w)-){_YEAR}{END}"
        rf"(?!{JOIN}|-\d|{MEASURE_NEXT}|{OPERATOR_NEXT})",
        _lone_year,
    ),
    Rule(r"(?<=[a-z\d] )AD\b|\bAD(?= [a-z\d])", "A-D"),
]
