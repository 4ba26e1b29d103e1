"""Roman numerals. Most of their letters are also words or initials, so the word before them decides."""

import itertools

import regex

from tutti_talker.text.english.numbers import after, before, cardinal, ordinal
from tutti_talker.text.normalizer import Match, Rule, any_of

_VALUES = {"I": 1, "V": 5, "X": 10, "L": 50, "C": 100, "D": 500, "M": 1000}
_NUMERAL = r"(?=[IVXLCDM])M{0,3}(?:C[MD]|D?C{0,3})(?:X[CL]|L?X{0,3})(?:I[XV]|V?I{0,3})(?<=[IVXLCDM])\b"
_SMALL = r"(?=[IVX])X{0,3}(?:I[XV]|V?I{0,3})(?<=[IVX])\b"
_RULERS = (
    "Henry Edward George William Charles James Richard Elizabeth Mary Louis Philip Napoleon Frederick Peter "
    "Wilhelm Nicholas Alexander Ivan Catherine Francis Ferdinand Alfonso Felipe Carlos Gustav Christian Otto "
    "Leopold Joseph John Paul Pius Leo Benedict Gregory Clement Innocent Urban Boniface Julius Constantine "
    "Justinian Ramses Ramesses Thutmose Amenhotep Ptolemy Cleopatra Darius Xerxes Cyrus Mehmed Suleiman "
    "Selim Isabella Margrethe Harald Albert Robert David Emmanuel Maximilian Rama"
)
_LABELS = (
    "War Chapter Part Act Scene Book Volume Section Article Title Phase Stage Type Class Level Grade Tier "
    "Episode Appendix Table Figure Unit Division Category Schedule Amendment Bowl Mark Vatican Apollo Saturn"
)
_RANK = r"\b(?:King|Queen|Pope|Emperor|Empress|Tsar|Czar|Kaiser|Pharaoh|Sultan|Prince|Duke)"
_LABEL = rf"\b(?i:{any_of(_LABELS)}s?)"

LEADS = frozenset(f"{_RULERS} {_LABELS} World".split())
BEGINS = regex.compile(r"(?:WW\w+|[IVXLCDM]{2,}|[VX]|[ivx]{2,})\b|I[.,:;!?]$|I['’]s|I[-–][IVX]")


def _value(numeral: str) -> int:
    values = [_VALUES[letter] for letter in numeral.upper()]
    return sum(-this if this < then else this for this, then in itertools.pairwise([*values, 0]))


def _is_pronoun(match: Match) -> bool:
    """As in "I told Henry I would come" and "the part I like"."""
    name, following = match["name"], after(match)
    if match["numeral"] != "I" or regex.match(r"$|[,.;:!?]|['’]s| (?:of|and|is|has|–)\b", following):
        return False
    if name.islower():
        return not regex.match(r" (?:diabetes|error|trial|cancer|clinical)", following)
    if regex.match(r"['’]| (?:am|have|think|need|want|love|know)\b", following):
        return True
    if name in _LABELS.split() and name != "Mark":
        return False
    return not regex.search(rf"(?:^|[,.!?] |(?:{_RANK}|\b(?i:of|by|under|when|and)) )$", before(match))


def _ruler(match: Match) -> str | None:
    is_initial = len(match["numeral"]) == 1 and regex.match(
        r"\. (?!The|He|She|It|His|Her)\p{Lu}", after(match)
    )
    if _is_pronoun(match) or is_initial:
        return None
    return f"{match['name']} the {ordinal(_value(match['numeral']))}"


def _labelled(match: Match) -> str | None:
    numeral = match["numeral"]
    # These are more often letters: "Appendix C", "Class D", "type X".
    if _is_pronoun(match) or regex.fullmatch(r"[LCDM]|\w*[CDM]\w*", numeral):
        return None
    if numeral in ("X", "XL") and match["name"] not in (
        "Chapter",
        "Part",
        "Book",
        "Title",
        "Article",
        "Bowl",
    ):
        return None
    return f"{match['lead']}{cardinal(_value(numeral))}"


RULES = [
    Rule(r"\bWW(II?I?|[123])\b", lambda m: f"World War {cardinal(int(m[1]) if m[1] < 'I' else len(m[1]))}"),
    Rule(
        rf"(?=[IVX])(?<={_LABEL} )({_SMALL})[-–]({_SMALL})",
        lambda m: f"{cardinal(_value(m[1]))} to {cardinal(_value(m[2]))}",
    ),
    Rule(rf"\b(?P<name>{any_of(_RULERS)}|(?<={_RANK} )\p{{Lu}}\w+) (?P<numeral>{_SMALL})(?!-)", _ruler),
    Rule(
        rf"(?P<lead>(?:World )?(?P<name>{_LABEL}) )(?P<numeral>{_NUMERAL})"
        rf"|(?P<lead>)(?=[IVXL])(?<=(?P<name>{_LABEL}) )"
        rf"(?P<numeral>{_NUMERAL})",
        _labelled,
    ),
    # An heir, or a ruler whose name is not listed.
    Rule(
        rf"\b(?=I)(?<=(?:{any_of(_RULERS)} (?:\p{{Lu}}\. )?\p{{Lu}}\w+|{_RANK} \p{{Lu}}\w+) )(?:III?|IV)\b",
        lambda m: f"the {ordinal(_value(m[0]))}",
    ),
    Rule(rf"\b(?=[IV])(?<={_RANK} \p{{Lu}}\w+ ){_SMALL}(?<!\bI)", lambda m: f"the {ordinal(_value(m[0]))}"),
    # After a title, as in "Rocky IV", or as the number of a heading.
    Rule(
        r"\b(?:IV|VI|XI|XX)\b(?:(?<=(?<!^|[.!?] )\b\p{Lu}\p{Ll}+ \w+)|(?<=\p{Ll}{3} \w+)(?<=\b\p{Lu}\w+ \w+)"
        r"(?! (?:fluid|drip|line|bag|therapy|antibiotic))|(?<=^\w+)(?=\.))|^[IV](?=\.$)",
        lambda m: cardinal(_value(m[0])),
    ),
    Rule(r"\bIV\b", "I-V"),
    # These are nothing but numerals.
    Rule(
        rf"(?<![\w/-])(?!(?:VI|XI|XXX?)\b)(?:(?=\w\w){_SMALL}|(?=\w{{4}}){_NUMERAL}|(?:iii?|iv|viii?|ix)\b)",
        lambda m: cardinal(_value(m[0])),
    ),
]
