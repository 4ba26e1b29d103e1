"""Units of measure after a number."""

import regex

from tutti_talker.text.english.numbers import FUNCTION_WORD, NUMBER, PLURAL_NEXT, START, after, before
from tutti_talker.text.normalizer import Match, Rule, any_of, table

_UNITS = table(
    "km=kilometer; m=meter; cm=centimeter; mm=millimeter; μm=micrometer; nm=nanometer; mi=mile; yd yds=yard;"
    "ft=foot; in=inch; ha=hectare; sqft=square foot; sqm=square meter; kg kgs Kg=kilogram; g=gram;"
    "mg=milligram; μg mcg=microgram; lb lbs=pound; oz=ounce; L l=liter; ml mL=milliliter; dL dl=deciliter;"
    "gal=gallon; qt=quart; tsp tsps=teaspoon; tbsp Tbsp tbsps=tablespoon; h hr hrs=hour; min mins=minute;"
    "s sec secs=second; ms=millisecond; μs=microsecond; ns=nanosecond; yr yrs=year; mo mos=month;"
    " wk wks=week;"
    "mph MPH=mile per hour; kph kmh=kilometer per hour; mpg MPG=mile per gallon;"
    " rpm RPM=revolution per minute;"
    "bpm BPM=beat per minute; fps FPS=frame per second; wpm=word per minute; ppm=part per million; kn=knot;"
    "Hz=hertz; kHz=kilohertz; MHz=megahertz; GHz=gigahertz; KB kB=kilobyte; MB=megabyte; GB=gigabyte;"
    "TB=terabyte; PB=petabyte; KiB=kibibyte; MiB=mebibyte; GiB=gibibyte; TiB=tebibyte; Mb=megabit;"
    " Gb=gigabit;"
    "kbps Kbps=kilobit per second; Mbps=megabit per second; Gbps=gigabit per second; px=pixel; MP=megapixel;"
    "W=watt; mW=milliwatt; kW=kilowatt; MW=megawatt; GW=gigawatt; Wh=watt hour; kWh=kilowatt hour; V=volt;"
    "MWh=megawatt hour; GWh=gigawatt hour; TWh=terawatt hour; mV=millivolt; kV=kilovolt; A=amp; mA=milliamp;"
    "mAh=milliamp hour; Ah=amp hour; Ω=ohm; J=joule; kJ=kilojoule; cal=calorie; kcal=kilocalorie; N=newton;"
    "Nm=newton meter; eV=electron volt; hp=horsepower; Pa=pascal; kPa=kilopascal; hPa=hectopascal; K=kelvin;"
    "MPa=megapascal; atm=atmosphere; psi=pound per square inch; mmHg=millimeter of mercury; dB=decibel;"
    "mol=mole; mmol=millimole; pts=point; pcs=piece; °=degree; °C=degree Celsius; °F=degree Fahrenheit;"
    "°N=degree north; °S=degree south; °E=degree east; °W=degree west"
)
_PLURALS = table("foot=feet; inch=inches; penny=pence; paisa=paise; real=reais; krona=kronor")
_SAME_IN_PLURAL = regex.compile(r".*hertz|horsepower|kelvin|yen|yuan|won|rand|dong|naira|baht|lira|bitcoin")
_SCALES = table("k K=thousand; m M=million; B bn=billion; T=trillion")
_POWERS = {"²": "square ", "³": "cubic ", "2": "square ", "3": "cubic ", None: ""}

# A unit may be followed by a power, as its own word.
NAMES = frozenset(
    {*_UNITS, *(f"{unit}/{time}" for unit in ("m", "km", "ft") for time in "sh"), "kg/m", "g/cm"}
)
_MAY_HAVE_DOT = "ft in lb lbs oz tsp tbsp Tbsp hr hrs min mins sec sq fl mi yd gal"
DOTTED = frozenset(f"{unit}." for unit in _MAY_HAVE_DOT.split())

_DESCRIBES = regex.compile(
    r"\b(?:an?|the|this|your|my|his|our|their|its|each|every)"
    r"(?: (?:new|free|flat|small|large|big|huge|massive|single|standard|monthly|annual|one-time))? "
    r"(?:[\d.,]+ to )?$",
    regex.IGNORECASE,
)
_NOUN = regex.compile(rf"-[a-z]| (?!{FUNCTION_WORD}\b|I\b|[a-z]+(?:ed|ly)\b)[A-Za-z]")


def plural(unit: str) -> str:
    """The noun comes before "per", "of" or a degree's scale, and otherwise last."""
    match = regex.match(r"(.*?)(degree|\w+(?= per | of |$))(.*)", unit)
    assert match
    lead, noun, rest = match.groups()
    return unit if _SAME_IN_PLURAL.fullmatch(noun) else f"{lead}{_PLURALS.get(noun, f'{noun}s')}{rest}"


def per(unit: str | None) -> str:
    return f" per {_UNITS.get(unit, unit)}" if unit else ""


def describes_noun(match: Match) -> bool:
    """As in "a 10 km run", where the unit is singular."""
    following = after(match)
    return bool(_NOUN.match(following) and (following[0] == "-" or _DESCRIBES.search(before(match))))


