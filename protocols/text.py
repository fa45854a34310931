"""Other people's text, made safe to store and to show."""


def printable(text: str, limit: int = 2000, *, keep: str = "") -> str:
    """Spell out control characters and lone surrogates, except those in `keep`, and cut."""
    if len(text) > limit:
        text = text[: limit - 1] + "…"
    if text.isprintable():
        return text
    return "".join(
        char if char.isprintable() or char in keep else ascii(char)[1:-1] for char in text
    )


def describe_error(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    try:
        text = str(error)
    except Exception:
        text = ""
    name = type(error).__name__
    return printable(f"{name}: {text}" if text else name, 1000)
