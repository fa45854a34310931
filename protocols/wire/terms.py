"""What a publisher attaches to a session: its tenant, meta and budget. Descendants inherit them."""

import math
import re
from collections.abc import Mapping
from typing import TypeVar
from urllib.parse import parse_qsl, quote, unquote, urlencode

import msgspec
from msgspec.structs import replace

from fiamme.protocols.errors import UsageError
from fiamme.protocols.hints import quoted
from fiamme.protocols.loops.budgets import Breach
from fiamme.protocols.loops.limits import LoopLimits
from fiamme.protocols.text import printable

from .envelope import MAX_TENANT_BYTES, Budget, Envelope, check_tenant
from .fingerprints import fingerprint

N = TypeVar("N", int, float)

MAX_META_BYTES = 4096
MAX_BAGGAGE_CHARS = 8192
MAX_TRACESTATE_CHARS = 512

_MEMBER = re.compile("[!-~][ -~]*")
_decode_budget = msgspec.json.Decoder(Budget).decode


class Terms(msgspec.Struct, frozen=True):
    tenant: str | None = None
    meta: str | None = None
    budget: Budget | None = None

    @classmethod
    def of(
        cls, tenant: object, meta: object, budget: object, cause: Envelope | None = None
    ) -> "Terms":
        """Check a publisher's arguments, and combine them with what `cause` passes on."""
        name, pairs, limits = check_tenant(tenant), _check_meta(meta), _check_budget(budget)
        if cause:
            if name and cause.tenant and name != cause.tenant:
                raise UsageError("a chain's tenant cannot change; leave out tenant=, or cause=")
            name = name or cause.tenant
            pairs = read_meta(cause.meta) | pairs
            if limits and (other := cause.budget):
                limits = Budget(
                    _lower(limits.cost, other.cost), _lower(limits.tokens, other.tokens)
                )
            limits = limits or cause.budget
        return cls(name, _write_meta(pairs), limits)


def _check_meta(meta: object) -> dict[str, str]:
    """The errors quote no value, since meta may hold secrets."""
    if meta is None:
        return {}
    if not isinstance(meta, Mapping):
        raise UsageError(f"meta must be a dict of text, not a {type(meta).__name__}")
    for name, value in meta.items():
        if not (isinstance(name, str) and name and isinstance(value, str)):
            raise UsageError(f"meta takes text names and values; convert those of {quoted(name)}")
    return dict(meta)


def _write_meta(pairs: dict[str, str]) -> str | None:
    try:
        size = sum(len((name + value).encode()) for name, value in pairs.items())
    except UnicodeEncodeError:
        raise UsageError("meta is not valid Unicode; remove the lone surrogate") from None
    if size > MAX_META_BYTES:
        raise UsageError(
            f"meta is {size:,} bytes, over the limit of {MAX_META_BYTES:,}; "
            "store the data elsewhere and send a reference"
        )
    return urlencode(pairs) if pairs else None


def read_meta(header: str | None) -> dict[str, str]:
    return dict(parse_qsl(header, keep_blank_values=True)) if header else {}


def _check_budget(budget: object) -> Budget | None:
    if budget is None:
        return None
    advice = 'give numbers above 0, as in {"cost": 0.5, "tokens": 20000}'
    if not isinstance(budget, Mapping) or budget.keys() - {"cost", "tokens"}:
        raise UsageError(f"budget is {quoted(budget)}; {advice}")
    try:
        limits = msgspec.convert(dict(budget), Budget)
    except msgspec.ValidationError as error:
        raise UsageError(f"budget cannot work ({error}); {advice}") from None
    if limits.cost == math.inf:
        limits = Budget(tokens=limits.tokens)
    return None if limits == Budget() else limits


def within(limits: LoopLimits, budget: Budget) -> LoopLimits:
    """The settings' limits, lowered to a session's budget."""
    return replace(
        limits,
        max_cost=_lower(limits.max_cost, budget.cost),
        max_tokens=_lower(limits.max_tokens, budget.tokens),
    )


def is_cause_of(breach: Breach, limits: LoopLimits, budget: Budget) -> bool:
    """Whether the limit that was reached is the budget's, so that no setting would lift it."""
    own = {"max_cost": budget.cost, "max_tokens": budget.tokens}.get(breach.rule)
    return own is not None and own == getattr(limits, breach.rule)


def _lower(first: N | None, second: N | None) -> N | None:
    return min((limit for limit in (first, second) if limit is not None), default=None)


def read_headers(fields: dict[str, str], envelope: Envelope) -> None:
    if value := fields.get("fiamme-tenant"):
        envelope.tenant = _read_tenant(unquote(value, errors="backslashreplace"))
    if value := fields.get("fiamme-meta"):
        envelope.meta = quote(value, "%&=+")
    if value := fields.get("fiamme-budget"):
        try:
            envelope.budget = _decode_budget(value)
        except (ValueError, RecursionError):
            envelope.budget = None
    if value := fields.get("baggage"):
        envelope.baggage = whole_members(value, MAX_BAGGAGE_CHARS)


def _read_tenant(name: str) -> str:
    """A name that `check_tenant` would refuse is still a tenant, and unlike any other."""
    if name.isprintable() and len(name.encode()) <= MAX_TENANT_BYTES:
        return name
    return f"{printable(name, 40)[:40]}~{fingerprint(name)}"


def whole_members(header: str, limit: int) -> str | None:
    """Shorten a W3C list by whole members, since a reader drops a list that has a broken one."""
    kept, size = [], -1
    for member in map(str.strip, header.split(",")):
        if _MEMBER.fullmatch(member) and size + 1 + len(member) <= limit:
            kept.append(member)
            size += 1 + len(member)
    return ",".join(kept) or None
