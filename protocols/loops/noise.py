"""Blank out what changes in every message and means nothing: times, random ids and counters.

Every pattern has a bounded length or starts at the edge of a token, so the cost is linear.
"""

import re
from zlib import crc32

_BLANK = "~"
_FLAGS = re.VERBOSE | re.ASCII | re.IGNORECASE

_TIME = re.compile(
    r"""
    (?=[0-9])(?<![0-9])(?<![0-9]\.)(?:
        \d{4}[-/]\d\d[-/]\d\d[T\ _]\d\d[:-]\d\d(?:[:-]\d\d(?:[.,]\d{1,9})?)?Z?  # ISO 8601
      | 20\d{6}[T_-]?[0-2]\d[0-5]\d[0-5]\d(?:\.?\d{3,9})?Z?                     # the same, compact
      | \d\d?[时時시]\ ?\d\d?[分분]\ ?\d\d?[秒초]
      | \d\d?:\d\d:\d\d(?:[.,]\d{1,9})?                                         # time of day
      | (?:1[5-9]|2[01])\d{8}(?:\d{3}){0,3}(?:\.\d{1,9})?                       # Unix time, s to ns
      | (?:(?<=\ in\ )|(?<=after\ )|(?<=took\ ))[\d.]{1,9}\ ?(?:m?s|seconds)\b  # time taken
      | (?P<duration>(?:\d{1,3}m)?\d{1,9}(?:\.\d{1,9}\ ?(?:m?s|secs?|seconds)|\ ?ms)\b)
    )(?![0-9])
    """,
    re.VERBOSE | re.ASCII,
)
# Without one of these before it, a duration may be an argument or a measurement.
_TAKEN = re.compile(
    r"""
    (?: (?:(?<![\w-])(?<![A-Za-z]\ )|\\n)(?:[Tt]ime(?=:)|Time|Duration|real|user|sys):?
      | (?:\b|\\n)(?:[Tt]ook|[Ee]lapsed(?:\ [Tt]ime)?|[Tt]ime\ [Tt]aken)[:=]?
      | (?:\b|\\n)(?i:wall|total|execution|run|build|cpu)\ [Tt]ime:?
      | \b(?:FAIL|ok)(?:\s|\\t)+\S+ | \b(?:Failed|ERROR)\b[^\n\\]*\ {3}
    )(?:\s|\\t){0,12}\Z
    """,
    re.VERBOSE,
)
_OPENS = re.compile(r"(?:\A|\s|\\n)[(\[]\Z")
_CLOSES = re.compile(r"[)\]]| elapsed")
_UUID_OR_ULID = re.compile(
    r"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}|01[A-Z][0-9A-HJKMNP-TV-Z]{23}"
)
# Fields whose name says that any value is bookkeeping, whatever it looks like.
_BOOKKEEPING = re.compile(
    r"""
    "(?:
        ts|timestamp|nanos|nonce|uuid|guid|traceparent|(?:elapsed|latency|duration_)\w{0,8}
      | (?:req|request|trace|span|correlation|call|tool_call|tool_use)[_-]?id
      | took(?=":\ ?\d{1,9}\.)
    )":\ ?(?:"[^"]{0,128}"|[-+.\de]{1,32})
    """,
    _FLAGS,
)
# In these fields, a time or a number like one says how far paging has come. In a command line, an
# id says what it acts on.
_KEPT = re.compile(
    r"""
    ("(?:(?:after|before|since|until|offset|page)\w{0,16}|(?:from|last|max|min|next|start)_?id)
    ":\ ?"?\d[-+:./\dTZ\ ]{0,40}+(?![\w-])
    | "(?:command|cmd)":\ ?"[^"]{1,200}
    | \A(?-i:[a-z]{2,12}(?:\ [-a-z]{2,20}){1,4}(?:\ [0-9a-f]{7,64}){1,4})\Z)
    """,
    _FLAGS,
)
# A number under one of these names counts messages or tries. It is noise only beside some text.
_COUNTER = re.compile(
    r"""
    (?=[acdeimrstu])(?:(?<![a-z])|(?-i:(?<=[a-z])(?=[A-Z])))(?:  # a word starts, also in camelCase
        (?<=")(?:id|s|turn|(?:event|update|activity|delivery)[_-]?(?:id|tag|count))(?=")
      | (?:message|msg)[-_\ ]?(?:id|no|num|number|count|seq|(?=\#|\d{1,9}\]))
      | reply[_-]?to | receive[_-]?count
      | (?:seq|sequence|attempts?|retry|retries|tries)(?:[-_\ ]?(?:id|no|num|number|count|counter))?
    )"?[:=\ \#]{0,3}"?(?:[\w~-]{0,40}\|(?=00)|[a-z_-]{0,8}?)\d{1,20}(?:[a-z\d]{1,40}(?="))?
    """,
    _FLAGS,
)
# In a tool call, these are the only ids and counters that do not say what it acts on.
_OF_A_TRY = re.compile(r'"(?:idempotency_?key|attempt|retry)":\ ?(?:"[^"]{0,128}"|\d+)', _FLAGS)
_TEXT = re.compile(r'"(?:text|content|body|message|error)": ?"| [^\W\d]++ |[!?]')
_DIGIT = re.compile("[0-9]")
# Longer than this, a token is data, such as an image in base64.
_TOKEN = re.compile(r"(?<![\w-])(?=[a-z_-]*+[A-Z\d])[\w-]{6,128}+(?![\w-])", re.ASCII)
_PART = re.compile(r"[A-Za-z\d]{6,}", re.ASCII)
_HEX = re.compile(r"(?:0x)?(?:[\da-f]+|[\dA-F]+)")
_RUN = re.compile(r"\d+|[A-Z]?[a-z]+|[A-Z]+")
_NUMBER = re.compile(r"[A-Z]{0,8}\d+|\d+[eE]\d{0,3}")  # 17, INV2041, and part of 1.25e-07


