"""Abbreviations, some of which depend on their neighbours: "Dr. Lee lives on Oak Dr."."""

from tutti_talker.text.english.numbers import PLURAL_NEXT
from tutti_talker.text.normalizer import Rule, any_of, table

# After an abbreviation's dot, these show that the dot was a full stop too.
SENTENCE_OPENERS = frozenset(
    "The This That These Those There It Its It's He She They We You I I'm A An In On At If But And So "  # noqa: SIM905
    "However Then When What Why How Who His Her Their Our Your My For As Also Please".split()
)
_OPENER = rf"{any_of(sorted(SENTENCE_OPENERS))}(?![\w.])"
# An abbreviation's dot, unless it ends the sentence.
DOT = rf"(?:\.(?=[-–,;:!?'’/]| (?!{_OPENER})))?"

# These never end a sentence.
_INSIDE = table(
    "e.g. E.g. eg.=for example; i.e. I.e. ie.=that is; vs. vs Vs.=versus; cf. Cf.=compare;"
    " w/=with; w/o=without;"
    "approx. Approx. approx=approximately; incl.=including; excl.=excluding; esp.=especially;"
    "a.k.a. aka=also known as; Attn. Attn=attention; Tel.=telephone"
)
_TITLES = table(
    "Prof=Professor; Ms=Miz; Rev=Reverend; Hon=Honorable; Gen=General; Gov=Governor; Sen=Senator; Mt=Mount;"
    "Rep=Representative; Pres=President; Capt=Captain; Col=Colonel; Lt=Lieutenant; Sgt=Sergeant; Maj=Major;"
    "Adm=Admiral; Cmdr=Commander; Fr=Father; Ft=Fort; St=Saint; Dr=Doctor; Drs=Doctors"
)
_STREETS = table("St=Street; Dr=Drive; Ave=Avenue; Rd=Road; Ln=Lane; Ct=Court; Pl=Place; Sq=Square")
_ANYWHERE = table(
    "Jr=Junior; Sr=Senior; Blvd=Boulevard; Hwy=Highway; Pkwy=Parkway; Dept dept=department; Bros=Brothers;"
    "Corp=Corporation; Ltd=Limited; Govt govt=government; Bldg=Building; Ph.D=PhD"
)
# Without a dot, these are words or names.
_WITH_DOT = table(
    "Co=Company; Univ=University; Assn=Association; Esq=Esquire; Misc misc=miscellaneous; Avg avg=average;"
    "Asst=Assistant; appt=appointment; qty Qty=quantity"
)
_BEFORE_NUMBERS = table(
    "No=number; Nos=numbers; Fig fig=figure; Figs=figures; Vol vol=volume; Eq=equation; pp=pages; p pg=page;"
    "Ch ch Chap=chapter; Sec=section; Art=article; Apt apt=apartment; Ste=suite; Rm=room;"
    "Op=opus; Est est=established; c ca=circa; Rte=route"
)
# espeak-ng would spell these.
_ACRONYMS = table("ZIP=zip; VIN=vin")
_QUARTERS = table("NW=Northwest; NE=Northeast; SW=Southwest; SE=Southeast")
_BY_RULE = ("no", "v", "Exp", "exp", "Ext", "ext")
_ALL = {
    *_INSIDE,
    *_TITLES,
    *_STREETS,
    *_ANYWHERE,
    *_WITH_DOT,
    *_BEFORE_NUMBERS,
    *_BY_RULE,
}
STEMS = frozenset(written.replace("/", ".").partition(".")[0] for written in (*_ALL, *_QUARTERS, *_ACRONYMS))
DOTTED = frozenset({f"{written}." for written in _ALL - {*_INSIDE}} | {"a.m.", "p.m."})

_NAME = rf"(?!{_OPENER})\p{{Lu}}"
_STREET_NAME = rf"(?:\b{_NAME}[\w'’]+|\d(?:st|nd|rd|th))"
_STREET = rf"(?P<short>{any_of(_STREETS)})\b"

RULES = [
    Rule(rf"(?<![\w.]){any_of(_INSIDE)}(?=[,:]?(?: |$))", lambda m: _INSIDE[m[0]]),
    Rule(rf"\b{any_of(_ACRONYMS)}\b", lambda m: _ACRONYMS[m[0]]),
    Rule(r"\bv\.(?<=\b\p{Lu}\S* v\.)(?= \p{Lu})", "versus"),
    Rule(r"\b[Ee]xp\.?(?=:? \d\d?/\d)", "expires"),
    Rule(r"\b[Ee]xt\.? ?(?=\d)|x(?<=[-.]\d{4} x)(?=\d)", "extension "),
    Rule(
        rf"\bno\. ?(?<!\b(?:answer (?:is|was)|sa(?:id|ys?)|voted?|or|[Oo]h),? no\. ?)"
        rf"(?=\d++(?!{PLURAL_NEXT}| of\b))",
        "number ",
    ),
    # A street has a house number, or its name before it and no name after it.
    Rule(
        rf"\b(?=[A-Z])(?:(?<=\b(?<!(?i:in|since|by) )\d+[A-Z]? (?:[NSEW]\.? )?(?:{_STREET_NAME} ){{1,3}})"
        rf"|(?<={_STREET_NAME} )(?!(?:St|Dr)\.? {_NAME})(?!(?<=(?:^|[.!?] )\w+ )Dr\.?$)){_STREET}{DOT}",
        lambda m: _STREETS[m["short"]],
    ),
    Rule(rf"\b{any_of(_QUARTERS)}\b(?<=\b(?:St|Ave|Rd|Street|Avenue|Road)\.? ..)", lambda m: _QUARTERS[m[0]]),
    Rule(rf"\b({any_of(_TITLES)})(?:\.|(?<=St|Mt|Dr|Ms|Prof)) (?={_NAME})", lambda m: f"{_TITLES[m[1]]} "),
    Rule(rf"(?<![\w.])({any_of(_ANYWHERE)})\b{DOT}", lambda m: _ANYWHERE[m[1]]),
    Rule(rf"(?<![\w.])({any_of(_WITH_DOT)})(?=\.(?!\w)){DOT}", lambda m: _WITH_DOT[m[1]]),
    Rule(
        rf"(?<![\w.'’°]|[\d+=×−] )({any_of(_BEFORE_NUMBERS)})\. ?(?=\d)(?!(?<=\bca?\. ?)\d\d?\b)",
        lambda m: f"{_BEFORE_NUMBERS[m[1]]} ",
    ),
]
