"""A digest of a step's arguments, by which a later attempt sees that they have changed."""

from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import partial
from hashlib import sha256
from os import PathLike, fsdecode
from typing import Any
from uuid import UUID

import msgspec

from .records import is_record, parts

_MAX_DEPTH = 50
_PLAIN = frozenset({int, float, bool, type(None)})
_STABLE_AS_TEXT = (str, int, float, date, time, timedelta, Decimal, UUID, range)
_LEFT_OUT = object()

_pack = msgspec.json.Encoder().encode


def digest_arguments(function: Callable[..., Any], args: Iterable[Any]) -> str:
    """Digest `args` and the arguments bound in a `functools.partial`, the same in every process.

    Values with no stable encoding, such as clients, functions, iterators and secrets, are left
    out. So is a dataclass or a model that holds one, since it is probably a client too.
    """
    positional, named = list(args), dict[str, Any]()
    while isinstance(function, partial):
        positional, named = [*function.args, *positional], function.keywords | named
        function = function.func
    digest = sha256()
    for name, value in [*(("", value) for value in positional), *sorted(named.items())]:
        with suppress(Exception):  # such as a list that another thread changes meanwhile
            if (form := _StableForm().of(value, 0)) is not _LEFT_OUT:
                digest.update(_pack([name, form]))
    return digest.hexdigest()[:32]


class _StableForm:
    """Reduces a value to JSON that depends on neither hash order nor memory addresses."""

    def __init__(self) -> None:
        self._seen: dict[int, tuple[object, object]] = {}
        self._left_out = 0

    def of(self, value: Any, depth: int) -> object:
        if type(value) in _PLAIN or (type(value) is str and value.isascii()):
            return value
        if isinstance(value, Enum):
            return self.of(value.name, depth)
        if isinstance(value, PathLike):
            return self.of(fsdecode(value), depth)
        if isinstance(value, _STABLE_AS_TEXT):
            return {"text": str(value).encode(errors="surrogatepass")}
        if isinstance(value, (bytes, bytearray)):
            return {"bytes": sha256(value).digest()}
        if id(value) not in self._seen and depth < _MAX_DEPTH:
            self._seen[id(value)] = value, _LEFT_OUT  # what a cycle finds
            self._seen[id(value)] = value, self._of_container(value, depth + 1)
        form = self._seen.get(id(value), (value, _LEFT_OUT))[1]
        self._left_out += form is _LEFT_OUT
        return form

    def _of_container(self, value: Any, depth: int) -> object:
        before = self._left_out
        if isinstance(value, (list, tuple, deque, set, frozenset)):
            forms = [form for item in value if (form := self.of(item, depth)) is not _LEFT_OUT]
            if isinstance(value, (set, frozenset)):
                forms.sort(key=_pack)
            return {"items": sha256(_pack(forms)).digest()}
        if (held := parts(value)) is None:
            return _LEFT_OUT
        pairs = [(self.of(key, depth), self.of(part, depth)) for key, part in held]
        if self._left_out > before and is_record(type(value)):
            return _LEFT_OUT
        packed = sorted(_pack(pair) for pair in pairs if _LEFT_OUT not in pair)
        return {"pairs": sha256(b"".join(packed)).digest()}