def without_noise(text: str) -> str:
    beside_text = bool(_TEXT.search(text))
    parts = _KEPT.split(text)
    parts[::2] = (_blanked(part, beside_text) for part in parts[::2])
    return "".join(parts)


def call_text(tool: str, arguments: str) -> str:
    """A tool call as a turn. Its ids say what it acts on, so a checksum of them is kept."""
    text = f"{tool}({arguments})"
    with_ids = _without_times(_OF_A_TRY.sub(_BLANK, _BOOKKEEPING.sub(_BLANK, arguments)))
    if with_ids == without_noise(arguments):
        return text
    return f"{text} {crc32(with_ids.encode(errors='replace')) % 10**9}"  # too short for a time


def _blanked(text: str, beside_text: bool) -> str:
    text = _BOOKKEEPING.sub(_BLANK, text)
    if _DIGIT.search(text):
        text = _without_times(_UUID_OR_ULID.sub(_BLANK, text))
    text = _TOKEN.sub(_blank_if_random, text)
    return _COUNTER.sub(_BLANK, text) if beside_text and _DIGIT.search(text) else text


def _without_times(text: str) -> str:
    def blank(match: re.Match[str]) -> str:
        start, end = match.span()
        if not match["duration"] or _TAKEN.search(text, max(0, start - 120), start):
            return _BLANK
        is_aside = _OPENS.search(text, max(0, start - 3), start) and _CLOSES.match(text, end)
        return _BLANK if is_aside else match[0]

    return _TIME.sub(blank, text)


def _blank_if_random(match: re.Match[str]) -> str:
    token = match[0]
    if len(token) >= 16 and not token.islower() and _is_jumbled(token):
        return _BLANK  # URL-safe base64 has dashes of its own
    return _PART.sub(lambda part: _BLANK if _is_random(part[0]) else part[0], token)


def _is_random(part: str) -> bool:
    if _NUMBER.fullmatch(part):
        return False
    if _HEX.fullmatch(part) and not part.isalpha():
        return len(part) >= 12 or "0000" not in part  # zeros pad a counter
    return len(part) >= 8 and _is_jumbled(part)


def _is_jumbled(token: str) -> bool:
    """Whether letters, capitals and digits alternate more often than in a name."""
    runs = _RUN.findall(token)
    words = sum(len(run) for run in runs if len(run) > 3 and run.isalpha())
    if len(token) < 16:
        return len(runs) >= 3 and words * 3 < len(token) and "000" not in token
    return len(runs) * 4 >= len(token) and words * 3 < len(token) * 2
