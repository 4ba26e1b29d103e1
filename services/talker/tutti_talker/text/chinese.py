"""Mandarin text normalization: every number, with its signs and units, becomes Han characters."""

import unicodedata
from collections.abc import Sequence

import regex

from tutti_talker.text.maths import CLOSE, FRACTIONS, OPEN
from tutti_talker.text.normalizer import Language, Match, Rule, any_of, table

_DIGITS = "零一二三四五六七八九"
_PLACES = ((10**8, "亿"), (10**4, "万"), (1000, "千"), (100, "百"), (10, "十"))
_CURRENCIES = table(
    "¥ CN¥ RMB CNY=元; $ US$ USD=美元; HK$ HKD=港元; NT$=新台币; € EUR=欧元; £ GBP=英镑; JPY=日元;"
    " ₩ KRW=韩元;"
    "₹=卢比; ₽=卢布; ฿=泰铢"
)
_UNITS = table(
    "km=公里; m=米; cm=厘米; mm=毫米; μm=微米; nm=纳米; ft=英尺; kg=公斤; g=克; mg=毫克; μg=微克; t=吨;"
    " lb lbs=磅;"
    "L l=升; ml mL=毫升; h=小时; min=分钟; s=秒; ms=毫秒; Hz=赫兹; kHz=千赫; MHz=兆赫; GHz=吉赫; W=瓦;"
    " kW=千瓦;"
    "kWh=千瓦时; V=伏; mA=毫安; mAh=毫安时; kcal=千卡; kJ=千焦; Pa=帕; kPa=千帕; dB=分贝; mmHg=毫米汞柱;"
    "mmol=毫摩尔; °C=摄氏度; °F=华氏度; °=度; Mbps=兆比特每秒; mph=英里每小时"
)
_SIGNS = table(
    "+=加; −=减; ×=乘; ÷=除以; ≈=约等于; ≠=不等于; ≤=小于等于; ≥=大于等于; <=小于; >=大于; ±=正负; √=根号"
)
_SIGNS |= {"=": "等于", "²": "的平方", "³": "的立方", OPEN: "左括号", CLOSE: "右括号"}
_POWERS = {"²": "平方", "³": "立方", None: ""}
_ROMAN = table("II=二; III=三; IV=四; VI=六; VII=七; VIII=八; IX=九; XII=十二; XIII=十三; XIV=十四; XVI=十六")

_NUMBER = r"(?:\d+(?:,\d{3})*(?:\.\d+)?)"
_START, _END = r"(?<![\d.])", r"(?!\d|\.\d)"
_DASH = r"(?: ?[-–−] ?)"
_YEAR = r"(?:1\d|20)\d\d"
# Before these, 2 is 两.
_MEASURE = (
    r"(?:[个位名只本张件条次遍天周年岁人种台辆杯瓶碗份块元米克斤吨升倍秒家场部项篇首双套间座片颗根支把句段步趟勺万亿千百点]"
    r"(?<!年(?=级))|小时|分钟|公[里斤]|[厘毫]米|[美欧日]元|英[镑尺里]|星期)"
)
_PHONE_BEFORE = r"(?:电话|手机|热线|拨打?|致电|报警|急救|火警|客服|分机|传真|打)号?码?(?:是|为|:)? ?"
_CODE_BEFORE = (
    r"(?:邮编|编码|验证码|密码|代码|状态码|区号|尾号|[编单账帐卡学工证型]号|"
    r"[取提][件货]码|[兑邀授][换请权]码|错误码?|号楼|单元|波音|空客|"
    r"号码|房间号?|航班号?|车次|QQ|ID)(?:是|为|:)? ?"
)
_SIGN = regex.compile(rf"[\p{{N}}\p{{Sc}}\p{{Sm}}°^{OPEN}{CLOSE}]|[IV][IVX]")


def _digits(text: str, one: str = "一") -> str:
    return "".join(_DIGITS[int(char)] for char in text if char.isdecimal()).replace("一", one)


