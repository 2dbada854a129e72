"""String formats as regexes, which match only what `jsonschema`'s checkers accept."""

_YEAR = r"(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_FOURS = r"(?:0[48]|[2468][048]|[13579][26])"
_LATE_DAY = "(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31"
_DAY = rf"(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|{_LATE_DAY})"
_DATE = rf"(?:{_YEAR}-{_DAY}|(?:\d\d{_FOURS}|{_FOURS}00)-02-29)"
_CLOCK = r"(?:[01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(?:\.\d+)?(?:[Zz]|[+-]{_CLOCK})"

_N = r"\d{1,9}"
_HOURS = rf"T(?:{_N}H(?:{_N}M)?(?:{_N}S)?|{_N}M(?:{_N}S)?|{_N}S)"
_DAYS = rf"(?:{_N}Y(?:{_N}M)?(?:{_N}D)?|{_N}M(?:{_N}D)?|{_N}D)"

_LABEL = r"[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HOSTNAME = rf"{_LABEL}(?:\.{_LABEL})*"
_ATOM = r"[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
_EMAIL = rf"{_ATOM}(?:\.{_ATOM})*@{_HOSTNAME}"

_BYTE = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_BYTE}(?:\.{_BYTE}){{3}}"
_HEX = "[0-9a-fA-F]"
_GROUP = f"{_HEX}{{1,4}}"


def _groups(most: int) -> str:
    return f"(?:{_GROUP}(?::{_GROUP}){{0,{most - 1}}})?" if most else ""


_IPV6 = "(?:{})".format(
    "|".join(
        [
            f"(?:{_GROUP}:){{6}}(?:{_GROUP}:{_GROUP}|{_IPV4})",
            *[f"{_groups(left)}::{_groups(7 - left)}" for left in range(8)],
            *[f"{_groups(left)}::(?:{_GROUP}:){{0,{5 - left}}}{_IPV4}" for left in range(6)],
        ]
    )
)


def _uri_text(more: str) -> str:
    return rf"(?:[a-zA-Z0-9._~!$&'()*+,;={more}-]|%{_HEX}{_HEX})"


_SHORT_IPV6 = f"(?:{_groups(4)}::{_groups(3)}|(?:{_GROUP}:){{7}}{_GROUP})"  # cheaper to compile
_STEP = _uri_text(":@")
_STEPS = f"(?:/{_STEP}*)*"
_HOST = rf"//(?:{_uri_text(':')}*@)?(?:{_uri_text('')}*|\[{_SHORT_IPV6}\])(?::\d*)?{_STEPS}"
_ROOTED = f"{_HOST}|/(?:{_STEP}+{_STEPS})?"
_QUERY = rf"(?:\?{_uri_text(':@/?')}*)?(?:#{_uri_text(':@/?')}*)?"
_URI = f"[a-zA-Z][a-zA-Z0-9+.-]*:(?:{_ROOTED}|{_STEP}+{_STEPS})?{_QUERY}"
_URI_REFERENCE = f"{_URI}|(?:{_ROOTED}|{_uri_text('@')}+{_STEPS})?{_QUERY}"
_POINTER = "(?:/(?:[^~/]|~[01])*)*"
_VARIABLE = r"[a-zA-Z_]\w*(?:\*|:[1-9]\d{0,2})?"

FORMATS = {
    name: f"^(?:{pattern})$"
    for name, pattern in {
        "date": _DATE,
        "time": _TIME,
        "date-time": f"{_DATE}[Tt]{_TIME}",
        "duration": f"P(?:{_DAYS}(?:{_HOURS})?|{_HOURS}|{_N}W)",
        "email": _EMAIL,
        "idn-email": _EMAIL,
        "hostname": _HOSTNAME,
        "ipv4": _IPV4,
        "ipv6": _IPV6,
        "uuid": f"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
        "uri": _URI,
        "iri": _URI,
        "uri-reference": _URI_REFERENCE,
        "iri-reference": _URI_REFERENCE,
        "uri-template": rf"(?:{_uri_text(':@/?#')}|\{{[+#./;?&]?{_VARIABLE}(?:,{_VARIABLE})*\}})*",
        "json-pointer": _POINTER,
        "relative-json-pointer": f"(?:0|[1-9]{{1,9}})(?:#|{_POINTER})",
    }.items()
}
CHECKED_ONLY = ("regex", "idn-hostname")
"""The formats that have a checker and no regex. All others are annotations."""
MAX_HOSTNAME = 253
