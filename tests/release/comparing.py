"""Comparing what the release gave with what today's code gives. Only additions are allowed."""


def changes(old, new, *, may_differ=(), path="$"):
    """A sentence for each part of the JSON value `old` that `new` lacks or has changed.

    A field that `may_differ` names must keep its type only.
    """
    if _kind(old) is not _kind(new):
        return [f"{path} was {old!r}, and is {new!r}"]
    if any(path.endswith(f".{name}") for name in may_differ):
        return []
    if isinstance(old, dict):
        found = [f"{path}.{name} is gone" for name in old if name not in new]
        parts = [(old[name], new[name], f"{path}.{name}") for name in old if name in new]
    elif isinstance(old, list) and len(old) == len(new):
        found = []
        parts = [(*pair, f"{path}[{n}]") for n, pair in enumerate(zip(old, new, strict=True))]
    else:
        return [] if old == new else [f"{path} was {old!r}, and is {new!r}"]
    for old_part, new_part, part_path in parts:
        found += changes(old_part, new_part, may_differ=may_differ, path=part_path)
    return found


def _kind(value):
    """JSON has one kind of number."""
    return float if type(value) is int else type(value)
