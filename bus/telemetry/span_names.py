"""Span names for subjects. A backend indexes the names, so their number must be bounded."""

import re

MOST_PER_FIRST_TOKEN = 50
MOST_IN_ALL = 500
_ID = re.compile(r"^\d+$|\d(?:\D*\d){2}|@|^.{33}")


class Templates:
    """A sender does not know its subscribers' patterns, so it guesses which tokens are ids."""

    def __init__(self) -> None:
        self._known: set[str] = set()
        self._by_first_token: dict[str, int] = {}

    def of(self, subject: str) -> str:
        if subject in self._known:
            return subject
        tokens = ["*" if _ID.search(token) else token for token in subject.split(".")]
        template = ".".join(tokens)
        if template in self._known:
            return template
        siblings = self._by_first_token.get(tokens[0], 0)
        if siblings >= MOST_PER_FIRST_TOKEN:
            return f"{tokens[0]}.>"
        if len(self._known) >= MOST_IN_ALL:
            return ">"
        self._known.add(template)
        self._by_first_token[tokens[0]] = siblings + 1
        return template