def _whole(number: int) -> str:
    for size, name in _PLACES:
        if number >= size:
            count, rest = divmod(number, size)
            head = "两" if count == 2 and size > 100 else _whole(count)
            return head + name + "零" * (0 < rest < size // 10) + (_whole(rest) if rest else "")
    return _DIGITS[number]


def _cardinal(text: str) -> str:
    whole, _, fraction = text.replace(",", "").partition(".")
    if len(whole) > 16 or (len(whole) > 1 and whole[0] == "0"):
        said = _digits(whole)
    else:
        said = regex.sub("^一十", "十", _whole(int(whole)))
    return f"{said}点{_digits(fraction)}" if fraction else said


def _count(text: str) -> str:
    """Without a leading zero, as in a date."""
    return _cardinal(str(int(text)))


def _phone(match: Match) -> str:
    groups = regex.findall(r"\d+", match[0])
    if len(groups[-1]) == 11:
        groups[-1:] = groups[-1][:3], groups[-1][3:7], groups[-1][7:]
    return "加" * ("+" in match[0]) + ", ".join(_digits(group, "幺") for group in groups)


def _date(match: Match) -> str | None:
    year, month, day = match[1], match[3], match[4]
    return (
        f"{_digits(year)}年{_count(month)}月{_count(day)}日" if int(month) <= 12 and int(day) <= 31 else None
    )


def _time(match: Match) -> str | None:
    hour, minute, second = match.groups()
    if regex.search(r"比分|比例|比为|[战获取]胜|击败|领先|落后", match.string):
        return None
    if second and regex.search("时长|用时|耗时|成绩", match.string):
        return f"{int(hour)}小时{_count(minute)}分{_count(second)}秒"
    said = f"{'两' if int(hour) == 2 else _count(hour)}点"
    if int(minute) or int(second or 0):
        said += f"{'零' * (0 < int(minute) < 10)}{_count(minute)}分"
    return said + (f"{_count(second)}秒" if second and int(second) else "")


def _year(match: Match) -> str | None:
    """Digit by digit, unless it is a number of years, as in "5000年的历史"."""
    earlier, later = match.string[: match.start()].rstrip(), match.string[match.end() :].lstrip()
    is_length = regex.search(r"(?:约|了|有|近|达|过|距今|历时|持续)$", earlier) or regex.match(
        r"年(?:的?历史|之?前|多|之久)", later
    )
    return None if is_length and match[0].endswith("0") else _digits(match[0])


def _years(match: Match) -> str | None:
    """Such as a life's, in brackets. Round numbers are a range of quantities."""
    is_range = match[1] >= match[2] or (match[1].endswith("0") and match[2].endswith("0"))
    return None if is_range else f"{_digits(match[1])}到{_digits(match[2])}"


def _money(match: Match) -> str:
    amount = regex.sub(r"(\.\d*?)0+\b", r"\1", match["amount"])
    amount = regex.sub(rf"\.(?!\d)|{any_of(_CURRENCIES)}", "", amount)
    return f"{regex.sub(_DASH, '到', amount)}{match['name'] or _CURRENCIES[match['sign']]}"


def _unit(match: Match) -> str:
    said = _POWERS[match["power"]] + _UNITS[regex.sub(r"\s", "", match["unit"])]
    return f"{said}每{_UNITS.get(match['per'], match['per'])}" if match["per"] else said


def _dash(match: Match) -> str:
    if regex.search(r"=|等于", match.string):
        return "减"
    return "比" if regex.search(r"比分|[战获取]胜|击败|战平|领先|落后|不敌|赢|输给", match.string) else "到"


def _version(match: Match) -> str:
    return "点".join(map(_cardinal, match[0].split(".")))


def _continues(words: Sequence[str]) -> bool:
    """Numbers are often written between spaces, so the words on both sides may belong to one."""
    last = words[-1]
    if last[-1] in ".,!?;:":  # A full-width colon, as in a time, has been given a space.
        return last[-1] == ":" and last[-2:-1].isdecimal()
    return bool(_SIGN.search(last[-4:])) or (len(last) <= 4 and any(map(_SIGN.search, words[-2:])))


_UNIT = rf"(?:μ [gm]|{any_of(_UNITS)})"
_RULES = [
    Rule(r"(?<=\d): (?=\d)", ":"),
    Rule(f"[{FRACTIONS}]", lambda m: unicodedata.normalize("NFKC", m[0]).replace("⁄", "/")),
    Rule(rf"{_START}({_YEAR})([-/.])(\d\d?)\2(\d\d?){_END}[日号]?", _date),
    Rule(
        rf"{_START}((?:19|20)\d\d)(?:[-/.](0[1-9])|/(1[0-2])){_END}(?! ?(?:{_MEASURE}|%|赛季|学年))",
        lambda m: f"{_digits(m[1])}年{_count(m[2] or m[3])}月",
    ),
    Rule(
        rf"{_START}(1[0-2]|0?[1-9])/(3[01]|[012]?\d){_END}"
        rf"(?:[日号]|(?= ?(?:[上中下]午|[早晚]上|周[一二三四五六日]))"
        rf"|(?<=(?:定于|截[止至]|日期)\D{{0,3}}[\d/]+))",
        lambda m: f"{_count(m[1])}月{_count(m[2])}日",
    ),
    Rule(
        rf"{_START}(?:(?:\+86[- ]?)?1[3-9]\d(?:[- ]?\d{{4}}){{2}}|0\d{{2,3}}[- ]\d{{3,4}}[- ]?\d{{4}}"
        rf"|[48]00-\d{{3,4}}-\d{{3,4}}|123(?:06|15)|100(?:86|10)(?= ?(?:[上客查咨的]|发))|(?<=@)1[236]\d)"
        rf"{_END}(?! ?{_MEASURE})",
        _phone,
    ),
    Rule(
        rf"(?=\d)(?<={_PHONE_BEFORE}(?:\d+(?:或者?|和|,) ?)*)\d{{3,12}}(?:-\d{{3,8}})*{_END}(?! ?{_MEASURE})",
        _phone,
    ),
    Rule(
        rf"{_START}1(?:10|19|20)(?= ?(?:报警|急救|火警|电话))"
        rf"|{_START}\d{{3,5}}(?= ?(?:热线|号?房间|室|路公交))",
        _phone,
    ),
    Rule(
        rf"(?=\d)(?<={_CODE_BEFORE})(?>\d{{1,8}}(?:-\d{{1,8}})+|\d{{3,20}}){_END}(?! ?{_MEASURE})",
        lambda m: ", ".join(map(_digits, m[0].split("-"))),
    ),
    Rule(
        rf"(?<=(?<![A-Za-z])[A-Z]{{1,2}})\d{{3,}}{_END}|{_START}(?:985|211|996)(?=高校|大学|工程|院校|工作)"
        rf"|{_START}(?:618|315|404)(?=大促|活动|晚会|错误|页面)"
        rf"|{_START}(?:0\d(?=年)|[6-9]\d(?=年(?:\d+月|出?生|的人|毕业|[初底])))",
        lambda m: _digits(m[0]),
    ),
    Rule(rf"{_START}(?:\d{{1,3}}\.){{3}}\d{{1,3}}{_END}", lambda m: "点".join(map(_digits, m[0].split(".")))),
    Rule(rf"{_START}\d+(?:\.\d+){{2,}}|(?<=(?:[vV]|版本|Python|iOS) ?)\d+\.\d+", _version),
    Rule(rf"(?<=\d:\d\d){_DASH}(?=\d\d?:\d\d)", "到"),
    Rule(rf"{_START}(2[0-4]|[01]?\d):([0-5]\d)(?::([0-5]\d))?{_END}", _time),
    Rule(r"(?<=\d):(?=\d)", "比"),
    Rule(rf"(?<={_YEAR} ?年?){_DASH}(?={_YEAR} ?(?:年|学年|赛季))", "到"),
    Rule(rf"{_START}{_YEAR}(?=(?: ?[到至] ?{_YEAR})? ?(?:年|学年|赛季|届|款|版))", _year),
    Rule(rf"{_START}({_YEAR}){_DASH}({_YEAR}){_END}(?! ?(?:{_MEASURE}|[A-Za-z=%]))", _years),
    Rule(rf"{_START}\d0(?= ?后)", lambda m: _digits(m[0])),
    Rule(rf"{_START}0\d(?= ?[月日号点时])", lambda m: _count(m[0])),
    Rule(
        rf"(?<![A-Za-z])(?P<sign>{any_of(_CURRENCIES)}) ?(?P<amount>{_NUMBER}(?:{_DASH}\p{{Sc}}?{_NUMBER})?"
        rf"(?: ?[百千万亿]+)?) ?(?P<name>[美欧日港]?元)?",
        _money,
    ),
    Rule(r"(?<=\d)\.00(?= ?元)|(?<=\d\.\d)0(?= ?元)", ""),
    Rule(
        rf"(?<![\dA-Za-z%°年月日号点岁] ?)[-−](?={_NUMBER}(?:[-–到至]-?{_NUMBER})? ?(?:°|度|摄氏度))", "零下"
    ),
    Rule(r"(?<=[歼轰运直苏])-(?=\d)", ""),  # Aircraft, such as 歼-20.
    Rule(r"(?<=\d) ?x ?(?=\d)", "乘"),
    Rule(r"(?<![A-Za-z])N[Oo]\. ?(?=\d)", "第"),
    Rule(rf"(?<=\d ?(?:%|°[CF]?|[年月日号点岁元万]|{_UNIT})?){_DASH}(?=[-−]?\d|零下)", _dash),
    Rule(r"(?<![\dA-Za-z])[-−](?=\d)", "负"),
    Rule(rf"{_START}({_NUMBER})到({_NUMBER}) ?%", r"百分之\1到\2"),
    Rule(rf"{_START}(负?)({_NUMBER}) ?%", r"\1百分之\2"),
    Rule(rf"{_START}({_NUMBER}) ?‰", r"千分之\1"),
    Rule(r"(?<=血压\D{0,4}\d+)/|/(?=\d+ ?mmHg)", ", "),
    Rule(r"(?<=\d) (?=\d/\d)", "又"),
    Rule(rf"{_START}(\d+)/(\d+){_END}", r"\2分之\1"),
    Rule(
        rf"(?<=[\d万亿]) ?(?P<unit>{_UNIT})(?: (?P<power>[²³]))?(?:/(?P<per>{_UNIT}|\p{{Han}}))?(?![A-Za-z])",
        _unit,
    ),
    Rule(r"(?<=[\d万] ?\p{Han}{1,2})/(?=\p{Han}|100)", "每"),
    Rule(rf" ?\^ (负?{_NUMBER}|[a-z]\b)", r"的\1次方"),
    Rule(r"(?<![\dA-Za-z] ?)约?≈ ?(?=[\d负零百])", "约"),
    Rule(
        rf"(?<=[\da-z方{CLOSE}]) ?([+−]) ?(?=[\da-z负{OPEN}])| ?((?![+−]){any_of(_SIGNS)}) ?",
        lambda m: _SIGNS[m[1] or m[2]],
    ),
    Rule(rf"(?<![A-Za-z]){any_of(_ROMAN)}(?![A-Za-z])", lambda m: _ROMAN[m[0]]),
    Rule(rf"(?<![\d.,A-Za-z]|(?:第|分之|星期|周) ?)2(?=(?:[到至]\d)? ?{_MEASURE})", "两"),
    Rule(r"^(\d\d?)\.$", r"\1,"),  # The number of a list's item.
    Rule(_NUMBER, lambda m: _cardinal(m[0])),
    Rule(r"(?<=\p{Han}) (?=\p{Han})", ""),
]

CHINESE = Language(
    rules=_RULES,
    begins=lambda word: bool(_SIGN.search(word)),
    continues=_continues,
    spellings=[
        (r"(?<=[\d%°C年月日号点岁元万])(?:~|—{1,2})(?=[-−]?\p{Sc}?\d)", "–"),
        (r"(?<!~)~(?=\p{Sc}?\d)", "≈"),
    ],
    yes_and_no=("是", "否"),
)