def _is_unit(match: Match) -> bool:
    """Single letters are also variables and labels, and "in" is a word."""
    unit, spaced, earlier, later = match["unit"], bool(match["space"]), before(match), after(match)
    if unit == "in":
        return (
            not spaced or match[0].endswith(".") or bool(regex.match(r",| (?:[x×]|long|wide|tall)\b", later))
        )
    if len(unit) > 1 or unit in "°Ω" or match["per"] or match["power"]:
        return True
    if regex.search(
        r"(?i)\b(?:room|seat|gate|row|apartment|unit|figure|table|question|step|class) $", earlier
    ):
        return False
    if regex.match(r" ?[+=−]|['’]|\.\w|-shape", later):
        return False
    if unit == "A":
        return "." in match["number"] or bool(
            regex.search(r"(?i)volt|current|draws|charg|fuse|\dV\b", earlier)
        )
    if unit in "KNJ":
        return spaced and not regex.match(r"\.? \p{Lu}\p{Ll}+", later)
    return unit != "s" or spaced or not regex.search(r"(?i)\b(?:of|and|all|the|two|three|by) $|^$", earlier)


def _measure(match: Match) -> str | None:
    if not _is_unit(match):
        return None
    number, name = match["number"], _UNITS[regex.sub(r"\s", "", match["unit"])]
    kind = {"sq": "square ", "fl": "fluid ", "cu": "cubic "}.get((match["kind"] or "")[:2], "")
    name = kind + _POWERS[match["power"]] + name
    is_one = number == "1" or number.endswith(("a", "an")) or describes_noun(match)
    is_one |= name == "inch" and not match["space"] and bool(_NOUN.match(after(match)))  # 24" screens
    divisor = match["per"] and _UNITS.get(match["per"], match["per"])
    if divisor and match["per_power"]:
        divisor = "second squared" if divisor == "second" else _POWERS[match["per_power"]] + divisor
    said = f"{number} {name if is_one else plural(name)}{per(divisor)}"
    # The same measure in other units follows, as in "10m (32ft)".
    is_repeated = regex.match(r" [-−≈]?\d", after(match)) and not regex.match("foot|pound|hour|minute", name)
    return said + "," * bool(is_repeated)


def _scaled(match: Match) -> str | None:
    """ "5M users" and "10k", but not "4K", "seat 7B" or "5m long"."""
    number, letter, counts = match[1], match[2], regex.match(PLURAL_NEXT, after(match))
    if letter == "m":
        is_scale = regex.match(r" (?:people|users|views|copies|customers|subscribers|viewers)", after(match))
    elif letter in "kK":
        is_race = number in ("5", "10") and before(match).endswith(" a ")
        is_label = is_race or describes_noun(match) or (letter == "K" and number in "24568")
        is_scale = counts if is_label else match
    else:
        is_scale = match if letter in ("M", "bn") or "." in number else counts
    return f"{number} {_SCALES[letter]}" if is_scale else None


_UNIT = rf"(?:μ [gms]|° ?[CFNSEW]|{any_of(_UNITS)})"
# The last words of an amount, as in "5 million km" or what the rule for fractions has written.
_IN_WORDS = r"(?:[mb]illion|thousand|half an?|of an?|(?<=\d and \w+ )(?:half|third|quarter|eighth)s?)(?= )"
_POWER = r"(?: (?P<{0}>[²³])|(?<=m|ft)(?P<{0}>[23]))?"

RULES = [
    Rule(r"′(?= (?:long|wide|tall|high|deep|x|by)\b)|(?<=ft (?:x|by) [\d.]+)′", " ft"),
    Rule("′", ""),
    Rule(rf"{START}(\d\d?)h([0-5]\d)\b(?! ?m)", r"\1 h \2 min"),
    Rule(rf"{START}(\d+) ?h(?:rs?)? ?(\d+) ?m(?:ins?)?\b", r"\1 h \2 min"),
    Rule(rf"{START}(\d+) ?m ?(\d+) ?s\b", r"\1 min \2 s"),
    Rule(rf"{START}({NUMBER})({any_of(_SCALES)})\b(?!/)", _scaled),
    Rule(r"(?=[CF]\b)(?<=(?i:oven|bake|roast|heat|temperature|fever|high of|low of).*\b\d\d\d? ?)", "°"),
    Rule(rf"(?=[CF](?:[.,;!?]?$|[.,;!?] | {FUNCTION_WORD}\b))(?<=\b\d\d\d?(?: |\.\d ?))", "°"),
    Rule(r"(?<=\d degrees? )[CF]\b", lambda m: _UNITS[f"°{m[0]}"].split()[1]),
    Rule(
        rf"{START}(?P<number>{NUMBER}|{_IN_WORDS})(?:(?P<space> )|-(?=\w\w))?"
        rf"(?P<kind>(?:sq|square|fl|cu)\.? )?(?P<unit>{_UNIT}){_POWER.format('power')}"
        rf"(?:/(?P<per>[A-Za-z]+){_POWER.format('per_power')})?(?![\w&])"
        rf"(?:(?<=\b{any_of(_MAY_HAVE_DOT)})\.(?=,| [a-z\d]))?",
        _measure,
    ),
]
