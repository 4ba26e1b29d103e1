"""Numbers that name something and count nothing: phone numbers, codes, rooms, versions."""

import regex

from tutti_talker.text.english import units
from tutti_talker.text.english.numbers import (
    END,
    MEASURE_NEXT,
    OPERATOR_BEFORE,
    OPERATOR_NEXT,
    PLURAL_NEXT,
    START,
    after,
    before,
    digits,
    in_pairs,
    sentence,
    two_digits,
)
from tutti_talker.text.normalizer import Match, Rule, any_of

_CALL = (
    r"(?:call|dial|text|phone|ring|reach(?= [a-z])|contact)(?:s|ed|led|ing|ling)?"
    r"(?: (?:us|me|him|her|them))?(?: at| on| (?-i:[A-Z]+) to)?"
)
_CODE = any_of(
    "zip postcode pin code passcode password otp cvv cvc extension id isbn phone telephone fax mobile "
    "hotline helpline lifeline combination cell"
)
_NUMBERED = any_of(
    "account order tracking confirmation reference serial ticket invoice card routing policy case booking "
    "security model part license passport emergency"
)
_CODE_BEFORE = (
    rf"\b(?i:(?:{_CODE}|{_NUMBERED}(?= (?:number|no\.|#))|(?:my|your|our|his|her) number|"
    rf"(?:ending|ends) (?:in|with))(?: (?:number|no\.|is|was|at))*):? #?"
)
_PLACE = any_of(
    "room flight suite apartment gate route highway interstate bus error status http boeing porsche"
)
_PLACE_BEFORE = rf"\b(?i:{_PLACE}(?: (?:number|code|is))*):? #?(?:[A-Z]{{1,3}} ?)?"
_VERSIONED = any_of(
    "version release python ios ipados macos android ubuntu debian node node.js java ruby php perl go rust "
    "linux kernel cuda pytorch torch tensorflow django react kubernetes postgresql section chapter figure"
)
_STREET = any_of("Street Avenue Road Drive Lane Boulevard Court Place Way Parkway Highway Terrace Broadway")
_GROUPS = rf"(?>(?:\d{{3,16}}|\d\d(?=-\d\d-))(?:[- ]\d{{2,8}}){{0,4}}){END}"
_NO_QUANTITY = rf"(?!{PLURAL_NEXT}|{OPERATOR_NEXT})"
_CODE_CUE = regex.compile(r"(?i)\b(?:(?:pass|zip ?)?code|pin|otp|password|verif\w+|enter|type in)\b")
_CODE_FOLLOWS = regex.compile(r"(?i)(?:\b(?:is|was|enter|in|use)|:) $")
_RANGE_CUE = regex.compile(
    r"(?i)\b(?:\w+[^\Wsuia]s|page|from|between|of|range|about|around|AD|what is|calculate|solve|"
    r"w[io]n|lost|beat|voted?|passed|scored?)\b:? $"
)
_AFTER_QUANTITY = {*units.NAMES, "AD", "BC", "BCE", "CE"} - {"in"}


def _groups(text: str) -> str:
    """Digit by digit, with a pause after each group."""
    groups = regex.findall(r"\d+", text)
    if len(groups) == 1 and len(groups[0]) == 10:
        groups = [groups[0][:3], groups[0][3:6], groups[0][6:]]
    said = (in_pairs(group) if group == "800" and len(groups) > 2 else digits(group) for group in groups)
    return "plus " * text.startswith("+") + ", ".join(said)


def _read_groups(match: Match) -> str:
    return _groups(match[0])


def _code(match: Match) -> str | None:
    """Such as 482913 or 482-913, with no word like "code" just before it."""
    low, _, high = match[0].partition("-")
    earlier, later = before(match), after(match)
    if match[0].endswith("000") or next(iter(regex.findall(r"^ ?([\w°]+)", later)), "") in _AFTER_QUANTITY:
        return None
    is_named = _CODE_CUE.search(sentence(match)) and (high or _CODE_FOLLOWS.search(earlier))
    if is_named or regex.match(r" [ia]s your\b", later):
        return _groups(match[0])
    # A range rises, and has round ends or ends that are close.
    is_range = not high or low[-1] in "05" or high[-1] == "0" or 0 <= int(high) - int(low) < 100
    return None if is_range or _RANGE_CUE.search(earlier) else _groups(match[0])


def _mixed(match: Match) -> str:
    return " ".join(digits(run) or run for run in regex.findall(r"\d+|\D+", match[0]))


def _version(text: str) -> str:
    parts = (two_digits(part) if regex.fullmatch(r"0\d", part) else part for part in text.split("."))
    return " point ".join(parts)


def _address(match: Match) -> str:
    parts = (digits(part) if len(part) > 2 else part for part in match[1].split("."))
    return " dot ".join(parts) + (f", port {digits(match[2])}" if match[2] else "")


def _with_v(match: Match) -> str:
    return "version " * (not before(match).lower().endswith("version ")) + _version(match[1])


