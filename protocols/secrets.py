"""Hide the tokens and passwords in an address."""

import re

_HIDDEN = "***"
_BETWEEN_URLS = re.compile(r"(,\s*)(?=[a-z]{2,12}://)", re.IGNORECASE)
_SCHEME = re.compile(r"\s*[a-z][a-z0-9+.-]*://", re.IGNORECASE)
_PARAMETER = re.compile(
    r"(?:password|passwd|pass|pwd|token|secret)\s*=\s*('(?:[^'\\]|\\.)*+'|[^&]*)", re.IGNORECASE
)


def redact(url: str) -> str:
    """Replace each token and password with `***`, in a URL or a comma-separated list of URLs.

    Errors often show malformed addresses, so this function does not parse the URL. When in doubt,
    it hides too much.
    """
    return "".join(map(_redact_one, _BETWEEN_URLS.split(str(url))))


def _redact_one(url: str) -> str:
    secrets = [found.span(1) for found in _PARAMETER.finditer(url)]
    scheme = _SCHEME.match(url)
    start, at = scheme.end() if scheme else 0, url.rfind("@")
    if at > start and not url.startswith("/", start):
        if (colon := url.find(":", start, at)) >= 0:
            secrets.append((colon + 1, at))
        elif not url.lower().startswith("postgres"):  # in PostgreSQL, a lone name is a user
            secrets.append((start, at))
    shown, done = "", 0
    for begin, end in sorted(secrets):
        if begin >= done:
            shown += url[done:begin] + _HIDDEN
        done = max(done, end)
    return shown + url[done:]
