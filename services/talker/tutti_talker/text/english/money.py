"""Amounts of money, whose sign is written first and said last."""

import regex

from tutti_talker.text.english.numbers import DASH, END, NUMBER, START, after, range_link, value
from tutti_talker.text.english.units import describes_noun, per, plural
from tutti_talker.text.normalizer import Match, Rule, any_of, table

_CURRENCIES = table(
    "$=dollar; US$ USD=US dollar; C$ CA$ CAD=Canadian dollar; A$ AU$ AUD=Australian dollar; € EUR=euro;"
    "NZ$ NZD=New Zealand dollar; HK$ HKD=Hong Kong dollar; S$ SGD=Singapore dollar; NT$=Taiwan dollar;"
    "£ GBP=pound; ¥ JPY=yen; CN¥ CNY RMB=yuan; ₹ INR Rs Rs.=rupee; ₩ KRW=won; ₽ RUB=ruble; ₺=lira;"
    "R$ BRL=real; MX$ MXN ₱=peso; CHF=Swiss franc; SEK=Swedish krona; ZAR=rand; ₪=shekel; ₫=dong; ₦=naira;"
    "฿=baht; ₴=hryvnia; ₿ BTC=bitcoin; ¢=cent"
)
_HUNDREDTHS = table("dollar euro=cent; pound=penny; rupee=paisa; franc=centime; peso real=centavo")
SCALES = table(
    "thousand k K=thousand; million Million m M mm MM mn=million; billion Billion b B bn Bn=billion;"
    "trillion Trillion T tn=trillion; lakh=lakh; crore=crore"
)
# Stands for a "$" between spaces, which is money only beside a number.
LONE_DOLLAR = "＄"
CODES = frozenset(code.rstrip(".") for code in _CURRENCIES)

_CURRENCY = any_of(_CURRENCIES)
_SCALE = rf"(?:[- ]?(?=\w{{4}}|[bmt]n)|){any_of(SCALES)}\b"
_PRICED_THING = regex.compile(
    r" (?:bill|note|coin|voucher|coupon|gift|fee|fine|deposit|discount|credit|bonus|ticket|prize|budget)s?\b"
)


def _amount(name: str) -> str:
    return rf"(?P<{name}>\d{{1,3}}(?:\.\d{{3}})*,\d\d(?!,?\d)|{NUMBER})(?P<{name}_scale>{_SCALE})?"


def _plain(amount: str) -> str:
    """Also from the continental "1.234,50" and the Indian "1,00,000"."""
    if regex.search(r",\d\d,", amount):
        return amount.replace(",", "").removesuffix(".00")
    is_continental = regex.search(r",\d\d$", amount)
    return (amount.replace(".", "").replace(",", ".") if is_continental else amount).removesuffix(".00")


def _counted(amount: str, unit: str, singular: bool) -> str:
    return f"{amount} {unit if singular or amount == '1' else plural(unit)}"


def _sum(amount: str, scale: str | None, unit: str, singular: bool) -> str:
    if scale:
        return _counted(_bare(amount, scale), unit, singular)
    whole, _, fraction = _plain(amount).partition(".")
    hundredth = _HUNDREDTHS.get(unit.split()[-1])
    if not hundredth or len(fraction) not in (1, 2):
        return _counted(_plain(amount), unit, singular)
    cents = _counted(str(int(fraction.ljust(2, "0"))), hundredth, singular)
    if not whole.strip("0"):
        return cents
    return f"{_counted(whole, unit, singular)} {'' if singular else 'and '}{cents}"


def _bare(amount: str, scale: str | None) -> str:
    return f"{_plain(amount)} {SCALES[scale.strip().lstrip('-')]}" if scale else _plain(amount)


def _price(match: Match) -> str:
    unit = _CURRENCIES[match["code"] if match["code"] and match["sign"] in (None, "$") else match["sign"]]
    singular = describes_noun(match) or bool(_PRICED_THING.match(after(match)))
    low, high = (match["low"], match["low_scale"]), (match["high"], match["high_scale"])
    if not match["high"]:
        said = _sum(*low, unit, singular)
    else:
        has_cents = not high[1] and "." in _plain(low[0]) + _plain(high[0])
        lacks_scale = not low[1] and value(_plain(low[0])) > value(_plain(high[0]))
        first = _sum(*low, unit, singular) if has_cents or lacks_scale else _bare(*low)
        said = f"{first} {range_link(match)} {_sum(*high, unit, singular)}"
    return f"{'minus ' * bool(match['minus'])}{said}{' or more' * bool(match['plus'])}{per(match['per'])}"


def _subtraction(match: Match) -> str | None:
    is_sum = value(match[1]) > value(match[2]) and not regex.match(_SCALE, after(match))
    return f"{match[1]} minus {match[0][match.end(1) - match.start() :].lstrip(' -–−')}" if is_sum else None


_MINUS = r"(?P<minus>(?<![\w%])[-−])?"
_TAIL = r"(?P<plus>\+(?![\d$]))?(?: ?/ ?(?P<per>[A-Za-z]+))?"
_HIGH = (
    rf"(?:(?:{DASH}| to |(?<=(?i:between) \S+(?: \w+)?) and )(?:{_CURRENCY}|(?<![od] )){_amount('high')})?"
)

RULES = [
    Rule(rf"{LONE_DOLLAR}(?= \d)|(?<=\d ){LONE_DOLLAR}", "$"),
    Rule(LONE_DOLLAR, ""),
    Rule(rf"{START}([1-9]\d?)p\b(?![-+=.]\w| [-+=−])", lambda m: _counted(m[1], "penny", describes_noun(m))),
    Rule(rf"(?<=\p{{Sc}})({NUMBER}) ?[-–−] ?\p{{Sc}}({NUMBER}){END}", _subtraction),
    Rule(
        rf"{_MINUS}(?<![A-Za-z])(?P<sign>{_CURRENCY}) ?(?P<minus>[-−])?{_amount('low')}{_HIGH}{END}"
        rf"(?: (?P<code>(?=[A-Z]{{3}}\b){_CURRENCY})| (?:dollar|euro|pound)s?\b)?{_TAIL}",
        _price,
    ),
    Rule(
        rf"{_MINUS}{START}{_amount('low')}{_HIGH} ?(?P<sign>(?P<code>{_CURRENCY}))(?!\w| ?\d){_TAIL}", _price
    ),
    Rule(r"\$(?=\d+[a-z])", ""),  # LaTeX, as in "$2x$".
]
