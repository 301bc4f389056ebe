"""The standard `format`s as patterns. Each admits only valid values, and covers the forms in ordinary use."""

from functools import cache

from ..language.patterns import whole_match
from ..language.terms import Term

_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
_YEAR = r"([1-9]\d\d\d|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"({_YEAR}-{_DAY}|{_LEAP_YEAR}-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(\.\d{{1,9}})?(Z|[+-]{_CLOCK})"
_COUNT = r"\d{1,9}"
_TIME_SPAN = rf"T({_COUNT}H({_COUNT}M({_COUNT}S)?)?|{_COUNT}M({_COUNT}S)?|{_COUNT}S)"
_DATE_SPAN = rf"({_COUNT}Y({_COUNT}M({_COUNT}D)?)?|{_COUNT}M({_COUNT}D)?|{_COUNT}D)"

_HEX = "[0-9A-Fa-f]"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_GROUP = f"{_HEX}{{1,4}}"


def _groups(low: int, high: int) -> str:
    return "" if high == 0 else f"({_GROUP}(:{_GROUP}){{{max(low - 1, 0)},{high - 1}}})" + "?" * (low == 0)


_IPV6 = "|".join([_groups(8, 8), *(f"{_groups(left, left)}::{_groups(0, 7 - left)}" for left in range(8))])
_IPV6 += f"|::([Ff]{{4}}:)?{_IPV4}"
# These counts keep a label within 63 characters, a host name within 253 and a mailbox within 64.
_LABEL = "[A-Za-z0-9](-?[A-Za-z0-9]){0,20}"
_HOSTNAME = rf"{_LABEL}(\.{_LABEL}){{0,5}}"
_EMAIL = rf"[\w+'-](\.?[\w+'%-]){{0,31}}@{_LABEL}(\.{_LABEL}){{1,3}}"
_JSON_POINTER = "(/([^/~]|~[01])*)*"


def _uri(more: str, *, relative: bool) -> str:
    def char(extra: str) -> str:
        return rf"([\w.~!$&'()*+,;={extra}{more}-]|%{_HEX}{_HEX})"

    authority = rf"//({char(':')}*@)?({char('')}*|\[({_IPV6})\])(:\d{{1,5}})?(/{char(':@/')}*)?"
    path = f"/?({char(':@')}{char(':@/')}*)?"
    start = f"[A-Za-z][A-Za-z0-9+.-]*:({authority}|{path})"
    if relative:
        start += f"|{authority}|/({char(':@')}{char(':@/')}*)?|({char('@')}+(/{char(':@/')}*)?)?"
    return rf"({start})(\?{char(':@/?')}*)?(#{char(':@/?')}*)?"


_INTERNATIONAL = r"\u00a0-\ud7ff"
_VARIABLE = r"\w+(\*|:[1-9]\d{0,3})?"
_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P({_DATE_SPAN}({_TIME_SPAN})?|{_TIME_SPAN}|{_COUNT}W)",
    "email": _EMAIL,
    "idn-email": _EMAIL,
    "hostname": _HOSTNAME,
    "idn-hostname": _HOSTNAME,
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": _uri("", relative=False),
    "uri-reference": _uri("", relative=True),
    "iri": _uri(_INTERNATIONAL, relative=False),
    "iri-reference": _uri(_INTERNATIONAL, relative=True),
    "uri-template": rf"([\w.~!$&()*+,;=:@/?#-]|%{_HEX}{_HEX}|\{{[+#./;?&]?{_VARIABLE}(,{_VARIABLE})*\}})*",
    "json-pointer": _JSON_POINTER,
    "relative-json-pointer": rf"(0|[1-9]\d{{0,8}})(#|{_JSON_POINTER})",
}
ENFORCED_FORMATS = frozenset(_PATTERNS)
UNENFORCED_FORMATS = frozenset({"regex"})
"""Formats that only the final check enforces. A format in neither set is a mere annotation."""


@cache
def format_term(name: str) -> Term:
    return whole_match(_PATTERNS[name])
