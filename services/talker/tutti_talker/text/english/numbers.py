"""The ways to say a number, and the patterns that the rules share."""

import regex

from tutti_talker.text.normalizer import Match, any_of

NUMBER = r"(?:\d+(?:,\d{3}|,\d\d(?=,\d\d))*(?:\.\d+)?|\.\d+)"
# Not in the middle of a word or of a longer number.
START = r"(?<![\w.]|\d[,:/])"
END = r"(?!\w|[.,:/]\d)"
DASH = r"(?: ?[-–−] ?)"
SIGNED = rf"(?:(?<![\w%°])[-−])?{NUMBER}"

# Words that cannot be the noun that a number counts or describes.
FUNCTION_WORD = any_of(
    "a an the and or but nor so as at by for from in into of off on onto out over per plus minus times to up "
    "with within without is are was were be been has have had does do did will would can could should may "
    "might must that which who when where while if than then this these those his her its their our your my "
    "it he she they we you each every more less extra back now today yesterday tomorrow only just alone ago "
    "away long wide tall high deep thick apart north south east west after before since until because versus "
    "towards always sometimes perhaps goes gets buys covers makes means seems includes equals marks remains"
)
_MEASURE = any_of(
    "step time year month week day hour minute second mile meter metre kilometer kilometre foot inch yard "
    "acre gram kilogram pound ton liter litre calorie watt volt degree dollar euro word page line row token "
    "item unit point pixel byte bit character sample iteration epoch piece vote employee"
)
# After a number, these make it a quantity: surely, and probably.
MEASURE_NEXT = rf"(?:[- ](?:{_MEASURE}s?|feet|inches|square|percent|million|billion)\b|%)"
PLURAL_NEXT = rf"(?:{MEASURE_NEXT}| (?!{FUNCTION_WORD}\b)(?:[a-z]+[^\Wsu]s|people|men|women|children)\b)"
OPERATOR_BEFORE = r"(?:[+×÷=−≤≥<>^]|\b(?:plus|minus|times|equals|(?:divided|multiplied) by)) ?"
OPERATOR_NEXT = r" ?(?:[×÷=≤≥<>^²³]|[+−] ?\d|(?:plus|minus|equals|divided|multiplied)\b)"

_SMALL = (  # noqa: SIM905
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    "seventeen eighteen nineteen"
).split()
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety".split()  # noqa: SIM905
_IRREGULAR = {"one": "first", "two": "second", "three": "third", "five": "fifth", "eight": "eighth"}
_IRREGULAR |= {"nine": "ninth", "twelve": "twelfth"}


def cardinal(number: int) -> str:
    """In words below 100, and otherwise in digits."""
    if number < 20 or number > 99:
        return _SMALL[number] if number < 20 else str(number)
    tens, ones = divmod(number, 10)
    return _TENS[tens - 2] + (f"-{_SMALL[ones]}" if ones else "")


def ordinal(number: int) -> str:
    """For a number below 100."""
    tens, dash, last = cardinal(number).rpartition("-")
    return tens + dash + _IRREGULAR.get(last, f"{last[:-1]}ieth" if last.endswith("y") else f"{last}th")


def digits(text: str) -> str:
    return " ".join(_SMALL[int(char)] for char in text if char.isdecimal())


def two_digits(text: str) -> str:
    """The second half of a year or a time: "oh five", "thirty"."""
    return f"oh {digits(text[1])}" if text[0] == "0" else cardinal(int(text))


def in_pairs(text: str) -> str:
    """Three or four digits, as a year or a room is said: "nineteen oh five", "three twelve"."""
    head, tail = int(text[:-2]), text[-2:]
    if text.endswith("000"):
        return f"{cardinal(head // 10)} thousand"
    return f"{cardinal(head)} {'hundred' if tail == '00' else two_digits(tail)}"


def value(number: str) -> float:
    return float(number.replace(",", "").replace("−", "-"))


def before(match: Match) -> str:
    """The text before the match, with single plain spaces."""
    return " ".join(f"{match.string[: match.start()]}|".split())[:-1]


def sentence(match: Match) -> str:
    """As much of the match's sentence as is known."""
    *_, start = regex.split(r"[.!?] (?=\p{Lu})", before(match))
    return f"{start}{match[0]}{after(match)}"


def range_link(match: Match) -> str:
    return "and" if before(match).lower().endswith("between ") else "to"


def after(match: Match) -> str:
    return " ".join(f"|{match.string[match.end() :]}".split())[1:]