RULES = [
    Rule(rf"{START}(?<![\d+] )\+\d{{1,3}}(?:[-. ]\d{{1,8}}){{2,5}}{END}(?<=(?:\d[-. ]?){{8}})", _read_groups),
    Rule(rf"{START}(?<![\d+] )\+\d{{10,14}}{END}", _read_groups),
    Rule(rf"{START}(?:1[-. ])?\d{{3}}[-. ]\d{{3}}[-.]\d{{4}}{END}", _read_groups),
    Rule(rf"{START}(?!\d+0 \d+0 )[2-9]\d\d [2-9]\d\d \d{{4}}{END}(?! \d){_NO_QUANTITY}", _read_groups),
    Rule(rf"{START}1-8\d\d(?=-[A-Z\d]{{3}})", lambda m: f"one, {in_pairs(m[0][2:])}"),
    # Social security, card and national phone numbers, and ISBNs.
    Rule(
        rf"{START}(?:\d{{3}}-\d\d-\d{{4}}|(?!(?:19|20)\d\d.(?:19|20))\d{{4}}(?:[- ]\d{{4}}){{3}}"
        rf"|0\d{{2,4}}(?:[- ]\d{{3,6}}){{1,3}}|97[89](?:-\d{{1,10}}){{1,4}}(?<=[\d-]{{14}})"
        rf"|555-\d{{4}}|\d{{3}}-0\d{{3}}|\d{{5}}-\d{{3}}[1-9]){END}",
        _read_groups,
    ),
    Rule(
        rf"(?=\d)(?<={_PLACE_BEFORE})[1-9]\d{{2,3}}(?=[A-Z]?{END})(?![-–]\d|{MEASURE_NEXT})",
        lambda m: " " * before(m)[-1].isalpha() + in_pairs(m[0]) + " " * m.string[m.end() :][:1].isalpha(),
    ),
    Rule(rf"(?=\d)(?<={_CODE_BEFORE}){_GROUPS}(?!{MEASURE_NEXT})", _read_groups),
    Rule(rf"(?=\d)(?<=\b(?i:{_CALL}):? ){_GROUPS}{_NO_QUANTITY}", _read_groups),
    Rule(
        rf"(?=\d)(?<=\b(?i:{_CALL}):? [^.]+ or )(?:9[89][89]|11[12]|[2-8]11){END}{_NO_QUANTITY}", _read_groups
    ),
    Rule(rf"(?=\d)(?<=\b(?i:{_NUMBERED}) )\d{{5,16}}{END}{_NO_QUANTITY}", _read_groups),
    Rule(rf"#\d{{5,16}}{END}", lambda m: "number " * ("number" not in before(m)[-8:]) + digits(m[0])),
    Rule(r"\b40([13]) ?([kb])\b", lambda m: f"four oh {digits(m[1])} {m[2].upper()}"),
    # ZIP codes, as in "Reno, NV 89501" and "in Reno 89501".
    Rule(
        rf"(?=\d)(?:(?<=\p{{Ll}},? [A-Z]{{2}} )|(?<=[\w,] \p{{Lu}}\p{{Ll}}+ )(?!\d\d000))"
        rf"\d{{5}}(?:-\d{{4}})?{END}{_NO_QUANTITY}",
        _read_groups,
    ),
    Rule(
        rf"{START}(?<!{OPERATOR_BEFORE}|\p{{Sc}}|-)(?:\d{{5,8}}|\d{{3}}-(?:\d{{3}}|(?![12])\d{{4}})){END}"
        rf"(?![-–]\d){_NO_QUANTITY}",
        _code,
    ),
    Rule(
        rf"{START}[1-9]\d{{2,3}}(?=(?: \p{{Lu}}[\w.]*| \d+[a-z]{{2}}){{0,3}} {_STREET}\b)",
        lambda m: None if regex.match(r"19|20", m[0][:-2]) else in_pairs(m[0]),
    ),
    Rule(r"\b0x\p{AHex}{4,}\b|\b(?=\w{6})[A-Z]*(?:\d+[A-Z]{2,})+\d{2,}[A-Z\d]*\b", _mixed),
    Rule(rf"{START}(?<!{OPERATOR_BEFORE}|\p{{Sc}})911{END}(?!{MEASURE_NEXT}|{OPERATOR_NEXT})", _read_groups),
    # A quantity of this size would have commas, or be round.
    Rule(rf"{START}(?<!{OPERATOR_BEFORE}|\p{{Sc}})\d{{10,20}}(?<!000){END}{_NO_QUANTITY}", _read_groups),
    Rule(r"(?<=\b(?!FY)[A-Z]{2})[1-9]\d{3}\b", lambda m: f" {in_pairs(m[0])}"),
    Rule(r"(?<=\b[A-Z]{1,4}-?)\d{5,20}\b", lambda m: f" {digits(m[0])}"),
    Rule(r"#(?=\d{1,4}\b)(?<!(?i:number) #)", "number "),
    Rule(r"#(?=[a-z]{3,5} )(?<=(?:^| )#)|(?<=(?i:number) )#", ""),
    Rule(rf"{START}((?:\d{{1,3}}\.){{3}}\d{{1,3}})(?::(\d{{2,5}}))?(?!\w|\.\d)", _address),
    Rule(r"\b(?:v|V(?=\d+\.\d))(\d+(?:\.(?:\d+|x))*)\b", _with_v),
    Rule(
        rf"{START}(?!\d\d?\.\d\d?\.\d{{4}}\b)\d+(?:(?:\.\d+){{2,}}|(?:\.\d+)*\.x)\b", lambda m: _version(m[0])
    ),
    Rule(
        rf"(?=\d)(?<=\b(?!go )(?i:{_VERSIONED}) (?:[\d.]+,? (?:and |or |to )?)*)\d+\.\d+{END}"
        rf"(?!{MEASURE_NEXT})",
        lambda m: _version(m[0]),
    ),
]
